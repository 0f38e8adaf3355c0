"""The noise of a bright area stays out of a dark one, and rare dark points are kept."""

import numpy as np
import pytest
from scipy import signal

from ksvd_denoise import denoise


@pytest.mark.parametrize(("contrast", "max_error_ratio"), [(300, 0.4), (1e4, 1.02)])
def test_speckle_of_a_bright_area_does_not_spill_into_a_dark_one(contrast, max_error_ratio):
    clean = np.ones((192, 192))
    clean[70:120, 60:100] = contrast
    noisy = clean * np.random.default_rng(1).gamma(4, 0.25, clean.shape)
    errors = (denoise(noisy, preset="fast") - clean)[clean == 1]
    assert np.sqrt(np.mean(errors**2)) < max_error_ratio * 0.5


@pytest.mark.parametrize("seed", range(3))
def test_interference_nulls_are_not_removed_as_dead_pixels(seed):
    rng, times = np.random.default_rng(seed), np.linspace(0, 1, 10_000)
    chirps = [signal.chirp(times, start, 1, stop) for start, stop in rng.uniform(0, 5000, (30, 2))]
    magnitudes = abs(signal.stft(sum(chirps), nperseg=320, noverlap=256)[2])
    noisy = rng.normal(magnitudes, magnitudes.std() / 200)
    np.testing.assert_array_equal(
        denoise(noisy, preset="fast"), denoise(noisy, preset="fast", hot_pixels="keep")
    )
