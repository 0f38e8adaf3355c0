"""Regular and random sets of patch coordinates.

A patch is identified by its corner: its (first plane, top row, left column) in a stack of shape
(n_planes, n_channels, height, width).
"""

from collections.abc import Sequence

import numpy as np

from ksvd_denoise.arrays.types import IntArray, Shape2D, Shape3D

# The size of a chunk, which is one parallel task. It is fixed, so that floating-point sums do not
# depend on the number of threads.
CHUNK_HEIGHT = 32
CHUNK_PIXELS = 8192


def split_patch_grid(
    stack_shape: Sequence[int], patch_shape: Shape3D, stride: int, offset: Shape2D = (0, 0)
) -> list[IntArray]:
    """Return the corners of a patch grid that covers a stack, split into chunks.

    Parameters
    ----------
    stack_shape : sequence of int
        (n_planes, n_channels, height, width).
    patch_shape : tuple of int
        (depth, height, width).
    stride : int
        Distance between patches along rows and columns, limited to the patch's size. The stride
        between planes is 1.
    offset : tuple of int
        (row, column) that the grid passes through.

    Returns
    -------
    list of arrays of shape (n_patches, 3)
        Each chunk covers some rows of one plane, or several small planes.
    """
    n_planes, _, height, width = stack_shape
    planes = _compute_start_indices(n_planes, patch_shape[0], 1)
    rows = _compute_start_indices(height, patch_shape[1], stride, offset[0])
    columns = _compute_start_indices(width, patch_shape[2], stride, offset[1])
    planes_per_chunk = max(1, CHUNK_PIXELS // (height * width))
    n_row_chunks = min(len(rows), -(-height // CHUNK_HEIGHT), -(-height * width // CHUNK_PIXELS))
    return [
        _build_grid(planes[first_plane : first_plane + planes_per_chunk], row_chunk, columns)
        for first_plane in range(0, len(planes), planes_per_chunk)
        for row_chunk in np.array_split(rows, n_row_chunks)
    ]


def _compute_start_indices(length: int, patch_size: int, stride: int, offset: int = 0) -> IntArray:
    """Return where patches start along one axis: every `stride` pixels, and at both borders."""
    last_start = length - patch_size
    stride = min(stride, patch_size)
    return np.array(sorted({0, *range(offset % stride, last_start, stride), last_start}), np.int32)


def _build_grid(planes: IntArray, rows: IntArray, columns: IntArray) -> IntArray:
    """Return the Cartesian product of the indices, shape (n_patches, 3)."""
    corners = np.empty((len(planes), len(rows), len(columns), 3), np.int32)
    corners[..., 0] = planes[:, None, None]
    corners[..., 1] = rows[:, None]
    corners[..., 2] = columns
    return corners.reshape(-1, 3)


def sample_corners(
    stack_shape: Sequence[int], patch_shape: Shape2D, max_count: int, rng: np.random.Generator
) -> IntArray:
    """Return up to `max_count` distinct random corners of 2-D patches, shape (n_patches, 3)."""
    n_planes, _, height, width = stack_shape
    n_rows = max(0, height - patch_shape[0] + 1)
    n_columns = max(0, width - patch_shape[1] + 1)
    n_candidates = n_planes * n_rows * n_columns
    if not n_candidates:
        return np.empty((0, 3), np.int32)
    flat_indices = np.sort(rng.choice(n_candidates, min(max_count, n_candidates), replace=False))
    coordinates = np.unravel_index(flat_indices, (n_planes, n_rows, n_columns))
    return np.stack(coordinates, axis=1).astype(np.int32)
