"""Rounding of results to integers, which must not bias a signal of a few counts per pixel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.dtypes import convert_dtype
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.types import Float64Array, Shape2D
from ksvd_denoise.noise.model import NoiseModel

LOW_COUNT = 5  # Above black. Rounding can lose half a count, which is then a tenth of the signal.
# With more noise, the rounding error of 0.29 is under 3% of it, and so is negligible.
_MAX_SIGMA = 10
_R2_STEPS = 0.7548776662, 0.5698402910  # The R2 low-discrepancy sequence, per row and per column


def quantize_stack(
    values: Float64Array, model: NoiseModel, origin: Shape2D, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Return `values` as `dtype`, dithering the darkest integer levels to preserve their mean.

    `values` is modified. `origin` is its offset in the image, so that tiles share one pattern.
    """
    if dtype.kind != "f":
        black = np.minimum(model.levels[:, 0], values.min(axis=(0, 2, 3)))
        if (is_dark := values < black[:, None, None] + 2 * LOW_COUNT).any():
            indices = np.nonzero(is_dark)
            rows, columns = origin[0] + indices[2], origin[1] + indices[3]
            phases = _R2_STEPS[0] * rows + _R2_STEPS[1] * columns
            values[indices] += 0.998 * (phases % 1 - 0.5)
    return convert_dtype(values, dtype)


def needs_float_output(planes: Sequence[Stack], model: NoiseModel) -> bool:
    """Return whether integers are too coarse for the result of some channel of `planes`."""
    if model.is_colour and not model.is_white:  # A camera's processed image is not a photon count.
        return False
    sample = np.concatenate([plane.read_sample(2**18) for plane in planes])
    for channel, sigma in zip(sample.swapaxes(0, 1), model.channel_sigmas, strict=True):
        if 0 < sigma < _MAX_SIGMA and (values := channel[np.isfinite(channel)]).size:
            black, upper_quantile = np.quantile(values, [0.001, 0.9])
            mean_count = np.mean(values[values <= upper_quantile + LOW_COUNT]) - black
            # The variance of a photon count is at least about its mean.
            if mean_count < LOW_COUNT and sigma**2 > mean_count / 3:
                return True
    return False
