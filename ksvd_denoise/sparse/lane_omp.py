"""OMP with few atoms for `LANE_COUNT` signals at once, one signal to each SIMD lane.

For one signal, a step is a chain of reductions, square roots and divisions that each wait for the
last. Here the Cholesky factor of the selected atoms' Gram matrix is updated for all signals in the
same instructions, and only the search for the best atom is per signal.

This is Batch-OMP as published, which tracks the error by subtraction. A signal for which rounding
could decide the result is left to the Gram-Schmidt kernel in `omp`.
"""

from typing import Any

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.jit import kernel, subroutine
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    broadcast,
    compare_less_equal,
    fabs,
    find_lowest_bit,
    load,
    sqrt,
    store,
)
from ksvd_denoise.sparse.atoms import PackedAtoms
from ksvd_denoise.sparse.codes import Codes
from ksvd_denoise.sparse.lane_selection import correlate_lanes, select_atoms
from ksvd_denoise.sparse.lanes import Lanes, subtract_code, subtract_code_unrolled
from ksvd_denoise.sparse.steps import compute_dot, store_four_vectors

# The squared norm of an atom's component that is orthogonal to the earlier atoms. Its inverse
# multiplies the rounding errors of the coefficients.
MIN_PIVOT = 1e-3
# Bounds the rounding of a squared error, in machine epsilons times the sum of the squared norms of
# the signal and its code.
ERROR_EPSILONS = 64


@kernel
def code_in_lanes(
    residuals: FloatArray,
    atoms: PackedAtoms,
    max_steps: int,
    tolerances: FloatArray,
    min_reductions: FloatArray,
    lanes: Lanes,
    codes: Codes,
) -> int:
    """Code signals as `run_pursuit` does, and return the number that are left unchanged.

    The tolerance of every other signal is set to infinity, so that a later pursuit skips it.
    """
    epsilon = np.finfo(residuals.dtype).eps
    next_signal, n_deferred = int(np.intp(0)), 0
    while next_signal < len(residuals):
        n_lanes, next_signal = _fill_lanes(
            lanes, residuals, next_signal, tolerances, min_reductions
        )
        correlate_lanes(lanes, n_lanes, residuals, atoms)
        # Each mask has a bit for each lane. A lane that is not active computes unused values.
        active_mask, deferred_mask = (1 << n_lanes) - 1, 0
        errors = load(lanes.squared_norms, 0)
        margins = ERROR_EPSILONS * epsilon * errors
        for step in range(max_steps):
            deferred_mask |= select_atoms(lanes, active_mask, step, atoms, residuals)
            _gather_products(lanes, active_mask, step, atoms, residuals)
            pivots = _extend_factor(lanes, step)
            reductions = load(lanes.projections, (step, 0)) * load(lanes.projections, (step, 0))

            deferred_mask |= active_mask & compare_less_equal(pivots, MIN_PIVOT)
            active_mask &= ~deferred_mask
            rejected_mask = ~compare_less_equal(load(lanes.min_reductions, 0), reductions)
            _write_results(lanes, active_mask & rejected_mask, step, atoms, residuals, codes)
            active_mask &= ~rejected_mask
            deferred_mask |= active_mask & compare_less_equal(reductions, margins)

            squared_code_norms = _solve_coefficients(lanes, step + 1)
            margins = ERROR_EPSILONS * epsilon * (load(lanes.squared_norms, 0) + squared_code_norms)
            errors -= reductions
            finished_mask = active_mask
            if step + 1 < max_steps:
                excess_errors = errors - load(lanes.tolerances, 0)
                deferred_mask |= active_mask & compare_less_equal(fabs(excess_errors), margins)
                finished_mask = compare_less_equal(excess_errors, 0)
            active_mask &= ~deferred_mask
            _write_results(lanes, active_mask & finished_mask, step + 1, atoms, residuals, codes)
            active_mask &= ~finished_mask
            if not active_mask:
                break
        for lane in range(n_lanes):
            if deferred_mask >> lane & 1:
                tolerances[lanes.signal_indices[lane]] = lanes.tolerances[lane]
                n_deferred += 1
    return n_deferred


@subroutine
def _fill_lanes(
    lanes: Lanes,
    signals: FloatArray,
    signal: int,
    tolerances: FloatArray,
    min_reductions: FloatArray,
) -> tuple[int, int]:
    """Assign signals from index `signal` on to lanes. Return their number, and the next index."""
    n_lanes = 0
    while n_lanes < LANE_COUNT and signal < len(signals):
        lanes.signal_indices[n_lanes] = signal
        lanes.squared_norms[n_lanes] = compute_dot(signals[signal], signals[signal])
        lanes.tolerances[n_lanes] = tolerances[signal]
        lanes.min_reductions[n_lanes] = min_reductions[signal]
        # Signals that already meet the tolerance are common, and get no lane.
        n_lanes += lanes.squared_norms[n_lanes] > tolerances[signal]
        tolerances[signal] = np.inf
        signal += 1
    return n_lanes, signal


@subroutine
def _gather_products(
    lanes: Lanes, lane_mask: int, step: int, atoms: PackedAtoms, signals: FloatArray
) -> None:
    """Write the exact products of each new atom with its signal and the selected atoms.

    They go to row `step` of `projections` and `factor`, for `_extend_factor`.
    """
    while lane_mask:
        lane = np.uint64(find_lowest_bit(lane_mask))
        lane_mask &= lane_mask - 1
        atom = lanes.selected_atoms[step, lane]
        signal = signals[lanes.signal_indices[lane]]
        lanes.projections[step, lane] = compute_dot(signal, atoms.rows[atom])
        for earlier_step in range(step):
            earlier_atom = lanes.selected_atoms[earlier_step, lane]
            lanes.factor[step, earlier_step, lane] = atoms.gram[earlier_atom, atom]
        lanes.factor[step, step, lane] = atoms.selection_weights[atom]  # Its squared norm


@subroutine
def _extend_factor(lanes: Lanes, step: int) -> Any:
    """Apply forward substitution to row `step` of `factor` and `projections`; return the pivots."""
    factor, projections = lanes.factor, lanes.projections
    pivots, new_projections = load(factor, (step, step, 0)), load(projections, (step, 0))
    for row in range(step):
        entries = load(factor, (step, row, 0))
        for column in range(row):
            entries -= load(factor, (row, column, 0)) * load(factor, (step, column, 0))
        entries *= load(factor, (row, row, 0))
        store(factor, (step, row, 0), entries)
        pivots -= entries * entries
        new_projections -= entries * load(projections, (row, 0))
    inverse_norms = 1 / sqrt(pivots)
    store(factor, (step, step, 0), inverse_norms)
    store(projections, (step, 0), new_projections * inverse_norms)
    return pivots


@subroutine
def _solve_coefficients(lanes: Lanes, count: int) -> Any:
    """Fit the first `count` atoms by back substitution, and return the codes' squared norms."""
    factor, coefficients = lanes.factor, lanes.coefficients
    squared_norms = broadcast(factor, 0)
    for step in range(count - 1, -1, -1):
        values = load(lanes.projections, (step, 0))
        for later_step in range(step + 1, count):
            values -= load(factor, (later_step, step, 0)) * load(coefficients, (later_step, 0))
        values *= load(factor, (step, step, 0))
        store(coefficients, (step, 0), values)
        store(lanes.scaled_coefficients, (step, 0), values * load(lanes.scales, 0))
        squared_norms += values * values
    return squared_norms


@subroutine
def _write_results(
    lanes: Lanes,
    lane_mask: int,
    count: int,
    atoms: PackedAtoms,
    residuals: FloatArray,
    codes: Codes,
) -> None:
    """Write the codes of `count` atoms, and the residuals, of the signals in `lane_mask`."""
    length = residuals.shape[1] if lanes.updates_residuals else 0
    unrolled_stop = length - length % (4 * LANE_COUNT)
    while lane_mask:
        lane = np.uint64(find_lowest_bit(lane_mask))
        lane_mask &= lane_mask - 1
        signal = lanes.signal_indices[lane]
        codes.counts[signal] = count
        for step in range(count):
            atom, coefficient = lanes.selected_atoms[step, lane], lanes.coefficients[step, lane]
            codes.indices[signal, step], codes.values[signal, step] = atom, coefficient
        row, code = residuals[signal], (lanes.selected_atoms, lanes.coefficients, lane, count)
        for column in range(0, unrolled_stop, 4 * LANE_COUNT):
            store_four_vectors(row, column, subtract_code_unrolled(row, atoms.rows, column, code))
        for column in range(unrolled_stop, length, LANE_COUNT):
            store(row, column, subtract_code(row, atoms.rows, column, code))
