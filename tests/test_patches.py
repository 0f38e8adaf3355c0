"""Patch extraction and averaging, compared with NumPy slices."""

import numpy as np
import pytest

from ksvd_denoise.patches.extraction import (
    average_patch_estimates,
    extract_padded_patches,
    remove_means,
    scatter_patches,
)
from ksvd_denoise.patches.grid import split_patch_grid

pytestmark = [
    pytest.mark.parametrize(
        "patch_shape", [(1, 2, 2), (2, 3, 7), (1, 4, 4), (2, 8, 8), (1, 16, 5), (1, 16, 16)]
    ),
    pytest.mark.parametrize("stack_shape", [(2, 1, 16, 16), (3, 3, 71, 23), (2, 1, 70, 130)]),
]


def get_patch_slices(corners, patch_shape):
    depth, height, width = patch_shape
    return [np.s_[z : z + depth, :, y : y + height, x : x + width] for z, y, x in corners]


def create_random_stack(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_patches_are_slices_padded_with_zeros(stack_shape, patch_shape):
    stack = create_random_stack(stack_shape)
    corners = np.concatenate(split_patch_grid(stack_shape, patch_shape, 1))
    expected = np.array([stack[index].ravel() for index in get_patch_slices(corners, patch_shape)])
    patches = extract_padded_patches(stack, corners, patch_shape)
    assert len(patches) == np.prod(np.subtract((stack_shape[0], *stack_shape[2:]), patch_shape) + 1)
    np.testing.assert_array_equal(patches[:, : expected.shape[1]], expected)
    assert not patches[:, expected.shape[1] :].any()


def test_remove_means_subtracts_the_mean_of_each_channel(stack_shape, patch_shape):
    patch_shape = 1, *patch_shape[1:]
    stack = create_random_stack(stack_shape)
    corners = np.concatenate(split_patch_grid(stack_shape, patch_shape, 3))
    crops = np.array([stack[index] for index in get_patch_slices(corners, patch_shape)])
    expected = (crops - crops.mean(axis=(3, 4), keepdims=True)).reshape(len(crops), -1)
    patches = extract_padded_patches(stack, corners, patch_shape)
    remove_means(patches, stack_shape[1], patch_shape)
    np.testing.assert_allclose(patches[:, : expected.shape[1]], expected, atol=1e-5)
    assert not patches[:, expected.shape[1] :].any()


def test_grids_cover_every_pixel_without_duplicate_patches(stack_shape, patch_shape):
    for stride, offset in (2, (0, 0)), (5, (4, -7)), (40, (3, 39)):
        corners = np.concatenate(split_patch_grid(stack_shape, patch_shape, stride, offset))
        is_covered = np.zeros(stack_shape, bool)
        for index in get_patch_slices(corners, patch_shape):
            assert is_covered[index][:, 0].shape == patch_shape
            is_covered[index] = True
        assert is_covered.all()
        assert len(np.unique(corners, axis=0)) == len(corners)


def test_average_is_the_weighted_mean_of_the_patches(stack_shape, patch_shape):
    stack = create_random_stack(stack_shape)
    chunks = split_patch_grid(stack_shape, patch_shape, 3)

    def compute_weights(corners):
        return (1 + corners @ [2, 3, 5] % 7).astype(np.float32)

    def scatter_chunk(corners, accumulator):
        estimates = extract_padded_patches(stack, corners, patch_shape)
        estimates += compute_weights(corners)[:, None]
        scatter_patches(estimates, compute_weights(corners), corners, patch_shape, accumulator)

    sums, weight_sums = np.zeros(stack_shape), np.zeros(stack_shape)
    corners = np.concatenate(chunks)
    slices = get_patch_slices(corners, patch_shape)
    for index, weight in zip(slices, compute_weights(corners), strict=True):
        sums[index] += weight * (stack[index] + weight)
        weight_sums[index] += weight
    result = average_patch_estimates(scatter_chunk, chunks, stack_shape, patch_shape)
    np.testing.assert_allclose(result, sums / weight_sums, atol=1e-4)
