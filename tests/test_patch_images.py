"""The public `extract_patches` and `average_patches`, compared with NumPy windows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ksvd_denoise import InputError, average_patches, extract_patches, load_dictionary, sparse_code


def create_image(shape, dtype=np.float64):
    return np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "expected_dtype"), [("u1", "f4"), ("f4", "f4"), (">f8", "f8")])
def test_patches_are_the_sliding_windows(dtype, expected_dtype):
    image = create_image((2, 90, 130), dtype)[:, ::-1]
    patches = extract_patches(image, 5)
    assert patches.dtype == expected_dtype
    expected = sliding_window_view(image, (5, 5), axis=(1, 2)).reshape(-1, 25)
    np.testing.assert_array_equal(patches, expected)


def test_strided_grid_ends_at_the_border():
    patches = extract_patches(np.arange(40).reshape(4, 10), 4, stride=4)
    assert patches[:, 0].tolist() == [0, 4, 6]


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [((100, 97), None), ((9, 12, 11), None), ((40, 33, 3), -1), ((2, 2, 3, 20, 9), 1)],
)
@pytest.mark.parametrize("stride", [1, 3, 7])
def test_averaging_inverts_extraction(shape, channel_axis, stride):
    image, options = create_image(shape), {"stride": stride, "channel_axis": channel_axis}
    result = average_patches(extract_patches(image, 7, **options), shape, **options)
    np.testing.assert_allclose(result, image, atol=1e-4)


def test_each_pixel_is_the_mean_of_its_patches():
    patches = create_image((78 * 138, 9))
    sums, counts = np.zeros((2, 80, 140))
    for row, column in np.ndindex(3, 3):
        window = np.s_[row : row + 78, column : column + 138]
        sums[window] += patches[:, 3 * row + column].reshape(78, 138)
        counts[window] += 1
    np.testing.assert_allclose(average_patches(patches, (80, 140)), sums / counts)


def test_rgb_patches_have_the_layout_of_colour_atoms():
    dictionary = load_dictionary("natural", colour=True)
    luma, red_blue, green = dictionary.patches[7] / np.sqrt([3, 2, 6])[:, None, None]
    rgb = np.dstack([luma + red_blue + green, luma - 2 * green, luma - red_blue + green])
    codes = sparse_code(extract_patches(5 * rgb, 6, channel_axis=-1), dictionary, n_nonzero=1)
    np.testing.assert_allclose(codes.toarray()[0], 5 * np.eye(256)[7], atol=1e-5)


def test_masked_values_become_nan():
    image = np.ma.masked_equal([[1, -9999], [3, 4]], -9999)
    np.testing.assert_array_equal(extract_patches(image, 2), [[1, np.nan, 3, 4]])


@pytest.mark.parametrize(
    ("function", "arguments", "options", "expected_message"),
    [
        (extract_patches, (np.ones((5, 9)), 6), {}, "patch_size=6 exceeds the 9×5 image"),
        (extract_patches, (np.ones((9, 9)), 0), {}, "patch_size must be"),
        (extract_patches, (np.ones((9, 9)), 3), {"stride": 4}, "stride must be at most 3"),
        (extract_patches, (np.ones((9, 9, 3)), 3), {}, "channel_axis is required"),
        (average_patches, (np.ones((48, 9)), (9, 9)), {}, "must have 49 rows"),
        (average_patches, (np.ones((49, 8)), (9, 9)), {}, "columns"),
        (average_patches, (np.ones((49, 3, 3)), (9, 9)), {}, "2-D array"),
        (average_patches, (np.ones((49, 9)), (9, -9)), {}, "image_shape"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        function(*arguments, **options)
