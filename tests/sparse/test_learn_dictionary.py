"""`learn_dictionary`: the atom update, atom replacement, stopping and validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ksvd_denoise import learn_dictionary, sparse_code
from ksvd_denoise.errors import InputError
from ksvd_denoise.parallel import limit_threads
from ksvd_denoise.sparse.coding import MAX_BATCH_SIZE


@pytest.fixture(params=["approximate", "exact"])
def update(request):
    return request.param


@pytest.fixture
def make_sparse_signals(make_problem, rng):
    """A factory of 3-sparse signals at 20 dB SNR and their atoms, as in the K-SVD paper."""

    def generate_signals(n_signals=1500, length=20, n_atoms=50):
        noise, atoms = make_problem(n_signals, length, n_atoms)
        codes = np.pad(rng.standard_normal((n_signals, 3)), ((0, 0), (0, n_atoms - 3)))
        clean = rng.permuted(codes, axis=1) @ atoms
        return clean + 0.1 * clean.std() * noise, atoms

    return generate_signals


def count_recovered_atoms(true_atoms, learned):
    """Return how many `true_atoms` have |correlation| > 0.99 with a learned atom."""
    return np.count_nonzero(1 - abs(true_atoms @ learned.atoms.T).max(axis=1) < 0.01)


def run_reference_sweep(signals, atoms, codes, valid_mask, update):
    """Return the atoms and the RMS error after the paper's update. `codes` is modified."""
    atoms = atoms.astype(float)
    for atom in range(len(atoms)):
        support = np.flatnonzero(codes[:, atom])
        coefficients, is_valid = codes[support, atom], valid_mask[support]
        contribution = np.outer(coefficients, atoms[atom])
        error_matrix = is_valid * (signals[support] - codes[support] @ atoms + contribution)
        if update == "exact":
            new_atom = np.linalg.svd(np.where(is_valid, error_matrix, contribution)).Vh[0]
            new_atom *= np.sign(new_atom @ atoms[atom])
        else:
            new_atom = coefficients @ error_matrix / (coefficients**2 @ is_valid)
        atoms[atom] = new_atom / np.linalg.norm(new_atom)
        codes[support, atom] = error_matrix @ atoms[atom] / (is_valid @ atoms[atom] ** 2)
    return atoms, np.sqrt(np.square(signals - codes @ atoms)[valid_mask].mean())


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("pursuit", ["omp", "mp", "bp"])
def test_one_iteration_matches_the_reference_implementation(
    make_problem, rng, dtype, atol, update, pursuit, missing_fraction
):
    signals, initial_atoms = make_problem(200, 19, 23, dtype)
    is_missing = rng.random(signals.shape) < missing_fraction
    options = {"n_nonzero": 3, "pursuit": pursuit, "mask": is_missing if missing_fraction else None}
    codes = sparse_code(signals, initial_atoms, **options).toarray().astype(float)
    atoms_per_signal = np.count_nonzero(codes) / len(codes)
    atoms, error = run_reference_sweep(signals, initial_atoms, codes, ~is_missing, update)
    learned = learn_dictionary(
        signals, 23, n_iterations=1, initial_atoms=initial_atoms, update=update, **options
    )
    assert learned.atoms.dtype == dtype
    assert_allclose(learned.atoms, atoms, atol=atol)
    assert_allclose(learned.errors, [error], atol=atol)
    assert_allclose(learned.atoms_per_signal, [atoms_per_signal])


@pytest.mark.parametrize("second_singular_value", [0.1, 0.9, 0.999])
@pytest.mark.parametrize("shape", [(300, 64), (5, 150), (40, 3)])
@pytest.mark.parametrize("initialization", ["random", "second singular vector"])
def test_exact_update_finds_the_leading_singular_vector(
    rng, dtype, second_singular_value, shape, initialization
):
    rank = min(shape)
    left, right = (np.linalg.qr(rng.standard_normal((size, rank))).Q for size in shape)
    trailing_values = np.linspace(second_singular_value, second_singular_value / 2, rank - 1)
    signals = left * [1, *trailing_values] @ right.T
    atom = rng.standard_normal(shape[1]) if initialization == "random" else right[:, 1]
    learned = learn_dictionary(
        signals.astype(dtype), 1, n_nonzero=1, n_iterations=1, initial_atoms=[atom], update="exact"
    ).atoms[0]
    # The condition number of a singular vector is inversely proportional to the spectral gap.
    atol = 20 * np.finfo(dtype).eps / (1 - second_singular_value)
    assert_allclose(learned * np.sign(learned @ right[:, 0]), right[:, 0], rtol=0, atol=atol)


def test_exact_update_fits_signals_of_very_different_magnitude(dtype, atol):
    true_atoms = np.array([[1, 0, 0], [0, 0.6, 0.8]])
    signals = (true_atoms * [[1], [np.finfo(dtype).tiny ** 0.7]]).astype(dtype)
    learned = learn_dictionary(
        signals, 2, n_nonzero=1, n_iterations=1, initial_atoms=np.eye(3)[:2], update="exact"
    )
    assert_allclose(learned.atoms, true_atoms, atol=atol)


def test_generating_dictionary_is_recovered(make_sparse_signals, update):
    recovered_counts = []
    for _ in range(3):
        signals, true_atoms = make_sparse_signals()
        learned = learn_dictionary(signals, 50, n_nonzero=3, n_iterations=80, update=update)
        recovered_counts.append(count_recovered_atoms(true_atoms, learned))
    assert np.mean(recovered_counts) >= 49


def test_generating_dictionary_is_recovered_with_missing_entries(make_sparse_signals, rng, update):
    signals, true_atoms = make_sparse_signals(1500, 32, 24)
    is_missing = rng.random(signals.shape) < 0.3
    signals[is_missing] = np.nan
    learned = learn_dictionary(
        signals, 24, n_nonzero=3, n_iterations=40, mask=is_missing, update=update
    )
    assert count_recovered_atoms(true_atoms, learned) >= 23


def test_correct_initial_atoms_keep_their_indices(make_sparse_signals, update):
    signals, true_atoms = make_sparse_signals()
    learned = learn_dictionary(
        signals, 50, n_nonzero=3, n_iterations=5, initial_atoms=true_atoms, update=update
    )
    assert np.vecdot(learned.atoms, true_atoms).min() > 0.99


def test_codes_become_sparser_with_a_tolerance(make_sparse_signals):
    learned = learn_dictionary(make_sparse_signals()[0], 50, tolerance=0.3, n_iterations=30)
    assert learned.errors.max() <= np.sqrt(0.3 / 20)
    assert learned.atoms_per_signal[-1] < 0.6 * learned.atoms_per_signal[0]


@pytest.mark.parametrize(
    "redundant_atom", [[1, 0, 0, 0], [0, 0, 0, 1]], ids=["duplicate", "unused"]
)
def test_redundant_atom_is_replaced(rng, redundant_atom):
    signals = np.eye(4)[np.arange(60) % 3] * rng.uniform(1, 2, (60, 1))
    initial_atoms = [[1, 0, 0, 0], [0, 1, 0, 0], redundant_atom]
    learned = learn_dictionary(signals, 3, n_nonzero=1, initial_atoms=initial_atoms)
    assert_allclose(abs(learned.atoms), np.eye(4)[:3], atol=1e-9)


def test_atom_that_represents_two_directions_is_split(rng):
    true_atoms = np.array([[0.8, 0.6, 0], [0.8, -0.6, 0]])
    signals = np.vstack([true_atoms[np.arange(100) % 2] * rng.normal(size=(100, 1)), [0, 0, 0.1]])
    learned = learn_dictionary(signals, 2, n_nonzero=1, initial_atoms=np.eye(3)[[0, 2]])
    assert count_recovered_atoms(true_atoms, learned) == 2


def test_convergence_stops_early_and_completes_the_progress(make_sparse_signals):
    signals, true_atoms = make_sparse_signals()
    options = {"n_nonzero": 3, "initial_atoms": true_atoms, "n_iterations": 12}
    fractions = []
    learned = learn_dictionary(signals, 50, convergence=1e-3, progress=fractions.append, **options)
    assert len(fractions) == len(learned.errors) < 12
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert len(learn_dictionary(signals, 50, convergence=0, **options).errors) == 12


def test_result_depends_on_the_seed_but_not_on_threads_or_layout(
    make_sparse_signals, dtype, update
):
    signals = make_sparse_signals(2 * MAX_BATCH_SIZE + 7)[0].astype(dtype)
    signals.flags.writeable = False

    def learn_atoms(signals, thread_count, seed):
        with limit_threads(thread_count):
            return learn_dictionary(
                signals, 50, n_nonzero=3, n_iterations=8, seed=seed, update=update
            ).atoms

    atoms = learn_atoms(signals, thread_count=1, seed=1)
    assert_array_equal(learn_atoms(np.asfortranarray(signals), thread_count=3, seed=1), atoms)
    assert not np.allclose(learn_atoms(signals, thread_count=1, seed=2), atoms)


@pytest.mark.parametrize("sign", [-1, 1])
def test_result_is_invariant_to_the_scale_of_the_signals(
    make_sparse_signals, dtype, atol, update, sign
):
    signals = make_sparse_signals(300)[0].astype(dtype)
    scale = 2.0 ** (sign * (100 if dtype == np.float32 else 500))
    unscaled = learn_dictionary(signals, 20, tolerance=1, n_iterations=4, update=update)
    scaled = learn_dictionary(
        signals * scale, 20, tolerance=scale**2, n_iterations=4, update=update
    )
    assert_allclose(scaled.atoms, unscaled.atoms, atol=atol)
    assert_allclose(scaled.errors / scale, unscaled.errors, atol=atol)


@pytest.mark.parametrize(
    "signals",
    [np.zeros((9, 5)), np.ones((9, 5)), np.eye(5)[:2], np.arange(9.0)[:, None]],
    ids=["zero", "equal", "fewer than atoms", "one entry"],
)
@pytest.mark.parametrize("n_atoms", [2, 7])
def test_degenerate_signals_give_unit_atoms_that_fit(signals, n_atoms, dtype, atol, update):
    learned = learn_dictionary(signals.astype(dtype), n_atoms, n_nonzero=2, update=update)
    assert_allclose(np.linalg.norm(learned.atoms, axis=1), np.ones(n_atoms), atol=atol)
    assert learned.errors[-1] < atol


def test_zero_iterations_return_the_normalized_initial_atoms():
    learned = learn_dictionary([[1, 2]], 1, n_nonzero=1, n_iterations=0, initial_atoms=[[3, 4]])
    assert_allclose(learned.atoms, [[0.6, 0.8]])
    assert len(learned.errors) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"signals": np.ones((0, 3))}, "signals must have at least 1 row"),
        ({"signals": [[1, np.inf, 3]]}, "finite"),
        ({"n_atoms": 0}, "n_atoms"),
        ({"n_nonzero": None}, "n_nonzero"),
        ({"n_iterations": -1}, "n_iterations"),
        ({"update": "svd"}, "update"),
        ({"seed": -1}, "seed"),
        ({"convergence": np.nan}, "convergence"),
        ({"initial_atoms": np.eye(3)}, "initial_atoms must have n_atoms=2 rows, got 3"),
        ({"initial_atoms": np.eye(2)}, "initial_atoms .* rows of 3 values"),
    ],
)
def test_error_names_the_invalid_argument(overrides, message):
    with pytest.raises(InputError, match=message):
        learn_dictionary(**{"signals": np.eye(3), "n_atoms": 2, "n_nonzero": 1} | overrides)
