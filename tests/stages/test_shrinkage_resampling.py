"""Resampling between a network's scales, compared with SciPy and NumPy."""

import numpy as np
import pytest
from scipy.ndimage import zoom

from ksvd_denoise.stages.shrinkage import resampling


def pad_edges(image):
    return np.pad(image, ((0, 0), (0, 0), (1, 1), (1, 1)), "edge")


@pytest.mark.parametrize("size", [(2, 2), (6, 38)])
def test_images_are_averaged_and_interpolated_with_their_borders(size):
    image = np.random.default_rng(0).standard_normal((2, 3, *size), np.float32)
    means = image.reshape(2, 3, size[0] // 2, 2, -1, 2).mean(axis=(3, 5))
    enlarged = zoom(image, (1, 1, 2, 2), order=1, mode="nearest", grid_mode=True)
    padded = resampling.add_border(image)
    np.testing.assert_allclose(resampling.downsample_image(padded), pad_edges(means), atol=1e-6)
    np.testing.assert_allclose(resampling.upsample_image(padded), pad_edges(enlarged), atol=1e-6)


def test_integer_states_are_pooled_and_merged_with_saturation():
    fine = np.random.default_rng(0).integers(0, 2**15, (2, 4, 6, 48), np.int16)
    coarse = resampling.pool_state(fine)
    np.testing.assert_array_equal(coarse, fine.reshape(2, 2, 2, 3, 2, 48).mean(axis=(2, 4)).round())
    expected = (fine + coarse.astype(int).repeat(2, axis=1).repeat(2, axis=2)).clip(max=2**15 - 1)
    np.testing.assert_array_equal(resampling.merge_states(fine, coarse), expected)
