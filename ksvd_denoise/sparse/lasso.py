"""Basis pursuit denoising, solved exactly by following the lasso path.

Minimizes ‖x‖₁ subject to ‖y − x D‖² ≤ tolerance. The solution is piecewise linear in the lasso
penalty, which equals the largest correlation of an atom with the residual. So it is followed from
one breakpoint, where an atom enters or leaves the active set, to the next (Osborne, Presnell and
Turlach, 2000; Efron et al., 2004).
"""

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.kernels.simd import LANE_COUNT, broadcast, load, select_less, store
from ksvd_denoise.sparse.atoms import PackedAtoms
from ksvd_denoise.sparse.codes import Codes, allocate_codes
from ksvd_denoise.sparse.steps import (
    Basis,
    add_direction,
    allocate_basis,
    back_substitute,
    compute_squared_norm,
    correlate_direction,
    correlate_row,
    find_best_atom,
    subtract_row,
)

# Paths have about two breakpoints per atom. This limit only ends cycles among tied atoms.
MAX_BREAKPOINTS_PER_ATOM = 32
PATH_EPSILON = 1e-11  # The relative float64 rounding error that accumulates along a path.

# The rows of `path_state`, which has one column per atom.
CORRELATION = 0  # With the residual.
DECAY_RATE = 1  # The decrease of the correlation per unit decrease of the penalty.
INVERSE_DISTANCE = 2  # 1 / the decrease of the penalty at which the atom would enter.
ELIGIBLE = 3  # 1 if the atom may enter the active set, otherwise 0.
BASIS_SLOPE = 4  # The equiangular direction in the `Basis`. Indexed by step, not by atom.
STATE_ROW_COUNT = 5


def solve_lasso(
    residuals: FloatArray,
    atoms: PackedAtoms,
    *,
    max_atoms: int,
    tolerances: FloatArray,
    valid_mask: FloatArray | None,
) -> Codes:
    """Return the sparse codes of the rows of `residuals`, and overwrite each with its residual.

    `residuals` holds padded float64 signals, shape (n_signals, length). A signal's path ends at its
    entry of `tolerances`, or where the active set would exceed `max_atoms`.
    """
    codes = allocate_codes(len(residuals), max_atoms, np.float64)
    basis = allocate_basis(atoms, max_atoms + 1)
    path_state = allocate_aligned((STATE_ROW_COUNT, len(atoms.rows)), np.float64)
    slopes = allocate_aligned((max_atoms,), np.float64)
    if valid_mask is None:
        valid_mask = residuals[:0]
    _follow_paths(residuals, valid_mask, atoms, tolerances, basis, path_state, slopes, codes)
    return codes


@kernel
def _follow_paths(
    residuals: FloatArray,
    valid_mask: FloatArray,
    atoms: PackedAtoms,
    tolerances: FloatArray,
    basis: Basis,
    path_state: FloatArray,
    slopes: FloatArray,
    codes: Codes,
) -> None:
    """Follow the lasso path of each signal and write its end point to `codes`.

    A distance is a decrease of the penalty. An index of -1 means that no atom enters or leaves.
    """
    for signal in range(len(residuals)):
        active_atoms, coefficients = codes.indices[signal], codes.values[signal]
        correlate_row(
            residuals[signal:], CORRELATION, valid_mask, signal, atoms.columns, path_state
        )
        _reset_eligible_atoms(active_atoms, 0, atoms, path_state)
        entering_atom, penalty = find_best_atom(path_state, CORRELATION, path_state[ELIGIBLE])
        min_penalty = PATH_EPSILON * penalty
        tolerance = tolerances[signal]
        n_active = int(np.intp(0))  # With a literal 0, numba would compile each subroutine twice.
        for _breakpoint in range(MAX_BREAKPOINTS_PER_ATOM * len(active_atoms)):
            error = compute_squared_norm(residuals, signal, valid_mask, signal)
            if penalty <= min_penalty or error <= tolerance:
                break
            if entering_atom >= 0:
                path_state[ELIGIBLE, entering_atom] = 0
                if add_direction(basis, n_active, atoms, entering_atom, valid_mask, signal):
                    if n_active == len(active_atoms):
                        break
                    correlate_direction(basis, n_active, atoms, entering_atom, valid_mask, signal)
                    active_atoms[n_active], coefficients[n_active] = entering_atom, 0
                    n_active += 1

            # Find the nearest event: the tolerance is met, an atom enters, or an atom leaves.
            squared_norm = _compute_equiangular_direction(
                basis, active_atoms, n_active, path_state, slopes
            )
            least_squares_error = max(error - penalty * penalty * squared_norm, 0.0)
            slack = tolerance - least_squares_error
            end_distance = penalty - np.sqrt(max(slack, 0.0) / squared_norm)
            entering_atom, entry_distance = _find_entering_atom(path_state, penalty)
            distance = min(end_distance, entry_distance)
            back_substitute(basis, active_atoms, slopes, n_active)
            leaving_step = -1
            for step in range(n_active):
                coefficient, slope = coefficients[step], slopes[step]
                if coefficient * slope < 0 and -coefficient / slope < distance:
                    leaving_step, distance = step, -coefficient / slope

            # Advance to that event.
            for step in range(n_active):
                coefficients[step] += distance * slopes[step]
                basis_change = distance * path_state[BASIS_SLOPE, step]
                subtract_row(residuals, signal, basis_change, basis.directions, step)
            subtract_row(path_state, CORRELATION, distance, path_state, DECAY_RATE)
            penalty -= distance
            if leaving_step >= 0:
                entering_atom = -1
                n_active -= 1
                for step in range(leaving_step, n_active):
                    active_atoms[step] = active_atoms[step + 1]
                    coefficients[step] = coefficients[step + 1]
                    add_direction(basis, step, atoms, active_atoms[step], valid_mask, signal)
                    correlate_direction(basis, step, atoms, active_atoms[step], valid_mask, signal)
                _reset_eligible_atoms(active_atoms, n_active, atoms, path_state)
            elif distance == end_distance:
                break
        codes.counts[signal] = n_active


@subroutine
def _reset_eligible_atoms(
    active_atoms: IntArray, n_active: int, atoms: PackedAtoms, path_state: FloatArray
) -> None:
    """Mark every non-zero atom as eligible, except `active_atoms[:n_active]`."""
    for start in range(0, path_state.shape[1], LANE_COUNT):
        store(path_state, (ELIGIBLE, start), load(atoms.selection_weights, start))
    for step in range(n_active):
        path_state[ELIGIBLE, active_atoms[step]] = 0


@subroutine
def _compute_equiangular_direction(
    basis: Basis, active_atoms: IntArray, n_active: int, path_state: FloatArray, slopes: FloatArray
) -> float:
    """Compute the direction that lowers the absolute correlation of every active atom by 1.

    Writes its coefficients in `basis` to `slopes` and the BASIS_SLOPE row, and its correlation with
    every atom to the DECAY_RATE row. Returns its squared norm.
    """
    for start in range(0, path_state.shape[1], LANE_COUNT):
        store(path_state, (DECAY_RATE, start), broadcast(path_state, 0))
    squared_norm = 0.0
    for step in range(n_active):
        sign = 1.0 if path_state[CORRELATION, active_atoms[step]] > 0 else -1.0
        slopes[step] = (sign - path_state[DECAY_RATE, active_atoms[step]]) / basis.norms[step]
        subtract_row(path_state, DECAY_RATE, -slopes[step], basis.correlations, step)
        path_state[BASIS_SLOPE, step] = slopes[step]
        squared_norm += slopes[step] * slopes[step]
    return squared_norm


@subroutine
def _find_entering_atom(path_state: FloatArray, penalty: float) -> tuple[int, float]:
    """Return the eligible atom whose correlation first equals the penalty, and its distance."""
    min_gap = PATH_EPSILON * penalty
    for start in range(0, path_state.shape[1], LANE_COUNT):
        inverse_distances = broadcast(path_state, 0)
        for sign in (1.0, -1.0):
            gaps = penalty - sign * load(path_state, (CORRELATION, start))
            closing_rates = 1 - sign * load(path_state, (DECAY_RATE, start))
            ratios = closing_rates / select_less(gaps, min_gap, min_gap, gaps)
            ratios = select_less(closing_rates, PATH_EPSILON, 0, ratios)
            inverse_distances = select_less(inverse_distances, ratios, ratios, inverse_distances)
        store(path_state, (INVERSE_DISTANCE, start), inverse_distances)
    atom, inverse_distance = find_best_atom(path_state, INVERSE_DISTANCE, path_state[ELIGIBLE])
    return atom, 1 / inverse_distance
