"""`denoise` with an estimated model is unbiased, removes hot pixels and preserves stars."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from skimage import data

from ksvd_denoise import NoiseModel, denoise, estimate_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_stripe_means(image):
    """Return the mean of each of four vertical stripes, without 8 columns at each edge."""
    return image.reshape(len(image), 4, -1)[..., 8:-8].mean(axis=(0, 2))


def create_stripes(levels):
    """Return an image with a vertical stripe of 48 columns for each of `levels`."""
    return np.tile(np.repeat(np.array(levels, float), 48), (192, 1))


@pytest.mark.parametrize("counts", [(0.2, 0.5, 1, 2), (0.5, 2, 5, 12), (5, 30, 100, 300)])
def test_photon_counts_preserve_the_mean(rng, counts):
    clean = create_stripes(counts)
    noisy = rng.poisson(clean).astype(float)
    result = denoise(noisy)
    np.testing.assert_allclose(compute_stripe_means(result), counts, rtol=0.04, atol=0.04)
    assert np.std(result - clean) < 0.3 * np.std(noisy - clean)


def test_photon_counts_with_read_noise_and_offset_preserve_the_mean(rng):
    counts = np.array([1, 5, 20, 60])
    noisy = rng.normal(300 + 10 * rng.poisson(create_stripes(counts)), 12).round().astype(np.uint16)
    np.testing.assert_allclose(compute_stripe_means(denoise(noisy)), 300 + 10 * counts, atol=2.5)


@pytest.mark.parametrize("sigma", [None, 30])
def test_clipping_bias_is_corrected(rng, sigma):
    levels = 10, 80, 170, 245
    noisy = rng.normal(create_stripes(levels), 30).clip(0, 255).round().astype(np.uint8)
    assert compute_stripe_means(noisy)[0] > 16
    np.testing.assert_allclose(compute_stripe_means(denoise(noisy, sigma)), levels, atol=2.5)


@pytest.mark.parametrize("fill_value", [0, 255])
def test_constant_border_is_preserved(grey_photograph, rng, fill_value):
    noisy = rng.normal(grey_photograph[:128, :128], 20).clip(0, 255).round().astype(np.uint8)
    result = denoise(np.pad(noisy, 32, constant_values=fill_value))
    assert abs(result[:20].astype(int) - fill_value).max() <= 1
    assert np.std(result[32:-32, 32:-32] - grey_photograph[:128, :128]) < 10


@pytest.mark.parametrize("amplitude", [60, 3000, -400])
def test_hot_and_dead_pixels_are_removed(smooth_image, rng, amplitude):
    clean = 500 + 100 * smooth_image[:128, :128]
    noisy = rng.normal(clean, 5)
    defect_indices = ([0, 20, 64, 100, 127], [0, 90, 64, 0, 50])
    noisy[defect_indices] += amplitude
    assert abs(denoise(noisy) - clean)[defect_indices].max() < 12


@pytest.mark.parametrize("blur_sigma", [0.6, 1.0, 2.0])
@pytest.mark.parametrize("peak", [100, 5000])
def test_stars_are_preserved(rng, blur_sigma, peak):
    rows, columns = np.indices((128, 128))
    centres = np.array([(20, 30), (64.3, 99.6), (100, 50.4), (90, 110)])
    squared_distances = [(rows - y) ** 2 + (columns - x) ** 2 for y, x in centres]
    stars = peak * np.exp(-np.array(squared_distances) / (2 * blur_sigma**2)).sum(axis=0)
    result = denoise(rng.normal(200 + stars, 5)) - 200
    peak_indices = tuple(centres.round().astype(int).T)
    np.testing.assert_allclose(result[peak_indices], stars[peak_indices], rtol=0.05, atol=20)


@pytest.mark.parametrize("load_texture", [data.grass, data.gravel])
@pytest.mark.parametrize("size", [64, 256])
def test_error_decreases_on_a_fully_textured_image(rng, load_texture, size):
    clean = load_texture()[:size, :size, None] * [0.9, 0.8, 0.6]
    noisy = rng.normal(clean, 6)
    assert np.std(denoise(noisy, channel_axis=2) - clean) < 0.9 * 6


def test_hot_pixels_are_removed_among_faint_sharp_stars(rng):
    rows, columns = np.indices((256, 256)) % 16 - 8
    noisy = rng.normal(200 + 50 * np.exp(-2 * (rows**2 + columns**2)), 5)
    noisy[::32, ::32] += 200
    result = denoise(noisy) - 200
    assert np.mean(result[8::16, 8::16] > 25) > 0.95
    # A hot pixel is kept if the noise of its neighbours makes it resemble a star.
    assert np.mean(abs(result[::32, ::32]) < 15) > 0.95


@pytest.mark.parametrize("font_size", [9, 10, 11, 12])
def test_punctuation_is_preserved_in_a_jpeg_of_text(font_size):
    page, stream = Image.new("RGB", (300, 200), "white"), io.BytesIO()
    text = "Dose 1.5 mg, ratio 0.25; limit 3.75 in it. And 4.1 if it is.\n" * 12
    ImageDraw.Draw(page).text((5, 0), text, "black", ImageFont.load_default(font_size), spacing=7)
    page.save(stream, "JPEG", quality=85)
    result = denoise(np.asarray(Image.open(stream)), channel_axis=2)
    assert abs(result - np.asarray(page, float)).max() < 70


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("peak", [0.2, 0.5, 2])
def test_low_photon_counts_preserve_flux(grey_photograph, rng, dtype, peak):
    def sum_quadrants(image):
        return image.reshape(2, 128, 2, 128).sum(axis=(1, 3), dtype=float)

    rates = grey_photograph / 255 * peak
    counts = rng.poisson(rates).astype(dtype)
    result = denoise(counts)
    np.testing.assert_allclose(sum_quadrants(result), sum_quadrants(counts), rtol=0.1)
    assert result.mean() == pytest.approx(counts.mean(), rel=0.02)
    assert np.std(result - rates) < np.std(counts - rates)


# The interpolation error of many impulses is estimated as very weak noise.
@pytest.mark.parametrize(("fraction", "tolerance"), [(0.002, 0), (0.01, 1e-3)])
@pytest.mark.parametrize("source", ["estimated", "saved model", "remove"])
def test_impulses_without_other_noise_are_the_only_pixels_changed(source, fraction, tolerance):
    rows, columns = np.indices((128, 128))
    clean = 128 + 60 * np.sin(rows / 17) * np.cos(columns / 23)
    impulse_mask = np.random.default_rng(0).random(clean.shape) < fraction
    noisy = np.where(impulse_mask, 255, clean)
    model = NoiseModel.from_dict(estimate_noise(noisy).as_dict())
    assert model.has_impulses and model.sigma <= tolerance
    options = {"saved model": {"noise": model}, "remove": {"sigma": 0, "hot_pixels": "remove"}}
    result = denoise(noisy, **options.get(source, {}))
    np.testing.assert_allclose(result[~impulse_mask], clean[~impulse_mask], rtol=0, atol=tolerance)
    assert np.mean(abs(result - clean)[impulse_mask] < 3) > 0.95
