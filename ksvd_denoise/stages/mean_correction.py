"""The stage that preserves the local mean, by adding back the local mean of the residual."""

import numpy as np

from ksvd_denoise.arrays.filters import compute_aligned_mean, downsample, upsample
from ksvd_denoise.arrays.types import FloatArray, Shape2D
from ksvd_denoise.stages.base import Estimate, StageInput

# Pyramid levels of the local mean. Means over about 25×25 pixels add back almost no noise, and fit
# within a tile's margin.
N_LEVELS = 4
# Camera noise has zero mean in linear intensity. The tone curve gives it a negative bias and a
# skew, so the skew predicts the bias. `tools/fit_constants.py` fits the ratio.
BIAS_PER_SKEW = 0.24
MAX_VARIANCE_SPREAD = 16  # A block with less than 1/16 of the local variance gets less correction.
MAX_DEVIATION = 4  # In standard deviations. A larger value is a defect, not the noise's tail.


def correct_local_mean(stage_input: StageInput, estimate: Estimate) -> Estimate:
    """Return `estimate` with the local mean of the input, corrected for a camera's tone curve."""
    image, origin, constant_mask = estimate.image, stage_input.origin, stage_input.constant_mask
    if constant_mask is not None:
        image = np.where(constant_mask, stage_input.values, image)
    residual = stage_input.values - image
    if residual.shape[1] == 3 and np.ptp(stage_input.spectrum, axis=1).any():
        # Colour noise that is not white is taken to come from a camera.
        residual -= BIAS_PER_SKEW * compute_skew_terms(residual, origin)
    if constant_mask is not None:
        # Constant regions keep their values, so the other pixels get the whole correction.
        residual /= compute_aligned_mean(np.float32(1) - constant_mask, N_LEVELS, origin).clip(0.1)

    block_residual, block_origin = downsample(residual), (origin[0] // 2, origin[1] // 2)
    correction = compute_aligned_mean(block_residual, N_LEVELS - 1, block_origin)
    variance = compute_aligned_mean(stage_input.variance, N_LEVELS - 1, block_origin)
    # Shrink a mean that noise could explain, and add the remainder over a window twice as wide,
    # where it is less visible.
    correction *= correction * correction / (correction * correction + variance / 4**N_LEVELS)
    correction += compute_aligned_mean(block_residual - correction, N_LEVELS, block_origin)
    # The mean of a residual is mostly that of its noisiest pixels, and must not reach quiet ones.
    if stage_input.variance.max() > MAX_VARIANCE_SPREAD * stage_input.variance.min():
        wide_variance = compute_aligned_mean(stage_input.variance, N_LEVELS, block_origin)
        correction *= np.minimum(1, MAX_VARIANCE_SPREAD * stage_input.variance / wide_variance)
    return estimate.push_image(image + upsample(correction, image.shape))


def compute_skew_terms(noise: FloatArray, origin: Shape2D = (0, 0)) -> FloatArray:
    """Return an array whose local mean is the third moment of `noise` divided by its variance.

    `origin` is the (row, column) of the tile `noise` in the whole image.
    """
    squares = noise * noise
    normalized_squares = squares / (compute_aligned_mean(squares, N_LEVELS - 1, origin) + 1e-12)
    return np.asarray(noise * np.minimum(normalized_squares, MAX_DEVIATION**2))
