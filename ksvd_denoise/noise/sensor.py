"""Estimate the noise of a Bayer mosaic, whose variance is a linear function of intensity.

In the pixels of a single colour, fine detail is aliased and resembles noise. In patches of the
whole mosaic the colours share their detail, so the weakest principal components are mostly noise.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
lazy from scipy.optimize import nnls

from ksvd_denoise.noise.model import NoiseModel

_PATCH_SIZE = 6
_N_NOISE_COMPONENTS = 12  # The weakest principal components, which measure the noise
_N_COLOUR_COMPONENTS = 3  # The strongest, which encode the colour of a patch and not its detail
_MAX_PATCHES = 200_000
_MIN_PATCHES_PER_BIN = 300
_MAX_BINS = 12
_FLAT_FRACTION = 0.25  # The variance of a bin is measured in this fraction of its patches.
_MAX_VARIANCE_RATIO = 1.25  # A bin this far above the fitted line has no flat patches.


def estimate_sensor_noise(mosaic: NDArray[np.float32]) -> NoiseModel:
    """Return a model with four channels, one per position in the 2×2 Bayer block of `mosaic`.

    NaN values are ignored.
    """
    slope, intercept = _fit_line(*_measure_variance_by_level(mosaic))
    n_rows, n_columns = (length // 2 for length in mosaic.shape)
    blocks = mosaic[: 2 * n_rows, : 2 * n_columns].reshape(n_rows, 2, n_columns, 2).swapaxes(1, 2)
    channel_means = np.nanmean(blocks, axis=(0, 1), dtype=float).ravel().clip(0)
    model = NoiseModel.from_sigma(np.array([[0, max(np.nanmax(mosaic), 1)]] * 4, float), 0)
    if slope:
        model = replace(model, gain=np.full(4, slope), black_level=np.full(4, -intercept / slope))
    return replace(
        model,
        sigmas=np.sqrt(slope * model.levels + intercept),
        channel_sigmas=np.sqrt(slope * channel_means + intercept),
    )


def fit_variance_line(model: NoiseModel) -> tuple[float, float]:
    """Return the slope and intercept of the variance of `model` against intensity."""
    return _fit_line(model.levels.ravel(), model.sigmas.ravel() ** 2)


def _measure_variance_by_level(mosaic: NDArray[np.float32]) -> NDArray[Any]:
    """Return the mean intensity and the noise variance of each intensity bin, (2, n_bins)."""
    if min(mosaic.shape) < _PATCH_SIZE:
        return np.empty((2, 0))
    # An even stride gives every patch the same Bayer phase.
    stride = 2 * int(np.ceil(np.sqrt(mosaic.size / _MAX_PATCHES) / 2))
    windows = sliding_window_view(mosaic, (_PATCH_SIZE, _PATCH_SIZE))
    patches = windows[::stride, ::stride].reshape(-1, _PATCH_SIZE**2)
    # Saturated pixels have no noise. The comparison also drops patches with NaN.
    patches = patches[patches.max(axis=1) < np.nanmax(mosaic)]
    n_bins = min(_MAX_BINS, len(patches) // _MIN_PATCHES_PER_BIN)
    if not n_bins:
        return np.empty((2, 0))
    bins = np.array_split(patches[patches.mean(axis=1).argsort(kind="stable")], n_bins)
    return np.transpose([_measure_flat_patches(bin_patches.astype(float)) for bin_patches in bins])


def _measure_flat_patches(patches: NDArray[np.float64]) -> tuple[float, float]:
    """Return the mean intensity and noise variance of the flattest `patches`, one per row."""
    # Measuring on the patches that the components were fitted to would underestimate the variance.
    training_patches, test_patches = patches[::2], patches[1::2]
    components = np.linalg.eigh(np.cov(training_patches, rowvar=False)).eigenvectors
    noise_components = components[:, :_N_NOISE_COMPONENTS]
    detail_components = components[:, _N_NOISE_COMPONENTS:-_N_COLOUR_COMPONENTS]
    energies = np.square((test_patches - test_patches.mean(axis=0)) @ detail_components).sum(1)
    flat_patches = test_patches[energies <= np.quantile(energies, _FLAT_FRACTION)]
    level = flat_patches.mean(axis=0) @ np.mean(noise_components**2, axis=1)
    return float(level), float((flat_patches @ noise_components).var(0).mean())


def _fit_line(levels: NDArray[Any], variances: NDArray[Any]) -> tuple[float, float]:
    """Return the non-negative slope and intercept that minimize the squared relative error.

    Points far above the line are rejected iteratively. Return (0, 0) if no variance is positive.
    """
    is_noisy = variances > 0
    design_matrix = np.column_stack([levels.clip(0), np.ones_like(levels)])[is_noisy]
    design_matrix /= variances[is_noisy, None]
    while len(design_matrix):
        coefficients = nnls(design_matrix, np.ones(len(design_matrix)))[0]
        is_inlier = design_matrix @ coefficients * _MAX_VARIANCE_RATIO > 1
        if is_inlier.all():
            return float(coefficients[0]), float(coefficients[1])
        design_matrix = design_matrix[is_inlier]
    return 0, 0
