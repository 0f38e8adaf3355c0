"""Filling missing pixels with `inpaint`."""

import numpy as np
import pytest
from restoration_helpers import (
    add_noise,
    assert_progress_completes,
    build_dct_dictionary,
    compute_psnr,
    compute_psnr_gain,
    create_random_mask,
    erase_pixels,
    get_channel_axis,
    load_photo,
    load_sample,
)
from skimage.restoration import inpaint_biharmonic

from ksvd_denoise import InputError, inpaint, limit_threads
from ksvd_denoise.restoration import tiling
from ksvd_denoise.restoration.hole_filling import is_scattered

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CLEAN, CLEAN_COLOUR = load_photo(), load_photo(colour=True)
HALF_MASK = create_random_mask((64, 64), 0.5)


def create_mask(*regions):
    """Return a 64×64 mask that is true in each of `regions`, which are index expressions."""
    mask = np.zeros((64, 64), bool)
    for region in regions:
        mask[region] = True
    return mask


@pytest.mark.parametrize("clean", [CLEAN, CLEAN_COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("mask", "min_gain"),
    [
        pytest.param(HALF_MASK, 0, id="random 50%"),
        pytest.param(create_random_mask((64, 64), 0.8), -0.5, id="random 80%"),
        pytest.param(create_mask(np.s_[::7], np.s_[:, 30:32]), -0.5, id="rows and columns"),
        pytest.param(create_mask(np.s_[:12, :12], np.s_[-3:], np.s_[:, -1]), -2, id="borders"),
    ],
)
def test_quality_is_comparable_to_biharmonic_inpainting(clean, mask, min_gain):
    damaged, axis = erase_pixels(clean, mask), get_channel_axis(clean)
    result = inpaint(damaged, mask, channel_axis=axis)
    np.testing.assert_array_equal(result[~mask], clean[~mask])
    baseline = inpaint_biharmonic(damaged, mask, channel_axis=axis)
    assert compute_psnr_gain(result, baseline, clean) > min_gain


def test_large_holes_outperform_biharmonic_inpainting_on_average():
    """A single hole can dominate the PSNR of an image, so the mean is over 54 holes."""
    mask, gains = np.tile(create_mask(np.s_[20:42, 20:42]), (3, 3)), []
    for name in "grey_clean", "clean":
        for start in 0, 32, 64:
            clean = load_sample(name)[start : start + 192, start : start + 192].astype(float)
            damaged, axis = erase_pixels(clean, mask), get_channel_axis(clean)
            result = inpaint(damaged, mask, channel_axis=axis)
            baseline = inpaint_biharmonic(damaged, mask, channel_axis=axis)
            gains.append(compute_psnr_gain(result, baseline, clean))
    assert np.mean(gains) > 0


def test_text_removal_is_comparable_to_biharmonic_inpainting():
    clean, mask = load_photo(128), load_sample("mask")[:128, :128].astype(np.uint8) > 0
    damaged = erase_pixels(clean, mask, 255)
    assert (
        compute_psnr_gain(inpaint(damaged, mask), inpaint_biharmonic(damaged, mask), clean) > -0.3
    )


def test_periodic_texture_is_continued_through_a_hole():
    clean = np.tile(128 + 80 * np.sin(np.arange(64) / 2), (64, 1))
    mask = create_mask(np.s_[26:38, 26:38])
    assert compute_psnr(inpaint(erase_pixels(clean, mask), mask)[mask], clean[mask]) > 22


def test_mask_nan_infinity_and_masked_array_are_equivalent():
    expected = inpaint(erase_pixels(CLEAN, HALF_MASK), HALF_MASK)
    for arguments in [
        (erase_pixels(CLEAN, HALF_MASK, 1e30), HALF_MASK * np.uint8(255)),
        (erase_pixels(CLEAN, HALF_MASK, np.nan),),
        (erase_pixels(CLEAN, HALF_MASK, -np.inf),),
        (np.ma.array(CLEAN, mask=HALF_MASK),),
    ]:
        np.testing.assert_array_equal(inpaint(*arguments), expected)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("u1", 1, 0), (">u2", 16, 30_000), ("i2", 1, -300), ("f4", 1e-30, 0), ("f8", 1e200, 0)],
)
def test_dtype_and_value_scale_are_preserved(dtype, scale, offset):
    image = (CLEAN * scale + offset).astype(dtype)
    image.flags.writeable = False
    result = inpaint(image, HALF_MASK)
    assert result.dtype == image.dtype
    np.testing.assert_array_equal(result[~HALF_MASK], image[~HALF_MASK])
    assert compute_psnr((result.astype(float) - offset) / scale, inpaint(CLEAN, HALF_MASK)) > 45


def test_each_channel_can_have_its_own_mask():
    clean, mask = np.moveaxis(CLEAN_COLOUR, 2, 0), create_random_mask((3, 64, 64), 0.5)
    result = inpaint(erase_pixels(clean, mask), mask, channel_axis=0)
    np.testing.assert_array_equal(result[~mask], clean[~mask])
    per_channel = [inpaint(*pair) for pair in zip(clean, mask, strict=True)]
    assert compute_psnr(result, clean) > compute_psnr(per_channel, clean)


@pytest.mark.parametrize("channel_count", [2, 3, 4])
def test_duplicate_channels_stay_equal(channel_count):
    result = inpaint(np.dstack([CLEAN] * channel_count), HALF_MASK, channel_axis=2)
    np.testing.assert_array_equal(result, np.dstack([inpaint(CLEAN, HALF_MASK)] * channel_count))


def test_zero_channel_stays_zero():
    image = (CLEAN_COLOUR * [1, 1, 0]).astype(np.uint8)
    assert not inpaint(image, HALF_MASK, channel_axis=2)[..., 2].any()


@pytest.mark.parametrize("clean", [CLEAN, CLEAN_COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "tune"},
        {"mode": "learn"},
        {"dictionary": "dct"},
        {"dictionary": build_dct_dictionary((4, 9)), "mode": "tune"},
        {"dictionary": build_dct_dictionary((2, 2), "opponent")},
        {"dictionary": build_dct_dictionary((16, 16))},
    ],
)
def test_other_modes_and_dictionaries_give_different_results_of_similar_quality(clean, options):
    result = inpaint(
        erase_pixels(clean, HALF_MASK), HALF_MASK, channel_axis=get_channel_axis(clean), **options
    )
    default_result = inpaint(clean, HALF_MASK, channel_axis=get_channel_axis(clean))
    assert not np.array_equal(result, default_result)
    assert compute_psnr_gain(result, default_result, clean) > -2


@pytest.mark.parametrize("clean", [CLEAN, CLEAN_COLOUR], ids=["grey", "colour"])
def test_sigma_enables_denoising(clean):
    noisy, fractions = add_noise(clean), []
    result = inpaint(
        noisy, HALF_MASK, sigma=20, channel_axis=get_channel_axis(clean), progress=fractions.append
    )
    without_sigma = inpaint(noisy, HALF_MASK, channel_axis=get_channel_axis(clean))
    assert compute_psnr_gain(result, without_sigma, clean) > 2
    assert_progress_completes(fractions)


@pytest.mark.parametrize("shape", [(1, 2), (1, 40), (40, 1), (3, 3), (9, 17), (65, 33)])
def test_one_valid_pixel_fills_an_image_of_any_shape(shape):
    image = np.full(shape, np.nan)
    image[0, 0] = 7
    np.testing.assert_allclose(inpaint(image), 7, atol=1e-3)


def test_empty_mask_returns_a_copy():
    result = inpaint(CLEAN, create_mask())
    np.testing.assert_array_equal(result, CLEAN)
    assert not np.shares_memory(result, CLEAN)


def test_tiled_result_is_independent_of_thread_count_and_close_to_untiled(monkeypatch):
    clean, mask = load_photo(131)[:, :75], create_random_mask((131, 75), 0.3)
    mask[52:76, 20:44] = True
    untiled = inpaint(clean, mask)
    results, fractions = [], []
    monkeypatch.setattr(tiling, "TILE_SIZE", 72)
    for thread_count in 1, 3:
        fractions.clear()
        with limit_threads(thread_count):
            results.append(inpaint(clean, mask, progress=fractions.append))
        assert_progress_completes(fractions)
    np.testing.assert_array_equal(*results)
    assert compute_psnr_gain(results[0], untiled, clean) > -0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": HALF_MASK[:-1]}, "shape"),
        ({"mask": HALF_MASK[0]}, "shape"),
        ({"mask": np.ones((64, 64))}, "every pixel"),
        ({"sigma": -1}, "sigma"),
        ({"mode": "adapt"}, "mode"),
        ({"dictionary": "wavelets"}, "dictionary"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        inpaint(CLEAN, **options)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        pytest.param(HALF_MASK, True, id="random 50%"),
        pytest.param(create_mask(np.s_[::2]), True, id="every second row"),
        pytest.param(create_random_mask((64, 64), 0.7), False, id="random 70%"),
        pytest.param(create_mask(np.s_[:, 30:32]), False, id="two columns"),
        pytest.param(HALF_MASK | create_mask(np.s_[8:16, 8:16]), False, id="one wide hole"),
    ],
)
def test_only_masks_with_valid_pixels_close_by_are_scattered(mask, expected):
    assert is_scattered(mask[None, None]) is expected
