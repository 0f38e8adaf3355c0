"""Options of `denoise` and `Denoiser`: strengths, grain, crop, dtype and dictionary."""

import numpy as np
import pytest
from restoration_helpers import (
    add_noise,
    assert_progress_completes,
    compute_psnr,
    compute_psnr_gain,
    load_photo,
    render_text,
)

from ksvd_denoise import (
    Denoiser,
    Dictionary,
    InputError,
    denoise,
    save_dictionary,
    train_dictionary,
)

CLEAN = load_photo(96, colour=True)
NOISY = add_noise(CLEAN)


def get_luma(image):
    """Return the mean of the channels."""
    return image.mean(axis=2)


def get_chroma(image):
    """Return `image` minus the mean of its channels."""
    return image - image.mean(axis=2, keepdims=True)


def test_zero_strength_with_colour_strength_removes_only_chroma_noise():
    result = denoise(NOISY, channel_axis=2, strength=0, colour_strength=1)
    np.testing.assert_allclose(get_luma(result), get_luma(NOISY), atol=0.01)
    assert compute_psnr_gain(get_chroma(result), get_chroma(NOISY), get_chroma(CLEAN)) > 10


@pytest.mark.parametrize("colour_strength", [0, 2])
def test_luma_and_chroma_use_separate_strengths(colour_strength):
    result = denoise(NOISY, channel_axis=2, strength=0.8, colour_strength=colour_strength)
    for get_component, strength in (get_luma, 0.8), (get_chroma, colour_strength):
        expected = denoise(NOISY, channel_axis=2, strength=strength)
        assert compute_psnr(get_component(result), get_component(expected)) > 55


@pytest.mark.parametrize("noisy", [NOISY, NOISY[..., :1]], ids=["colour", "grey"])
def test_keep_grain_restores_that_fraction_of_the_luma_noise(noisy):
    without_grain = denoise(noisy, channel_axis=2, keep_grain=0)
    with_grain = denoise(noisy, channel_axis=2, keep_grain=0.3)
    luma_noise = (noisy - without_grain).mean(axis=2, keepdims=True)
    assert compute_psnr(with_grain, without_grain + 0.3 * luma_noise) > 60


@pytest.mark.parametrize("crop", [(70, 101, 50, 33), (0, 0, 1, 1), (200, 150, 56, 106)])
def test_crop_matches_the_full_result(crop):
    noisy = add_noise(load_photo(256), np.linspace(4, 30, 256))
    left, top, width, height = crop
    expected = denoise(noisy)[top : top + height, left : left + width]
    result = denoise(noisy, crop=crop)
    assert result.shape == expected.shape and compute_psnr(result, expected) > 55


def test_output_dtype_preserves_the_value_scale():
    noisy = NOISY.clip(0, 255).round().astype(np.uint8)
    float_result = denoise(noisy, channel_axis=2, dtype=np.float32)
    assert float_result.dtype == np.float32 and (float_result % 1).any()
    rounding_errors = abs(denoise(noisy, channel_axis=2) - float_result)
    assert rounding_errors[float_result > 10].max() <= 0.501
    assert rounding_errors.max() < 1  # The ten darkest levels are dithered, not rounded.


def test_fit_reports_progress():
    fractions = []
    Denoiser.fit([NOISY], channel_axis=2, mode="tune", progress=fractions.append)
    assert_progress_completes(fractions)


@pytest.mark.parametrize("sigma", [0, 25])
def test_custom_dictionary_outperforms_the_bundled_one(tmp_path, sigma):
    training_images = [add_noise(render_text(seed), sigma, seed) for seed in range(1, 4)]
    path = tmp_path / "custom.npz"
    save_dictionary(train_dictionary(training_images, n_atoms=384, n_iterations=8), path)
    clean = render_text(0)
    noisy = add_noise(clean, 25)
    result = denoise(noisy, 25, dictionary=path)
    assert compute_psnr_gain(result, denoise(noisy, 25, dictionary="natural"), clean) > 1.5
    classic_result = denoise(noisy, 25, dictionary=path, preset="classic")
    assert compute_psnr_gain(result, classic_result, clean) > 0


def test_random_dictionary_barely_reduces_quality():
    random_dictionary = Dictionary(np.random.default_rng(0).standard_normal((64, 36)), (6, 6))
    clean = load_photo(128)
    noisy = add_noise(clean)
    result = denoise(noisy, 20, dictionary=random_dictionary)
    assert compute_psnr_gain(result, denoise(noisy, 20), clean) > -0.1


@pytest.mark.parametrize(
    ("min_value", "max_value", "dtype"),
    [(-950, 3000, "uint16"), (0, 330, "uint8"), (0, 1e6, "float16")],
)
def test_dtype_that_cannot_represent_the_input_range_is_rejected(min_value, max_value, dtype):
    with pytest.raises(InputError, match="cannot represent"):
        denoise(np.linspace(min_value, max_value, 32**2).reshape(32, 32), 2, dtype=dtype)


def test_masked_result_keeps_its_fill_value_if_the_dtype_allows():
    grey = NOISY[..., 0].copy()
    grey[:9] = -9999
    assert (denoise(np.ma.masked_equal(grey, -9999)).filled()[:9] == -9999).all()
    grey[:9] = np.nan
    assert denoise(np.ma.masked_invalid(grey), dtype="uint8").mask[:9].all()


def test_crop_accepts_an_array():
    result = denoise(NOISY, channel_axis=2, crop=np.array([8, 0, 9, 7]))
    np.testing.assert_array_equal(result, denoise(NOISY, channel_axis=2, crop=(8, 0, 9, 7)))


@pytest.mark.parametrize("defect_value", [-500, 500])
def test_zero_strength_removes_only_hot_pixels(defect_value):
    noisy = np.random.default_rng(0).normal(0, 3, (64, 64))
    noisy[20, 30] = defect_value
    result = denoise(noisy, strength=0, hot_pixels="remove")
    assert abs(result[20, 30]) < 6
    assert np.count_nonzero(result != noisy) < 5


def test_small_images_in_a_series_do_not_restrict_noise_estimation_of_a_large_one():
    rng = np.random.default_rng(0)
    large = rng.normal(100, np.linspace(2, 20, 256), (256, 256))
    tiny = rng.random((5, 5))
    small = rng.normal(100, np.linspace(2, 20, 32), (32, 32))
    assert Denoiser.fit([tiny, large, small]).noise.sigma == pytest.approx(12.2, rel=0.25)


def test_noise_is_estimated_from_many_small_frames():
    frames = np.random.default_rng(0).normal(100, 5, (50, 12, 12))
    assert Denoiser.fit(frames).noise.sigma == pytest.approx(5, rel=0.25)
