"""`extract_patches` and `average_patches`: the R operator and its inverse, for callers' arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ksvd_denoise.arrays.axes import validate_image, view_as_volume
from ksvd_denoise.arrays.colour import convert_to_opponent, convert_to_rgb
from ksvd_denoise.arrays.dtypes import promote_to_float
from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.errors import InputError
from ksvd_denoise.patches.extraction import (
    PatchAccumulator,
    average_patch_estimates,
    extract_padded_patches,
    scatter_patches,
)
from ksvd_denoise.patches.grid import split_patch_grid
from ksvd_denoise.validation import check_integer, describe_value


def extract_patches(
    image: ArrayLike, patch_size: int, *, stride: int = 1, channel_axis: int | None = None
) -> FloatArray:
    """Return the overlapping square patches of an image as rows, laid out as `Dictionary.atoms`.

    Parameters
    ----------
    image : array_like
        An image or a stack, with axes as in `denoise`. Masked values become NaN.
    patch_size : int
        The height and width of a patch.
    stride : int, default 1
        The distance between patches, from 1 to `patch_size`. The last row and column of patches
        always touch the border, so every pixel is covered.
    channel_axis : int, optional
        The axis of the channels. Three channels are taken as RGB, and are converted to the
        orthonormal opponent channels of colour atoms. Any other number is left unconverted.

    Returns
    -------
    patches : (n_patches, n_channels * patch_size**2) ndarray
        Patches are ordered by plane, row and column, and their values by channel, row and column.
        The dtype is float32 if that represents the dtype of `image` exactly, and else float64.

    Raises
    ------
    InputError
        If an argument is out of range, or the image is smaller than a patch.

    Examples
    --------
    >>> extract_patches([[1, 2, 3], [4, 5, 6]], 2)
    array([[1., 2., 4., 5.],
           [2., 3., 5., 6.]])
    """
    volume = view_as_volume(_convert_to_float(validate_image(image, channel_axis)), channel_axis)
    stack = volume.reshape(-1, *volume.shape[2:])
    corners = np.concatenate(_split_checked_grid(stack.shape, patch_size, stride))
    if stack.shape[1] == 3:
        stack = convert_to_opponent(stack)
    patch_shape = 1, int(patch_size), int(patch_size)
    patches = extract_padded_patches(stack, corners, patch_shape, stack.dtype)
    return np.ascontiguousarray(patches[:, : stack.shape[1] * math.prod(patch_shape)])


def average_patches(
    patches: ArrayLike,
    image_shape: Sequence[int],
    *,
    stride: int = 1,
    channel_axis: int | None = None,
) -> FloatArray:
    """Return the image in which each pixel is the mean of the patches that cover it.

    This is the inverse of `extract_patches`.

    Parameters
    ----------
    patches : (n_patches, length) array_like
        Patches in the order and layout of `extract_patches`. `length` determines the patch size.
    image_shape : sequence of int
        The shape of the image that the patches were extracted from.
    stride : int, default 1
        The stride that was passed to `extract_patches`.
    channel_axis : int, optional
        The channel axis that was passed to `extract_patches`. Three channels are returned as RGB.

    Returns
    -------
    image : ndarray of shape `image_shape`
        float32 if that represents the dtype of `patches` exactly, and else float64.

    Raises
    ------
    InputError
        If the shape of `patches` does not match the other arguments.

    Examples
    --------
    >>> average_patches([[0, 0, 0, 0], [2, 2, 2, 2]], (2, 3))
    array([[0., 1., 2.],
           [0., 1., 2.]])
    """
    matrix = np.asanyarray(patches)
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
        raise InputError(
            f"patches must be a real 2-D array, got dtype {matrix.dtype} and shape {matrix.shape}"
        )
    matrix = _convert_to_float(matrix)
    if np.ndim(image_shape) != 1:
        raise InputError(f"image_shape must be a sequence, got {describe_value(image_shape)}")
    for size in image_shape:
        check_integer("each size in image_shape", size)
    image = validate_image(np.empty(image_shape, matrix.dtype), channel_axis)
    volume = view_as_volume(image, channel_axis)
    stack_shape = math.prod(volume.shape[:2]), *volume.shape[2:]
    n_channels, length = stack_shape[1], matrix.shape[1]
    patch_size = math.isqrt(length // n_channels)
    if n_channels * patch_size**2 != length:
        raise InputError(
            f"patches must have {n_channels} × patch_size² columns, got shape {matrix.shape}"
        )
    chunks = _split_checked_grid(stack_shape, patch_size, stride)
    offsets = np.cumsum([0, *map(len, chunks)])
    if offsets[-1] != len(matrix):
        raise InputError(
            f"patches must have {offsets[-1]} rows for image_shape={image.shape} and"
            f" stride={stride}, got {len(matrix)}"
        )
    offsets_by_corner = {tuple(chunk[0]): offsets[index] for index, chunk in enumerate(chunks)}
    patch_shape = 1, patch_size, patch_size

    def scatter_chunk(corners: IntArray, accumulator: PatchAccumulator) -> None:
        """Add the rows of `matrix` that belong to `corners` to `accumulator`."""
        rows = matrix[offsets_by_corner[tuple(corners[0])] :][: len(corners)]
        weights = np.ones(len(rows), rows.dtype)
        scatter_patches(np.array(rows, order="C"), weights, corners, patch_shape, accumulator)

    stack = average_patch_estimates(scatter_chunk, chunks, stack_shape, patch_shape, matrix.dtype)
    volume[:] = (convert_to_rgb(stack) if n_channels == 3 else stack).reshape(volume.shape)
    return image


def _convert_to_float(array: NDArray[Any]) -> FloatArray:
    """Return `array` as float32 or float64, with NaN for its masked values."""
    dtype = np.float32 if promote_to_float(array.dtype) == np.float32 else np.float64
    return np.asarray(np.ma.filled(array.astype(dtype, copy=False), np.nan))


def _split_checked_grid(stack_shape: Sequence[int], patch_size: int, stride: int) -> list[IntArray]:
    """Return `split_patch_grid` for square patches, or raise `InputError` if they do not fit."""
    check_integer("patch_size", patch_size)
    check_integer("stride", stride, maximum=patch_size)
    height, width = stack_shape[2:]
    if patch_size > min(height, width):
        raise InputError(f"patch_size={patch_size} exceeds the {width}×{height} image")
    return split_patch_grid(stack_shape, (1, int(patch_size), int(patch_size)), int(stride))
