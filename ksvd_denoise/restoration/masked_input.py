"""The stage input for missing values, which inpainting and demosaicking share.

Images here are in units of their `measure_contrast`.
"""

from collections.abc import Sequence

import numpy as np

from ksvd_denoise.arrays.types import BoolArray, FloatArray, Shape2D
from ksvd_denoise.noise.bands import N_BANDS
from ksvd_denoise.progress import Progress
from ksvd_denoise.stages.base import Stage, StageInput, pad_for_stages, run_stages


def measure_contrast(initial: FloatArray, valid_mask: BoolArray) -> float:
    """Return the mean absolute difference between valid values and those two pixels away.

    `initial` has interpolated values where `valid_mask` is false. The result is never zero.
    """
    vertical = abs(initial[..., 2:, :] - initial[..., :-2, :])[valid_mask[..., 2:, :]]
    horizontal = abs(initial[..., 2:] - initial[..., :-2])[valid_mask[..., 2:]]
    mean = (vertical.sum() + horizontal.sum()) / max(1, vertical.size + horizontal.size)
    return float(mean or np.ptp(initial) or 1)


def create_masked_input(
    initial: FloatArray,
    valid_mask: BoolArray,
    sigma: float = 0,
    fit_mask: BoolArray | None = None,
    origin: Shape2D = (0, 0),
) -> StageInput:
    """Return the stage input for a stack with white noise of `sigma` and interpolated holes.

    Atoms are fitted to the values in `fit_mask`, which defaults to `valid_mask`.
    """
    values = pad_for_stages(initial.astype(np.float32))
    n_planes, n_channels, height, width = values.shape
    return StageInput(
        values,
        np.broadcast_to(np.float32(sigma**2), (n_planes, n_channels, height // 2, width // 2)),
        np.ones((n_channels, N_BANDS), np.float32),
        pad_for_stages(valid_mask),
        pad_for_stages(valid_mask if fit_mask is None else fit_mask),
        origin,
    )


def estimate_missing_values(
    stage_input: StageInput, stages: Sequence[Stage], shape: tuple[int, ...], progress: Progress
) -> FloatArray:
    """Run `stages`, and return their estimate as float64 with the unpadded `shape`."""
    image = run_stages(stage_input, stages, progress).image
    return image[..., : shape[-2], : shape[-1]].astype(np.float64)
