"""Gaussian noise that is clipped at black or white, which biases its mean and lowers its sigma."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import Float64Array, FloatArray
from ksvd_denoise.noise.model import UNCLIPPED, NoiseModel

# A bound is a clipping limit if at least MIN_CLIPPED_COUNT pixels equal it, and at least
# MIN_CLIPPED_RATIO times the count that the given sigma predicts.
MIN_CLIPPED_COUNT = 8
MIN_CLIPPED_RATIO = 0.7

# A mean over these quantiles approximates an expectation under the standard normal distribution.
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 64) for index in range(64)])
_NORMAL_QUANTILES /= _NORMAL_QUANTILES.std()


class ClippingTable(NamedTuple):
    """The mean and standard deviation after clipping, for increasing true intensity `levels`."""

    levels: Float64Array
    means: Float64Array
    sigmas: Float64Array


def tabulate_clipping(model: NoiseModel, channel: int) -> ClippingTable:
    """Return the effect of the clipping limits of `model` on the noise of `channel`."""
    levels, sigmas, limits = model.levels[channel], model.sigmas[channel], model.limits[channel]
    if not np.isfinite(limits).any():
        return ClippingTable(levels, levels, sigmas)
    uniform_levels = np.linspace(levels[0], levels[-1], 129)
    sigmas = np.interp(uniform_levels, levels, sigmas)
    min_errors, max_errors = (limit - uniform_levels[:, None] for limit in limits)
    errors = (sigmas[:, None] * _NORMAL_QUANTILES).clip(min_errors, max_errors)
    means = np.maximum.accumulate(uniform_levels + errors.mean(axis=1))
    scale = sigmas.max()  # The squares of unscaled errors could overflow.
    return ClippingTable(uniform_levels, means, (errors / scale).std(axis=1) * scale)


def correct_clipping_bias(means: Float64Array, model: NoiseModel, channel: int) -> Float64Array:
    """Return the true intensities whose clipped observations have the expected values `means`."""
    table = tabulate_clipping(model, channel)
    return means + np.interp(means, table.means, table.levels - table.means)


def detect_clipping_limits(
    blocks: FloatArray, value_range: Float64Array, sigma: float
) -> list[float]:
    """Return the lower and upper clipping limits of one channel, infinite if it is not clipped.

    A bound of `value_range` is a limit if about as many pixels of `blocks`, shape (...,
    BLOCK_SIZE, BLOCK_SIZE), equal it as clipped Gaussian noise of `sigma` would produce.
    """
    # Tabulate the mean and the clipped fraction of noise of sigma 1 that is clipped at 0.
    unclipped = np.linspace(-1, 2, 16)[:, None] + _NORMAL_QUANTILES
    table_means = unclipped.clip(0).mean(axis=1)
    table_fractions = (unclipped < 0).mean(axis=1)

    block_means = blocks.mean(axis=(-2, -1))
    limits = list(UNCLIPPED)
    for index, bound in enumerate(value_range):
        distances = abs(block_means - bound) / sigma
        is_near_bound = (distances > 0.1) & (distances < 1.5)
        fractions = np.interp(distances[is_near_bound], table_means, table_fractions)
        expected_count = fractions.sum() * blocks.shape[-1] ** 2
        clipped_count = np.count_nonzero(blocks[is_near_bound] == bound)
        if clipped_count >= max(MIN_CLIPPED_COUNT, MIN_CLIPPED_RATIO * expected_count):
            limits[index] = bound
    return limits
