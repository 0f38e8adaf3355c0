"""The network that predicts the noise of an image from the features of its blocks.

In each of three rounds of message passing, every block receives attention-weighted means over all
blocks, over the blocks of similar intensity, and over its spatial neighbours. Attention favours
the blocks that most resemble pure noise. `tools/fit_noise.py` trains the weights on simulated
noise.
"""

from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.noise.bands import BAND_FRACTIONS, N_BANDS
from ksvd_denoise.noise.features import N_KNOTS
from ksvd_denoise.noise.layers import (
    Layers,
    apply_linear,
    apply_mlp,
    compute_attention_weights,
    concatenate_features,
)

STATE_SIZE = 56
MESSAGE_SIZE = 16
NEIGHBOURHOOD_SIGMAS = 2.5, 0.8, 1.5  # Of the spatial Gaussian window in each round, in blocks


class NoiseLogits(NamedTuple):
    """The log odds of each binary property that the network classifies."""

    has_noise: Any
    is_white: Any
    is_signal_independent: Any
    is_spatially_uniform: Any
    is_photon_noise: Any
    is_clipped_below: Any
    is_clipped_above: Any
    has_equal_channel_sigmas: Any
    is_rgb: Any  # As opposed to three unrelated channels


class NoisePrediction(NamedTuple):
    """The output of `predict_noise`. Every array has a leading batch axis, omitted below."""

    log_sigmas: Any  # (n_channels, N_KNOTS): at each knot, relative to `BlockFeatures.scale`
    log_field: Any  # (n_rows, n_columns): the factor on sigma in each block
    log_spectrum: Any  # (n_channels, N_BANDS): the RMS in each band, relative to white noise
    logits: Any  # (n_logits,): in the order of `NoiseLogits`


def predict_noise(
    xp: Any,
    layers: Layers,
    features: Any,
    band_log_sigmas: Any,
    fine_log_sigmas: Any,
    knot_weights: Any,
    valid_mask: Any,
) -> NoisePrediction:
    """Run the network on the arrays of `BlockFeatures`, each with a leading batch axis."""
    n_images, n_channels, n_rows, n_columns, n_estimates = fine_log_sigmas.shape
    n_blocks = n_rows * n_columns
    mean_knot_weights = knot_weights.sum(1) / n_channels

    def pool_globally(values: Any) -> Any:
        """Return the mean of `values` over all blocks."""
        return values.sum((1, 2))[:, None, None] / n_blocks

    def pool_by_intensity(values: Any) -> Any:
        """Return, for each block, a weighted sum of `values` over blocks of similar intensity."""
        knot_sums = mean_knot_weights.swapaxes(1, 2) @ values.reshape(n_images, n_blocks, -1)
        return (mean_knot_weights @ knot_sums).reshape(values.shape) * N_KNOTS / n_blocks

    def pool_spatially(values: Any, sigma: float) -> Any:
        """Return `values` blurred over the grid of blocks."""
        for _ in range(2):
            blur_matrix = xp.asarray(_create_blur_matrix(values.shape[2], sigma))
            values = (blur_matrix @ values).swapaxes(1, 2)
        return values

    def apply_attention(scores: Any, values: Any) -> Any:
        """Return the weighted `values`, with the weights appended as the last feature."""
        weights = compute_attention_weights(xp, scores) * valid_mask
        return concatenate_features(xp, weights * values, weights)

    def normalize_sums(sums: Any) -> Any:
        """Convert pooled output of `apply_attention` to weighted means and the log weight."""
        total_weight = sums[..., -1:] + 1e-4
        return concatenate_features(xp, sums[..., :-1] / total_weight, xp.log(total_weight) / 3)

    state = apply_linear(layers, "embedding", features, STATE_SIZE).clip(0)
    for index, sigma in enumerate(NEIGHBOURHOOD_SIGMAS):
        inputs = concatenate_features(xp, state, band_log_sigmas)
        # Two attention scores, then the message
        outputs = apply_linear(layers, f"message_{index}", inputs, 2 + MESSAGE_SIZE)
        global_messages = apply_attention(outputs[..., 0:1], outputs[..., 2:])
        local_messages = apply_attention(outputs[..., 1:2], outputs[..., 2:])
        inputs = concatenate_features(
            xp,
            state,
            normalize_sums(pool_globally(global_messages)),
            normalize_sums(pool_by_intensity(global_messages)),
            normalize_sums(pool_spatially(local_messages, sigma)),
        )
        state = state + apply_mlp(layers, f"aggregate_{index}", inputs, STATE_SIZE, STATE_SIZE) / 2

    readout = apply_mlp(layers, "readout", state, STATE_SIZE, 4 + n_estimates + MESSAGE_SIZE)
    sigma_scores, state_scores, knot_scores = (readout[..., i : i + 1] for i in range(3))
    log_field, knot_messages = readout[..., 3] / 2, readout[..., 4 + n_estimates :]

    # Where the scene fills the middle frequencies, a block relies on the other estimates instead,
    # and then contributes a flat spectrum.
    weights = compute_attention_weights(xp, readout[..., 4 : 4 + n_estimates])
    weights = weights / weights.sum(-1)[..., None]
    fine_log_sigmas = (fine_log_sigmas * weights[:, None]).sum(-1)[..., None]
    white_log_sigmas = fine_log_sigmas.sum(1) / n_channels
    band_log_sigmas = white_log_sigmas + weights[..., :1] * (band_log_sigmas - white_log_sigmas)

    # The band sigmas of all channels, then the fine sigma of each channel
    block_logs = concatenate_features(
        xp, band_log_sigmas, *(fine_log_sigmas[:, channel] for channel in range(n_channels))
    )
    pooled_logs = normalize_sums(pool_globally(apply_attention(sigma_scores, block_logs)))[:, 0, 0]
    pooled_state = normalize_sums(pool_globally(apply_attention(state_scores, state)))[:, 0, 0]
    inputs = concatenate_features(xp, pooled_logs, pooled_state)
    summary = apply_linear(layers, "summary", inputs, 2 * STATE_SIZE).clip(0)

    n_band_logs = n_channels * N_BANDS
    corrections = apply_linear(layers, "corrections", summary, n_band_logs + n_channels) / 4
    corrected_logs = pooled_logs[:, :-1] + corrections
    log_spectrum = corrected_logs[:, :n_band_logs].reshape(n_images, n_channels, N_BANDS)
    band_fractions = xp.asarray(BAND_FRACTIONS.astype(np.float32))
    total_power = (xp.exp(2 * log_spectrum) * band_fractions).sum((1, 2))
    log_spectrum = log_spectrum - xp.log(total_power / n_channels)[:, None, None] / 2

    # Each knot's sigma is predicted as an offset from the fine sigma of its channel.
    context = apply_linear(layers, "context", summary, MESSAGE_SIZE)[:, None]
    log_sigmas = []
    for channel in range(n_channels):
        index = n_band_logs + channel
        baseline = corrected_logs[:, index, None]
        deviations = fine_log_sigmas[:, channel] - pooled_logs[:, index, None, None, None]
        messages = apply_attention(knot_scores, concatenate_features(xp, deviations, knot_messages))
        messages = messages.reshape(n_images, n_blocks, -1)
        knot_sums = knot_weights[:, channel].swapaxes(1, 2) @ messages * N_KNOTS / n_blocks
        knot_means = normalize_sums(knot_sums)
        smoothed_means = xp.asarray(_create_blur_matrix(N_KNOTS, 1.2)) @ knot_means
        one_hot_knots = xp.eye(N_KNOTS, dtype=knot_means.dtype)
        inputs = concatenate_features(xp, knot_means, smoothed_means, context, one_hot_knots)
        log_sigmas.append(baseline + apply_mlp(layers, "curve", inputs, STATE_SIZE, 1)[..., 0] / 2)

    logits = 2 * apply_linear(layers, "logits", summary, len(NoiseLogits._fields))
    return NoisePrediction(xp.stack(log_sigmas, 1), log_field, log_spectrum, logits)


def _create_blur_matrix(size: int, sigma: float) -> Any:
    """Return the (size, size) matrix of a 1-D Gaussian blur, with rows that sum to 1."""
    distances = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    weights = np.exp(-np.minimum(distances**2 / 2, 30))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
