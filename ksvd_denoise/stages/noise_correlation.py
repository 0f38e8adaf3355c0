"""Noise correlation between planes, as caused by fixed-pattern noise or a duplicated frame."""

import numpy as np

from ksvd_denoise.arrays.filters import blur_binomial, downsample
from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.stages.base import Estimate, StageInput

# Detail that the estimate lacks is in the residuals of all planes too. Most of it lies where the
# estimate has gradients; in flat regions it adds up to this much correlation.
DETAIL_CORRELATION = 0.08
# The squared gradient at which a pixel's weight is halved, in units of the noise variance.
FLAT_GRADIENT_THRESHOLD = 0.1


def estimate_noise_correlations(
    residuals: FloatArray, estimate: FloatArray, variance: FloatArray
) -> FloatArray:
    """Return the correlations between `n` residuals of each plane, measured in its flat regions.

    Parameters
    ----------
    residuals : array of shape (n, n_planes, 1, height, width)
        Input minus estimate, for `n` images that are aligned to each plane.
    estimate : array of shape (n_planes, n_channels, height, width)
        The image whose gradients identify the flat regions.
    variance : array of shape (n_planes, height / 2, width / 2)
        Noise variance of each 2×2 block.

    Returns
    -------
    array of shape (n_planes, n, n)
        Values from 0 to 1.
    """
    coarse = downsample(estimate.mean(axis=1))
    gradient_energy = np.square(np.gradient(coarse, axis=(1, 2))).sum(axis=0)
    gradient_energy = blur_binomial(gradient_energy) / variance
    weights = 1 / (1 + gradient_energy / FLAT_GRADIENT_THRESHOLD) / np.sqrt(variance)
    samples = residuals[:, :, 0, ::2] * weights.repeat(2, axis=2)  # From every second row
    samples = samples.reshape(*residuals.shape[:2], -1)
    gram = np.einsum("ipk,jpk->pij", samples, samples)
    norms = np.sqrt(np.einsum("pii->pi", gram)) + 1e-12
    correlations = gram / norms[:, :, None] / norms[:, None]
    return np.asarray(((correlations - DETAIL_CORRELATION) / (1 - DETAIL_CORRELATION)).clip(0, 1))


def estimate_noise_independence(stage_input: StageInput, estimate: Estimate) -> FloatArray:
    """Return 1 minus each plane's largest noise correlation with an adjacent plane."""
    residuals = (stage_input.values - estimate.image).mean(axis=1, keepdims=True)
    pairs = np.array([residuals[:-1], residuals[1:]])
    matrices = estimate_noise_correlations(pairs, estimate.image[1:], stage_input.mean_variance[1:])
    correlations = matrices[:, 0, 1]
    return np.asarray(1 - np.maximum(np.r_[correlations, 0], np.r_[0, correlations]), np.float32)


def compute_variance_similarity(stage_input: StageInput) -> FloatArray:
    """Return, per plane, 1 if both adjacent planes have its noise variance, else down to 0."""
    variances = stage_input.mean_variance.mean(axis=(1, 2))
    similarities = 4 * variances[:-1] * variances[1:] / (variances[:-1] + variances[1:]) ** 2
    return np.asarray(np.minimum(np.r_[similarities, 1], np.r_[1, similarities]), np.float32)
