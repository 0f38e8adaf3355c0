"""Training data with missing values: at random, under text, or in a Bayer pattern."""

from functools import partial

import numpy as np

from ksvd_denoise.arrays.filters import interpolate_missing
from ksvd_denoise.restoration.demosaic import interpolate_bilinear
from ksvd_denoise.restoration.masked_input import create_masked_input, measure_contrast
from tools.simulate.subjects import (
    NATURAL_SUBJECTS,
    blur_gaussian,
    draw_fabric,
    draw_graphic,
    draw_photograph,
    draw_subject,
)

# By task. Most training photographs are too soft to be hard to interpolate.
SHARP_SCENE_PROBABILITIES = {"demosaic": 0.6, "scattered": 0.3}


def _draw_graphic_mask(rng, size):
    """Return the mask of the foreground of a graphic, such as text."""
    graphic = draw_graphic(rng, size, None).mean(axis=0)
    return abs(graphic - np.median(graphic)) > 0.2


def _draw_general_mask(rng, size):
    """Return a mask of pixels that are missing at random or under a graphic."""
    missing_mask = rng.random((size, size)) < rng.choice([0.5, rng.uniform(0.1, 0.85)])
    return _draw_graphic_mask(rng, size) if rng.random() < 0.2 else missing_mask


def _draw_scattered_mask(rng, size):
    """Return a mask of pixels that are missing at random, in thin lines or in a checkerboard."""
    missing_mask = rng.random((size, size)) < rng.choice([0.5, rng.uniform(0.02, 0.58)])
    if rng.random() < 0.8:
        return missing_mask
    rows, columns = np.indices((size, size)) + rng.integers(2)
    graphic = _draw_graphic_mask(rng, size)
    patterns = [
        rows % 2 == 0,
        (rows + columns) % 2 == 0,
        np.broadcast_to(rng.random((size, 1)) < rng.uniform(0.05, 0.3), (size, size)),
        (graphic ^ np.roll(graphic, 1, axis=0)) | (graphic ^ np.roll(graphic, 1, axis=1)),
    ]
    return np.rot90(patterns[rng.integers(len(patterns))], rng.integers(2))


MASK_GENERATORS = {"inpaint": _draw_general_mask, "scattered": _draw_scattered_mask}


def simulate_missing_values(rng, task, size, n_channels, photographs):
    """Return a `StageInput`, the clean image in its units, and the irreducible squared error.

    For a `task` in `MASK_GENERATORS`, whole pixels are missing. For any other, the valid values
    form an RGGB Bayer pattern.
    """
    if task in SHARP_SCENE_PROBABILITIES and rng.random() < SHARP_SCENE_PROBABILITIES[task]:
        scene = _draw_sharp_scene(rng, size, photographs)
        scene = scene if n_channels == 3 else scene.mean(axis=0, keepdims=True)
    else:
        scene = draw_subject(rng, size, n_channels, photographs, NATURAL_SUBJECTS)
    clean = np.rint(255 * scene[None].astype(float))
    if task in MASK_GENERATORS:
        valid_mask = np.broadcast_to(~MASK_GENERATORS[task](rng, size), clean.shape)
        estimate = interpolate_missing(clean, ~valid_mask)
    else:
        _, valid_mask = interpolate_bilinear(clean[:, :1], "RGGB")
        estimate, _ = interpolate_bilinear((clean * valid_mask).sum(axis=1, keepdims=True), "RGGB")
    # At run time the scale is the contrast of the whole image, which differs from that of a crop.
    scale = np.hypot(measure_contrast(estimate, valid_mask), 2) * rng.lognormal(0, 0.3)
    offset = clean.mean()
    stage_input = create_masked_input((estimate - offset) / scale, valid_mask)
    return stage_input, (clean - offset) / scale, 0.5 / scale**2


def _draw_sharp_scene(rng, size, photographs):
    """Return an RGB image that resembles a film scan: pixel-level detail, desaturated, grainy."""
    subject_weights = {partial(draw_photograph, zoom=rng.uniform(0.4, 0.9)): 5, draw_fabric: 1}
    scenes = [draw_subject(rng, size, 3, photographs, subject_weights) for _ in range(2)]
    scene = max(scenes, key=lambda image: np.mean(abs(np.diff(image))))
    grey = scene.mean(axis=0)
    scene = grey + rng.uniform(0.3, 1) * (scene - grey)
    scene += rng.uniform(0, 0.8) * (grey - blur_gaussian(grey, 0.8))
    grain = blur_gaussian(rng.standard_normal(scene.shape), rng.uniform(0.3, 0.9))
    return (scene + rng.uniform(0, 3) / 255 * grain).clip(0, 1)
