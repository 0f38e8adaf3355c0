"""The stage that restores faint detail which all planes of a stack share."""

import numpy as np

from ksvd_denoise.arrays.filters import compute_aligned_mean, downsample, upsample
from ksvd_denoise.stages.base import Estimate, StageInput

N_LEVELS = 2  # Pyramid levels above the 2×2 blocks, for a window of about 12×12 pixels
# The power of noise in that window exceeds this multiple of its expected value in under 1% of them.
MIN_POWER_RATIO = 1.4


def restore_static_detail(stage_input: StageInput, estimate: Estimate) -> Estimate:
    """Return `estimate` plus the mean residual over the planes, where that exceeds its noise.

    Fusion averages only a few neighbours, so it takes for noise some detail that a long series
    shows clearly. A fixed pattern of the sensor is restored too, so this is only for a noise model
    with `has_static_texture`.
    """
    residual = stage_input.values - estimate.image
    mean = residual.mean(axis=0, keepdims=True)
    # The variance between the planes gives the noise of their mean, whatever the noise model says.
    variance = residual.var(axis=0, keepdims=True) / max(1, len(residual) - 1)
    origin = stage_input.origin[0] // 2, stage_input.origin[1] // 2
    power, noise_power = (
        compute_aligned_mean(downsample(values), N_LEVELS, origin)
        for values in (mean * mean, variance)
    )
    weights = (1 - MIN_POWER_RATIO * noise_power / (power + 1e-12)).clip(0)
    return estimate.push_image(estimate.image + np.asarray(upsample(weights, mean.shape)) * mean)
