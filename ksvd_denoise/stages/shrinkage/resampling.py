"""Resampling of a network's images and hidden states between its scales.

An image here is a contiguous float32 array with a *border*: one pixel of edge padding on the last
two axes, as the steps need. A state has the shape (n_planes, n_rows, n_columns, state_size).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.fixed_point import load_activations, store_activations
from ksvd_denoise.kernels.jit import kernel
from ksvd_denoise.kernels.simd import LANE_COUNT


def add_border(image: FloatArray, out: FloatArray | None = None) -> FloatArray:
    """Return a float32 copy of `image` with a border, in `out` if that is given."""
    if out is None:
        out = np.empty((*image.shape[:-2], image.shape[-2] + 2, image.shape[-1] + 2), np.float32)
    out[..., 1:-1, 1:-1] = image
    return fill_border(out)


def fill_border(image: FloatArray) -> FloatArray:
    """Set the border of `image` from its interior, in place, and return `image`."""
    image[..., 0], image[..., -1] = image[..., 1], image[..., -2]
    image[..., 0, :], image[..., -1, :] = image[..., 1, :], image[..., -2, :]
    return image


def downsample_image(fine: FloatArray) -> FloatArray:
    """Return the mean of each 2×2 pixels of `fine`, whose height and width are even."""
    *leading_shape, height, width = fine.shape
    coarse = np.empty((*leading_shape, height // 2 + 1, width // 2 + 1), np.float32)
    _average_blocks(_flatten_planes(fine), _flatten_planes(coarse))
    return fill_border(coarse)


def upsample_image(coarse: FloatArray) -> FloatArray:
    """Return `coarse` enlarged twofold by bilinear interpolation."""
    *leading_shape, height, width = coarse.shape
    fine = np.empty((*leading_shape, 2 * height - 2, 2 * width - 2), np.float32)
    _interpolate_blocks(_flatten_planes(coarse), _flatten_planes(fine))
    return fine


def _flatten_planes(image: FloatArray) -> FloatArray:
    """Return a view of `image` with all but the last two axes merged."""
    return image.reshape(-1, *image.shape[-2:], copy=False)


@kernel
def _average_blocks(fine: FloatArray, coarse: FloatArray) -> None:
    """Set the interior of `coarse` to the 2×2 means of the interior of `fine`."""
    for plane in range(len(coarse)):
        for row in range(1, coarse.shape[1] - 1):
            upper, lower = fine[plane, 2 * row - 1], fine[plane, 2 * row]
            means = coarse[plane, row]
            for x in range(len(means) - 2):
                left, right = np.uint64(2 * x + 1), np.uint64(2 * x + 2)
                total = (upper[left] + lower[left]) + (upper[right] + lower[right])
                means[np.uint64(x + 1)] = np.float32(0.25) * total


@kernel
def _interpolate_blocks(coarse: FloatArray, fine: FloatArray) -> None:
    """Set each 2×2 pixels of `fine` from the four pixels of `coarse` that surround them."""
    near_weight, far_weight = np.float32(0.75), np.float32(0.25)
    for plane in range(len(fine)):
        for row in range(fine.shape[1]):
            near, far = coarse[plane, (row + 1) // 2], coarse[plane, row // 2 + 1 - row % 2]
            pixels = fine[plane, row]
            for x in range(len(near) - 1):
                column, next_column = np.uint64(x), np.uint64(x + 1)
                left = near_weight * near[column] + far_weight * far[column]
                right = near_weight * near[next_column] + far_weight * far[next_column]
                pixels[np.uint64(2 * x)] = near_weight * left + far_weight * right
                pixels[np.uint64(2 * x + 1)] = far_weight * left + near_weight * right


def pool_state(fine: NDArray[Any]) -> NDArray[Any]:
    """Return the mean of each 2×2 vectors of the state `fine`."""
    n_planes, n_rows, n_columns, state_size = fine.shape
    coarse = np.empty((n_planes, n_rows // 2, n_columns // 2, state_size), fine.dtype)
    _transfer_state(fine, coarse, True)
    return coarse


def merge_states(fine: NDArray[Any], coarse: NDArray[Any]) -> NDArray[Any]:
    """Add each vector of `coarse` to its 2×2 vectors of `fine` in place, and return `fine`."""
    _transfer_state(fine, coarse, False)
    return fine


@kernel
def _transfer_state(fine: NDArray[Any], coarse: NDArray[Any], is_pooling: bool) -> None:
    """Set `coarse` to the 2×2 means of `fine` if `is_pooling`; otherwise add `coarse` to `fine`."""
    for plane in range(len(coarse)):
        for row in range(coarse.shape[1]):
            upper, lower = fine[plane, 2 * row], fine[plane, 2 * row + 1]
            for column in range(coarse.shape[2]):
                for offset in range(0, coarse.shape[3], LANE_COUNT):
                    index = plane, row, column, offset
                    left, right = (2 * column, offset), (2 * column + 1, offset)
                    upper_left = load_activations(upper, left)
                    upper_right = load_activations(upper, right)
                    lower_left = load_activations(lower, left)
                    lower_right = load_activations(lower, right)
                    if is_pooling:
                        total = (upper_left + upper_right) + (lower_left + lower_right)
                        store_activations(coarse, index, 0.25 * total)
                    else:
                        addend = load_activations(coarse, index)
                        store_activations(upper, left, upper_left + addend)
                        store_activations(upper, right, upper_right + addend)
                        store_activations(lower, left, lower_left + addend)
                        store_activations(lower, right, lower_right + addend)
