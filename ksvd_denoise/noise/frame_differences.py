"""Limit a noise model by the differences between planes, which static structure does not enter."""

from dataclasses import replace

import numpy as np

from ksvd_denoise.arrays.colour import RGB_TO_OPPONENT
from ksvd_denoise.arrays.filters import downsample
from ksvd_denoise.arrays.types import Float64Array, FloatArray, IntArray
from ksvd_denoise.noise.bands import BAND_FRACTIONS, BLOCK_SIZE, average_bands, compute_dct
from ksvd_denoise.noise.clipping import tabulate_clipping
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.noise.variance import interpolate_variance, resample_grid

# A model is kept unless the differences allow less than this fraction of its sigma. The
# estimator's error on real noise is about as large.
MIN_CONSISTENT_RATIO = 0.85
# The median of the mean of k squared standard normal values (Wilson and Hilferty), for each band
_MEDIAN_POWERS = (1 - 2 / (9 * BAND_FRACTIONS * (BLOCK_SIZE**2 - 1))) ** 3


def limit_by_frame_differences(
    model: NoiseModel, blocks: FloatArray, centres: tuple[Float64Array, Float64Array]
) -> NoiseModel:
    """Return `model`, with no band stronger than the differences between planes allow.

    A difference holds the noise of both planes plus any motion, so it bounds the noise from above.
    `model` has a positive sigma, and describes one channel or one colour image. `blocks` has shape
    (n_channels, n_planes, n_rows, n_columns, BLOCK_SIZE, BLOCK_SIZE), and `centres` are the blocks'
    y and x from 0 to 1.
    """
    if blocks.shape[1] < 2:
        return model
    variances = _predict_variances(model, blocks.mean(axis=(-2, -1)), centres)
    partners = _find_most_similar_planes(blocks / model.sigma)
    differences = (blocks - blocks[:, partners]) / model.sigma
    pair_variances = variances + variances[partners]
    # A block that is repeated exactly, or has missing values, gives no bound on the noise.
    is_usable = (abs(differences).sum(axis=(0, -2, -1)) > 0) & (pair_variances > 0)
    if not is_usable.any():
        return model
    differences = differences[:, is_usable] / np.sqrt(pair_variances[is_usable, None, None])
    if model.is_colour:
        differences = np.einsum("oc,c...->o...", RGB_TO_OPPONENT, differences)
    powers = np.median(average_bands(compute_dct(differences) ** 2), axis=1) / _MEDIAN_POWERS

    spectrum = np.minimum(model.spectrum, np.sqrt(powers))
    ratio = float(
        np.sqrt(np.sum(spectrum**2 @ BAND_FRACTIONS) / np.sum(model.spectrum**2 @ BAND_FRACTIONS))
    )
    if not 0 < ratio < MIN_CONSISTENT_RATIO:
        return model
    return replace(model.scale_noise(ratio), spectrum=spectrum / ratio, has_static_texture=True)


def _find_most_similar_planes(blocks: FloatArray) -> IntArray:
    """Return for each plane the index of the most similar other plane that is no exact copy.

    Only means of 4×4 pixels are compared, so that the choice does not bias the finer noise.
    """
    means = (
        np.nan_to_num(downsample(downsample(blocks))).swapaxes(0, 1).reshape(blocks.shape[1], -1)
    )
    distances = np.array([np.abs(means - plane).sum(axis=1) for plane in means])
    return np.asarray(np.where(distances > 0, distances, np.inf).argmin(axis=1))


def _predict_variances(
    model: NoiseModel, levels: FloatArray, centres: tuple[Float64Array, Float64Array]
) -> Float64Array:
    """Return the variance of each block over `model.sigma`², averaged over the channels."""
    variances = []
    for channel, channel_levels in enumerate(levels):
        table = tabulate_clipping(model, channel)
        variance = interpolate_variance(
            channel_levels, table.means, (table.sigmas / model.sigma) ** 2
        )
        variances.append(variance * resample_grid(model.field[channel], *centres) ** 2)
    return np.asarray(np.mean(variances, axis=0))
