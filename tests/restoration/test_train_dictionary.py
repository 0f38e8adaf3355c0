"""`train_dictionary`, the built-in dictionaries and the `Dictionary` class."""

import numpy as np
import pytest
from restoration_helpers import add_noise, assert_progress_completes, compute_psnr_gain, load_photo

from ksvd_denoise import Dictionary, InputError, denoise, limit_threads, train_dictionary
from ksvd_denoise.dictionaries.builtin import get_builtin_dictionary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GREY, COLOUR = load_photo(), load_photo(colour=True)


def train_small_dictionary(images, **options):
    """Call `train_dictionary` with defaults that make it fast."""
    return train_dictionary(images, **{"n_atoms": 32, "n_iterations": 4, "sigma": 0, **options})


def create_sinusoid_texture(phase):
    """Return a 64×64 sum of two sinusoids, the first of them shifted by `phase`."""
    rows, columns = np.indices((64, 64))
    return 128 + 40 * np.sin(rows + 0.6 * columns + phase) + 40 * np.sin(1.3 * columns - 0.5 * rows)


@pytest.mark.parametrize("sigma", [0, 10])
def test_trained_atoms_outperform_natural_atoms_on_the_same_texture(sigma):
    training_image = add_noise(create_sinusoid_texture(0), sigma, seed=1)
    trained = train_small_dictionary([training_image], sigma=None if sigma else 0, n_iterations=10)
    clean = create_sinusoid_texture(2)
    noisy = add_noise(clean)
    result, baseline = (
        denoise(noisy, 20, preset="classic", dictionary=dictionary, mode="fixed")
        for dictionary in (trained, "natural")
    )
    assert compute_psnr_gain(result, baseline, clean) > 1


@pytest.mark.parametrize(
    ("images", "options", "expected_shape"),
    [
        ([GREY, COLOUR], {}, (32, 1, 10, 10)),
        ([COLOUR, GREY], {}, (32, 3, 10, 10)),
        ([COLOUR], {"colour": False, "patch_size": 2}, (32, 1, 2, 2)),
        ([GREY], {"colour": True, "patch_size": 16}, (32, 3, 16, 16)),
        ([np.ones((1, 1)), np.zeros((30, 30)), GREY * 1e-20], {}, (32, 1, 10, 10)),
        ([GREY * 1e200], {}, (32, 1, 10, 10)),
        ([np.where(np.eye(64), np.nan, GREY)], {}, (32, 1, 10, 10)),
        ([GREY], {"pursuit": "mp", "update": "exact"}, (32, 1, 10, 10)),
        ([GREY], {"pursuit": "bp"}, (32, 1, 10, 10)),
    ],
)
def test_atoms_have_unit_norm_and_zero_mean(images, options, expected_shape):
    dictionary = train_small_dictionary(
        iter(images), **{"patch_size": 10, "n_nonzero": 2, **options}
    )
    assert dictionary.patches.shape == expected_shape
    assert dictionary.training["n_images"] == len(images)
    np.testing.assert_allclose(np.linalg.norm(dictionary.atoms, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(dictionary.patches.mean(axis=(2, 3)), 0, atol=1e-3)


def test_atoms_depend_on_the_seed_but_not_on_thread_count():
    with limit_threads(1):
        expected = train_small_dictionary([GREY]).atoms
    with limit_threads(3):
        np.testing.assert_array_equal(train_small_dictionary([GREY]).atoms, expected)
    assert not np.array_equal(train_small_dictionary([GREY], seed=1).atoms, expected)


def test_patch_count_is_limited_and_progress_is_reported():
    fractions = []
    dictionary = train_small_dictionary([GREY] * 12, n_patches=500, progress=fractions.append)
    assert dictionary.training["n_patches"] == 500
    assert_progress_completes(fractions)


def test_training_continues_from_initial_atoms():
    initial = train_small_dictionary([GREY], n_iterations=20)
    continued = train_small_dictionary([GREY], initial=initial, n_iterations=1, seed=5)
    correlations = (initial.atoms * continued.atoms).sum(axis=1)
    assert np.median(abs(correlations)) > 0.95


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([], {}, "images is empty"),
        ([np.zeros((40, 40))], {}, "too few"),
        ([np.zeros((40, 40, 2))], {}, "channels"),
        (COLOUR, {}, "list"),
        ([GREY], {"n_atoms": 0}, "atoms"),
        ([GREY], {"patch_size": 33}, "patch_size"),
        ([GREY], {"n_patches": 0}, "n_patches"),
        ([GREY], {"pursuit": "lasso"}, "pursuit"),
        (
            [GREY],
            {"initial": get_builtin_dictionary("dct", "grey")},
            "contradicts the initial dictionary",
        ),
    ],
)
def test_invalid_training_arguments_are_rejected(images, options, message):
    with pytest.raises(InputError, match=message):
        train_small_dictionary(images, **options)


@pytest.mark.parametrize("name", ["natural", "dct"])
@pytest.mark.parametrize("colour_space", ["grey", "opponent"])
def test_builtin_dictionaries_span_all_zero_mean_patches(name, colour_space):
    dictionary = get_builtin_dictionary(name, colour_space)
    rank = np.linalg.matrix_rank(dictionary.atoms, tol=1e-4)
    assert rank >= dictionary.atoms.shape[1] - dictionary.n_channels


@pytest.mark.parametrize("scale", [5, 1e-200, 1e200])
def test_dictionary_stores_a_read_only_normalized_copy(scale):
    atoms = scale * np.eye(6)
    dictionary = Dictionary(atoms, (2, 3))
    np.testing.assert_allclose(dictionary.atoms, np.eye(6))
    assert atoms[0, 0] == scale and not dictionary.atoms.flags.writeable


@pytest.mark.parametrize(
    "arguments",
    [
        (np.eye(4), (1, 4)),
        (np.eye(4), (2, 3)),
        (np.eye(4), (2, 2), "opponent"),
        (np.eye(4), (2, 2), "lab"),
        (np.eye(5), (2.5, 2)),
        (np.zeros((3, 4)), (2, 2)),
        (np.zeros((0, 4)), (2, 2)),
        (np.full((3, 4), np.nan), (2, 2)),
    ],
)
def test_invalid_dictionary_arguments_are_rejected(arguments):
    with pytest.raises(InputError):
        Dictionary(*arguments)


def test_training_records_the_error_of_each_iteration():
    training = train_small_dictionary([GREY], patch_size=6, n_nonzero=3).training
    assert len(training["errors"]) == training["n_iterations"] == 4
    assert 1 > training["errors"][0] > training["errors"][-1] > 0
    assert training["atoms_per_patch"] == pytest.approx([3] * 4, abs=0.05)


def test_error_bound_sets_the_number_of_atoms_per_patch():
    # Each sinusoid spans two dimensions, so about four atoms reach the noise level.
    noisy = add_noise(create_sinusoid_texture(0), 2)
    options = {"patch_size": 8, "n_atoms": 8, "sigma": 2, "n_iterations": 10}
    tight, loose = (
        train_small_dictionary([noisy], error_gain=gain, **options).training for gain in (1.15, 15)
    )
    assert 3 < tight["atoms_per_patch"][-1] < 5
    assert tight["errors"][-1] == pytest.approx(2 / 40, rel=0.15)  # The texture's RMS is 40.
    assert loose["atoms_per_patch"][-1] < 1.5
    with pytest.raises(InputError, match="sigma=0"):
        train_small_dictionary([GREY], error_gain=1.15)
