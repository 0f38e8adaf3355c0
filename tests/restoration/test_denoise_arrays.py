"""The dtypes, shapes, value ranges and missing values that `denoise` accepts or rejects."""

import numpy as np
import pytest
from restoration_helpers import add_noise, compute_psnr, compute_psnr_gain, load_photo

from ksvd_denoise import Denoiser, InputError, denoise, estimate_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
parametrize_sigma = pytest.mark.parametrize("sigma", [None, 20])
CLEAN, CLEAN_COLOUR = load_photo(), load_photo(colour=True)
NOISY, NOISY_COLOUR = add_noise(CLEAN), add_noise(CLEAN_COLOUR)


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", "<u2", ">u2", ">i2", "u4", ">i4", "u8", "i8", "f2", ">f4", ">f8", "g"]
)
def test_result_is_independent_of_dtype(dtype):
    values = (NOISY / 3 + 25).clip(0, 127).round()
    result = denoise(values.astype(dtype))
    assert result.dtype == np.dtype(dtype)
    np.testing.assert_allclose(result.astype(float), denoise(values), atol=0.501)


@pytest.mark.parametrize("is_sigma_given", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("u2", 8, 1000),
        ("u2", 1, 60_000),
        ("i2", 100, -15_000),
        ("u4", 1, 4e9),
        ("i8", 1e15, 0),
        ("f4", 1e-30, 0),
        ("f4", 1e35, 0),
        ("f8", 1e-250, 0),
        ("f8", 1e250, 0),
        ("f8", 1e-3, 1e6),
    ],
)
def test_result_is_equivariant_to_scale_and_offset(dtype, scale, offset, is_sigma_given):
    image = (NOISY * scale + offset).astype(dtype)
    result = denoise(image, 20 * scale if is_sigma_given else None)
    expected = denoise(NOISY, 20 if is_sigma_given else None)
    assert compute_psnr((result.astype(float) - offset) / scale, expected) > 45


@pytest.mark.parametrize("preset", ["fast", "standard", "best", "classic"])
@pytest.mark.parametrize("subject", ["edges", "photograph"])
def test_low_noise_on_high_contrast_causes_no_artifacts(preset, subject):
    rows, columns = np.indices((64, 64))
    clean = 2000 + (60_000.0 * (rows > 0.7 * columns + 9) if subject == "edges" else 240 * CLEAN)
    noisy = add_noise(clean, 2).round().astype(np.uint16)
    result = denoise(noisy, 2, preset=preset)
    min_gain = 2 if subject == "edges" and preset != "classic" else -1.5
    assert compute_psnr_gain(result, noisy, clean) > min_gain
    assert abs(result - clean).max() < 25


@pytest.mark.parametrize("axis", [0, 1, -2, -3, np.int64(0)])
def test_channel_axis_can_be_any_axis(axis):
    result = denoise(np.moveaxis(NOISY_COLOUR, 2, axis), channel_axis=axis)
    expected = denoise(NOISY_COLOUR, channel_axis=2)
    np.testing.assert_array_equal(np.moveaxis(result, axis, 2), expected)


@parametrize_sigma
@pytest.mark.parametrize("channel_count", [1, 2, 4, 5])
def test_channel_counts_other_than_three_are_denoised_separately(channel_count, sigma):
    noisy = np.array(
        [add_noise(np.rot90(CLEAN, index), seed=index) for index in range(channel_count)]
    )
    for result, channel in zip(denoise(noisy, sigma, channel_axis=0), noisy, strict=True):
        assert compute_psnr(result, denoise(channel, sigma)) > 45


@parametrize_sigma
def test_grey_stored_as_rgb_stays_grey(sigma):
    result = denoise(np.dstack([NOISY] * 3), sigma, channel_axis=2)
    assert not np.ptp(result, axis=2).any()
    assert compute_psnr(result[..., 0], denoise(NOISY, sigma)) > 45


@parametrize_sigma
@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_empty_channel_is_preserved_and_the_others_are_denoised(sigma, fill_value):
    noisy = NOISY_COLOUR.copy()
    noisy[..., 2] = fill_value
    result = denoise(noisy, sigma, channel_axis=2)
    np.testing.assert_array_equal(result[..., 2], noisy[..., 2])
    assert compute_psnr_gain(result[..., :2], noisy[..., :2], CLEAN_COLOUR[..., :2]) > 4


@parametrize_sigma
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -3.4e38])
def test_nodata_values_are_preserved_and_do_not_propagate(sigma, value):
    noisy, nodata_mask = NOISY.copy(), np.zeros(NOISY.shape, bool)
    nodata_mask[0, 0] = nodata_mask[40, 9] = nodata_mask[20:30, 30:45] = True
    noisy[nodata_mask] = value
    result = denoise(noisy, sigma)
    np.testing.assert_array_equal(result[nodata_mask], noisy[nodata_mask])
    assert compute_psnr_gain(result[~nodata_mask], noisy[~nodata_mask], CLEAN[~nodata_mask]) > 5


def test_masked_values_do_not_affect_the_result():
    mask = np.zeros(CLEAN_COLOUR.shape, bool)
    mask[10:30, 20:28] = mask[50, 50, 1] = True
    images = [
        np.ma.array(np.where(mask, value, NOISY_COLOUR).astype("i2"), mask=mask)
        for value in (0, 999)
    ]
    first, second = (denoise(image, channel_axis=2) for image in images)
    np.testing.assert_array_equal(second.mask, mask)
    np.testing.assert_array_equal(first.compressed(), second.compressed())
    assert (second.data[mask] == 999).all()
    assert compute_psnr_gain(first.compressed(), NOISY_COLOUR[~mask], CLEAN_COLOUR[~mask]) > 5


@parametrize_sigma
@pytest.mark.parametrize("value", [0, 0.1, np.nan, np.inf])
def test_constant_images_are_unchanged(sigma, value):
    image = np.full((40, 33, 3), value)
    np.testing.assert_array_equal(denoise(image, sigma, channel_axis=2, preset="best"), image)


@pytest.mark.parametrize("preset", ["standard", "best", "classic"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (2, 3), (8, 8), (70, 8), (31, 33)])
@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_small_images_keep_their_shape_and_are_not_degraded(preset, shape, channel_shape):
    noisy = add_noise(np.full(shape + channel_shape, 100.0), 10)
    for sigma in None, 10:
        result = denoise(noisy, sigma, channel_axis=2 if channel_shape else None, preset=preset)
        assert result.shape == noisy.shape
        assert compute_psnr(result, 100) >= compute_psnr(noisy, 100) - 0.1
    if np.prod(shape) >= 64:
        assert compute_psnr_gain(result, noisy, 100) > (3 if min(shape) > 1 else 0.3)


@pytest.mark.parametrize("create_view", [np.asfortranarray, np.flipud, lambda image: image[:, ::2]])
def test_read_only_views_are_accepted_and_not_modified(create_view):
    image = create_view(NOISY_COLOUR.astype(np.float32))
    image.flags.writeable = False
    original = image.copy(order="C")
    result = denoise(image, channel_axis=2)
    np.testing.assert_array_equal(image, original)
    np.testing.assert_array_equal(result, denoise(original, channel_axis=2))
    assert result.flags.writeable


def test_nested_lists_are_accepted():
    np.testing.assert_array_equal(denoise(NOISY.tolist()), denoise(NOISY))


@pytest.mark.parametrize("image", [NOISY, NOISY.astype("i8") + 2**62])
def test_sigma_zero_returns_an_exact_copy(image):
    result = denoise(image, 0)
    np.testing.assert_array_equal(result, image)
    assert not np.shares_memory(result, image)


@pytest.mark.parametrize("options", [{"sigma": 1e-4}, {"sigma": 1e-30}, {"strength": 1e-30}])
def test_negligible_sigma_or_strength_barely_changes_the_image(options):
    np.testing.assert_allclose(denoise(CLEAN, **options), CLEAN, atol=0.1)


@pytest.mark.parametrize("options", [{"sigma": 1e4}, {"sigma": 1e30}, {"strength": 1e30}])
def test_extreme_sigma_or_strength_smooths_within_the_input_range(options):
    result = denoise(NOISY, **options)
    assert result.std() < NOISY.std()
    assert NOISY.min() < result.min() and result.max() < NOISY.max()


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros(9), {}, "axes"),
        (np.zeros((2, 2, 2, 9, 9)), {}, "axes"),
        (np.zeros((2, 9, 9, 4)), {}, "channel_axis"),
        (np.zeros((9, 9, 1)), {}, "channel_axis"),
        (np.arange(300, dtype="u2").reshape(15, 20), {"dtype": "uint8"}, "cannot represent"),
        (np.zeros((0, 9)), {}, "empty"),
        (np.zeros((9, 9), bool), {}, "bool"),
        (np.zeros((9, 9), complex), {}, "complex"),
        (np.zeros((99, 9, 3)), {"channel_axis": 0}, "channels"),
        ("noisy.png", {}, "integers or floats"),
        (CLEAN_COLOUR, {}, "channel_axis"),
        (CLEAN_COLOUR, {"channel_axis": 3}, "channel_axis"),
        (CLEAN_COLOUR, {"channel_axis": 2.0}, "channel_axis"),
        (CLEAN, {"channel_axis": 0}, "channel_axis"),
        *((CLEAN, {"sigma": value}, "sigma") for value in (-1, np.nan, np.inf, "5", [1, 2])),
        (CLEAN, {"strength": -1}, "strength"),
        (CLEAN, {"preset": "slow"}, "preset"),
        (CLEAN, {"mode": "adapt"}, "mode"),
        (CLEAN, {"dictionary": "mine.npz"}, "dictionary"),
        (CLEAN, {"dictionary": np.eye(64)}, "dictionary"),
        (CLEAN, {"noise": 5.0}, "noise"),
        (CLEAN, {"neighbours": -1}, "neighbours"),
        (CLEAN, {"channels": "cmyk"}, "channels"),
        (CLEAN, {"hot_pixels": True}, "hot_pixels"),
        (CLEAN, {"keep_grain": 1.5}, "keep_grain"),
        (CLEAN, {"colour_strength": -1}, "colour_strength"),
        (CLEAN, {"nodata": "none"}, "nodata"),
        (CLEAN, {"dtype": bool}, "dtype"),
        (CLEAN * 100, {"dtype": "uint8"}, "cannot represent"),
        (CLEAN, {"crop": (60, 0, 8, 8)}, "not within"),
        (CLEAN, {"crop": (0, 0, 8)}, "four integers"),
    ],
)
def test_invalid_arguments_raise_a_one_line_error(image, options, message):
    with pytest.raises(InputError, match=message) as error:
        denoise(image, **options)
    assert "\n" not in str(error.value)


def test_incompatible_noise_model_is_rejected():
    model = estimate_noise(NOISY)
    with pytest.raises(InputError, match="not both"):
        denoise(NOISY, 5, noise=model)
    with pytest.raises(InputError, match="channel"):
        denoise(CLEAN_COLOUR, channel_axis=2, noise=model)


@pytest.mark.parametrize(("images", "message"), [([], "images is empty"), (NOISY, "list")])
def test_fit_requires_a_sequence_of_images(images, message):
    with pytest.raises(InputError, match=message):
        Denoiser.fit(images)
