"""The choice of patch size, atom count and sparsity on held-out tiles."""

import numpy as np
import pytest
from restoration_helpers import add_noise, load_photo, render_text

from ksvd_denoise import limit_threads, load_dictionary, train_dictionary
from ksvd_denoise.dictionaries import planes
from ksvd_denoise.dictionaries.planes import PlaneReservoir, TrainingPlane, standardize_plane
from ksvd_denoise.dictionaries.selection import select_parameters
from ksvd_denoise.dictionaries.validation_set import estimate_risk, hold_out_tiles

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def draw_lattice(size=192):
    rows, columns = np.indices((size, size))
    return np.cos(0.5 * rows + 0.1 * columns) + np.cos(0.45 * columns - 0.1 * rows)


def select_quickly(image, sigma, **options):
    return select_parameters([standardize_plane(image[None], sigma)], budget=5 * 10**9, **options)


def test_lattice_in_strong_noise_gets_large_patches_and_text_gets_many_small_ones():
    lattice = select_quickly(add_noise(draw_lattice(), 2), 2).parameters
    text = select_quickly(render_text(0), 0).parameters
    assert lattice.patch_size >= 24 and lattice.n_atoms <= 64
    assert text.patch_size <= 10 and text.n_atoms >= 256


def test_given_parameters_are_kept():
    image = add_noise(draw_lattice(96), 1)
    assert select_quickly(image, 1, patch_size=7, n_nonzero=5).parameters[::2] == (7, 5)
    assert select_quickly(image, 1, n_atoms=2000).parameters.n_atoms == 2000


def test_selection_does_not_depend_on_thread_count():
    results = []
    for thread_count in 1, 3:
        with limit_threads(thread_count):
            results.append(select_quickly(add_noise(load_photo(96)), 20).dictionary.atoms)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("image", [np.zeros((99, 99)), np.eye(3), np.full((99, 99), np.nan)])
def test_nothing_is_selected_without_detail(image):
    assert select_quickly(image, 0) is None


def test_risk_differences_match_those_against_the_clean_image():
    clean = draw_lattice(256)[None]
    noisy = TrainingPlane(np.float32(add_noise(clean, 0.5)), 0.5)
    [training_plane], tiles = hold_out_tiles([noisy], 2**15, np.random.default_rng(0))
    assert np.isnan(training_plane.values).sum() == sum(tile.scored_mask.sum() for tile in tiles)
    clean_tiles = []
    for tile in tiles:
        quadrants = [part for half in np.split(clean, 2, 1) for part in np.split(half, 2, 2)]
        quadrant = max(quadrants, key=lambda part: np.vdot(part, tile.noisy))
        target = (quadrant - quadrant.mean()) / np.hypot(0.5, 0.25)
        clean_tiles.append(tile._replace(target=target))
    small, large = (load_dictionary("dct", patch_size=size) for size in (3, 8))
    estimated, expected = (
        estimate_risk(small, some_tiles) - estimate_risk(large, some_tiles)
        for some_tiles in (tiles, clean_tiles)
    )
    assert estimated == pytest.approx(expected, rel=0.15)


def test_plane_sample_is_bounded_and_covers_every_image(monkeypatch):
    monkeypatch.setattr(planes, "MAX_SAMPLE_PIXELS", 12 * 128**2)
    reservoir = PlaneReservoir(np.random.default_rng(0))
    for index in range(6):
        values = np.zeros((1, 384, 384), np.float32)
        values[:, :128] = draw_lattice(384)[:128]
        reservoir.add_plane(TrainingPlane(values, index))
    assert sorted(plane.sigma for plane in reservoir.planes) == sorted([*range(6)] * 2)
    assert all(plane.values.any() for plane in reservoir.planes)


@pytest.mark.parametrize("shape", [(12, 12), (9, 400), (32, 32, 3)])
def test_small_images_are_trained_on(shape):
    image = np.random.default_rng(0).uniform(size=shape)
    dictionary = train_dictionary([image, np.ones((1, 1))], sigma=0, n_iterations=1)
    assert dictionary.patch_shape[0] <= shape[0]
    assert np.ceil(dictionary.training["atoms_per_patch"][0]) == dictionary.training["n_nonzero"]
