"""Saturated pixels, checkerboard patterns and strengths below 1."""

from dataclasses import replace

import numpy as np
import pytest
from restoration_helpers import add_noise, load_photo
from scipy import ndimage

from ksvd_denoise import NoiseModel, denoise

ROWS, COLUMNS = np.indices((96, 96))


@pytest.mark.parametrize(("peak", "psf_sigma"), [(3e5, 1.4), (3e4, 0.7)])
def test_saturated_stars_stay_saturated_and_keep_their_profile(peak, psf_sigma):
    distances = np.hypot(ROWS % 32 - 15.8, COLUMNS % 32 - 16.1) / psf_sigma
    clean = 100 + peak * np.exp(-(distances**2) / 2)
    noisy = np.random.default_rng(0).poisson(clean).clip(0, 16383).astype(np.uint16)
    model = NoiseModel.from_sigma(np.array([[50.0, 16383]]), 10)
    result = denoise(noisy, noise=replace(model, sigmas=np.sqrt(model.levels)))
    assert (result[noisy == 16383] == 16383).all()
    is_wing = (distances > 3.3) & (distances < 5.3)
    assert np.std((result - clean)[is_wing]) < np.std((noisy - clean)[is_wing])


def test_pixels_that_only_noise_saturates_are_denoised():
    noisy = np.random.default_rng(0).normal(240, 20, ROWS.shape).round().clip(0, 255)
    result = denoise(noisy, noise=NoiseModel.from_sigma(np.array([[0.0, 255]]), 20))
    assert np.mean(result[noisy == 255] > 250) < 0.01


@pytest.mark.parametrize("sigma", [4, 8])
def test_checkerboard_is_not_amplified(sigma):
    clean, pattern = load_photo(96), (-1) ** (ROWS + COLUMNS)
    result = denoise(add_noise(clean + 12 * pattern, 3), sigma)
    assert np.mean((result - clean) * pattern) < 1.01 * 12


@pytest.mark.parametrize("strength", [0.1, 0.5, 0.8])
def test_strength_below_1_leaves_uniform_noise(strength):
    clean = ndimage.gaussian_filter(load_photo(96), 3)
    errors = denoise(add_noise(clean, 20), 20, strength=strength) - clean
    block_sigmas = errors.reshape(6, 16, 6, 16).std(axis=(1, 3))
    np.testing.assert_allclose(block_sigmas, 20 * (1 - strength**2), rtol=0.3)


def test_colour_strength_below_1_scales_only_the_removed_chroma_noise():
    noisy = add_noise(load_photo(64, colour=True))
    removed = noisy - denoise(noisy, 20, channel_axis=2)
    luma = removed.mean(axis=2, keepdims=True)
    result = denoise(noisy, 20, channel_axis=2, colour_strength=0.5)
    assert np.std(noisy - result - luma - 0.25 * (removed - luma)) < 0.2
