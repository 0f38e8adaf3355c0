"""The default learns a dictionary where that pays, tests a given one, and invents nothing."""

import numpy as np
import pytest
from restoration_helpers import add_noise, compute_psnr_gain, load_photo
from scipy.ndimage import gaussian_filter

from ksvd_denoise import Denoiser, Dictionary, InputError, denoise, limit_threads, load_dictionary

SIGMA = 25
GLYPHS = np.random.default_rng(3).random((6, 6, 6)) < 0.5  # The last is used only once.
RANDOM_DICTIONARY = Dictionary(np.random.default_rng(0).standard_normal((64, 36)), (6, 6))


def draw_glyph_grid(seed, count=16):
    """Return `count` × `count` cells of 8×8 pixels, each with one of the first five `GLYPHS`."""
    cells = np.pad(GLYPHS, [(0, 0), (1, 1), (1, 1)])
    indices = np.random.default_rng(seed).integers(5, size=(count, count))
    return 200 - 140.0 * cells[indices].swapaxes(1, 2).reshape(8 * count, -1)


CLEAN = draw_glyph_grid(0)
NOISY = add_noise(CLEAN, SIGMA)


@pytest.fixture(scope="module")
def glyph_dictionary():
    return Denoiser.fit([add_noise(draw_glyph_grid(1), SIGMA, 1)], SIGMA).dictionary


def get_mode(image, sigma=SIGMA, **options):
    """Return how the dictionary for `image` came about: by which mode, or else its name."""
    training = Denoiser.fit([image], sigma, **options).dictionary.training
    return training.get("mode") or training.get("name")


@pytest.mark.parametrize("channel_axis", [None, -1])
def test_default_learns_a_repeating_subject(channel_axis):
    clean = CLEAN[..., None] * [1, 0.8, 0.6] if channel_axis else CLEAN
    noisy = add_noise(clean, SIGMA)
    learned, bundled = (
        denoise(noisy, SIGMA, channel_axis=channel_axis, dictionary=name)
        for name in (None, "natural")
    )
    assert compute_psnr_gain(learned, bundled, clean) > 2


def test_only_standard_and_best_learn_and_only_where_it_pays():
    assert [get_mode(NOISY, preset=name) for name in ("fast", "best")] == ["natural", "learn"]
    photograph = add_noise(load_photo(192), SIGMA)
    assert [get_mode(photograph, preset=name) for name in ("standard", "best")] == ["natural"] * 2


def test_stripe_noise_is_not_learned():
    rng = np.random.default_rng(0)
    noisy = add_noise(np.zeros((192, 192)), 10) + rng.normal(0, 12, 192)
    denoiser = Denoiser.fit([noisy], preset="best")
    assert not denoiser.noise.is_white
    assert denoiser.dictionary.training["name"] == "natural"


def test_coarse_grain_is_not_learned():
    grain = gaussian_filter(add_noise(np.zeros((256, 256)), 40), 0.9)
    denoiser = Denoiser.fit([gaussian_filter(load_photo(256), 1.5) + grain], preset="best")
    assert not denoiser.noise.is_white
    assert denoiser.dictionary.training.get("name") == "natural"


def test_learning_equals_mode_learn_on_any_number_of_threads():
    with limit_threads(1):
        expected = denoise(NOISY, SIGMA, mode="learn")
    with limit_threads(3):
        np.testing.assert_array_equal(denoise(NOISY, SIGMA), expected)


def test_stack_is_denoised_with_a_learned_dictionary():
    clean = np.array([np.roll(CLEAN[:96, :96], shift, axis=1) for shift in range(3)])
    noisy = add_noise(clean, SIGMA)
    bundled = denoise(noisy, SIGMA, dictionary="natural")
    assert compute_psnr_gain(denoise(noisy, SIGMA), bundled, clean) > 0.5


def test_given_dictionary_is_used_only_if_it_fits(glyph_dictionary):
    photograph = add_noise(load_photo(128), SIGMA)
    assert Denoiser.fit([NOISY], SIGMA, dictionary=glyph_dictionary).dictionary is glyph_dictionary
    for dictionary in glyph_dictionary, RANDOM_DICTIONARY:
        result = denoise(photograph, SIGMA, dictionary=dictionary)
        np.testing.assert_array_equal(result, denoise(photograph, SIGMA))


def test_large_atoms_of_a_faint_lattice_are_used():
    rows, columns = np.indices((160, 320))
    clean = 4 * np.exp(np.cos(rows / 2.1 + columns / 9) + np.cos(columns / 2.3))
    training, noisy = np.hsplit(add_noise(clean, 14), 2)
    dictionary = Denoiser.fit([training], 14, mode="learn", patch_size=32).dictionary
    denoiser = Denoiser.fit([noisy], 14, dictionary=dictionary)
    assert denoiser.dictionary is dictionary
    bundled = denoise(noisy, 14, dictionary="natural")
    assert compute_psnr_gain(denoiser.apply(noisy), bundled, clean[:, 160:]) > 1


def test_explicit_mode_skips_the_test():
    denoiser = Denoiser.fit([NOISY], SIGMA, dictionary=RANDOM_DICTIONARY, mode="fixed")
    assert denoiser.dictionary is RANDOM_DICTIONARY
    assert get_mode(NOISY, mode="fixed") == "natural"
    assert get_mode(add_noise(load_photo(96), SIGMA), preset="fast", mode="learn") == "learn"


@pytest.mark.parametrize("preset", ["classic", "standard"])
@pytest.mark.parametrize("name", ["natural", "dct"])
def test_named_dictionary_is_not_relearned(preset, name):
    assert get_mode(NOISY, preset=preset, dictionary=name) == name


@pytest.mark.parametrize("preset", ["fast", "standard"])
def test_flat_noise_stays_flat_with_a_subject_dictionary(glyph_dictionary, preset):
    noisy = add_noise(np.full((96, 96), 200.0), SIGMA)
    result = denoise(noisy, SIGMA, preset=preset, dictionary=glyph_dictionary, mode="fixed")
    assert result.std() < SIGMA / 12
    assert abs(result - 200).max() < SIGMA / 2


def test_vacancy_and_unique_glyph_survive_learning():
    clean = CLEAN.copy()
    vacancy, unique = np.s_[41:47, 41:47], np.s_[81:87, 65:71]
    clean[vacancy], clean[unique] = 200, 200 - 140 * GLYPHS[-1]
    noisy = add_noise(clean, SIGMA)
    assert get_mode(noisy) == "learn"
    result = denoise(noisy, SIGMA)
    assert abs(result[vacancy] - 200).max() < SIGMA
    np.testing.assert_array_equal(result[unique] < 130, GLYPHS[-1])


@pytest.mark.parametrize("preset", ["classic", "fast"])
def test_parameters_shape_the_learned_dictionary(preset):
    options = {"preset": preset, "mode": "learn", "patch_size": 5, "atoms": 40, "iterations": 2}
    dictionary = Denoiser.fit([NOISY], SIGMA, **options).dictionary
    assert dictionary.patches.shape == (40, 1, 5, 5)
    assert len(dictionary.training["errors"]) == 2


def test_seed_selects_the_training_patches():
    first, repeated, other = (
        Denoiser.fit([NOISY], SIGMA, mode="learn", atoms=32, seed=seed).dictionary.atoms
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_dct_dictionary_comes_in_the_requested_size():
    denoiser = Denoiser.fit([NOISY], SIGMA, dictionary="dct", patch_size=6, atoms=100)
    expected = load_dictionary("dct", patch_size=6, n_atoms=100)
    np.testing.assert_array_equal(denoiser.dictionary.atoms, expected.atoms)


def test_stride_and_error_gain_give_block_means():
    """With a bound that every patch meets, the result is the mean of each disjoint patch."""
    result = denoise(NOISY, SIGMA, preset="classic", dictionary="dct", stride=8, error_gain=50)
    means = NOISY.reshape(16, 8, 16, 8).mean(axis=(1, 3))
    # `classic` mixes in the input, with a weight of λ / (λ + 64) for λ = 30 / σ.
    weight = 30 / 255 * np.ptp(NOISY) / SIGMA
    expected = (64 * np.kron(means, np.ones((8, 8))) + weight * NOISY) / (64 + weight)
    np.testing.assert_allclose(result, expected, atol=0.01)


def test_sparsity_limits_the_fit():
    options = {"preset": "classic", "dictionary": "dct", "stride": 4, "error_gain": 1}
    one_atom, many_atoms = (denoise(NOISY, SIGMA, sparsity=n, **options) for n in (1, 30))
    assert abs(one_atom - many_atoms).mean() > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch_size": 8}, "patch_size=8 applies only with mode=learn"),
        ({"atoms": 64, "mode": "tune"}, "atoms=64 applies only with mode=learn"),
        ({"iterations": 3, "preset": "classic", "dictionary": "dct"}, "iterations=3 applies only"),
        ({"seed": 1, "mode": "fixed"}, "seed=1 applies only"),
        ({"stride": 0}, "stride"),
        ({"error_gain": -1}, "error_gain"),
    ],
)
def test_parameter_that_does_not_apply_is_rejected_by_name(options, message):
    with pytest.raises(InputError, match=message):
        denoise(NOISY, SIGMA, **options)
