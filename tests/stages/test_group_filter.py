"""The compiled group filter, compared with its formula in NumPy."""

import numpy as np
import pytest
from stage_helpers import GEOMETRIES, create_random_stack, extract_all_patches

from ksvd_denoise.patches.block_matching import match_patches
from ksvd_denoise.stages.group_filter import filter_groups


def compute_ridges(groups):
    """Return a ridge for each group that depends on the column of its reference."""
    return 0.7 + groups[..., 0, 2] / 50


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(("n_channels", "ridge_slope"), [(1, 0), (2, 0), (3, 0.5)])
def test_group_filter_is_ridge_regression(geometry, n_channels, ridge_slope):
    noisy, guide = (create_random_stack(n_channels, geometry, seed) for seed in (0, 1))
    chunks = match_patches(guide, geometry)
    group_size, patch_shape = geometry.group_size, geometry.patch_shape
    depth, height, width = patch_shape
    noisy_patches = extract_all_patches(noisy, patch_shape)
    guide_patches = extract_all_patches(guide, patch_shape)

    sums, weight_sums = np.zeros(noisy.shape), np.zeros(noisy.shape)
    for group in np.concatenate(chunks):
        y, g = noisy_patches[*group.T], guide_patches[*group.T]
        g -= g.mean(axis=0)
        ridge = group_size * (compute_ridges(group) + ridge_slope * np.mean(g**2))
        filter_matrix = g @ g.T @ np.linalg.inv(g @ g.T + ridge * np.eye(group_size))
        estimates = filter_matrix @ (y - y.mean(axis=0)) + y.mean(axis=0)
        weights = 1 / ((filter_matrix + 1 / group_size) ** 2).sum(axis=1)
        for (plane, top, left), estimate, weight in zip(group, estimates, weights, strict=True):
            index = np.s_[plane : plane + depth, :, top : top + height, left : left + width]
            sums[index] += weight * estimate.reshape(depth, -1, height, width)
            weight_sums[index] += weight

    result = filter_groups(
        noisy, guide, compute_ridges, chunks, patch_shape, ridge_slope=ridge_slope
    )
    np.testing.assert_allclose(result, sums / weight_sums, atol=1e-3)
