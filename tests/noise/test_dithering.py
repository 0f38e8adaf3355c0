"""Dithered images are left alone, but noisy images with few levels are not."""

import numpy as np
import pytest
import skimage.data
from PIL import Image

from ksvd_denoise import denoise, estimate_noise

PHOTOGRAPH = skimage.data.astronaut()[:256:2, 100:356:2]


def test_image_dithered_to_the_web_palette_is_unchanged():
    dithered = np.array(Image.fromarray(PHOTOGRAPH).convert("P").convert("RGB"))
    np.testing.assert_array_equal(denoise(dithered, channel_axis=2), dithered)


def test_noise_is_found_in_a_4_bit_image():
    noisy = np.random.default_rng(0).normal(PHOTOGRAPH[..., 1], 20).clip(0, 255)
    assert estimate_noise((noisy / 17).round() * 17).sigma == pytest.approx(20, rel=0.25)


@pytest.mark.parametrize("max_photons", [0.3, 1, 3])
def test_amplified_photon_counts_are_noise(max_photons):
    counts = np.random.default_rng(0).poisson(PHOTOGRAPH[..., 1] / 255 * max_photons)
    assert estimate_noise(20 * counts).sigma > 0
