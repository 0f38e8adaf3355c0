"""Random images and NumPy patch extraction for the tests of the stages."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ksvd_denoise.patches.block_matching import MatchingGeometry

GEOMETRIES = [
    MatchingGeometry(5, 16, 4, 16),
    MatchingGeometry(8, 32, 5, 32),
    MatchingGeometry(11, 48, 7, 32),
    MatchingGeometry(4, 32, 6, 16, patch_depth=2, plane_radius=1),
]


def create_random_image(n_channels, seed=0):
    """Return white noise of shape (n_channels, 45, 53)."""
    return np.random.default_rng(seed).standard_normal((n_channels, 45, 53), np.float32)


def create_random_stack(n_channels, geometry, seed=0):
    """Return one random plane, or several if `geometry` searches other planes."""
    n_planes = 1 + 3 * geometry.plane_radius
    return np.array([create_random_image(n_channels, seed + 9 * z) for z in range(n_planes)])


def extract_all_patches(stack, patch_shape):
    """Return the patch at every corner as float64, shape (planes, rows, columns, patch_length)."""
    window_shape = patch_shape[0], stack.shape[1], *patch_shape[1:]
    windows = sliding_window_view(stack, window_shape)[:, 0]
    return windows.reshape(*windows.shape[:3], -1).astype(float)
