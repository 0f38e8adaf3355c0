"""OMP and matching pursuit, against scikit-learn and their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import orthogonal_mp

from ksvd_denoise import sparse_code
from ksvd_denoise.sparse import atoms as atom_layout
from ksvd_denoise.sparse.atoms import MAX_GRAM_ATOMS, pack_atoms, pad_to_lanes
from ksvd_denoise.sparse.omp import run_pursuit


def run_sklearn_omp(signals, atoms, **criteria):
    """Return scikit-learn's float64 OMP codes, shape (n_signals, n_atoms)."""
    codes = orthogonal_mp(atoms.T.astype(float), signals.T.astype(float), **criteria)
    return codes.T.reshape(len(signals), len(atoms))


def restrict_atoms(atoms, valid_mask):
    """Return the valid columns of `atoms` with unit-norm rows, and their original norms."""
    norms = np.linalg.norm(atoms[:, valid_mask], axis=1)
    return atoms[:, valid_mask] / norms[:, None], norms


@pytest.mark.parametrize(
    ("length", "n_atoms", "n_nonzero"),
    [(1, 1, 1), (7, 3, 3), (16, 32, 5), (21, 45, 8), (64, 256, 10), (19, MAX_GRAM_ATOMS + 5, 4)],
)
def test_omp_with_n_nonzero_matches_scikit_learn(
    make_problem, dtype, atol, length, n_atoms, n_nonzero
):
    signals, atoms = make_problem(37, length, n_atoms, dtype)
    codes = sparse_code(signals, atoms, n_nonzero=n_nonzero)
    expected = run_sklearn_omp(signals, atoms, n_nonzero_coefs=n_nonzero)
    assert_allclose(codes.toarray(), expected, atol=atol)


def test_omp_with_tolerance_matches_scikit_learn(make_problem, dtype, atol):
    signals, atoms = make_problem(dtype=dtype)
    codes = sparse_code(signals, atoms, tolerance=2.0)
    assert_allclose(codes.toarray(), run_sklearn_omp(signals, atoms, tol=2.0), atol=atol)


def test_omp_stops_at_the_first_of_two_limits(make_problem):
    signals, atoms = make_problem()
    tolerance_counts = sparse_code(signals, atoms, tolerance=4.0).count_nonzero(axis=1)
    combined_counts = sparse_code(signals, atoms, tolerance=4.0, n_nonzero=5).count_nonzero(axis=1)
    assert tolerance_counts.min() < 5 < tolerance_counts.max()
    assert_array_equal(combined_counts, np.minimum(tolerance_counts, 5))


def test_omp_stops_at_an_exact_fit(make_problem, rng, dtype, atol):
    _, atoms = make_problem(1, 64, 100, dtype)
    true_codes = rng.permuted(np.tile(np.pad([3, -2, 1], (0, 97)), (50, 1)), axis=1).astype(dtype)
    codes = sparse_code(true_codes @ atoms, atoms, n_nonzero=10)
    assert_allclose(codes.toarray(), true_codes, atol=atol)
    assert codes.nnz == np.count_nonzero(true_codes)


def test_omp_projects_onto_a_rank_deficient_dictionary(make_problem, rng, dtype, atol):
    signals, subspace = make_problem(n_atoms=6)
    atoms = rng.standard_normal((40, 6)) @ subspace
    codes = sparse_code(signals.astype(dtype), atoms, tolerance=0)
    assert codes.count_nonzero(axis=1).max() == 6
    assert_allclose(codes @ atoms, signals @ np.linalg.pinv(subspace) @ subspace, atol=atol)


def test_omp_fits_exactly_with_coherent_atoms(rng, dtype, atol):
    dct_basis = np.cos(np.outer(np.arange(16), np.arange(8)) * np.pi / 16)
    atoms = np.kron(dct_basis, dct_basis)
    signals = rng.standard_normal((100, 64)).astype(dtype)
    assert_allclose(sparse_code(signals, atoms, tolerance=0) @ atoms, signals, atol=atol)


def test_float32_omp_meets_the_tolerance_at_high_dynamic_range(make_problem, rng):
    noise, atoms = make_problem(200, 64, 128, np.float32)
    true_codes = rng.permuted(np.tile(np.pad([2e5, -6e4, 50], (0, 125)), (200, 1)), axis=1)
    signals = (true_codes @ atoms + noise).astype(np.float32)
    codes = sparse_code(signals, atoms, tolerance=64 * 1.15**2)
    expected = run_sklearn_omp(signals, atoms, tol=64 * 1.15**2)
    assert np.mean(((codes.toarray() != 0) == (expected != 0)).all(axis=1)) > 0.97
    assert np.square(signals - codes @ atoms.astype(float)).sum(axis=1).max() < 64 * 1.16**2


@pytest.mark.parametrize("criteria", [{"n_nonzero": 4}, {"tolerance": 1.0}])
def test_masked_omp_matches_scikit_learn_on_valid_entries(make_problem, rng, dtype, atol, criteria):
    signals, atoms = make_problem(dtype=dtype)
    is_missing = rng.random(signals.shape) < 0.3
    codes = sparse_code(np.where(is_missing, np.nan, signals), atoms, mask=is_missing, **criteria)
    options = {"n_nonzero_coefs": criteria.get("n_nonzero"), "tol": criteria.get("tolerance")}
    for signal, valid_mask, code in zip(signals, ~is_missing, codes.toarray(), strict=True):
        valid_atoms, norms = restrict_atoms(atoms, valid_mask)
        expected = run_sklearn_omp(signal[None, valid_mask], valid_atoms, **options)[0] / norms
        assert_allclose(code, expected, atol=atol)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_matching_pursuit_follows_its_definition(make_problem, rng, dtype, atol, missing_fraction):
    signals, atoms = make_problem(n_atoms=13, dtype=dtype)
    is_missing = rng.random(signals.shape) < missing_fraction
    mask = is_missing if missing_fraction else None
    codes = sparse_code(signals, atoms, n_nonzero=15, pursuit="mp", mask=mask)
    for signal, valid_mask, code in zip(signals, ~is_missing, codes.toarray(), strict=True):
        valid_atoms, norms = restrict_atoms(atoms.astype(float), valid_mask)
        expected = np.zeros(len(atoms))
        for _ in range(15):
            correlations = valid_atoms @ (signal[valid_mask] - expected @ valid_atoms)
            best_atom = abs(correlations).argmax()
            expected[best_atom] += correlations[best_atom]
        assert_allclose(code, expected / norms, atol=atol)


def test_matching_pursuit_terminates_if_the_tolerance_is_unattainable(make_problem, dtype, atol):
    signals, atoms = make_problem(n_atoms=5, dtype=dtype)
    codes = sparse_code(signals, atoms, tolerance=0, pursuit="mp")
    assert_allclose(codes.toarray(), signals @ np.linalg.pinv(atoms), atol=atol)


def test_run_pursuit_writes_the_negated_reconstruction_to_missing_entries():
    residuals = pad_to_lanes(np.array([[2, 0, 2, 2]], np.float32))
    valid_mask = pad_to_lanes(np.array([[1, 0, 1, 1]], np.float32))
    run_pursuit(
        residuals, pack_atoms(np.full((1, 4), 0.5, np.float32)), max_steps=1, valid_mask=valid_mask
    )
    assert_allclose(residuals[0, :4], [0, -2, 0, 0], atol=1e-6)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("index_distance", [1, 16])
def test_omp_orders_correlations_that_16_bits_cannot_separate(
    monkeypatch, rng, dtype, is_quantized, index_distance
):
    monkeypatch.setattr(atom_layout, "HAS_PAIRED_PRODUCTS", is_quantized)
    atoms = np.linalg.qr(rng.standard_normal((70, 70)))[0]
    true_codes = 0.1 * rng.uniform(-1, 1, (50, 70))
    signs = rng.choice([-1, 1], 50)
    true_codes[:, 3], true_codes[:, 3 + index_distance], true_codes[:, 69] = 1, 1 + 5e-6 * signs, 2
    codes = sparse_code((true_codes @ atoms).astype(dtype), atoms, n_nonzero=2)
    assert_array_equal(codes.indices[::2], np.where(signs > 0, 3 + index_distance, 3))
    assert_allclose(codes.data, np.tile([1, 2], 50), atol=1e-4)


@pytest.mark.parametrize("max_steps", [3, 16, 17])
@pytest.mark.parametrize("criteria", [{"min_reduction": 3.0}, {"tolerance": 20.0}])
def test_run_pursuit_stops_where_the_scikit_learn_path_meets_the_criterion(
    make_problem, dtype, atol, max_steps, criteria
):
    signals, atoms = make_problem(37, 70, 90, dtype)
    residuals = pad_to_lanes(signals)
    codes = run_pursuit(residuals, pack_atoms(atoms.astype(dtype)), max_steps=max_steps, **criteria)
    for signal, residual, count in zip(signals.astype(float), residuals, codes.counts, strict=True):
        path = orthogonal_mp(
            atoms.T.astype(float), signal, n_nonzero_coefs=max_steps, return_path=True
        )
        residual_path = np.vstack([signal, signal - path.T @ atoms])
        errors = np.square(residual_path).sum(axis=1)
        is_final = errors[:-1] <= criteria.get("tolerance", 0)
        is_final |= -np.diff(errors) < criteria.get("min_reduction", 0)
        assert count == np.argmax([*is_final, True])
        assert_allclose(residual[:70], residual_path[count], atol=atol)


@pytest.mark.parametrize("n_nonzero", [6, 17])
def test_float32_omp_selects_atoms_at_high_dynamic_range(make_problem, rng, n_nonzero):
    noise, atoms = make_problem(100, 64, 128, np.float32)
    signals = (2e4 * atoms[rng.integers(128, size=100)] + noise).astype(np.float32)
    codes = sparse_code(signals, atoms, n_nonzero=n_nonzero)
    expected = run_sklearn_omp(signals, atoms, n_nonzero_coefs=n_nonzero)
    errors = [np.linalg.norm(signals - some @ atoms.astype(float)) for some in (codes, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


@pytest.mark.parametrize("n_atoms", [5, 80, 600])
def test_gram_matrix_matches_numpy(make_problem, dtype, atol, n_atoms):
    _, atoms = make_problem(1, 203, n_atoms, dtype)
    gram = atom_layout.compute_gram_matrix(atoms.astype(dtype))
    assert_allclose(gram[:n_atoms, :n_atoms], atoms @ atoms.T, atol=atol)
