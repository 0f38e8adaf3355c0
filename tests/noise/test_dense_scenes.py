"""Blind denoising of scenes that have detail everywhere, which must not be mistaken for noise."""

import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt, gaussian_filter

from ksvd_denoise import NoiseModel, denoise, estimate_noise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPE = 160, 160


def compute_error_ratio(noisy, clean):
    """Return the RMS error of the default result over that of `noisy`."""
    return np.linalg.norm(denoise(noisy, dtype="float32") - clean) / np.linalg.norm(noisy - clean)


@pytest.mark.parametrize("peak", [1e3, 1e5])
def test_crowded_stars(rng, peak):
    fluxes = (rng.random(SHAPE) < 0.08) * rng.exponential(peak, SHAPE)
    clean = 50 + gaussian_filter(fluxes, 1.1)
    assert compute_error_ratio(rng.poisson(clean).astype(np.uint32), clean) < 1.02


def test_distance_map(rng):
    clean = 100 * distance_transform_edt(rng.random(SHAPE) > 0.01)
    assert compute_error_ratio(rng.normal(clean, 1), clean) < 1.02


def test_undemosaicked_bayer_frame(colour_photograph, rng):
    rows, columns = np.indices(colour_photograph.shape[:2])
    clean = (colour_photograph * [0.5, 1, 0.7])[rows, columns, rows % 2 + columns % 2]
    assert compute_error_ratio(rng.normal(clean, 4), clean) < 1.02


def test_steep_slope_does_not_change_the_estimate(rng):
    noisy = rng.normal(300.0 * np.indices(SHAPE).sum(axis=0), 5)
    assert estimate_noise(noisy).sigma == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("shape", [(8, 96, 96), (3, 128, 128)])
def test_static_texture_in_a_series_is_not_noise(rng, shape):
    clean = np.broadcast_to(rng.normal(500, 25, shape[1:]), shape)
    noisy = rng.normal(clean, 6)
    model = estimate_noise(noisy)
    assert model.sigma == pytest.approx(6, rel=0.1)
    assert NoiseModel.from_dict(model.as_dict()).has_static_texture
    assert compute_error_ratio(noisy, clean) < 1


def test_duplicate_frames_do_not_hide_the_noise(rng):
    noisy = rng.normal(100, 10, (3, 96, 96)).repeat(2, axis=0)
    assert estimate_noise(noisy).sigma == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize("period", [20, 400])
def test_noise_free_rings_are_unchanged(period):
    radii = np.hypot(*(np.indices(SHAPE) - 70))
    drawing = np.uint8(255) * (radii % period // 1 == 15)
    np.testing.assert_array_equal(denoise(drawing), drawing)
