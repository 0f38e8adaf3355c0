"""`estimate_noise` on simulated noise with known parameters."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from ksvd_denoise import Denoiser, InputError, denoise, estimate_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def interpolate_sigmas(model, levels):
    """Return the sigma of the first channel at the intensities `levels`."""
    return np.interp(levels, model.levels[0], model.sigmas[0])


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("sigma", [5, 15, 50])
def test_gaussian_noise_on_photographs(grey_photograph, colour_photograph, rng, sigma):
    for clean, channel_axis in (grey_photograph, None), (colour_photograph, -1):
        model = estimate_noise(rng.normal(clean, sigma), channel_axis=channel_axis)
        assert model.sigma == pytest.approx(sigma, rel=0.05, abs=0.8)
        assert model.grain == pytest.approx(1, abs=0.15)


def test_white_noise_gets_the_simplest_model(smooth_image, rng):
    model = estimate_noise(rng.normal(200 * smooth_image, 10))
    assert model.is_white and not model.depends_on_brightness
    assert json.loads(json.dumps(model.as_dict(), allow_nan=False))["limits"] == [[None, None]]


def test_clipped_noise_reports_sigma_before_clipping(smooth_image, rng):
    noisy = rng.normal(255 * smooth_image, 40).clip(0, 255).round().astype(np.uint8)
    model = estimate_noise(noisy)
    assert model.sigma == pytest.approx(40, rel=0.07)
    assert model.limits.tolist() == [[0, 255]]


@pytest.mark.parametrize(
    ("peak", "gain", "offset", "read_noise"),
    [(10, 1, 0, 0), (100, 1, 0, 0), (200, 4, 500, 8), (5000, 0.5, 100, 2)],
)
def test_photon_and_read_noise(smooth_image, rng, peak, gain, offset, read_noise):
    noisy = rng.normal(offset + gain * rng.poisson(peak * smooth_image), read_noise)
    model = estimate_noise(noisy)
    counts = peak * np.array([0.2, 0.5, 0.8])
    expected = np.sqrt(gain**2 * counts + read_noise**2)
    assert model.depends_on_brightness and model.is_white
    np.testing.assert_allclose(
        interpolate_sigmas(model, offset + gain * counts), expected, rtol=0.12
    )


@pytest.mark.parametrize("sigmas", [(5, 20), (20, 8, 14), (10, 0, 10), (4, 8, 12, 16, 20)])
def test_each_channel_has_its_own_sigma(smooth_image, rng, sigmas):
    clean = np.dstack([100 * smooth_image * bool(sigma) for sigma in sigmas])
    model = estimate_noise(rng.normal(clean, sigmas), channel_axis=2)
    np.testing.assert_allclose(model.channel_sigmas, sigmas, rtol=0.1)


@pytest.mark.parametrize("blur_sigma", [0.6, 1.0])
def test_blurred_noise_is_detected_as_correlated(smooth_image, rng, blur_sigma):
    noise = gaussian_filter(rng.standard_normal(smooth_image.shape), blur_sigma)
    noisy = 100 * smooth_image + 8 * noise / noise.std()
    model = estimate_noise(noisy)
    assert not model.is_white and model.grain > 1.2
    assert model.sigma == pytest.approx(8, rel=0.3)
    assert compute_rms(denoise(noisy) - 100 * smooth_image) < 4.5


@pytest.mark.parametrize("quality", [60, 75, 90])
def test_noise_is_detected_after_jpeg_compression(grey_photograph, rng, quality):
    stream = io.BytesIO()
    noisy = rng.normal(grey_photograph, 10).clip(0, 255).round().astype(np.uint8)
    Image.fromarray(noisy).save(stream, "JPEG", quality=quality)
    decoded = np.asarray(Image.open(stream))
    error = compute_rms(decoded - grey_photograph)
    assert 0.5 * error < estimate_noise(decoded).sigma < 1.3 * error
    assert compute_rms(denoise(decoded) - grey_photograph) < 0.8 * error


@pytest.mark.parametrize("fill_value", [0, 128, 255, np.nan, np.inf])
def test_wide_constant_border_is_ignored(smooth_image, rng, fill_value):
    noisy = rng.normal(60 + 130 * smooth_image[:150, :150], 10)
    padded = np.pad(noisy, 53, constant_values=fill_value)
    assert estimate_noise(padded).sigma == pytest.approx(10, rel=0.08)


def test_saturation_is_ignored(smooth_image, rng):
    noisy = rng.normal(50 + 400 * smooth_image, 8).clip(0, 255).round()
    np.testing.assert_allclose(interpolate_sigmas(estimate_noise(noisy), [80, 200]), 8, rtol=0.12)


@pytest.mark.parametrize("fraction", [0.01, 0.2])
def test_scattered_nan_pixels_are_ignored(smooth_image, rng, fraction):
    noisy = rng.normal(100 * smooth_image, 10)
    noisy[rng.random(smooth_image.shape) < fraction] = np.nan
    assert estimate_noise(noisy).sigma == pytest.approx(10, rel=0.15)


@pytest.mark.parametrize("frequency", [0.3, 1.1])
def test_periodic_stripes_are_not_noise(rng, frequency):
    rows, columns = np.indices((128, 128))
    stripes = 40 * np.sin(frequency * (rows + 0.8 * columns)) * (columns > 40)
    assert estimate_noise(rng.normal(stripes, 3)).sigma == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (-1, 0), (1, 1e9)])
def test_sigma_is_in_image_units(smooth_image, rng, scale, offset):
    noisy = rng.normal(100 * smooth_image, 10) * scale + offset
    assert estimate_noise(noisy).sigma / abs(scale) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("image", [np.full((40, 40), 3), np.full((40, 40), np.nan), np.eye(5)])
def test_constant_nan_or_tiny_image_has_zero_sigma(image):
    assert estimate_noise(image).sigma == 0


def test_rgb_shape_requires_channel_axis():
    with pytest.raises(InputError, match="channel_axis"):
        estimate_noise(np.zeros((20, 20, 3)))


@pytest.mark.parametrize("seed", range(3))
def test_sparse_photon_counts_are_not_detected_as_clipped(seed):
    rates = np.linspace(0.2, 0.9, 256).repeat(256).reshape(256, 256)
    model = estimate_noise(np.random.default_rng(seed).poisson(rates))
    assert model.limits[0, 0] == -np.inf
    assert np.interp(0.25, model.levels[0], model.sigmas[0]) == pytest.approx(0.5, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_dark_texture_is_not_extrapolated_as_noise(grey_photograph, seed):
    planes = np.random.default_rng(seed).normal(grey_photograph[32:96, 80:144], 6, (3, 64, 64))
    assert Denoiser.fit(planes).noise.sigma == pytest.approx(6, rel=0.3)


@pytest.mark.parametrize("size", [64, 256])
def test_lattice_covering_the_image_is_not_noise(rng, size):
    rows, columns = np.indices((size, size))
    lattice = 30 * (np.sin(0.9 * rows + 0.5 * columns) + np.sin(1.4 * columns - 0.4 * rows))
    assert compute_rms(denoise(rng.normal(lattice, 10)) - lattice) < 7
