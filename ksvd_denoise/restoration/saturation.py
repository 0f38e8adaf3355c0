"""Saturated pixels, which have no noise and must keep their value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ksvd_denoise.arrays.filters import downsample, reduce_windows
from ksvd_denoise.arrays.types import BoolArray, Float64Array, FloatArray
from ksvd_denoise.noise.model import UNCLIPPED, NoiseModel
from ksvd_denoise.stages.base import pad_for_stages

WINDOW_RADIUS = 3  # In pixels. The largest for which the weighted counts fit in int8.
# If the true level is at the maximum, about as many pixels are clipped as lie within NOISE_BAND
# standard deviations below it. MIN_CLIPPED_RATIO times as many put it half a sigma higher.
NOISE_BAND = 2
MIN_CLIPPED_RATIO = 2
MAX_NOISE_PEAK = 6  # In standard deviations. Gaussian noise exceeds it once in 10**9 pixels.
# In blocks of 2×2 pixels: one for the blur of the variance map, and one for a network's patch.
VARIANCE_SPREAD = 2
MAX_VARIANCE_RATIO = (
    2  # Set by hand: within this distance, smaller changes are the map's own noise.
)


def find_saturated_pixels(values: Float64Array, model: NoiseModel) -> BoolArray:
    """Return a mask of the pixels at their channel's maximum whose true level is not below it.

    `values` has shape (n_planes, n_channels, height, width), and NaN for missing values. Pixels
    that only noise has raised to the maximum have many neighbours just below it, and are excluded.
    """
    saturated_mask = np.zeros(values.shape, bool)
    for channel, planes in enumerate(values.swapaxes(0, 1)):
        maximum = np.fmax.reduce(planes, axis=None)
        sigma = np.interp(maximum, model.levels[channel], model.sigmas[channel])
        is_clipped = planes == maximum
        is_near = (planes >= maximum - NOISE_BAND * sigma) & ~is_clipped
        scores = is_clipped.view(np.int8) - MIN_CLIPPED_RATIO * is_near.view(np.int8)
        is_plateau = reduce_windows(np.add, scores, WINDOW_RADIUS, "constant") > 1
        is_in_reach = (planes >= maximum - MAX_NOISE_PEAK * sigma) & ~is_clipped
        is_peak = ~reduce_windows(np.logical_or, is_in_reach, WINDOW_RADIUS)
        saturated_mask[:, channel] = is_clipped & (is_plateau | is_peak)
    return saturated_mask


def limit_variance_near_saturation(
    variance: FloatArray,
    saturated_mask: BoolArray,
    model: NoiseModel,
    compute_variance: Callable[[NoiseModel], FloatArray],
) -> None:
    """Bound `variance` around `saturated_mask`, in place, by that of the darkest nearby block.

    `variance` is `compute_variance(model)`. It follows a blurred image, so it gives the dim wings
    of a saturated star the photon noise of the core, and the stages would smooth their profile.
    """
    # Without clipping, and with sigmas that never decrease, the darkest block has the least noise.
    sigmas = np.maximum.accumulate(model.sigmas, axis=1)
    can_exceed_bound = (sigmas[:, -1] > MAX_VARIANCE_RATIO**0.5 * sigmas[:, 0]).any()
    if not (can_exceed_bound and saturated_mask.any()):
        return
    monotonic_model = replace(model, sigmas=sigmas, limits=np.full_like(model.limits, UNCLIPPED))
    minima = reduce_windows(np.minimum, compute_variance(monotonic_model), VARIANCE_SPREAD)
    block_mask = downsample(pad_for_stages(saturated_mask).astype(np.float32)) > 0
    is_affected = reduce_windows(np.logical_or, block_mask, 2 * VARIANCE_SPREAD)
    np.minimum(variance, MAX_VARIANCE_RATIO * minima, out=variance, where=is_affected)
