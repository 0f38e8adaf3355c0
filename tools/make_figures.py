"""Regenerate the example figures in `docs/images/`: `python -m tools.make_figures`.

`quality_against_time.png` comes from the `speed` benchmark instead.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from skimage.data import hubble_deep_field

from benchmarks.subjects import draw_rings
from ksvd_denoise import demosaic, denoise, inpaint, train_dictionary
from tools.simulate.subjects import draw_cells

REPOSITORY_ROOT = Path(__file__).parent.parent
PANEL_GAP = 8  # Pixels.
FRAME_COUNT = 9
PEAK_PHOTONS = 6  # The mean count at white in the simulated series.
RING_SIGMA = 50
TRAINING_IMAGE_COUNT = 4


def read_sample(name):
    """Return the pixels of `sample_images/<name>.png`."""
    return np.array(Image.open(REPOSITORY_ROOT / "sample_images" / f"{name}.png"))


def save_figure(name, panels):
    """Write uint8 `panels` of equal height, left to right, to `docs/images/<name>.png`."""
    gap = np.full((len(panels[0]), PANEL_GAP, 3), 255, np.uint8)
    parts = []
    for panel in panels:
        parts += [gap, np.array(Image.fromarray(panel).convert("RGB"))]
    figure = Image.fromarray(np.hstack(parts[1:]))
    figure.save(REPOSITORY_ROOT / "docs" / "images" / f"{name}.png", optimize=True)


def simulate_drifting_cells():
    """Return the photon counts of a drifting scene of cells, shape (FRAME_COUNT, 256, 256)."""
    rng = np.random.default_rng(3)
    scene = draw_cells(rng, 288, None)[1].clip(0, 1)
    frames = [scene[t : t + 256, 2 * t : 2 * t + 256] for t in range(FRAME_COUNT)]
    return rng.poisson(PEAK_PHOTONS * np.array(frames))


def create_stack_panels():
    """Return the middle frame of a series: noisy, denoised plane by plane, and denoised jointly."""
    counts = simulate_drifting_cells().astype(np.float32)
    stacks = counts, denoise(counts, neighbours=0), denoise(counts)
    frames = [(stack[FRAME_COUNT // 2] / PEAK_PHOTONS).clip(0, 1) for stack in stacks]
    return [np.uint8(frame**0.7 * 255) for frame in frames]  # The gamma brightens faint cells.


def create_denoising_panels():
    """Return a crop of the Hubble deep field before and after denoising, brightened, at 200%."""
    noisy = hubble_deep_field()
    crops = [image[330:490, 370:570] for image in (noisy, denoise(noisy, channel_axis=2))]
    return [3 * np.minimum(crop, 85).repeat(2, axis=0).repeat(2, axis=1) for crop in crops]


def create_dictionary_panels():
    """Return a crop of rings at 300%: noisy, with the bundled atoms, with trained ones, and clean.

    The atoms are trained on other noisy images of rings.
    """
    clean_images = np.array([draw_rings(seed) for seed in range(1 + TRAINING_IMAGE_COUNT)])
    noisy, *training_images = np.random.default_rng(0).normal(clean_images, RING_SIGMA)
    dictionaries = "natural", train_dictionary(training_images)
    images = noisy, *(denoise(noisy, dictionary=item) for item in dictionaries), clean_images[0]
    crops = [np.uint8((1.4 * image[:80, :72]).clip(0, 255)) for image in images]  # Brightened
    return [crop.repeat(3, axis=0).repeat(3, axis=1) for crop in crops]


def main():
    """Write all figures."""
    save_figure("dictionary", create_dictionary_panels())
    save_figure("stack", create_stack_panels())
    save_figure("denoising", create_denoising_panels())
    damaged = read_sample("damaged")
    save_figure("inpainting", [damaged, inpaint(damaged, read_sample("mask"), channel_axis=2)])
    mosaic = read_sample("bayer")
    save_figure("demosaicking", [mosaic, demosaic(mosaic, "RGGB")])


if __name__ == "__main__":
    main()
