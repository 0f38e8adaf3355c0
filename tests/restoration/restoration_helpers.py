"""Small test images and quality metrics for the restoration tests."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ksvd_denoise.dictionaries.builtin import create_dct_dictionary

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_images"


def load_sample(name):
    """Return the 256×256 sample image `name`, in its stored dtype."""
    return np.array(Image.open(SAMPLE_DIRECTORY / f"{name}.png"))


def load_photo(size=64, colour=False):
    """Return the central `size`×`size` crop of a clean photograph, as floats in [0, 255]."""
    start = 128 - size // 2
    crop = slice(start, start + size)
    return load_sample("clean" if colour else "grey_clean")[crop, crop].astype(float)


def render_text(seed, size=160):
    """Return a grey image of random text from a five-letter alphabet, so that patches repeat."""
    rng = np.random.default_rng(seed)
    canvas = Image.new("L", (size, size), 230)
    for top in range(0, size, 15):
        text = "".join(rng.choice(list("abcde "), 40))
        ImageDraw.Draw(canvas).text((1, top), text, 20, font_size=13)
    return np.array(canvas, float)


def get_channel_axis(image):
    """Return the `channel_axis` argument for a single grey or RGB image."""
    return -1 if image.ndim == 3 else None


def add_noise(clean, sigma=20, seed=0):
    """Return `clean` plus white Gaussian noise of standard deviation `sigma`."""
    return np.random.default_rng(seed).normal(clean, sigma)


def create_random_mask(shape, fraction):
    """Return a boolean array in which each element is true with probability `fraction`."""
    return np.random.default_rng(1).random(shape) < fraction


def erase_pixels(image, mask, fill_value=0):
    """Return a copy of `image` with `fill_value` where `mask` is true."""
    damaged = image.copy()
    damaged[mask] = fill_value
    return damaged


def compute_psnr(image, reference):
    """Return the PSNR in dB for a peak of 255. It is finite even for equal images."""
    mean_squared_error = np.mean((np.asarray(image, float) - reference) ** 2)
    return 10 * np.log10(255**2 / max(1e-20, mean_squared_error))


def compute_psnr_gain(result, baseline, reference):
    """Return the PSNR of `result` minus that of `baseline`, in dB."""
    return compute_psnr(result, reference) - compute_psnr(baseline, reference)


def build_dct_dictionary(patch_shape, colour_space="grey"):
    """Return a DCT dictionary with at least as many atoms as a patch has values."""
    redundancy = 1 if colour_space == "grey" else 4
    return create_dct_dictionary(patch_shape, colour_space, redundancy * max(patch_shape) ** 2)


def assert_progress_completes(fractions):
    """Assert that the reported `fractions` vary, never decrease and end at 1."""
    assert len(set(fractions)) > 1 and fractions[0] >= 0
    assert np.diff(fractions).min() > -1e-9
    assert abs(fractions[-1] - 1) < 1e-9
