"""Keeping the noise of a bright area out of an adjacent dark one that has far less.

The variance map follows a blurred image, and the stages average over tens of pixels, so both spread
across such an edge. The input itself shows where that has happened.
"""

import numpy as np

from ksvd_denoise.arrays.filters import reduce_windows
from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.noise.clipping import tabulate_clipping
from ksvd_denoise.noise.variance import interpolate_variance
from ksvd_denoise.restoration.normalization import NormalizedStack
from ksvd_denoise.stages.base import StageInput

WINDOW_RADIUS = 2  # In pixels. A window this large nearly always has a value above its true level.
MAX_MEAN_ERROR = 3 / 5  # In standard deviations of a pixel: 3 standard errors of that window's mean
SPILL_RADIUS = 24  # In 2×2 blocks: about the receptive field of the stages
# The error of an estimate is about a quarter of the noise. A ratio of sigmas below 4 is therefore
# harmless even if all of that error crosses the edge.
MIN_VARIANCE_RATIO = 16
# In variances. The mean square of the noise in a window exceeds it once in 500 windows.
MAX_MEAN_SQUARE = 2


def limit_noise_spill(
    normalized: NormalizedStack, stage_input: StageInput, estimate: FloatArray
) -> FloatArray:
    """Return `estimate` moved back to the input where it has changed by more than the noise.

    This applies only to pixels near much stronger noise.
    """
    model, variance = normalized.model.scale_noise(normalized.strength), stage_input.variance
    floors = variance.min(axis=(2, 3), keepdims=True)
    if model.depends_on_place or not (variance > MIN_VARIANCE_RATIO * floors).any():
        return estimate
    # The morphological closing bounds the true level from above, and keeps edges in position.
    maxima = reduce_windows(np.maximum, stage_input.values, WINDOW_RADIUS)
    pixel_variance = reduce_windows(np.minimum, maxima, WINDOW_RADIUS)
    for channel, levels in enumerate(pixel_variance.swapaxes(0, 1)):
        table = tabulate_clipping(model, channel)
        # Few photons can leave a window empty, so take the highest level that could look this dark.
        means = np.minimum.accumulate((table.means - MAX_MEAN_ERROR * table.sigmas)[::-1])[::-1]
        means = (means - normalized.offsets[channel]) / normalized.scale
        levels[...] = interpolate_variance(levels, means, (table.sigmas / normalized.scale) ** 2)
    np.maximum(pixel_variance, floors, out=pixel_variance)
    nearby_variance = reduce_windows(np.maximum, variance, SPILL_RADIUS).repeat(2, 2).repeat(2, 3)
    is_exposed = nearby_variance > MIN_VARIANCE_RATIO * pixel_variance
    change = estimate - stage_input.values
    sums = reduce_windows(np.add, is_exposed * change * change / pixel_variance, WINDOW_RADIUS)
    max_sum = np.float32(MAX_MEAN_SQUARE * (2 * WINDOW_RADIUS + 1) ** 2)
    weights = max_sum / np.maximum(sums, max_sum)
    return np.where(is_exposed, stage_input.values + weights * weights * change, estimate)
