"""Fixtures for the tests of sparse coding and K-SVD."""

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture
def atol(dtype):
    """The absolute tolerance for results of magnitude about 1."""
    return 2e-4 if dtype == np.float32 else 1e-9


@pytest.fixture
def make_problem(rng):
    """A factory of Gaussian signals and unit-norm atoms."""

    def generate_problem(n_signals=37, length=21, n_atoms=45, dtype=np.float64):
        atoms = rng.standard_normal((n_atoms, length))
        atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
        return rng.standard_normal((n_signals, length)).astype(dtype), atoms.astype(dtype)

    return generate_problem
