"""The stage that restores transients: signal that only one plane, or a few adjacent ones, contain.

Frame fusion and the filters across planes attenuate a transient that is too faint to lower their
weights. The fusion residual (input minus fused planes) holds most of its amplitude and otherwise
only noise, so transients are detected there, by matched filters. Where a response is significant,
the estimate is refitted to the input, which restores the amplitude without shrinkage.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ksvd_denoise.arrays.colour import convert_to_opponent, convert_to_rgb
from ksvd_denoise.arrays.filters import blur_binomial, downsample, upsample
from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.noise.bands import (
    BAND_FRACTIONS,
    BAND_INDICES,
    BLOCK_SIZE,
    N_RINGS,
    average_bands,
    compute_dct,
    view_as_blocks,
)
from ksvd_denoise.stages.base import Estimate, Fusion, StageInput

# The z-score at which a response is half accepted, at the coarsest scale. `tools/fit_fusion.py`
# fits it to a budget for the PSNR that false detections cost.
THRESHOLD = 4.0
THRESHOLD_EXPONENT = 16  # The acceptance rises from 5% to 95% between 0.83 and 1.2 thresholds.
# Gaussian templates, as numbers of binomial blurs at half resolution: sigma is 4 and 2 pixels.
BLUR_COUNTS = 8, 2
WINDOW_BLUR_COUNT = 4  # Likewise, for the window of the amplitude fit: sigma is 3 pixels.
MAX_AMPLITUDE = 4  # Limits the fitted multiple of `Fusion.transients`.
# Multiplies a blurred detection mask, which then covers the template's area and not only its peak.
MASK_DILATION_GAIN = 6
POOLED_PLANE_COUNT = 3  # Responses are also summed over this many planes, for longer transients.
MEDIAN_ABSOLUTE_NORMAL = NormalDist().inv_cdf(0.75)
# The fraction of the noise variance that the residual of a mean of 9 planes retains, in one plane
# and in the sum of `POOLED_PLANE_COUNT` planes
RESIDUAL_VARIANCE_FRACTIONS = 1 - 1 / 9, 1 - POOLED_PLANE_COUNT / 9


@dataclass(frozen=True)
class TransientStage:
    """Refit the estimate to the input where `Estimate.fusion` shows a significant transient.

    Attributes
    ----------
    threshold : float
        See `THRESHOLD`.
    """

    threshold: float = THRESHOLD

    def __call__(self, stage_input: StageInput, estimate: Estimate) -> Estimate:
        """Return `estimate` with its transients at the amplitude that they have in the input."""
        fusion = estimate.get_fusion()
        residual = convert_to_opponent(stage_input.values - estimate.image)
        if stage_input.constant_mask is not None:
            residual *= ~stage_input.constant_mask
        correction = self._fit_transients(stage_input, fusion, residual)
        correction += self._fit_blobs(stage_input, fusion, residual - correction)
        return estimate.push_image(estimate.image + convert_to_rgb(correction))

    def _fit_transients(
        self, stage_input: StageInput, fusion: Fusion, residual: FloatArray
    ) -> FloatArray:
        """Return the local least-squares fit of `fusion.transients` to `residual`.

        This template can have any shape, such as a line. The fit is 0 where it is insignificant.
        """
        template = convert_to_opponent(fusion.transients)
        window_area = 4 * math.pi * WINDOW_BLUR_COUNT  # In pixels, for a window whose peak is 1
        noise_power = _compute_noise_power(fusion.spectrum, 1)
        weights = window_area / (stage_input.mean_variance[:, None] * noise_power)

        def correlate_template(image: FloatArray) -> FloatArray:
            """Return the windowed inner product of `image` and the template, over all channels."""
            products = (downsample(image * template) * weights).sum(axis=1, keepdims=True)
            return _blur_repeatedly(products, WINDOW_BLUR_COUNT)

        energy = correlate_template(template) + 1e-6
        scores = correlate_template(convert_to_opponent(fusion.residual)).clip(0) / np.sqrt(energy)
        amplitudes = (correlate_template(residual) / energy).clip(0, MAX_AMPLITUDE)
        amplitudes *= _apply_threshold(scores, self.threshold)
        return np.asarray(template * upsample(amplitudes, template.shape))

    def _fit_blobs(
        self, stage_input: StageInput, fusion: Fusion, residual: FloatArray
    ) -> FloatArray:
        """Return the low frequencies of `residual` where a Gaussian template detects a blob."""
        fusion_residual = downsample(convert_to_opponent(fusion.residual))
        block_residual = downsample(residual)
        correction = np.zeros_like(block_residual)
        for blur_count in BLUR_COUNTS:
            scores = _compute_blob_scores(stage_input, fusion_residual, fusion.spectrum, blur_count)
            # False detections then have the same density at each scale.
            threshold = math.sqrt(self.threshold**2 + 2 * math.log(BLUR_COUNTS[0] / blur_count))
            mask = _blur_repeatedly(_apply_threshold(scores, threshold), blur_count)
            mask = np.minimum(MASK_DILATION_GAIN * mask, 1)
            correction += mask * blur_binomial(block_residual - correction)
        return upsample(correction, residual.shape)


def estimate_residual_spectrum(stage_input: StageInput, residual: FloatArray) -> FloatArray:
    """Return `stage_input.spectrum`, with its stripe bands raised to those of `residual`.

    Row or column offsets that the model lacks would otherwise be detected as transient lines. The
    other bands are not measured, because dense transients would raise them.
    """
    height, width = (size - size % BLOCK_SIZE for size in residual.shape[2:])
    blocks = view_as_blocks(convert_to_opponent(residual[..., :height, :width]))
    variance = stage_input.mean_variance[:, None, : height // 2, : width // 2]
    block_variances = view_as_blocks(variance.repeat(2, axis=2).repeat(2, axis=3)).mean(axis=(4, 5))
    powers = average_bands(compute_dct(blocks) ** 2) / block_variances[..., None]
    # The median ignores transients. For a mean of k squared normal values it is about
    # (1 - 2 / 9k)³ times the expectation (Wilson and Hilferty, 1931).
    median_ratios = (1 - 2 / (9 * BAND_FRACTIONS * (BLOCK_SIZE**2 - 1))) ** 3
    measured = np.sqrt(np.median(powers, axis=(0, 2, 3)) / median_ratios)
    spectrum = stage_input.spectrum.copy()
    spectrum[:, N_RINGS:] = np.maximum(spectrum, measured)[:, N_RINGS:]
    return spectrum


def _compute_blob_scores(
    stage_input: StageInput, block_residual: FloatArray, spectrum: FloatArray, blur_count: int
) -> FloatArray:
    """Return the absolute z-score of a Gaussian template in `block_residual`, for each 2×2 block.

    It is the larger of the scores of the plane, and of any `POOLED_PLANE_COUNT` adjacent planes
    that include it.
    """
    # The sum of the squared weights of `downsample` and of the blurs
    filter_power = (math.comb(4 * blur_count, 2 * blur_count) / 16**blur_count) ** 2 / 4
    variance = _blur_repeatedly(stage_input.mean_variance[:, None], blur_count // 2)
    variance = variance * (filter_power * _compute_noise_power(spectrum, blur_count))
    responses = _blur_repeatedly(block_residual, blur_count) / np.sqrt(variance)
    pooled = _stack_adjacent_planes(responses).sum(axis=0) / math.sqrt(POOLED_PLANE_COUNT)
    single_scores, pooled_scores = map(
        _standardize_responses, (responses, pooled), RESIDUAL_VARIANCE_FRACTIONS, strict=True
    )
    return np.asarray(np.maximum(single_scores, _stack_adjacent_planes(pooled_scores).max(axis=0)))


def _stack_adjacent_planes(stack: FloatArray) -> FloatArray:
    """Return the `POOLED_PLANE_COUNT` planes around each plane along a new first axis, or zeros."""
    padded = np.pad(stack, [(POOLED_PLANE_COUNT // 2,) * 2, (0, 0), (0, 0), (0, 0)])
    return np.array([padded[start : start + len(stack)] for start in range(POOLED_PLANE_COUNT)])


def _standardize_responses(responses: FloatArray, min_variance: float) -> FloatArray:
    """Return `abs(responses)` divided by a robust standard deviation of each channel.

    Where the noise model is right, `min_variance` is their variance.
    """
    magnitudes = np.abs(responses)
    medians = np.median(magnitudes[..., ::4, ::4], axis=(0, 2, 3), keepdims=True)
    sigmas = np.maximum(medians / MEDIAN_ABSOLUTE_NORMAL, math.sqrt(min_variance))
    return np.asarray(magnitudes / sigmas)


def _compute_noise_power(spectrum: FloatArray, blur_count: int) -> FloatArray:
    """Return the power of noise with `spectrum` relative to white noise, shape (n_channels, 1, 1).

    Both are filtered by `blur_count` binomial blurs at half resolution.
    """
    frequencies = np.arange(BLOCK_SIZE, dtype=np.float32) * (math.pi / BLOCK_SIZE)
    transfer = np.exp(-2 * blur_count * frequencies**2)  # Squared, for a variance of 2 per blur
    weights = np.outer(transfer, transfer) / transfer.sum() ** 2
    powers = spectrum[:, BAND_INDICES.clip(0)] ** 2 * weights
    return np.asarray(powers.sum(axis=(1, 2), keepdims=True))


def _apply_threshold(scores: FloatArray, threshold: float) -> FloatArray:
    """Return a smooth step of the non-negative `scores`, from 0 through 1/2 at `threshold` to 1."""
    odds = (scores / threshold).clip(0.1, 10) ** THRESHOLD_EXPONENT  # Within the range of float32
    return np.asarray(odds / (1 + odds))


def _blur_repeatedly(image: FloatArray, blur_count: int) -> FloatArray:
    """Return `image` after `blur_count` applications of `blur_binomial`."""
    for _ in range(blur_count):
        image = blur_binomial(image)
    return image
