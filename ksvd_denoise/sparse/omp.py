"""Orthogonal matching pursuit (OMP) and matching pursuit, with or without a mask.

The state of a signal is its residual and the residual's correlation with every atom. Each step
selects an atom, orthogonalizes it against the earlier ones (matching pursuit skips this) and
subtracts a multiple of it from both. This is Batch-OMP (Rubinstein, Zibulevsky and Elad, 2008),
except that the error is computed from the residual: updating it by subtraction suffers from
cancellation in float32. `lane_omp` is faster for few atoms, and is tried first where it applies.
"""

from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned, multiply_matrices
from ksvd_denoise.kernels.simd import LANE_COUNT, broadcast, load, select_less, sqrt, store
from ksvd_denoise.sparse.atoms import PackedAtoms
from ksvd_denoise.sparse.codes import Codes, allocate_codes
from ksvd_denoise.sparse.lane_omp import code_in_lanes
from ksvd_denoise.sparse.lanes import MAX_LANE_STEPS, allocate_lanes
from ksvd_denoise.sparse.steps import (
    Basis,
    add_direction,
    allocate_basis,
    back_substitute,
    compute_squared_norm,
    correlate_direction,
    find_best_atom,
    subtract_row,
)

SIGNALS_PER_PRODUCT = 16  # Signals that are correlated with the atoms in one matrix product.
# An atom with a smaller squared norm over the valid entries would extrapolate unstably.
MIN_VALID_SQUARED_NORM = 0.01
# An exact fit leaves correlations below this many machine epsilons times the signal's norm.
CORRELATION_EPSILONS = 4
PENDING = -1  # In `Codes.counts`: the signal is in the batch but is not coded yet.


class _PursuitOptions(NamedTuple):
    """The arguments of `run_pursuit` that control the kernel."""

    max_steps: int
    tolerances: FloatArray  # (n_signals,)
    min_reductions: FloatArray  # (n_signals,)
    orthogonal: bool


class _Workspace(NamedTuple):
    """Preallocated buffers for the kernel."""

    batch: FloatArray  # (SIGNALS_PER_PRODUCT, length) pending signals
    correlations: FloatArray  # (SIGNALS_PER_PRODUCT, n_atoms)
    selection_weights: FloatArray  # (n_atoms,) for the mask of the current signal
    basis: Basis


def run_pursuit(
    residuals: FloatArray,
    atoms: PackedAtoms,
    *,
    max_steps: int,
    tolerance: FloatArray | float = 0.0,
    min_reduction: FloatArray | float = 0.0,
    valid_mask: FloatArray | None = None,
    orthogonal: bool = True,
    needs_residuals: bool = True,
) -> Codes:
    """Return the sparse codes of the rows of `residuals`, and overwrite each with its residual.

    Parameters
    ----------
    residuals : (n_signals, length) array
        The padded signals, in the dtype of `atoms`.
    atoms : PackedAtoms
        The dictionary.
    max_steps : int
        The maximum number of atom selections for a signal. Coding also stops when no atom
        correlates with the residual.
    tolerance : float or (n_signals,) array
        Stop once a signal's squared residual norm is at most this.
    min_reduction : float or (n_signals,) array
        Stop before an atom that would reduce the squared residual norm by less than this.
    valid_mask : (n_signals, length) array, optional
        1 for the entries to fit. The other entries of `residuals` must be zero on input, and hold
        the negated reconstruction on output.
    orthogonal : bool
        True for OMP, False for matching pursuit.
    needs_residuals : bool
        If false, the content of `residuals` is undefined on output, which saves some time.
    """
    n_signals, length = residuals.shape
    dtype = residuals.dtype
    n_atoms = len(atoms.rows)
    codes = allocate_codes(n_signals, min(max_steps, n_atoms), dtype)
    tolerances, min_reductions = (
        np.full(n_signals, limit, dtype) for limit in (tolerance, min_reduction)
    )
    if orthogonal and valid_mask is None and len(atoms.gram) and 0 < max_steps <= MAX_LANE_STEPS:
        lanes = allocate_lanes(atoms, needs_residuals)
        n_steps = codes.indices.shape[1]
        if not code_in_lanes(residuals, atoms, n_steps, tolerances, min_reductions, lanes, codes):
            return codes

    workspace = _Workspace(
        allocate_aligned((SIGNALS_PER_PRODUCT, length), dtype),
        allocate_aligned((SIGNALS_PER_PRODUCT, n_atoms), dtype),
        allocate_aligned((n_atoms,), dtype),
        allocate_basis(atoms, min(max_steps, n_atoms) if orthogonal else 1),
    )
    options = _PursuitOptions(int(max_steps), tolerances, min_reductions, orthogonal)
    if valid_mask is None:
        valid_mask = residuals[:0]
    _code_signals(residuals, valid_mask, atoms, options, workspace, codes)
    return codes


@kernel
def _code_signals(
    residuals: FloatArray,
    valid_mask: FloatArray,
    atoms: PackedAtoms,
    options: _PursuitOptions,
    workspace: _Workspace,
    codes: Codes,
) -> None:
    """Collect signals into batches, correlate each batch with the atoms, and code its signals."""
    n_signals, length = residuals.shape
    n_pending = 0
    for signal in range(n_signals):
        # Signals that already meet the tolerance are common, and are left out of the product.
        tolerance = options.tolerances[signal]
        if (
            tolerance < np.inf
            and compute_squared_norm(residuals, signal, valid_mask, signal) > tolerance
        ):
            for column in range(0, length, LANE_COUNT):
                store(workspace.batch, (n_pending, column), load(residuals, (signal, column)))
            codes.counts[signal] = PENDING
            n_pending += 1
        if n_pending == SIGNALS_PER_PRODUCT or signal == n_signals - 1:
            multiply_matrices(
                workspace.batch,
                atoms.panels,
                workspace.correlations,
                n_pending,
                atoms.panels.shape[1],
            )
            # Scanning backwards finds the pending signals in the reverse order of their rows.
            index = signal
            while n_pending:
                if codes.counts[index] == PENDING:
                    n_pending -= 1
                    _code_signal(
                        residuals, valid_mask, index, n_pending, atoms, options, workspace, codes
                    )
                index -= 1


@subroutine
def _code_signal(
    residuals: FloatArray,
    valid_mask: FloatArray,
    signal: int,
    batch_row: int,
    atoms: PackedAtoms,
    options: _PursuitOptions,
    workspace: _Workspace,
    codes: Codes,
) -> None:
    """Code `residuals[signal]`, whose correlations are in `workspace.correlations[batch_row]`."""
    _, correlations, selection_weights, basis = workspace
    if len(valid_mask):
        _compute_masked_weights(atoms, valid_mask, signal, selection_weights)
    else:
        selection_weights = atoms.selection_weights
    selected_atoms, coefficients = codes.indices[signal], codes.values[signal]
    squared_norm = compute_squared_norm(residuals, signal, valid_mask, signal)
    min_correlation = CORRELATION_EPSILONS * basis.epsilon * np.sqrt(squared_norm)
    n_selected = int(np.intp(0))  # With a literal 0, numba would compile each subroutine twice.
    for iteration in range(options.max_steps):
        atom, score = find_best_atom(correlations, batch_row, selection_weights)
        if not (score > 0 and abs(correlations[batch_row, atom]) > min_correlation):
            break
        entry = 0
        while entry < n_selected and selected_atoms[entry] != atom:
            entry += 1
        # Matching pursuit may select an atom again. OMP does so only if rounding errors dominate.
        if options.orthogonal and entry < n_selected:
            break
        step = n_selected if options.orthogonal else 0
        if not add_direction(basis, step, atoms, atom, valid_mask, signal):
            break
        projection = correlations[batch_row, atom] / basis.norms[step]
        if projection * projection < options.min_reductions[signal]:
            break
        subtract_row(residuals, signal, projection, basis.directions, step)
        if entry == n_selected:
            selected_atoms[entry], coefficients[entry] = atom, 0
            n_selected += 1
        coefficients[entry] += projection if options.orthogonal else projection / basis.norms[step]
        if iteration + 1 == options.max_steps:
            break
        error = compute_squared_norm(residuals, signal, valid_mask, signal)
        if error <= options.tolerances[signal]:
            break
        correlate_direction(basis, step, atoms, atom, valid_mask, signal)
        subtract_row(correlations, batch_row, projection, basis.correlations, step)
    if options.orthogonal:
        back_substitute(basis, selected_atoms, coefficients, n_selected)
    codes.counts[signal] = n_selected


@subroutine
def _compute_masked_weights(
    atoms: PackedAtoms, valid_mask: FloatArray, signal: int, out: FloatArray
) -> None:
    """Write to `out` each atom's selection weight divided by its norm over the valid entries."""
    for start in range(0, len(out), LANE_COUNT):
        store(out, start, broadcast(out, 0))
    for entry in range(len(atoms.columns)):
        if valid_mask[signal, entry]:
            for start in range(0, len(out), LANE_COUNT):
                entries = load(atoms.columns, (entry, start))
                store(out, start, load(out, start) + entries * entries)
    for start in range(0, len(out), LANE_COUNT):
        squared_norms = load(out, start)
        weights = load(atoms.selection_weights, start) / sqrt(squared_norms)
        store(out, start, select_less(squared_norms, MIN_VALID_SQUARED_NORM, 0, weights))
