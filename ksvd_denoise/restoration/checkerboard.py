"""A bound on the estimate's component at the Nyquist frequency of both axes."""

import numpy as np

from ksvd_denoise.arrays.filters import compute_aligned_mean
from ksvd_denoise.arrays.types import FloatArray, Shape2D
from ksvd_denoise.stages.base import StageInput

N_LEVELS = 3  # Pyramid levels above the 2×2 blocks, for a window of about 25×25 pixels
# In standard deviations of a pixel's noise. The window's mean has 1/25 of that noise, so this is
# about 6 standard errors.
MIN_AMPLITUDE = 0.25


def limit_checkerboard(stage_input: StageInput, estimate: FloatArray) -> FloatArray:
    """Return `estimate` with no stronger one-pixel checkerboard than the input has locally.

    The stages may keep or remove such a pattern, but the shrinkage networks can also amplify it.
    """
    bound = abs(_measure_checkerboard(stage_input.values, stage_input.origin))
    has_pattern = bound**2 > MIN_AMPLITUDE**2 * stage_input.variance
    if not has_pattern.any():
        return estimate
    amplitude = _measure_checkerboard(estimate, stage_input.origin)
    excess = has_pattern * (amplitude - amplitude.clip(-bound, bound))
    limited = estimate.copy()
    for row, column in np.ndindex(2, 2):
        limited[..., row::2, column::2] -= excess if row == column else -excess
    return limited


def _measure_checkerboard(stack: FloatArray, origin: Shape2D) -> FloatArray:
    """Return the signed local amplitude of the checkerboard for each 2×2 block of `stack`."""
    row_differences = stack[..., ::2, :] - stack[..., 1::2, :]
    amplitudes = (row_differences[..., ::2] - row_differences[..., 1::2]) / 4
    return compute_aligned_mean(amplitudes, N_LEVELS, (origin[0] // 2, origin[1] // 2))
