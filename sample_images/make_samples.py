"""Regenerate the sample images: `python sample_images/make_samples.py`."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

OUTPUT_DIRECTORY = Path(__file__).parent
SIGMA = 25


def add_noise(clean: np.ndarray, seed: int) -> np.ndarray:
    """Return `clean` plus Gaussian noise of standard deviation `SIGMA`, as uint8."""
    noisy = clean + SIGMA * np.random.default_rng(seed).standard_normal(clean.shape)
    return noisy.round().clip(0, 255).astype(np.uint8)


def draw_damage_mask(size: int) -> np.ndarray:
    """Return a (size, size) boolean mask of overlaid text, two scratches and a hole."""
    mask = Image.new("1", (size, size))
    draw = ImageDraw.Draw(mask)
    draw.multiline_text((14, 10), "Sparse codes\nfill the gaps", fill=1, font_size=30)
    draw.line([(0, 200), (110, 150), (size, 170)], fill=1, width=3)
    draw.line([(190, 90), (150, size)], fill=1, width=2)
    draw.ellipse((60, 210, 76, 226), fill=1)
    return np.asarray(mask)


def create_bayer_mosaic(rgb: np.ndarray) -> np.ndarray:
    """Return the (height, width) RGGB mosaic of a (height, width, 3) image."""
    rows, columns = np.indices(rgb.shape[:2])
    return rgb[rows, columns, rows % 2 + columns % 2]


def main() -> None:
    """Write every sample image to `OUTPUT_DIRECTORY`."""
    astronaut = data.astronaut()[16:272, 96:352]
    camera = data.camera()[56:312, 128:384]
    cat = data.chelsea()[24:280, 110:366]
    damage_mask = draw_damage_mask(len(cat))
    samples = {
        "clean": astronaut,
        "noisy": add_noise(astronaut, seed=0),
        "grey_clean": camera,
        "grey_noisy": add_noise(camera, seed=1),
        "damaged": np.where(damage_mask[..., None], 255, cat),
        "mask": damage_mask,
        "bayer": create_bayer_mosaic(astronaut),
    }
    for name, pixels in samples.items():
        Image.fromarray(pixels).save(OUTPUT_DIRECTORY / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
