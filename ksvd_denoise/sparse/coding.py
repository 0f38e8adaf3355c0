"""`sparse_code`: input validation, batching and threading around the pursuit kernels."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_array  # Slow to import, and denoising does not need it.

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.errors import InputError
from ksvd_denoise.kernels.simd import round_up_to_lanes
from ksvd_denoise.options import Pursuit
from ksvd_denoise.parallel import map_parallel
from ksvd_denoise.sparse.atoms import PackedAtoms, normalize_rows, pack_atoms, pad_to_lanes
from ksvd_denoise.sparse.codes import Codes, compact_codes
from ksvd_denoise.sparse.lasso import solve_lasso
from ksvd_denoise.sparse.omp import run_pursuit
from ksvd_denoise.sparse.scaling import compute_scale_exponents, scale_tolerance
from ksvd_denoise.validation import check_choice, check_integer, check_non_negative

# One work item correlates signals with atoms in this many multiplications, which take about a
# millisecond, unless its number of signals would then be out of range.
PRODUCTS_PER_BATCH = 2**26
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 64, 4096
# Matching pursuit does not terminate by itself if the tolerance is unattainable.
MAX_MP_STEPS_PER_ENTRY = 100


@dataclass(frozen=True)
class SparseCoder:
    """A pursuit and its validated stopping criteria. The fields are as in `sparse_code`."""

    pursuit: Pursuit
    n_nonzero: int | None
    tolerance: float | None

    def __post_init__(self) -> None:
        check_choice("pursuit", self.pursuit, get_args(Pursuit))
        if self.n_nonzero is None and self.tolerance is None:
            raise InputError("n_nonzero, tolerance or both must be given, got None for both")
        if self.n_nonzero is not None:
            check_integer("n_nonzero", self.n_nonzero)
        if self.tolerance is not None:
            check_non_negative("tolerance", self.tolerance)

    def code_signals(
        self,
        signals: FloatArray,
        unit_atoms: FloatArray,
        valid_mask: FloatArray | None,
        residuals: FloatArray | None = None,
    ) -> Codes:
        """Return the compact codes of `signals`, shape (n_signals, length), over `unit_atoms`.

        If the padded array `residuals` is given, it receives the residuals, with zeros for missing
        entries.
        """
        dtype = np.float64 if self.pursuit == "bp" else signals.dtype
        atoms = pack_atoms(unit_atoms.astype(dtype))
        if self.pursuit == "mp":
            max_steps = MAX_MP_STEPS_PER_ENTRY * signals.shape[1]
        else:
            max_steps = min(unit_atoms.shape)
        max_steps = min(max_steps, self.n_nonzero or max_steps)
        batch_size = min(max(PRODUCTS_PER_BATCH // atoms.rows.size, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        batch_size = round_up_to_lanes(batch_size)

        def code_batch(start: int) -> Codes:
            """Return the compact codes of the batch that begins at row `start`."""
            rows = slice(start, start + batch_size)
            batch = pad_to_lanes(signals[rows].astype(dtype, copy=False))
            batch_mask = None
            if valid_mask is not None:
                batch_mask = pad_to_lanes(valid_mask[rows].astype(dtype, copy=False))
            exponents = compute_scale_exponents("signals", batch)
            if is_rescaled := exponents.any():
                np.ldexp(batch, -exponents[:, None], out=batch)
            tolerances = scale_tolerance(self.tolerance or 0.0, exponents, batch.dtype)
            codes = self._dispatch_pursuit(
                batch, atoms, max_steps, tolerances, batch_mask, residuals is not None
            )
            codes = compact_codes(codes)
            if is_rescaled:
                np.ldexp(batch, exponents[:, None], out=batch)
                np.ldexp(codes.values, np.repeat(exponents, codes.counts), out=codes.values)
            if residuals is not None:
                residuals[rows] = batch if batch_mask is None else batch * batch_mask
            return codes

        # Without signals, one empty batch gives `np.concatenate` the dtypes.
        batch_codes = map_parallel(code_batch, range(0, len(signals) or 1, batch_size))
        counts, indices, values = map(np.concatenate, zip(*batch_codes, strict=True))
        return Codes(counts, indices, values.astype(signals.dtype, copy=False))

    def _dispatch_pursuit(
        self,
        batch: FloatArray,
        atoms: PackedAtoms,
        max_steps: int,
        tolerances: FloatArray,
        valid_mask: FloatArray | None,
        needs_residuals: bool,
    ) -> Codes:
        """Return the codes of `batch` from `self.pursuit`. It receives any needed residuals."""
        if self.pursuit == "bp":
            return solve_lasso(
                batch, atoms, max_atoms=max_steps, tolerances=tolerances, valid_mask=valid_mask
            )
        return run_pursuit(
            batch,
            atoms,
            max_steps=max_steps,
            tolerance=tolerances,
            valid_mask=valid_mask,
            orthogonal=self.pursuit == "omp",
            needs_residuals=needs_residuals,
        )


def _validate_matrix(name: str, values: ArrayLike) -> FloatArray:
    """Return the parameter `name` as a matrix: float32 for floats up to 32 bits, else float64."""
    try:
        matrix = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must have rows of equal length, got a ragged sequence") from error
    if matrix.ndim != 2 or not matrix.shape[1] or matrix.dtype.kind not in "fiub":
        raise InputError(
            f"{name} must be a real 2-D array with at least 1 column, "
            f"got dtype {matrix.dtype} and shape {matrix.shape}"
        )
    fits_float32 = matrix.dtype.kind == "f" and matrix.itemsize <= 4
    return matrix.astype(np.float32 if fits_float32 else np.float64, copy=False)


def validate_signals(
    signals: ArrayLike, mask: ArrayLike | None
) -> tuple[FloatArray, FloatArray | None]:
    """Return `signals` as a float matrix with missing entries set to zero, and its `valid_mask`.

    Entries are missing where `mask` is non-zero, or where `signals` is a masked array and masked.
    Without either mask, `valid_mask` is None.
    """
    matrix = _validate_matrix("signals", signals)
    if mask is None and not np.ma.is_masked(signals):
        return matrix, None
    is_missing = np.zeros(matrix.shape, bool) if mask is None else np.asarray(mask, bool)
    if is_missing.shape != matrix.shape:
        raise InputError(
            f"mask must have the shape of signals, {matrix.shape}, got {is_missing.shape}"
        )
    is_missing = is_missing | np.ma.getmask(signals)
    return np.where(is_missing, 0, matrix), (~is_missing).astype(matrix.dtype)


def validate_atoms(
    name: str, atoms: ArrayLike, signals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `atoms` with unit norm in the dtype of `signals`, and their original norms.

    `name` is the parameter's name for error messages.
    """
    if np.ma.is_masked(atoms):
        raise InputError(f"{name} must have no masked entries, got {np.ma.count_masked(atoms)}")
    matrix = np.ascontiguousarray(_validate_matrix(name, atoms), np.float64)
    length = signals.shape[1]
    if not len(matrix) or matrix.shape[1] != length:
        raise InputError(
            f"{name} must have one or more rows of {length} values, got shape {matrix.shape}"
        )
    exponents = compute_scale_exponents(name, matrix)
    unit_atoms, norms = normalize_rows(np.ldexp(matrix, -exponents[:, None]))
    return unit_atoms.astype(signals.dtype), np.ldexp(norms, exponents)


def sparse_code(
    signals: ArrayLike,
    atoms: ArrayLike,
    *,
    n_nonzero: int | None = None,
    tolerance: float | None = None,
    pursuit: Pursuit = "omp",
    mask: ArrayLike | None = None,
) -> csr_array:
    """Find sparse `codes` such that `codes @ atoms` approximates `signals`.

    Parameters
    ----------
    signals : (n_signals, length) array_like
        One signal per row. float16 and float32 are coded in float32, all other dtypes in float64.
    atoms : (n_atoms, length) array_like or Dictionary
        One atom per row, of any norm. Atoms are selected as if they had unit norm, and the
        coefficients are scaled to match the given atoms.
    n_nonzero : int, optional
        The maximum number of atoms for a signal. For "mp", the maximum number of steps.
    tolerance : float, optional
        Stop once a signal's squared residual norm is at most this. At least one of `n_nonzero` and
        `tolerance` is required. With both, coding stops at whichever is reached first.
    pursuit : {"omp", "mp", "bp"}, default "omp"
        "omp" is orthogonal matching pursuit. "mp" is matching pursuit, which takes at most
        100 × length steps. "bp" is basis pursuit denoising, which finds the codes of minimum L1
        norm that meet `tolerance`, and always computes in float64.
    mask : (n_signals, length) array_like, optional
        Non-zero for missing entries. They are excluded from the fit and from the residual norm,
        and may be NaN in `signals`. The masked entries of a masked array are missing too.

    Returns
    -------
    codes : (n_signals, n_atoms) scipy.sparse.csr_array
        The coefficients: float32 for float16 and float32 signals, otherwise float64.

    Raises
    ------
    InputError
        If an argument is out of range or not finite, or the shapes do not match.

    Examples
    --------
    >>> sparse_code([[3.0, 0.0, 1.0]], np.eye(3), n_nonzero=1).toarray()
    array([[3., 0., 0.]])
    """
    coder = SparseCoder(pursuit, n_nonzero, tolerance)
    matrix, valid_mask = validate_signals(signals, mask)
    unit_atoms, norms = validate_atoms("atoms", atoms, matrix)
    counts, indices, values = coder.code_signals(matrix, unit_atoms, valid_mask)
    if abs(norms - 1).max() > np.finfo(values.dtype).eps:
        values /= norms[indices]
    row_offsets = np.concatenate([[0], np.cumsum(counts)])
    if row_offsets[-1] < 2**31:
        row_offsets = row_offsets.astype(np.int32)  # As scikit-learn and most solvers expect.
    return csr_array((values, indices, row_offsets), shape=(len(matrix), len(unit_atoms)))
