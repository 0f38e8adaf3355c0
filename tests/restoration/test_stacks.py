"""Joint denoising and inpainting of the planes of a stack."""

import numpy as np
import pytest
from restoration_helpers import (
    add_noise,
    assert_progress_completes,
    compute_psnr,
    compute_psnr_gain,
    create_random_mask,
    erase_pixels,
    load_photo,
)
from scipy.ndimage import gaussian_filter

from ksvd_denoise import NoiseModel, denoise, inpaint, limit_threads
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.restoration import tiling
from ksvd_denoise.restoration.plane_relations import estimate_plane_gains

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_drifting_stack(n_planes=8, size=64, colour=False, speed=2):
    """Return crops of a photograph that move by 1 pixel in y and `speed` in x per plane."""
    scene = load_photo(size + 2 * speed * n_planes, colour)
    return np.array([scene[t : t + size, speed * t : speed * t + size] for t in range(n_planes)])


@pytest.mark.parametrize("preset", ["fast", "standard", "best"])
@pytest.mark.parametrize("colour", [False, True])
def test_neighbours_improve_a_drifting_stack(preset, colour):
    clean = create_drifting_stack(colour=colour)
    noisy = add_noise(clean, 25)
    options = {"channel_axis": -1 if colour else None, "preset": preset}
    per_plane = denoise(noisy, neighbours=0, **options)
    assert compute_psnr_gain(denoise(noisy, **options), per_plane, clean) > 1.5


@pytest.mark.parametrize("options", [{"neighbours": 0}, {"preset": "classic", "mode": "fixed"}])
def test_per_plane_modes_match_denoising_each_plane_separately(options):
    noisy = add_noise(create_drifting_stack(3))
    expected = [denoise(plane, 20, **options) for plane in noisy]
    # A plane alone is centred on another median, and rounding can then select another atom.
    differences = denoise(noisy, 20, **options) - expected
    assert differences.std() < 0.05
    assert abs(differences).max() < 1


def test_static_scene_is_nearly_as_clean_as_its_denoised_mean():
    clean = load_photo(96)
    noisy = add_noise(np.array([clean] * 8), 25)
    assert (
        compute_psnr(denoise(noisy), clean) > compute_psnr(denoise(noisy.mean(axis=0)), clean) - 1
    )


def test_flash_does_not_leak_into_adjacent_frames():
    clean = np.array([load_photo()] * 9)
    flash = 120 * np.exp(-np.sum((np.indices((64, 64)) - 30) ** 2, axis=0) / 18)
    offsets = []
    for seed in range(3):
        noisy = add_noise(clean, 15, seed)
        noisy[4] += flash
        offsets.append((denoise(noisy) - clean)[:, 29:32, 29:32].mean(axis=(1, 2)))
    flash_fractions = np.mean(offsets, axis=0) / flash[29:32, 29:32].mean()
    assert flash_fractions[4] > 0.9 and abs(flash_fractions[[3, 5]]).max() < 0.04


def test_moving_spot_does_not_leak_into_the_next_frame():
    rows, columns = np.indices((64, 64))
    clean = np.array(
        [90 * np.exp(-((rows - 30) ** 2 + (columns - 8 - 7 * t) ** 2) / 8) for t in range(8)]
    )
    result, frame_indices = denoise(add_noise(clean, 12)), np.arange(1, 8)
    assert result[frame_indices, 30, 8 + 7 * frame_indices].mean() > 0.9 * 90
    assert abs(result[frame_indices, 30, 1 + 7 * frame_indices].mean()) < 0.04 * 90


def test_scene_cut_does_not_leak_and_flicker_is_preserved():
    first_scene, second_scene = load_photo(), load_photo(200)[:64, :64]
    flicker = np.array([1, 0.9, 1.05, 0.95, 1] * 2)[:, None, None]
    clean = np.array([first_scene] * 5 + [second_scene] * 5) * flicker
    errors = denoise(add_noise(clean, 20)) - clean
    scene_difference = first_scene - first_scene.mean() - second_scene + second_scene.mean()
    # Project the errors of the two frames at the cut onto the difference between the scenes.
    leakage = np.sum(errors[4:6] * scene_difference, axis=(1, 2)) / np.sum(scene_difference**2)
    assert abs(leakage).max() < 0.02
    assert abs(errors.mean(axis=(1, 2))).max() < 1


def test_unrelated_planes_are_denoised_separately():
    photo = load_photo(256)
    clean = np.array([photo[:128, :128], photo[128:, 128:], photo[:128, 128:].T])
    noisy = np.array([add_noise(page, 5 + 10 * index, index) for index, page in enumerate(clean)])
    np.testing.assert_array_equal(denoise(noisy), [denoise(page) for page in noisy])


@pytest.mark.parametrize("temporal_sigma", [0, 8])
def test_fixed_pattern_noise_does_not_degrade_joint_denoising(temporal_sigma):
    clean = np.array([load_photo(96)] * 7)
    noisy = add_noise(clean, temporal_sigma, 1) + add_noise(np.zeros((96, 96)), 20)
    assert compute_psnr_gain(denoise(noisy), denoise(noisy, neighbours=0), clean) > -0.05


def test_noisier_frame_gets_its_own_noise_level():
    clean = np.array([load_photo(96)] * 12)
    noisy = add_noise(clean, 8)
    noisy[5] = add_noise(clean[5], 30, 1)
    assert compute_psnr_gain(denoise(noisy)[5], denoise(noisy[5]), clean[5]) > 0


@pytest.mark.parametrize("axis_order", [(0, 1, 2, 3), (1, 0, 2, 3)])
@pytest.mark.parametrize(("frame_count", "scene_count"), [(7, 2), (4, 6)])
def test_axis_with_more_similar_planes_is_denoised_jointly(frame_count, scene_count, axis_order):
    """With 4 frames of 6 unrelated scenes, the similar planes are along the shorter axis."""
    photo = load_photo(256)
    corners = [(28, 28), (104, 104), (60, 150), (150, 60), (190, 190), (100, 20)][:scene_count]
    scenes = [photo[top : top + 48, left : left + 48] for top, left in corners]
    clean = np.array([scenes] * frame_count).transpose(axis_order)
    noisy = add_noise(clean, 25)
    assert compute_psnr_gain(denoise(noisy), denoise(noisy, neighbours=0), clean) > 2


def test_chunked_result_is_independent_of_thread_count_and_close_to_unchunked(monkeypatch):
    clean = create_drifting_stack(13, 40, speed=1)
    noisy, fractions, results = add_noise(clean), [], []
    untiled = denoise(noisy, 20)
    monkeypatch.setattr(tiling, "MAX_TILE_VALUES", 1000)
    monkeypatch.setattr(tiling, "SLAB_PLANE_RANGE", (5, 5))
    for thread_count in 1, 3:
        fractions.clear()
        with limit_threads(thread_count):
            results.append(denoise(noisy, 20, progress=fractions.append))
        assert_progress_completes(fractions)
    np.testing.assert_array_equal(*results)
    assert compute_psnr_gain(results[0], untiled, clean) > -0.3 and (results[0] != untiled).any()


def test_neighbours_improve_inpainting():
    clean = create_drifting_stack(5, 48)
    mask = create_random_mask(clean.shape, 0.6)
    damaged = erase_pixels(clean, mask)
    per_plane = inpaint(damaged, mask, neighbours=0)
    assert compute_psnr_gain(inpaint(damaged, mask), per_plane, clean) > 2


def test_blank_first_plane_does_not_degrade_inpainting():
    clean = create_drifting_stack(5, 48) / 255
    clean[0] = 0
    mask = create_random_mask(clean.shape, 0.5)
    damaged = erase_pixels(clean, mask)
    with_blank_plane = inpaint(damaged, mask)[1:]
    without_blank_plane = inpaint(damaged[1:], mask[1:])
    assert compute_psnr_gain(with_blank_plane, without_blank_plane, clean[1:]) > -1


def test_frame_with_more_photon_noise_is_as_clean_as_when_denoised_separately():
    intensity = np.repeat([10 + 0.8 * gaussian_filter(load_photo(128), 1)], 12, axis=0)
    intensity[5] *= 10
    counts = np.random.default_rng(0).poisson(intensity).astype(float)
    errors = [np.std(result - intensity[5]) for result in (denoise(counts)[5], denoise(counts[5]))]
    assert errors[0] < 1.04 * errors[1]


@pytest.mark.parametrize("sigma", [None, 15])
def test_interlaced_planes_are_filled_and_denoised_jointly(sigma):
    clean = np.array([load_photo(48)] * 5)
    mask = np.zeros(clean.shape, bool)
    mask[::2, ::2] = mask[1::2, 1::2] = True
    damaged = erase_pixels(add_noise(clean, sigma or 0), mask)
    per_plane = inpaint(damaged, mask, sigma=sigma, neighbours=0)
    assert compute_psnr_gain(inpaint(damaged, mask, sigma=sigma), per_plane, clean) > 2


@pytest.mark.parametrize("index", [0, 3])
def test_plane_with_less_noise_gets_its_own_gain(index):
    sigmas = np.where(np.arange(6) == index, 8, 16)
    noisy = load_photo(96) + sigmas[:, None, None] * add_noise(np.zeros((6, 96, 96)), 1)
    model = NoiseModel.from_sigma(np.array([[0.0, 255]]), 16, is_colour=False)
    gains = estimate_plane_gains(Stack(noisy[:, None], None), model)
    np.testing.assert_allclose(16 * gains[:, 0], sigmas, rtol=0.15)


def test_long_series_keeps_faint_static_texture():
    texture = np.random.default_rng(1).normal(500, 20, (32, 32))
    noisy = add_noise(np.repeat(texture[None], 32, axis=0), 20)
    mean_error = denoise(noisy).mean(axis=0) - texture
    assert mean_error.std() < 1.1 * 20 / 32**0.5  # The error of the plain mean
