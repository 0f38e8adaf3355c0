"""The R operator, which extracts patches from a stack, and its adjoint, which adds them back.

Stacks here are contiguous float arrays of shape (n_planes, n_channels, height, width), and
`patch_shape` is (depth, height, width). A patch is flattened to one row of a matrix, in the order
plane, channel, row, column. The kernels check no bounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ksvd_denoise.arrays.types import FloatArray, IntArray, Shape3D
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.kernels.simd import HALF_LANE_COUNT, load_partial, round_up_to_lanes, store
from ksvd_denoise.parallel import map_parallel


class PatchAccumulator(NamedTuple):
    """Weighted sums over the region of a stack that one chunk of patches covers.

    Attributes
    ----------
    sums : array of shape (depth, n_channels + 1, n_rows, width + HALF_LANE_COUNT)
        The last channel holds the sum of the weights. The extra columns are padding for vector
        stores.
    first_plane, first_row : int
        Offset of the region in the stack.
    ones : array of shape (HALF_LANE_COUNT,)
        In the dtype of `sums`. A partial load of it selects the lanes that a patch covers.
    """

    sums: FloatArray
    first_plane: int
    first_row: int
    ones: FloatArray


@subroutine
def _copy_patch(
    image: FloatArray, corner: Shape3D, patch_shape: Shape3D, patches: FloatArray, patch_index: int
) -> None:
    """Copy the patch at `corner` to `patches[patch_index]`."""
    depth, height, width = patch_shape
    first_plane, top, left = corner
    # A partial load is zero-filled. The zeros go to padding or to the start of a later row, which
    # is written afterwards, because the columns are copied from right to left.
    for x in range((width - 1) // HALF_LANE_COUNT * HALF_LANE_COUNT, -1, -HALF_LANE_COUNT):
        offset = x
        for plane in range(first_plane, first_plane + depth):
            for channel in range(image.shape[1]):
                for row in range(top, top + height):
                    pixels = load_partial(image, (plane, channel, row, left + x), width - x)
                    store(patches, (patch_index, offset), pixels)
                    offset += width


@subroutine
def _add_patch(
    patches: FloatArray,
    patch_index: int,
    weight: float,
    corner: Shape3D,
    patch_shape: Shape3D,
    sums: FloatArray,
    n_channels: int,
) -> None:
    """Add `weight * patches[patch_index]` to the first `n_channels` of `sums` at `corner`."""
    depth, height, width = patch_shape
    first_plane, top, left = corner
    for x in range(0, width, HALF_LANE_COUNT):
        offset = x
        for plane in range(first_plane, first_plane + depth):
            for channel in range(n_channels):
                for row in range(top, top + height):
                    index = (plane, channel, row, left + x)
                    pixels = load_partial(patches, (patch_index, offset), width - x)
                    store(sums, index, load_partial(sums, index, HALF_LANE_COUNT) + weight * pixels)
                    offset += width


@kernel
def gather_patches(
    image: FloatArray, corners: IntArray, patch_shape: Shape3D, patches: FloatArray
) -> None:
    """Copy the patch at each of `corners` to a row of `patches`, from `allocate_patches`."""
    for patch_index in range(len(corners)):
        corner = corners[patch_index, 0], corners[patch_index, 1], corners[patch_index, 2]
        _copy_patch(image, corner, patch_shape, patches, patch_index)


@kernel
def scatter_patches(
    patches: FloatArray,
    weights: FloatArray,
    corners: IntArray,
    patch_shape: Shape3D,
    accumulator: PatchAccumulator,
) -> None:
    """Add each row of `patches` times its weight, and the weight itself, to `accumulator`."""
    sums, plane_offset, row_offset, ones = accumulator
    depth, height, width = patch_shape
    n_channels = sums.shape[1] - 1
    for patch_index in range(len(corners)):
        first_plane = corners[patch_index, 0] - plane_offset
        top = corners[patch_index, 1] - row_offset
        left: Any = np.intp(corners[patch_index, 2])
        corner = first_plane, top, left
        _add_patch(
            patches, patch_index, weights[patch_index], corner, patch_shape, sums, n_channels
        )
        for x in range(0, width, HALF_LANE_COUNT):
            weight = weights[patch_index] * load_partial(ones, 0, width - x)
            for plane in range(first_plane, first_plane + depth):
                for row in range(top, top + height):
                    index = (plane, n_channels, row, left + x)
                    store(sums, index, load_partial(sums, index, HALF_LANE_COUNT) + weight)


def allocate_patches(
    n_patches: int, n_channels: int, patch_shape: Shape3D, dtype: DTypeLike = np.float32
) -> FloatArray:
    """Return a zeroed buffer for `gather_patches`, shape (n_patches, padded_length)."""
    padded_length = round_up_to_lanes(n_channels * math.prod(patch_shape))
    # The last vector store may write past the last row, so one more is allocated.
    return allocate_aligned((n_patches + 1, padded_length), dtype)[:n_patches]


def extract_padded_patches(
    image: FloatArray, corners: IntArray, patch_shape: Shape3D, dtype: DTypeLike = np.float32
) -> FloatArray:
    """Return the patches at `corners` as rows, zero-padded to a multiple of `LANE_COUNT`."""
    patches = allocate_patches(len(corners), image.shape[1], patch_shape, dtype)
    gather_patches(np.ascontiguousarray(image, dtype), corners, patch_shape, patches)
    return patches


def remove_means(patches: FloatArray, n_channels: int, patch_shape: Shape3D) -> None:
    """Subtract the mean of each channel of each patch, in place. The depth must be 1."""
    n_pixels = math.prod(patch_shape)
    pixels = patches[:, : n_channels * n_pixels].reshape(len(patches), n_channels, n_pixels)
    pixels -= np.einsum("pck->pc", pixels)[..., None] / n_pixels


def average_patch_estimates(
    scatter_chunk: Callable[[IntArray, PatchAccumulator], None],
    chunks: Sequence[IntArray],
    stack_shape: tuple[int, ...],
    patch_shape: Shape3D,
    dtype: DTypeLike = np.float32,
) -> FloatArray:
    """Return the weighted mean of overlapping patch estimates, with chunks run in parallel.

    Parameters
    ----------
    scatter_chunk : callable
        `scatter_chunk(corners, accumulator)` estimates the patches at `corners` and passes them to
        `scatter_patches`.
    chunks : sequence of arrays of shape (..., 3)
        Corners of the patches. Together they must cover every pixel.
    stack_shape : tuple of int
        Shape of the result, (n_planes, n_channels, height, width).
    patch_shape : tuple of int
        (depth, height, width).
    dtype : dtype
        Of the patches and the result: float32 or float64.
    """
    n_planes, n_channels, height, width = stack_shape

    def accumulate_chunk(corners: IntArray) -> PatchAccumulator:
        """Return the sums over the planes and rows that the patches at `corners` cover."""
        planes, rows = corners[..., 0], corners[..., 1]
        first_plane, first_row = int(planes.min()), int(rows.min())
        depth = int(planes.max()) + patch_shape[0] - first_plane
        n_rows = int(rows.max()) + patch_shape[1] - first_row
        sums = allocate_aligned((depth, n_channels + 1, n_rows, width + HALF_LANE_COUNT), dtype)
        accumulator = PatchAccumulator(
            sums, first_plane, first_row, np.ones(HALF_LANE_COUNT, dtype)
        )
        scatter_chunk(corners, accumulator)
        return accumulator

    total = np.zeros((n_planes, n_channels + 1, height, width), dtype)
    for sums, plane, row, _ in map_parallel(accumulate_chunk, chunks):
        total[plane : plane + len(sums), :, row : row + sums.shape[2]] += sums[..., :width]
    return total[:, :-1] / total[:, -1:]
