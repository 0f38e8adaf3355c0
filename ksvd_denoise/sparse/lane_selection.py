"""The search for each lane's best atom, in correlations that are computed in 16 bits if faster.

Quantization only narrows the search. Candidates that it could have misordered are compared exactly.
"""

from typing import Any

import numpy as np

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.jit import subroutine
from ksvd_denoise.kernels.linalg import multiply_matrices
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    broadcast,
    compare_less_equal,
    fabs,
    find_highest_bit,
    find_lowest_bit,
    load,
    prefetch,
    reduce_max,
    select_less,
    sqrt,
    store,
    store_int16,
)
from ksvd_denoise.sparse.atoms import QUANTIZED_NORM, PackedAtoms
from ksvd_denoise.sparse.lanes import Lanes, subtract_code, subtract_code_unrolled
from ksvd_denoise.sparse.steps import compute_dot, update_maximum

# Four standard deviations of the difference of two quantized correlations. Each has the rounding
# errors of an atom and of the signal, with a variance of `QUANTIZED_NORM**2 / 12` each.
TIE_MARGIN = 4 * (4 / 12) ** 0.5 * QUANTIZED_NORM
ALL_BITS = 2**LANE_COUNT - 1


@subroutine
def correlate_lanes(lanes: Lanes, n_lanes: int, signals: FloatArray, atoms: PackedAtoms) -> None:
    """Fill `lanes.scales` and the first `n_lanes` rows of `lanes.correlations`."""
    store(lanes.scales, 0, QUANTIZED_NORM**2 / sqrt(load(lanes.squared_norms, 0)))
    is_quantized = len(atoms.quantized_panels) > 0
    for lane in range(n_lanes):
        signal, scale = lanes.signal_indices[lane], lanes.scales[lane]
        for column in range(0, signals.shape[1], LANE_COUNT):
            entries = load(signals, (signal, column))
            if is_quantized:
                entries *= scale / np.float32(QUANTIZED_NORM)
                store_int16(lanes.quantized_signals, (lane, column // 2), entries)
            else:
                store(lanes.scaled_signals, (lane, column), scale * entries)
    if is_quantized:
        pairs = atoms.quantized_panels
        multiply_matrices(
            lanes.quantized_signals, pairs, lanes.correlations, n_lanes, pairs.shape[1]
        )
    else:
        panels = atoms.panels
        multiply_matrices(
            lanes.scaled_signals, panels, lanes.correlations, n_lanes, panels.shape[1]
        )


@subroutine
def select_atoms(
    lanes: Lanes, lane_mask: int, step: int, atoms: PackedAtoms, signals: FloatArray
) -> int:
    """Fill row `step` of `lanes.selected_atoms`, and return a mask of the unresolved ties."""
    _scan_correlations(lanes, lane_mask, step, atoms.gram)
    # As a loop of its own, this is short enough for the processor to overlap several lanes.
    unresolved_mask = 0
    while lane_mask:
        bit = find_lowest_bit(lane_mask)
        lane_mask &= lane_mask - 1
        lane = np.uint64(bit)
        scores = load(lanes.maxima, (lane, 0, 0))
        min_score = reduce_max(scores) - np.float32(TIE_MARGIN)
        if compare_less_equal(load(lanes.maxima, (lane, 2, 0)), min_score) != ALL_BITS:
            unresolved_mask |= 1 << bit  # The scan keeps no index of the second best.
        candidate_mask = ~compare_less_equal(scores, min_score) & ALL_BITS
        atom = _get_candidate(lanes, lane, candidate_mask)
        if candidate_mask & (candidate_mask - 1):
            atom = _break_tie(lanes, lane, candidate_mask, step, atoms, signals)
        lanes.selected_atoms[step, lane] = atom
        for column in range(0, 4 * LANE_COUNT, LANE_COUNT):
            prefetch(atoms.rows, (atom, column))
    return unresolved_mask


@subroutine
def _scan_correlations(lanes: Lanes, lane_mask: int, step: int, gram: FloatArray) -> None:
    """Write to `lanes.maxima` the highest correlations of each residual with the atoms.

    They are recomputed in registers from the Gram matrix, which is cheaper than storing them.
    """
    unrolled_stop = len(gram) - len(gram) % (4 * LANE_COUNT)
    while lane_mask:
        # With alternating directions, a scan starts with the rows that are still in the L1 cache.
        bit = find_highest_bit(lane_mask) if step % 2 else find_lowest_bit(lane_mask)
        lane_mask ^= 1 << bit
        lane = np.uint64(bit)
        row, code = (
            lanes.correlations[lane],
            (lanes.selected_atoms, lanes.scaled_coefficients, lane, step),
        )
        zeros = broadcast(gram, 0)
        maxima = (zeros, zeros, zeros), zeros
        for column in range(0, unrolled_stop, 4 * LANE_COUNT):
            a, b, c, d = subtract_code_unrolled(row, gram, column, code)
            maxima = _update_maxima(_update_maxima(maxima, a), b)
            maxima = _update_maxima(_update_maxima(maxima, c), d)
        for column in range(unrolled_stop, len(gram), LANE_COUNT):
            maxima = _update_maxima(maxima, subtract_code(row, gram, column, code))
        store(lanes.maxima, (lane, 0, 0), maxima[0][0])
        store(lanes.maxima, (lane, 1, 0), maxima[0][1])
        store(lanes.maxima, (lane, 2, 0), maxima[1])


@subroutine
def _update_maxima(maxima: Any, correlations: Any) -> Any:
    """Return the state of `update_maximum` and the second-best scores, after the next vector."""
    maximum, second_scores = maxima
    scores = fabs(correlations)
    lower_scores = select_less(scores, maximum[0], scores, maximum[0])
    second_scores = select_less(second_scores, lower_scores, lower_scores, second_scores)
    return update_maximum(maximum, scores), second_scores


@subroutine
def _get_candidate(lanes: Lanes, lane: Any, candidate_mask: int) -> Any:
    """Return the index of the atom in `lanes.maxima` at the lowest bit of `candidate_mask`."""
    position = np.uint32(find_lowest_bit(candidate_mask) % LANE_COUNT)
    return np.uint32(np.int32(lanes.maxima[lane, 1, position]) + position)


@subroutine
def _break_tie(
    lanes: Lanes, lane: Any, candidate_mask: int, step: int, atoms: PackedAtoms, signals: FloatArray
) -> Any:
    """Return the candidate of highest exact correlation, or of lowest index among equal ones."""
    best_atom, best_score = np.uint32(0), -1.0
    while candidate_mask:
        atom = _get_candidate(lanes, lane, candidate_mask)
        candidate_mask &= candidate_mask - 1
        score = compute_dot(signals[lanes.signal_indices[lane]], atoms.rows[atom])
        for earlier_step in range(step):
            gram_entry = atoms.gram[lanes.selected_atoms[earlier_step, lane], atom]
            score -= lanes.coefficients[earlier_step, lane] * gram_entry
        if abs(score) > best_score or (abs(score) == best_score and atom < best_atom):
            best_atom, best_score = atom, abs(score)
    return best_atom
