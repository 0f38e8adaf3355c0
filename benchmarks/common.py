"""Test images, synthetic noise, PSNR, timing and table output, shared by all sections.

Images have shape (height, width) or (height, width, 3), and values on a scale of 0 to 255.
"""

import time

import numpy as np
import skimage.data
from PIL import Image

from ksvd_denoise import denoise

MONTAGE_TILE_HEIGHT, MONTAGE_TILE_WIDTH = 300, 400
SET12_SMALL_COUNT = 7  # The first images of Set12 have 256×256 pixels, the others 512×512.
INTERIOR = np.s_[10:-10, 10:-10]  # Excludes the border, where demosaicking has to extrapolate.


def read_image(file):
    """Return the pixels of `file`, a path or a binary stream."""
    return np.array(Image.open(file))


def read_images(directory, pattern="*.png"):
    """Return the images in `directory` that match `pattern`, keyed by stem, in sorted order."""
    paths = sorted(directory.glob(pattern))
    if not paths:
        raise FileNotFoundError(f"no file matches pattern={pattern!r} in directory {directory}")
    return {path.stem: read_image(path) for path in paths}


def load_skimage_photographs():
    """Return two dicts of scikit-image's photographs by name: grey ones and colour ones.

    No bundled network or dictionary was trained on them.
    """
    grey_names = "camera", "coins", "brick"
    colour_names = "astronaut", "coffee", "chelsea", "rocket"
    grey = {name: getattr(skimage.data, name)() for name in grey_names}
    colour = {name: getattr(skimage.data, name)() for name in colour_names}
    colour["motorcycle"] = skimage.data.stereo_motorcycle()[0]
    return grey, colour


def create_montage(height, width):
    """Return a (height, width, 3) image tiled from randomly flipped crops of photographs."""
    _, photographs = load_skimage_photographs()
    tiles = [image[:MONTAGE_TILE_HEIGHT, :MONTAGE_TILE_WIDTH] for image in photographs.values()]
    rng = np.random.default_rng(0)

    def sample_tile():
        """Return a random tile, flipped at random along each axis."""
        tile = tiles[rng.integers(len(tiles))]
        return tile[:: rng.choice([1, -1]), :: rng.choice([1, -1])]

    rows = [
        np.hstack([sample_tile() for _ in range(0, width, MONTAGE_TILE_WIDTH)])
        for _ in range(0, height, MONTAGE_TILE_HEIGHT)
    ]
    return np.ascontiguousarray(np.vstack(rows)[:height, :width])


def add_noise(clean, sigma, seed):
    """Return `clean` plus white Gaussian noise of standard deviation `sigma`, unclipped."""
    return clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape)


def create_noisy_pairs(images, sigma):
    """Return a (noisy, clean) pair for each image, using its index as the noise seed."""
    return [(add_noise(clean, sigma, seed), clean) for seed, clean in enumerate(images)]


def convert_to_uint8(image):
    """Return `image` rounded and clipped to uint8."""
    return np.rint(image).clip(0, 255).astype(np.uint8)


def create_bayer_mosaic(rgb):
    """Return the (height, width) RGGB mosaic of a (height, width, 3) image."""
    mosaic = rgb[..., 1].copy()
    mosaic[::2, ::2] = rgb[::2, ::2, 0]
    mosaic[1::2, 1::2] = rgb[1::2, 1::2, 2]
    return mosaic


def get_channel_axis(image):
    """Return -1 for a colour image and None for a grey one."""
    return -1 if image.ndim == 3 else None


def denoise_image(noisy, sigma=None, **options):
    """Return `ksvd_denoise.denoise` of a single grey or colour image."""
    return denoise(noisy, sigma, channel_axis=get_channel_axis(noisy), **options)


def compute_rms(values):
    """Return the root mean square of `values`, accumulated in float64."""
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def compute_psnr(result, clean):
    """Return the PSNR in dB of `result`, clipped to [0, 255], against `clean`.

    A `result` of NaN, which stands for a skipped method, gives NaN.
    """
    mean_squared_error = np.mean((np.clip(result, 0, 255) - clean.astype(float)) ** 2)
    return 10 * np.log10(255**2 / mean_squared_error) if mean_squared_error != 0 else np.inf


def time_call(function, repeats=3):
    """Call `function` `repeats` times; return the minimum time in seconds and the last result.

    With `repeats` of 2 or more, the minimum excludes compilation in the first call.
    """
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def print_table(title, header, rows):
    """Print a Markdown table row by row. `header` holds the column names, separated by `|`."""
    column_count = len(header.split("|"))
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * column_count}")
    for row in rows:
        print(f"| {' | '.join(map(_format_value, row))} |", flush=True)


def _format_value(value):
    """Return `value` as text: two decimals for a float, and empty for NaN (not measured)."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.2f}"
    return str(value)
