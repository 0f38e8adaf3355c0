"""Blurring, resampling and interpolation of missing values."""

import numpy as np
from scipy.ndimage import convolve
from stage_helpers import create_random_image

from ksvd_denoise.arrays.filters import blur_binomial, downsample, interpolate_missing, upsample


def test_blur_is_binomial():
    image, kernel = create_random_image(2), np.outer([1, 2, 1], [1, 2, 1])[None] / 16
    expected = convolve(image, kernel, mode="mirror")
    np.testing.assert_allclose(blur_binomial(image), expected, atol=1e-5)


def test_downsampling_and_upsampling_do_not_shift_a_ramp():
    ramp = np.add.outer(np.arange(21.0), 3 * np.arange(30.0))[None]
    result = upsample(downsample(ramp), ramp.shape)
    np.testing.assert_allclose(result[:, 2:-2, 2:-2], ramp[:, 2:-2, 2:-2])


def test_interpolation_preserves_valid_values_and_their_range():
    image = 10 + create_random_image(1)
    missing_mask = create_random_image(1, seed=1) < 2
    result = interpolate_missing(np.where(missing_mask, np.nan, image), missing_mask)
    valid_values = image[~missing_mask]
    np.testing.assert_array_equal(result[~missing_mask], valid_values)
    assert valid_values.min() - 1e-4 <= result.min() and result.max() <= valid_values.max() + 1e-4
