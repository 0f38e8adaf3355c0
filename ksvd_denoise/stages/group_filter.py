"""Collaborative filtering: replace each patch by a weighted sum of the patches in its group.

With the group's patches as the rows of G in a guide image and of Y in the noisy one, both minus
their mean row, the estimate is W Y plus the mean row of Y, where

    W = G Gᵀ (G Gᵀ + λ I)⁻¹ = I − λ (G Gᵀ + λ I)⁻¹.

This is the ridge regression of Herbreteau and Kervrann (2022). It shrinks each singular value s of
the group by s² / (s² + λ), and needs one small Cholesky factorization instead of an SVD.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray, Shape3D
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import (
    TILE_ROWS,
    allocate_aligned,
    invert_cholesky_factor,
    multiply_matrices,
    set_product_rows,
    set_tile,
    transpose_tile,
)
from ksvd_denoise.kernels.simd import LANE_COUNT, broadcast, load, round_up_to_lanes, store
from ksvd_denoise.patches.extraction import (
    PatchAccumulator,
    allocate_patches,
    average_patch_estimates,
    gather_patches,
    scatter_patches,
)

# Below this fraction of the trace of G Gᵀ, λ would be lost in float32 rounding. The lower bound
# applies only to the matrix that is inverted, so such a group keeps some noise but loses no detail.
MIN_RELATIVE_RIDGE = 2e-6


class _Scratch(NamedTuple):
    """Buffers for filtering one group, since kernels cannot allocate."""

    patches: FloatArray  # G, and later Y
    transposed: FloatArray  # Gᵀ
    mean: FloatArray  # The mean row of `patches`
    cholesky_buffer: FloatArray  # For `invert_cholesky_factor`
    filter_matrix: FloatArray  # W
    estimates: FloatArray  # The filtered patches
    patch_weights: FloatArray  # The weight of each estimate in the average


def filter_groups(
    noisy: FloatArray,
    guide: FloatArray,
    compute_ridges: Callable[[IntArray], FloatArray],
    group_chunks: Sequence[IntArray],
    patch_shape: Shape3D,
    *,
    ridge_slope: float = 0.0,
) -> FloatArray:
    """Filter each group of patches, and return the weighted average of the overlapping results.

    For each group, λ = group_size * (ridge + ridge_slope * variance of its guide patches).

    Parameters
    ----------
    noisy : array of shape (n_planes, n_channels, height, width)
        The image to filter.
    guide : array shaped like `noisy`
        The image that W is computed from.
    compute_ridges : callable
        Maps one of `group_chunks` to the ridge of each group, shape (n_groups,).
    group_chunks : sequence of arrays of shape (n_groups, group_size, 3)
        The result of `match_patches`.
    patch_shape : tuple of int
        (depth, height, width).
    ridge_slope : float
        Increase of the ridge per unit of variance among the guide patches.
    """
    noisy, guide = (np.ascontiguousarray(image, np.float32) for image in (noisy, guide))
    patch_length = noisy.shape[1] * math.prod(patch_shape)
    group_size, padded_length = group_chunks[0].shape[1], round_up_to_lanes(patch_length)
    ridge_per_trace = np.float32(ridge_slope / patch_length)

    def scatter_chunk(groups: IntArray, accumulator: PatchAccumulator) -> None:
        """Filter `groups` and add their patches to `accumulator`."""
        scratch = _Scratch(
            patches=allocate_patches(group_size, noisy.shape[1], patch_shape),
            transposed=allocate_aligned((padded_length, group_size)),
            mean=allocate_aligned((padded_length,)),
            cholesky_buffer=allocate_aligned((group_size, 2 * group_size)),
            filter_matrix=allocate_aligned((group_size, group_size)),
            estimates=allocate_aligned((group_size, padded_length)),
            patch_weights=allocate_aligned((group_size,)),
        )
        base_ridges = (group_size * compute_ridges(groups)).astype(np.float32)
        _filter_chunk(
            noisy, guide, base_ridges, ridge_per_trace, groups, patch_shape, scratch, accumulator
        )

    return average_patch_estimates(scatter_chunk, group_chunks, noisy.shape, patch_shape)


@kernel
def _filter_chunk(
    noisy: FloatArray,
    guide: FloatArray,
    base_ridges: FloatArray,
    ridge_per_trace: np.float32,
    groups: IntArray,
    patch_shape: Shape3D,
    scratch: _Scratch,
    accumulator: PatchAccumulator,
) -> None:
    """Filter each of `groups`, and add its weighted patches to `accumulator`."""
    patches, _, mean, _, filter_matrix, estimates, patch_weights = scratch
    group_size = groups.shape[1]
    for group in range(len(groups)):
        corners = groups[group]
        gather_patches(guide, corners, patch_shape, patches)
        _remove_mean_row(patches, mean)
        _compute_filter_matrix(scratch, base_ridges[group], ridge_per_trace)
        gather_patches(noisy, corners, patch_shape, patches)
        _remove_mean_row(patches, mean)
        multiply_matrices(filter_matrix, patches, estimates, group_size, group_size)
        for row in range(group_size):
            for column in range(0, len(mean), LANE_COUNT):
                store(estimates, (row, column), load(estimates, (row, column)) + load(mean, column))
        scatter_patches(estimates, patch_weights, corners, patch_shape, accumulator)


@subroutine
def _remove_mean_row(patches: FloatArray, mean: FloatArray) -> None:
    """Write the mean row of `patches` to `mean`, and subtract it from each row."""
    for column in range(0, len(mean), LANE_COUNT):
        column_means = broadcast(mean, 0)
        for row in range(len(patches)):
            column_means += load(patches, (row, column))
        column_means /= len(patches)
        store(mean, column, column_means)
        for row in range(len(patches)):
            store(patches, (row, column), load(patches, (row, column)) - column_means)


@subroutine
def _compute_filter_matrix(
    scratch: _Scratch, base_ridge: np.float32, ridge_per_trace: np.float32
) -> None:
    """Compute `scratch.filter_matrix` and `scratch.patch_weights` from G in `scratch.patches`."""
    patches, transposed, _, gram, filter_matrix, _, patch_weights = scratch
    group_size, length = patches.shape

    # The upper triangle of G Gᵀ + λ I
    for row in range(0, group_size, LANE_COUNT):
        for column in range(0, length, LANE_COUNT):
            transpose_tile(patches, transposed, row, column)
    for row in range(0, group_size, TILE_ROWS):
        columns = row - row % LANE_COUNT, group_size
        set_product_rows(patches, transposed, gram, row, columns, (0, length))
    trace = np.float32(0)
    for row in range(group_size):
        trace += gram[row, row]
    ridge = base_ridge + ridge_per_trace * trace
    for row in range(group_size):
        gram[row, row] += max(ridge, np.float32(MIN_RELATIVE_RIDGE) * trace)

    # W = -λ (Fᵀ F − I / λ), where F is the inverse of the Cholesky factor
    invert_cholesky_factor(gram, group_size)
    factor = gram[:, group_size:]
    for row in range(0, group_size, TILE_ROWS):
        for column in range(0, group_size, LANE_COUNT):
            inner_range = max(row, column), group_size  # F is zero above its diagonal.
            set_tile(factor.T, factor, filter_matrix, (row, column), inner_range)
    for row in range(group_size):
        filter_matrix[row, row] -= np.float32(1) / ridge
    for column in range(0, group_size, LANE_COUNT):
        # W is symmetric, so a column's sum of squares is the noise gain of that row's estimate.
        # The mean row adds 1 / group_size.
        noise_gain = broadcast(filter_matrix, 1 / group_size)
        for row in range(group_size):
            weights = load(filter_matrix, (row, column)) * -ridge
            store(filter_matrix, (row, column), weights)
            noise_gain += weights * weights
        store(patch_weights, column, 1 / noise_gain)
