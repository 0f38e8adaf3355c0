"""Padding, blurring, resampling and interpolation over the last two axes of an array."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import BoolArray, FloatArray, Shape2D


def pad_image(
    image: NDArray[Any],
    row_padding: tuple[int, int],
    column_padding: tuple[int, int],
    mode: Any = "edge",
) -> NDArray[Any]:
    """Return `np.pad` of the last two axes. Each padding is (before, after), in pixels."""
    return np.pad(image, [(0, 0)] * (image.ndim - 2) + [row_padding, column_padding], mode=mode)


def downsample(image: FloatArray) -> FloatArray:
    """Return the mean of each 2×2 block. An odd height or width is edge-padded first.

    White noise stays white, with half the standard deviation.
    """
    if image.shape[-2] % 2 or image.shape[-1] % 2:
        image = pad_image(image, (0, image.shape[-2] % 2), (0, image.shape[-1] % 2))
    row_sums = image[..., ::2, :] + image[..., 1::2, :]
    return (row_sums[..., ::2] + row_sums[..., 1::2]) / 4


def upsample(image: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    """Return `image` enlarged twofold by bilinear interpolation, and cropped to `shape[-2:]`."""
    # Each axis has the weights 3/4 and 1/4; both divisions are applied here.
    padded = pad_image(image / 16, (1, 1), (1, 1))
    *leading_shape, height, width = image.shape
    widened = np.empty((*leading_shape, height + 2, 2 * width), image.dtype)
    nearest = 3 * padded[..., 1:-1]
    np.add(nearest, padded[..., :-2], out=widened[..., ::2])
    np.add(nearest, padded[..., 2:], out=widened[..., 1::2])
    upsampled = np.empty((*leading_shape, 2 * height, 2 * width), image.dtype)
    nearest = 3 * widened[..., 1:-1, :]
    np.add(nearest, widened[..., :-2, :], out=upsampled[..., ::2, :])
    np.add(nearest, widened[..., 2:, :], out=upsampled[..., 1::2, :])
    return upsampled[..., : shape[-2], : shape[-1]]


def blur_binomial(image: FloatArray) -> FloatArray:
    """Return the 3×3 binomial blur of `image`, which removes any pattern of period 2."""
    padded = pad_image(image, (1, 1), (1, 1), "reflect")
    row_sums = 2 * padded[..., 1:-1, :] + padded[..., 2:, :] + padded[..., :-2, :]
    return np.asarray((2 * row_sums[..., 1:-1] + row_sums[..., 2:] + row_sums[..., :-2]) / 16)


def compute_local_mean(image: FloatArray, n_levels: int) -> FloatArray:
    """Return `image` downsampled and then upsampled `n_levels` times.

    This is a smooth mean over a window of about `2**n_levels` pixels along each axis.
    """
    if not n_levels:
        return image
    return upsample(compute_local_mean(downsample(image), n_levels - 1), image.shape)


def compute_aligned_mean(image: FloatArray, n_levels: int, origin: Shape2D) -> FloatArray:
    """Return `compute_local_mean` of a tile at `origin`, on the grid of the whole image."""
    grid_size = 2**n_levels
    height, width = image.shape[2:]
    top, left = origin[0] % grid_size, origin[1] % grid_size
    bottom, right = -(height + top) % grid_size, -(width + left) % grid_size
    if top or left or bottom or right:
        image = pad_image(image, (top, bottom), (left, right), "symmetric")
    return compute_local_mean(image, n_levels)[..., top : top + height, left : left + width]


def reduce_windows(
    operation: np.ufunc, image: NDArray[Any], radius: int, pad_mode: str = "edge"
) -> NDArray[Any]:
    """Return the reduction by `operation` of the square window around each pixel of `image`."""
    height, width = image.shape[-2:]
    padded = pad_image(image, (radius, radius), (radius, radius), pad_mode)
    offsets = range(2 * radius + 1)
    rows = reduce(operation, (padded[..., offset : offset + height, :] for offset in offsets))
    return reduce(operation, (rows[..., offset : offset + width] for offset in offsets))


def interpolate_missing(image: FloatArray, missing_mask: BoolArray) -> FloatArray:
    """Return `image` with the values in `missing_mask` set to means of the nearest valid values.

    This is the pull-push algorithm of Gortler et al. (1996).
    """
    if not missing_mask.any():
        return image
    return _run_pull_push(np.where(missing_mask, 0, image), (~missing_mask).astype(image.dtype))


def _run_pull_push(weighted_sums: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `weighted_sums / weights`, taken from a coarser level where `weights` is below 1."""
    means = weighted_sums / np.maximum(weights, 1e-30)
    if weights.shape[-2:] == (1, 1) or weights.min() >= 1:
        return means
    coarse_means = _run_pull_push(4 * downsample(weighted_sums), 4 * downsample(weights))
    return np.where(weights >= 1, means, upsample(coarse_means, weights.shape))
