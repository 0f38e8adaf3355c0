"""`learn_dictionary`: K-SVD (Aharon, Elad and Bruckstein, 2006)."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from ksvd_denoise.arrays.types import Float64Array, FloatArray
from ksvd_denoise.errors import InputError
from ksvd_denoise.options import AtomUpdate, Pursuit
from ksvd_denoise.progress import Progress, ignore_progress
from ksvd_denoise.sparse.atom_update import update_atoms
from ksvd_denoise.sparse.atoms import normalize_rows, pad_to_lanes
from ksvd_denoise.sparse.codes import group_by_atom
from ksvd_denoise.sparse.coding import SparseCoder, validate_atoms, validate_signals
from ksvd_denoise.sparse.replacement import replace_weak_atoms
from ksvd_denoise.sparse.scaling import compute_scale_exponents, scale_tolerance
from ksvd_denoise.validation import check_choice, check_integer, check_non_negative


@dataclass(frozen=True, eq=False)
class LearnedDictionary:
    """The result of `learn_dictionary`.

    Attributes
    ----------
    atoms : (n_atoms, length) ndarray
        The atoms as unit-norm rows: float32 for float16 and float32 signals, otherwise float64.
    errors : (n_iterations_run,) ndarray
        The root mean square of the residuals' valid entries after each iteration, in the units of
        the signals. It has fewer than `n_iterations` values if the atoms converged early.
    atoms_per_signal : (n_iterations_run,) ndarray
        The mean number of atoms in a code at each iteration. With a `tolerance`, this decreases
        while `errors` stays roughly constant.
    """

    atoms: FloatArray
    errors: Float64Array
    atoms_per_signal: Float64Array


def learn_dictionary(
    signals: ArrayLike,
    n_atoms: int,
    *,
    n_nonzero: int | None = None,
    tolerance: float | None = None,
    n_iterations: int = 20,
    seed: int = 0,
    initial_atoms: ArrayLike | None = None,
    pursuit: Pursuit = "omp",
    update: AtomUpdate = "approximate",
    mask: ArrayLike | None = None,
    convergence: float = 1e-6,
    progress: Progress = ignore_progress,
) -> LearnedDictionary:
    """Find atoms D that minimize ‖signals − X D‖² for sparse codes X, with K-SVD.

    Each iteration codes the signals and then refits every atom. Between iterations, unused and
    duplicate atoms are replaced by the worst-coded signals, and an atom that represents two
    clusters of signals is split in two, overwriting the least useful atom.

    Parameters
    ----------
    signals : (n_signals, length) array_like
        One training signal per row. float16 and float32 are processed in float32, all other dtypes
        in float64.
    n_atoms : int
        The number of atoms to learn.
    n_nonzero : int, optional
        The maximum number of atoms for a signal. For "mp", the maximum number of steps.
    tolerance : float, optional
        Stop coding a signal once its squared residual norm is at most this. At least one of
        `n_nonzero` and `tolerance` is required.
    n_iterations : int, default 20
        The maximum number of iterations. With 0, the initial atoms are returned with unit norm.
    seed : int, default 0
        The non-negative seed for sampling the initial atoms from `signals`.
    initial_atoms : (n_atoms, length) array_like or Dictionary, optional
        Start from these atoms, of any norm, instead of a sample of `signals`. Rows of zeros are
        replaced by random atoms.
    pursuit : {"omp", "mp", "bp"}, default "omp"
        The coding algorithm: orthogonal matching pursuit, matching pursuit or basis pursuit
        denoising. See `sparse_code`.
    update : {"approximate", "exact"}, default "approximate"
        Refit each atom with one power iteration, or as the leading singular vector of its error
        matrix.
    mask : (n_signals, length) array_like, optional
        Non-zero for missing entries. They are excluded from the fit and from `errors`, and may be
        NaN in `signals`. The masked entries of a masked array are missing too.
    convergence : float, default 1e-6
        Stop early once 1 − |old · new| is below this for every atom. 0 disables early stopping.
    progress : callable, optional
        Called after each iteration with the fraction done, from 0 to 1.

    Returns
    -------
    LearnedDictionary
        The atoms, and the statistics of each iteration.

    Raises
    ------
    InputError
        If an argument is out of range or not finite, or the shapes do not match.

    Examples
    --------
    >>> signals = np.random.default_rng(0).standard_normal((500, 8))
    >>> learn_dictionary(signals, 12, n_nonzero=2).atoms.shape
    (12, 8)
    """
    coder = SparseCoder(pursuit, n_nonzero, tolerance)
    check_choice("update", update, get_args(AtomUpdate))
    check_integer("n_atoms", n_atoms)
    check_integer("n_iterations", n_iterations, minimum=0)
    check_integer("seed", seed, minimum=0)
    check_non_negative("convergence", convergence)
    matrix, valid_mask = validate_signals(signals, mask)
    if not len(matrix):
        raise InputError(f"signals must have at least 1 row, got shape {matrix.shape}")

    # One exponent for all signals, so that their relative weights in the fit do not change.
    exponent = compute_scale_exponents("signals", np.array([[matrix.min(), matrix.max()]]))
    if exponent.any():
        matrix = np.ldexp(matrix, -exponent)
        if tolerance:
            scaled_tolerance = scale_tolerance(tolerance, exponent, matrix.dtype).item()
            coder = replace(coder, tolerance=scaled_tolerance)
    atoms = _initialize_atoms(matrix, n_atoms, initial_atoms, np.random.default_rng(seed))

    residuals = pad_to_lanes(matrix)
    n_valid_entries = matrix.size if valid_mask is None else max(1, np.count_nonzero(valid_mask))
    errors, atoms_per_signal = [], []
    for iteration in range(1, n_iterations + 1):
        codes = coder.code_signals(matrix, atoms, valid_mask, residuals)
        support = group_by_atom(codes, n_atoms)
        previous_atoms = atoms
        atoms = update_atoms(atoms, support, residuals, valid_mask, update)
        signal_errors = np.vecdot(residuals, residuals)
        errors.append(np.sqrt(signal_errors.sum(dtype=np.float64) / n_valid_entries))
        atoms_per_signal.append(codes.counts.mean())
        if iteration < n_iterations:  # An atom replaced in the last iteration would stay unfitted.
            needs_atoms = (codes.counts > 0) | (signal_errors > np.float64(coder.tolerance or 0))
            replace_weak_atoms(atoms, support, matrix, residuals, signal_errors * needs_atoms)
        max_change = (1 - abs(np.vecdot(previous_atoms, atoms))).max()
        has_converged = convergence > 0 and max_change < convergence
        progress(1.0 if has_converged else iteration / n_iterations)
        if has_converged:
            break
    return LearnedDictionary(atoms.copy(), np.ldexp(errors, exponent), np.array(atoms_per_signal))


def _initialize_atoms(
    signals: FloatArray, n_atoms: int, initial_atoms: ArrayLike | None, rng: np.random.Generator
) -> FloatArray:
    """Return `n_atoms` unit-norm atoms: `initial_atoms`, or else a sample of non-zero `signals`.

    Gaussian random atoms replace rows of zeros and complete a sample that is too small.
    """
    if initial_atoms is None:
        atoms = np.zeros((n_atoms, signals.shape[1]), signals.dtype)
        sample_indices = rng.permutation(np.flatnonzero(signals.any(axis=1)))[:n_atoms]
        atoms[: len(sample_indices)] = signals[sample_indices]
    else:
        atoms, _ = validate_atoms("initial_atoms", initial_atoms, signals)
        if len(atoms) != n_atoms:
            raise InputError(f"initial_atoms must have n_atoms={n_atoms} rows, got {len(atoms)}")
    is_zero = ~atoms.any(axis=1)
    atoms[is_zero] = rng.standard_normal(atoms[is_zero].shape)
    return normalize_rows(atoms)[0]
