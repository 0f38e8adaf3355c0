"""`denoise` removes realistic kinds of noise and preserves signal that resembles noise."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from ksvd_denoise import denoise, estimate_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_rmse(image, clean):
    return np.sqrt(np.mean((np.asarray(image, float) - clean) ** 2))


def compute_gain_db(result, baseline, clean):
    """Return the PSNR of `result` minus that of `baseline`."""
    return 20 * np.log10(compute_rmse(baseline, clean) / compute_rmse(result, clean))


def convert_to_uint8(image):
    return image.round().clip(0, 255).astype(np.uint8)


def render_spots(size, spacing, flux, psf_sigma, rng=None):
    """Return a grid of Gaussian spots and the indices of their peaks. `rng` adds jitter."""
    indices = np.mgrid[spacing // 2 : size : spacing, spacing // 2 : size : spacing].reshape(2, -1)
    centres = indices + (rng.uniform(-0.5, 0.5, indices.shape) if rng else 0)
    profiles = np.exp(-((np.arange(size) - centres[..., None]) ** 2) / (2 * psf_sigma**2))
    y_profiles, x_profiles = profiles / profiles.sum(axis=2, keepdims=True)
    return flux * y_profiles.T @ x_profiles, tuple(indices)


@pytest.fixture
def low_contrast_image(grey_photograph):
    """A photograph whose values are far enough from 0 and 255 that noise is not clipped."""
    return 45 + 0.65 * grey_photograph


def test_multiplicative_noise(grey_photograph, rng):
    clean = (grey_photograph / 255) ** 2 + 0.02
    noisy = clean * rng.gamma(25, 1 / 25, clean.shape)
    log_domain_result = np.exp(denoise(np.log(noisy), 0.202) + 1 / 50)
    assert compute_gain_db(denoise(noisy), log_domain_result, clean) > -0.5


def test_noise_that_increases_radially(low_contrast_image, rng):
    sigmas = 3 + 9 * np.sum((np.indices(low_contrast_image.shape) / 128 - 1) ** 2, axis=0)
    noisy = rng.normal(low_contrast_image, sigmas)
    assert estimate_noise(noisy).depends_on_place
    result = denoise(noisy)
    for sigma in 9, 12, 15:
        assert compute_gain_db(result, denoise(noisy, sigma), low_contrast_image) > 0


def test_noise_in_one_region_only(low_contrast_image, rng):
    noisy = low_contrast_image.copy()
    noisy[144:] = rng.normal(low_contrast_image[144:], 18)
    result = denoise(noisy)
    baseline = denoise(noisy[144:], 18)
    assert compute_gain_db(result[144:], baseline, low_contrast_image[144:]) > -1
    assert compute_rmse(result[:128], low_contrast_image[:128]) < 2.5


def test_noisy_strip_on_a_large_constant_background(low_contrast_image, rng):
    clean, canvas = np.tile(low_contrast_image[:70], 3).T, np.full((768, 1500), 255, np.uint8)
    canvas[:, 310:380] = strip = convert_to_uint8(rng.normal(clean, 12))
    result = denoise(canvas, preset="fast")
    baseline = denoise(strip, 12, preset="fast")
    assert compute_gain_db(result[:, 310:380], baseline, clean) > -0.3
    assert (np.delete(result, np.s_[310:380], axis=1) == 255).all()


@pytest.mark.parametrize("blur_sigma", [1, 1.8])
def test_coarse_grain(low_contrast_image, rng, blur_sigma):
    grain = ndimage.gaussian_filter(rng.standard_normal(low_contrast_image.shape), blur_sigma)
    noisy = low_contrast_image + 12 * grain / grain.std()
    result = denoise(noisy)
    for sigma in 12, 20, 30:
        assert compute_gain_db(result, denoise(noisy, sigma), low_contrast_image) > 0


def test_correlated_colour_noise(colour_photograph, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(colour_photograph.shape), (1.2, 1.2, 0))
    noisy = colour_photograph + 10 * noise / noise.std()
    result = denoise(noisy, channel_axis=2)
    baselines = (denoise(noisy, sigma, channel_axis=2) for sigma in (10, 20, 30))
    assert min(compute_gain_db(result, baseline, colour_photograph) for baseline in baselines) > 0.5


def test_row_offset_noise(low_contrast_image, rng):
    noisy = rng.normal(low_contrast_image, 6) + rng.normal(0, 6, (len(low_contrast_image), 1))
    assert (denoise(noisy) - low_contrast_image).mean(axis=1).std() < 3


@pytest.mark.parametrize("fraction", [0.002, 0.04, 0.2])
@pytest.mark.parametrize("sigma", [0, 6])
def test_salt_and_pepper(low_contrast_image, rng, fraction, sigma):
    noisy = convert_to_uint8(rng.normal(low_contrast_image, sigma))
    impulse_mask = rng.random(low_contrast_image.shape) < fraction
    noisy[impulse_mask] = rng.choice([0, 255], impulse_mask.sum())
    assert compute_gain_db(denoise(noisy), ndimage.median_filter(noisy, 3), low_contrast_image) > 2


def test_hot_pixel_policies(smooth_image, rng):
    noisy = rng.normal(500 + 100 * smooth_image, 5)
    noisy[40, 50] += 400

    def compute_residual(**options):
        return denoise(noisy, **options)[40, 50] - 500 - 100 * smooth_image[40, 50]

    assert abs(compute_residual()) < 12
    assert abs(compute_residual(sigma=5, hot_pixels="remove")) < 12
    assert compute_residual(hot_pixels="keep") > 300
    assert compute_residual(sigma=5) > 300


def test_dim_image_has_no_dark_outliers(grey_photograph, rng):
    noisy = convert_to_uint8(
        rng.poisson(0.5 + grey_photograph / 12) * 5.3 + rng.normal(20, 1, grey_photograph.shape)
    )
    result = denoise(noisy).astype(float)
    local_minimum = ndimage.minimum_filter(20 + 5.3 * (0.5 + grey_photograph / 12), 5)
    assert (local_minimum - result).max() < 25


def test_higher_strength_leaves_less_noise(rng):
    noisy = rng.normal(50, 4, (160, 160))
    stds = [denoise(noisy, strength=strength).std() for strength in (0.7, 1, 1.4, 2, 4)]
    assert stds[1] < 0.3 and stds[0] > stds[1] and max(stds[2:]) < 1.02 * stds[1]


@pytest.mark.parametrize(("gain", "black_level"), [(1, 0), (1, 200), (12, 0), (3, 50)])
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_low_photon_flux_is_preserved_despite_a_hot_pixel(
    grey_photograph, rng, gain, black_level, dtype
):
    counts = rng.poisson(0.15 * grey_photograph / grey_photograph.mean())
    counts[200, 9] = 20
    result = denoise((gain * counts + black_level).astype(dtype))
    assert (result.mean(dtype=float) - black_level) / gain == pytest.approx(counts.mean(), rel=0.02)


def test_low_photon_counts_have_less_error_than_gaussian_blur(grey_photograph, rng):
    clean = grey_photograph / 255
    counts = rng.poisson(clean).astype(np.uint16)
    result = denoise(counts, dtype=np.float32)
    for blur_sigma in 2, 3, 4, 6:
        blurred = ndimage.gaussian_filter(counts.astype(float), blur_sigma)
        assert compute_gain_db(result, blurred, clean) > 0


@pytest.mark.parametrize("bright_rate", [0.5, 3, 20])
def test_darkest_region_is_not_treated_as_constant(rng, bright_rate):
    counts = rng.poisson(np.where(np.arange(192) < 72, 0.04, bright_rate), (192, 192))
    dark_region = denoise(counts.astype(np.float32))[:, :56]
    assert np.mean(dark_region == 0) < 0.01
    assert dark_region.mean() == pytest.approx(0.04, rel=0.25)


def test_white_hot_pixel_is_removed_from_all_channels(rng):
    noisy = rng.normal(40, 2, (64, 64, 3))
    noisy[20, 30] = 255
    assert abs(denoise(noisy, channel_axis=2) - 40).max() < 3


def test_white_point_sources_do_not_change_colour(rng):
    signal = np.zeros((160, 160))
    signal[*rng.integers(4, 156, (2, 150))] = rng.uniform(60, 200, 150)
    clean = np.dstack([ndimage.gaussian_filter(signal, sigma) for sigma in (0.45, 0.3, 0.1)]) + 30
    result = denoise(rng.normal(clean, 2), channel_axis=2, channels="rgb") - 30
    points = result[signal > 0]
    assert np.mean((points[:, 0] > 40) & (points[:, 2] < 20)) < 0.02


def test_flux_of_bright_spots_is_preserved(rng):
    signal, peak_indices = render_spots(256, 32, 260, 1.4, rng)
    noisy = 300 + 1.5 * rng.normal(rng.poisson(25 + signal), 1.2)

    def measure_flux(image):
        return ndimage.uniform_filter(image, 7)[peak_indices].mean() - 300 - 1.5 * 25

    assert measure_flux(denoise(noisy)) > 0.9 * measure_flux(noisy)


@pytest.mark.parametrize("flux", [500, 3000])
def test_undersampled_stars_are_preserved(rng, flux):
    signal, peak_indices = render_spots(192, 64, flux, 0.42)
    result = denoise(rng.normal(800 + signal, 8).round().astype(np.uint16))
    assert ((result[peak_indices] - 800.0) / signal[peak_indices]).min() > 0.9


def test_fluorescence_channels_have_no_crosstalk(grey_photograph, rng):
    signal, peak_indices = render_spots(256, 14, 800, 1.2)
    clean = np.dstack([grey_photograph / 6, signal, 0 * signal]) + 12
    noisy = 3.0 * rng.poisson(clean) + 50
    crosstalk = {}
    for channels in None, "separate":
        empty_channel = denoise(noisy, channel_axis=2, channels=channels)[..., 2]
        crosstalk[channels] = empty_channel[peak_indices].mean() - 86
    assert abs(crosstalk[None]) < 0.5 and crosstalk[None] == crosstalk["separate"]
    assert estimate_noise(noisy, channel_axis=2, channels="rgb").is_colour


def test_error_rarely_increases_on_small_crops_with_weak_noise(
    grey_photograph, colour_photograph, rng
):
    images, gains = [grey_photograph, colour_photograph[..., 1]], []
    for image in images:
        for top, left in rng.integers(0, 160, (15, 2)):
            clean = image[top : top + 96, left : left + 96]
            noisy = convert_to_uint8(rng.normal(clean, 3))
            gains.append(compute_gain_db(denoise(noisy), noisy, clean))
    assert np.sort(gains)[1] > -0.5


@pytest.mark.parametrize(
    ("value", "index"),
    [(9.96921e36, np.s_[100:, 90:]), (-9999, np.s_[30:35, 3:9]), (-9999, (7, 70)), (1e20, (0, 5))],
)
def test_fill_values_are_preserved_and_do_not_affect_valid_pixels(
    low_contrast_image, rng, value, index
):
    clean = low_contrast_image[:160, :160]
    noisy = rng.normal(clean, 12).astype(np.float32)
    reference, valid_mask = denoise(noisy), np.ones(clean.shape, bool)
    noisy[index], valid_mask[index] = value, False
    result = denoise(noisy)
    np.testing.assert_array_equal(result[~valid_mask], noisy[~valid_mask])
    assert compute_gain_db(result[valid_mask], reference[valid_mask], clean[valid_mask]) > -0.3


def test_nodata_mask_is_the_same_in_input_and_output(low_contrast_image, rng):
    noisy = convert_to_uint8(rng.normal(low_contrast_image, 10))
    result = denoise(noisy, nodata=120)
    np.testing.assert_array_equal(result == 120, noisy == 120)
    assert type(result) is np.ndarray and compute_rmse(result, low_contrast_image) < 6


def test_dithered_mask_and_label_images_are_unchanged(grey_photograph, rng):
    bilevel_image = Image.fromarray(convert_to_uint8(grey_photograph)).convert("1")
    dither = np.array(bilevel_image, np.uint8) * 255
    labels = ndimage.label(grey_photograph > 150)[0].astype(np.uint16)
    points = np.zeros_like(labels)
    points[*rng.integers(0, 256, (2, 120))] = np.arange(1, 121)
    for image in dither, labels, points, np.uint8(grey_photograph > 100):
        np.testing.assert_array_equal(denoise(image), image)


@pytest.mark.parametrize("sigma", [None, 15])
@pytest.mark.parametrize("thickness", [2, 45])
def test_constant_borders_are_unchanged(colour_photograph, rng, sigma, thickness):
    noisy = convert_to_uint8(rng.normal(colour_photograph, 15))
    noisy[:thickness] = noisy[:, -thickness:] = 20, 20, 90
    result = denoise(noisy, sigma, channel_axis=2)
    assert (result[:thickness] == (20, 20, 90)).all()
    assert (result[:, -thickness:] == (20, 20, 90)).all()


def test_result_does_not_exceed_the_saturation_level(grey_photograph, rng):
    noisy = rng.normal(grey_photograph * 6, 30).clip(0, 1023).astype(np.uint16)
    assert denoise(noisy).max() == 1023


def test_gain_and_black_level_are_estimated(smooth_image, rng):
    model = estimate_noise(400 + 2.5 * rng.poisson(5 + 200 * smooth_image))
    assert model.gain[0] == pytest.approx(2.5, rel=0.1)
    assert model.black_level[0] == pytest.approx(400, abs=15)


@pytest.mark.parametrize("outlier", [np.nan, 0])
def test_sparse_counts_are_denoised_despite_one_outlier(rng, outlier):
    counts = 100.0 + rng.poisson(0.05, (160, 160))
    counts[5, 5] = outlier
    assert denoise(counts)[16:, 16:].std() < 0.04


def test_hot_pixels_are_removed_from_a_noise_free_image(smooth_image):
    clean = convert_to_uint8(40 + 100 * smooth_image)
    defective = clean.copy()
    defective[[30, 200], [90, 10]] = 255
    assert abs(denoise(defective, hot_pixels="remove") - clean.astype(int)).max() <= 2


@pytest.mark.parametrize("blur_sigma", [0, 0.4])
def test_faint_stars_are_preserved_in_white_or_weakly_correlated_noise(rng, blur_sigma):
    signal, peak_indices = render_spots(256, 32, 70, 0.5)
    noise = ndimage.gaussian_filter(rng.standard_normal(signal.shape), blur_sigma)
    result = denoise(signal + 4 * noise / noise.std())
    assert result[peak_indices].mean() > 0.7 * signal[peak_indices].mean()


@pytest.mark.parametrize("axis", [0, 1])
def test_blank_lines_do_not_affect_the_other_pixels(low_contrast_image, rng, axis):
    noisy = rng.normal(low_contrast_image, 12)
    is_blank = np.expand_dims(rng.random(noisy.shape[1 - axis]) < 0.04, axis)
    blank_mask = np.broadcast_to(is_blank, noisy.shape)
    result, baseline = denoise(np.where(blank_mask, 0, noisy)), denoise(noisy)
    assert not result[blank_mask].any()
    images = result, baseline, low_contrast_image
    assert compute_gain_db(*(image[~blank_mask] for image in images)) > -0.3
