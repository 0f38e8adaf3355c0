"""Properties of `sparse_code` that hold for every pursuit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from ksvd_denoise import sparse_code
from ksvd_denoise.errors import InputError
from ksvd_denoise.parallel import limit_threads
from ksvd_denoise.sparse.coding import MAX_BATCH_SIZE


@pytest.fixture(params=["omp", "mp", "bp"])
def pursuit(request):
    return request.param


@pytest.fixture
def compute_codes(pursuit):
    """`sparse_code` with the pursuit under test and a dense result."""
    return lambda *matrices, **options: sparse_code(*matrices, pursuit=pursuit, **options).toarray()


def test_codes_are_canonical_and_meet_the_tolerance(make_problem, pursuit, dtype):
    signals, atoms = make_problem(dtype=dtype)
    codes = sparse_code(signals, atoms, tolerance=0.1, pursuit=pursuit)
    assert isinstance(codes, csr_array)
    assert (codes.shape, codes.dtype) == ((len(signals), len(atoms)), dtype)
    assert all((np.diff(row) > 0).all() for row in np.split(codes.indices, codes.indptr[1:]))
    assert np.square(signals - codes @ atoms).sum(axis=1).max() <= 0.1001


def test_codes_scale_inversely_with_atom_norms(make_problem, rng, compute_codes, dtype, atol):
    signals, atoms = make_problem(dtype=dtype)
    norms = float(np.finfo(dtype).max) ** rng.uniform(-0.8, 0.8, len(atoms))
    scaled = compute_codes(signals, (atoms * norms[:, None]).astype(dtype), n_nonzero=5)
    assert_allclose(scaled * norms, compute_codes(signals, atoms, n_nonzero=5), atol=atol)


def test_duplicate_and_zero_atoms_do_not_change_the_codes(make_problem, compute_codes, dtype, atol):
    signals, atoms = make_problem(dtype=dtype)
    codes = compute_codes(signals, np.vstack([0 * atoms, atoms, -atoms]), tolerance=0.5)
    zero_codes, original_codes, negated_codes = np.split(codes, 3, axis=1)
    assert not zero_codes.any()
    assert_allclose(
        original_codes - negated_codes, compute_codes(signals, atoms, tolerance=0.5), atol=atol
    )


def test_degenerate_inputs_give_empty_codes(make_problem, pursuit, dtype):
    signals, atoms = make_problem(dtype=dtype)
    options = {"n_nonzero": 3, "pursuit": pursuit}
    assert sparse_code(signals[:0], atoms, **options).shape == (0, len(atoms))
    assert sparse_code(0 * signals, atoms, **options).nnz == 0
    assert sparse_code(signals, 0 * atoms, **options).nnz == 0
    assert sparse_code(signals, atoms, tolerance=1e300, **options).nnz == 0
    assert sparse_code(signals, atoms, mask=np.ones(signals.shape), **options).nnz == 0


def test_zero_signals_do_not_affect_the_rest_of_their_batch(make_problem, rng, compute_codes):
    signals, atoms = make_problem(100)
    is_nonzero = rng.random((100, 1)) < 0.5
    expected = compute_codes(signals, atoms, n_nonzero=3) * is_nonzero
    assert_array_equal(compute_codes(signals * is_nonzero, atoms, n_nonzero=3), expected)


def test_signals_of_extreme_scales_are_coded_in_one_batch(make_problem, compute_codes, dtype, atol):
    signals, atoms = make_problem(dtype=dtype)
    scales = float(np.finfo(dtype).max) ** np.linspace(-0.9, 0.9, len(signals))[:, None]
    scaled = compute_codes((signals * scales).astype(dtype), atoms, n_nonzero=5)
    assert_allclose(scaled / scales, compute_codes(signals, atoms, n_nonzero=5), atol=atol)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_tolerance_may_be_outside_the_range_of_float32(make_problem, compute_codes, scale):
    signals, atoms = make_problem(dtype=np.float32)
    scaled = compute_codes(signals * scale, atoms, tolerance=2 * scale**2)
    assert_allclose(scaled / scale, compute_codes(signals, atoms, tolerance=2), atol=2e-4)


def test_huge_n_nonzero_has_no_effect(make_problem, compute_codes):
    signals, atoms = make_problem()
    expected = compute_codes(signals, atoms, tolerance=1)
    assert_array_equal(compute_codes(signals, atoms, tolerance=1, n_nonzero=10**30), expected)


def test_mask_may_leave_fewer_entries_than_n_nonzero(make_problem, rng, compute_codes, dtype, atol):
    signals, atoms = make_problem(dtype=dtype)
    valid_mask = rng.random(signals.shape) < 0.15
    codes = compute_codes(signals, atoms, n_nonzero=200, mask=~valid_mask)
    assert_allclose(codes @ atoms * valid_mask, signals * valid_mask, atol=atol)


@pytest.mark.parametrize(
    "convert_layout",
    [
        np.asfortranarray,
        lambda matrix: np.repeat(matrix, 2, axis=1)[:, ::2],
        lambda matrix: matrix[::-1].copy()[::-1],
        lambda matrix: matrix.astype(matrix.dtype.newbyteorder()),
        np.copy,
    ],
    ids=["fortran", "strided", "reversed", "byte-swapped", "contiguous"],
)
def test_read_only_input_is_accepted_in_any_layout(
    make_problem, compute_codes, dtype, convert_layout
):
    matrices = make_problem(length=16, dtype=dtype)
    inputs = [convert_layout(matrix) for matrix in matrices]
    for matrix in inputs:
        matrix.flags.writeable = False
    assert_array_equal(compute_codes(*inputs, n_nonzero=4), compute_codes(*matrices, n_nonzero=4))
    assert_array_equal(np.vstack(inputs), np.vstack(matrices))


def test_lists_of_integers_are_coded_in_float64(compute_codes):
    codes = compute_codes([[3, 0, -1]], [[1, 0, 0], [0, 0, 2]], tolerance=0)
    assert codes.dtype == np.float64
    assert_allclose(codes, [[3, -0.5]])


def test_threads_and_batches_do_not_change_the_codes(make_problem, compute_codes, dtype):
    signals, atoms = make_problem(2 * MAX_BATCH_SIZE + 7, dtype=dtype)
    with limit_threads(1):
        expected = compute_codes(signals, atoms, n_nonzero=3)
    with limit_threads(3):
        assert_array_equal(compute_codes(signals[5:], atoms, n_nonzero=3), expected[5:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_nonzero": None}, "n_nonzero, tolerance or both"),
        ({"n_nonzero": 0}, "n_nonzero"),
        ({"n_nonzero": 1.5}, "n_nonzero"),
        ({"tolerance": -1}, "tolerance"),
        ({"tolerance": np.nan}, "tolerance"),
        ({"pursuit": "lasso"}, "pursuit"),
        ({"signals": np.ones(3)}, "signals"),
        ({"signals": np.ones((2, 0))}, "signals"),
        ({"signals": np.ones((2, 3), complex)}, "signals"),
        ({"signals": [[1, 2, 3], [4]]}, "signals"),
        ({"signals": [["a", "b", "c"]], "mask": [[0, 0, 1]]}, "signals"),
        ({"signals": [[1, np.nan, 3]]}, "signals must be finite"),
        ({"signals": [[1, np.nan, 3]], "mask": [[1, 0, 0]]}, "signals must be finite"),
        ({"atoms": [[1, np.inf, 3]]}, "atoms must be finite"),
        ({"atoms": np.eye(4)}, "rows of 3 values"),
        ({"atoms": np.ones((0, 3))}, "atoms"),
        ({"mask": np.zeros(3)}, "mask"),
    ],
)
def test_error_names_the_invalid_argument(overrides, message):
    with pytest.raises(InputError, match=message):
        sparse_code(**{"signals": np.ones((2, 3)), "atoms": np.eye(3), "n_nonzero": 1} | overrides)


def test_masked_array_is_coded_on_its_valid_entries():
    rng = np.random.default_rng(0)
    atoms = rng.standard_normal((32, 16))
    signals = np.ma.masked_equal(np.where(rng.random((32, 16)) < 0.2, -9999, 3 * atoms), -9999)
    codes = sparse_code(signals, atoms, n_nonzero=1)
    np.testing.assert_allclose(codes.toarray(), 3 * np.eye(32), atol=1e-9)
