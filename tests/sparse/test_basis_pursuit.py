"""Basis pursuit, against linear programming and scikit-learn's lasso path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import hadamard
from scipy.optimize import linprog
from sklearn.linear_model import lars_path

from ksvd_denoise import sparse_code
from ksvd_denoise.sparse.atoms import MAX_GRAM_ATOMS


def assert_minimum_l1_norm(signals, atoms):
    """Assert that the codes fit exactly, with the L1 norm that a linear program finds."""
    codes = sparse_code(signals, atoms, tolerance=0, pursuit="bp").toarray()
    assert_allclose(codes @ atoms, signals, atol=1e-7)
    signed_atoms = np.vstack([atoms, -atoms]).T
    expected = [linprog(np.ones(2 * len(atoms)), A_eq=signed_atoms, b_eq=y).fun for y in signals]
    assert_allclose(abs(codes).sum(axis=1), expected, rtol=1e-6)


def solve_reference_lasso(signal, atoms, code):
    """Return scikit-learn's lasso solution for the penalty that `code` implies."""
    penalty = abs(atoms @ (signal - code @ atoms)).max() / len(signal)
    return lars_path(atoms.T, signal, method="lasso", alpha_min=penalty)[2][:, -1]


@pytest.mark.parametrize(("length", "n_atoms"), [(1, 1), (5, 5), (16, 16), (21, 45), (32, 100)])
def test_exact_fit_matches_linear_programming(make_problem, length, n_atoms):
    assert_minimum_l1_norm(*make_problem(12, length, n_atoms))


def test_l1_norm_is_minimal_with_tied_correlations(rng):
    atoms = np.vstack([np.eye(16), hadamard(16) / 4])
    assert_minimum_l1_norm(rng.integers(-1, 2, (60, 16)).astype(float), atoms)


def test_l1_norm_is_minimal_with_tied_and_dependent_atoms(rng):
    atoms = np.vstack([np.eye(8), rng.choice([-1, 1], (60, 8)) / np.sqrt(8)])
    assert_minimum_l1_norm(rng.integers(-2, 3, (60, 8)).astype(float), atoms)


def test_l1_norm_is_minimal_with_coherent_atoms(rng):
    dct_basis = np.cos(np.outer(np.arange(8), np.arange(4)) * np.pi / 8)
    dct_basis /= np.linalg.norm(dct_basis, axis=1, keepdims=True)
    assert_minimum_l1_norm(
        rng.integers(0, 4, (40, 16)).astype(float), np.kron(dct_basis, dct_basis)
    )


@pytest.mark.parametrize("n_atoms", [45, MAX_GRAM_ATOMS + 5])
def test_denoising_matches_the_lasso(make_problem, n_atoms):
    signals, atoms = make_problem(10, n_atoms=n_atoms)
    codes = sparse_code(signals, atoms, tolerance=0.5, pursuit="bp").toarray()
    assert_allclose(np.square(signals - codes @ atoms).sum(axis=1), 0.5)
    for signal, code in zip(signals, codes, strict=True):
        assert_allclose(code, solve_reference_lasso(signal, atoms, code), atol=1e-6)


def test_n_nonzero_ends_the_path_where_the_next_atom_would_enter(make_problem):
    signals, atoms = make_problem()
    codes = sparse_code(signals, atoms, n_nonzero=6, pursuit="bp").toarray()
    for signal, code in zip(signals, codes, strict=True):
        path = lars_path(atoms.T, signal, method="lasso")[2].T
        is_active = abs(path) > 1e-12
        exceeds_limit = (is_active[:-1] | is_active[1:]).sum(axis=1) > 6
        assert_allclose(code, path[exceeds_limit.argmax()], atol=1e-9)


def test_masked_denoising_matches_the_lasso_on_valid_entries(make_problem, rng):
    signals, atoms = make_problem()
    is_missing = rng.random(signals.shape) < 0.3
    codes = sparse_code(signals, atoms, tolerance=0.5, pursuit="bp", mask=is_missing).toarray()
    assert_allclose(np.square((signals - codes @ atoms) * ~is_missing).sum(axis=1), 0.5)
    for signal, is_valid, code in zip(signals, ~is_missing, codes, strict=True):
        expected = solve_reference_lasso(signal[is_valid], atoms[:, is_valid], code)
        assert_allclose(code, expected, atol=1e-6)


def test_unattainable_tolerance_gives_least_squares(make_problem):
    signals, atoms = make_problem(n_atoms=7)
    codes = sparse_code(signals, atoms, tolerance=1e-3, pursuit="bp")
    assert_allclose(codes.toarray(), signals @ np.linalg.pinv(atoms), atol=1e-9)
