"""Evaluate a `NoiseModel` as a map of the noise variance over a stack."""

import numpy as np

from ksvd_denoise.arrays.filters import blur_binomial, compute_local_mean, downsample
from ksvd_denoise.arrays.types import Float64Array, FloatArray
from ksvd_denoise.noise.clipping import tabulate_clipping
from ksvd_denoise.noise.model import NoiseModel

# The factor by which `blur_binomial(downsample(image))` scales the variance of white noise
BLUR_VARIANCE_GAIN = (6 / 16) ** 2 / 4
MIN_VARIANCE = 1e-6  # Keeps divisions by the variance finite.


def compute_variance_map(
    values: FloatArray,
    model: NoiseModel,
    offsets: Float64Array,
    scale: float,
    coordinates: tuple[Float64Array, Float64Array],
) -> FloatArray:
    """Return the noise variance of a pixel in each 2×2 block, in the units of `values`.

    Parameters
    ----------
    values : (n_planes, n_channels, height, width) array
        The normalized pixels, `(image - offsets) / scale`. The result has half this height and
        width.
    model : NoiseModel
        In the units of `image`.
    offsets : (n_channels,) array
    scale : float
    coordinates : pair of arrays
        The y coordinate of each row and the x coordinate of each column of blocks, from 0 to 1
        over the whole image.
    """
    n_planes, n_channels, height, width = values.shape
    variance = np.empty((n_planes, n_channels, height // 2, width // 2), np.float32)
    for channel in range(n_channels):
        table = tabulate_clipping(model, channel)
        table_variances = (table.sigmas / scale) ** 2
        if np.ptp(table_variances):
            levels = (table.means - offsets[channel]) / scale
            intensity = _estimate_intensity(values[:, channel], levels, table_variances)
            variance[:, channel] = interpolate_variance(intensity, levels, table_variances)
        else:
            variance[:, channel] = table_variances[0]
        if (model.field[channel] != 1).any():
            variance[:, channel] *= resample_grid(model.field[channel], *coordinates) ** 2
    return np.maximum(variance, MIN_VARIANCE, out=variance)


def _estimate_intensity(
    planes: FloatArray, levels: Float64Array, variances: Float64Array
) -> FloatArray:
    """Return the noise-free intensity of `planes` at half resolution.

    This is a wide local mean, shifted towards a narrow one where they differ by more than the
    noise, whose variance is `variances` at `levels`.
    """
    narrow_mean = blur_binomial(downsample(planes))
    wide_mean = compute_local_mean(narrow_mean, 2)
    detail = narrow_mean - wide_mean
    threshold = 4 * BLUR_VARIANCE_GAIN * np.interp(wide_mean, levels, variances) + MIN_VARIANCE
    return np.asarray(wide_mean + detail**3 / (detail**2 + threshold))


def interpolate_variance(
    intensity: FloatArray, levels: Float64Array, variances: Float64Array
) -> FloatArray:
    """Return the variance at `intensity`, from the table of `variances` at `levels`.

    Above the last level an increasing variance is extrapolated linearly, as for photon noise.
    """
    slope = max(0, variances[-1] - variances[-2]) / ((levels[-1] - levels[-2]) or 1)
    return np.asarray(
        np.interp(intensity, levels, variances) + slope * (intensity - levels[-1]).clip(0)
    )


def resample_grid(
    grid: Float64Array, y_coordinates: Float64Array, x_coordinates: Float64Array
) -> Float64Array:
    """Interpolate the 2-D `grid` bilinearly at coordinates that run from 0 to 1 between its edges.

    The result has shape (len(y_coordinates), len(x_coordinates)).
    """
    for coordinates in x_coordinates, y_coordinates:
        centres = (np.arange(grid.shape[1]) + 0.5) / grid.shape[1]
        grid = np.array([np.interp(coordinates, centres, row) for row in grid]).T
    return grid
