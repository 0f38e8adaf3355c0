"""Subroutines that the pursuits have in common: atom selection and incremental Gram-Schmidt.

`signal` is the row of `valid_mask` that applies. `step` is the position of an atom in the order of
selection, and its row in the `Basis`.
"""

from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.kernels.jit import subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    broadcast,
    compare_less_equal,
    extract_lane,
    fabs,
    find_lowest_bit,
    load,
    reduce_max,
    reduce_sum,
    select_less,
    store,
)
from ksvd_denoise.sparse.atoms import PackedAtoms

# An atom is linearly dependent on the selected ones if the squared norm of its orthogonal
# component is at most this many machine epsilons.
DEPENDENCE_EPSILONS = 16


class Basis(NamedTuple):
    """An orthonormal basis of the selected atoms, with one row per step."""

    directions: FloatArray  # (max_atoms, length) orthonormal rows
    correlations: FloatArray  # (max_atoms, n_atoms) of each direction with every atom
    norms: FloatArray  # (max_atoms,) of each direction before normalization
    epsilon: float  # Machine epsilon of the dtype


def allocate_basis(atoms: PackedAtoms, max_atoms: int) -> Basis:
    """Return a basis with storage for `max_atoms` directions, in the dtype of `atoms`."""
    n_atoms, length = atoms.rows.shape
    dtype = atoms.rows.dtype
    return Basis(
        directions=allocate_aligned((max_atoms, length), dtype),
        correlations=allocate_aligned((max_atoms, n_atoms), dtype),
        norms=allocate_aligned((max_atoms,), dtype),
        epsilon=float(np.finfo(dtype).eps),
    )


@subroutine
def add_direction(
    basis: Basis, step: int, atoms: PackedAtoms, atom: int, valid_mask: FloatArray, signal: int
) -> bool:
    """Orthonormalize `atom` against the earlier steps, into `basis.directions[step]`.

    Returns False if the earlier directions already span the atom.
    """
    directions, correlations, norms, epsilon = basis
    _orthogonalize_row(atoms.rows, atom, correlations, directions, step, np.float32(1))
    squared_norm = compute_squared_norm(directions, step, valid_mask, signal)
    if squared_norm <= DEPENDENCE_EPSILONS * epsilon:
        return False
    norms[step] = np.sqrt(squared_norm)
    scale = np.float32(1) / norms[step]
    for column in range(0, directions.shape[1], LANE_COUNT):
        store(directions, (step, column), load(directions, (step, column)) * scale)
    return True


@subroutine
def correlate_direction(
    basis: Basis, step: int, atoms: PackedAtoms, atom: int, valid_mask: FloatArray, signal: int
) -> None:
    """Fill `basis.correlations[step]` after `add_direction`. Only later steps need it."""
    directions, correlations, norms, _ = basis
    if len(atoms.gram) and not len(valid_mask):
        scale = np.float32(1) / norms[step]
        _orthogonalize_row(atoms.gram, atom, correlations, correlations, step, scale)
    else:
        correlate_row(directions, step, valid_mask, signal, atoms.columns, correlations)


@subroutine
def _orthogonalize_row(
    source: FloatArray, atom: int, correlations: FloatArray, out: FloatArray, step: int, scale: Any
) -> None:
    """Compute `out[step] = (source[atom] - correlations[:step, atom] @ out[:step]) * scale`."""
    # Unrolled over four vectors, to amortize the overhead of the inner loop.
    unrolled_stop = out.shape[1] // (4 * LANE_COUNT) * (4 * LANE_COUNT)
    for column in range(0, unrolled_stop, 4 * LANE_COUNT):
        vectors = load_four_vectors(source[atom], column)
        for earlier_step in range(step):
            projection = correlations[earlier_step, np.uint64(atom)]
            earlier_vectors = load_four_vectors(out[earlier_step], column)
            vectors = subtract_four_vectors(vectors, projection, earlier_vectors)
        a, b, c, d = vectors
        store_four_vectors(out[step], column, (a * scale, b * scale, c * scale, d * scale))
    for column in range(unrolled_stop, out.shape[1], LANE_COUNT):
        entries = load(source, (atom, column))
        for earlier_step in range(step):
            entries -= correlations[earlier_step, atom] * load(out, (earlier_step, column))
        store(out, (step, column), entries * scale)


@subroutine
def load_four_vectors(row: FloatArray, offset: int) -> Any:
    """Return the four consecutive SIMD vectors that start at `row[offset]`."""
    return (
        load(row, offset),
        load(row, offset + LANE_COUNT),
        load(row, offset + 2 * LANE_COUNT),
        load(row, offset + 3 * LANE_COUNT),
    )


@subroutine
def store_four_vectors(row: FloatArray, offset: int, vectors: Any) -> None:
    """Write four SIMD vectors to the consecutive elements that start at `row[offset]`."""
    store(row, offset, vectors[0])
    store(row, offset + LANE_COUNT, vectors[1])
    store(row, offset + 2 * LANE_COUNT, vectors[2])
    store(row, offset + 3 * LANE_COUNT, vectors[3])


@subroutine
def subtract_four_vectors(vectors: Any, factor: Any, terms: Any) -> Any:
    """Return `vectors - factor * terms`, for two results of `load_four_vectors`."""
    return (
        vectors[0] - factor * terms[0],
        vectors[1] - factor * terms[1],
        vectors[2] - factor * terms[2],
        vectors[3] - factor * terms[3],
    )


@subroutine
def back_substitute(
    basis: Basis, selected_atoms: IntArray, coefficients: FloatArray, n_selected: int
) -> None:
    """Convert `coefficients` of the directions, in place, to coefficients of `selected_atoms`."""
    for step in range(n_selected - 1, -1, -1):
        value = coefficients[step]
        for later_step in range(step + 1, n_selected):
            value -= basis.correlations[step, selected_atoms[later_step]] * coefficients[later_step]
        coefficients[step] = value / basis.norms[step]


@subroutine
def subtract_row(
    target: FloatArray, row: int, factor: float, source: FloatArray, source_row: int
) -> None:
    """Compute `target[row] -= factor * source[source_row]`."""
    for column in range(0, target.shape[1], LANE_COUNT):
        term = factor * load(source, (source_row, column))
        store(target, (row, column), load(target, (row, column)) - term)


@subroutine
def correlate_row(
    matrix: FloatArray,
    row: int,
    valid_mask: FloatArray,
    signal: int,
    atom_columns: FloatArray,
    out: FloatArray,
) -> None:
    """Compute `out[row] = matrix[row] @ atom_columns` over the valid entries of `signal`."""
    for start in range(0, atom_columns.shape[1], LANE_COUNT):
        store(out, (row, start), broadcast(out, 0))
    for entry in range(len(atom_columns)):
        if not len(valid_mask) or valid_mask[signal, entry]:
            subtract_row(out, row, -matrix[row, entry], atom_columns, entry)


@subroutine
def compute_dot(left: FloatArray, right: FloatArray) -> float:
    """Return the dot product of two padded vectors."""
    sums = broadcast(left, 0)
    for column in range(0, len(left), LANE_COUNT):
        sums += load(left, column) * load(right, column)
    product: float = reduce_sum(sums)
    return product


@subroutine
def compute_squared_norm(
    matrix: FloatArray, row: int, valid_mask: FloatArray, signal: int
) -> float:
    """Return the squared norm of `matrix[row]` over the valid entries of `signal`."""
    squares = broadcast(matrix, 0)
    for column in range(0, matrix.shape[1], LANE_COUNT):
        entries = load(matrix, (row, column))
        if len(valid_mask):
            entries *= load(valid_mask, (signal, column))
        squares += entries * entries
    squared_norm: float = reduce_sum(squares)
    return squared_norm


@subroutine
def find_best_atom(correlations: FloatArray, row: int, weights: FloatArray) -> tuple[int, float]:
    """Return the index and value of the maximum of `abs(correlations[row]) * weights`."""
    maximum = broadcast(weights, 0), broadcast(weights, 0), broadcast(weights, 0)
    for start in range(0, len(weights), LANE_COUNT):
        scores = fabs(load(correlations, (row, start))) * load(weights, start)
        maximum = update_maximum(maximum, scores)
    return locate_maximum(maximum[0], maximum[1])


@subroutine
def update_maximum(maximum: Any, scores: Any) -> Any:
    """Return the running `maximum` after the next vector of non-negative `scores`.

    It consists of three vectors, initially zero: each lane's maximum score, the offset of the
    vector in which that occurred, and the offset of the next vector.
    """
    best_scores, best_offsets, offsets = maximum
    return (
        select_less(best_scores, scores, scores, best_scores),
        select_less(best_scores, scores, offsets, best_offsets),
        offsets + LANE_COUNT,
    )


@subroutine
def locate_maximum(best_scores: Any, best_offsets: Any) -> tuple[int, float]:
    """Return the index and value of the highest score in the vectors of `update_maximum`."""
    max_score = reduce_max(best_scores)
    lane_mask = compare_less_equal(0 - best_scores, -max_score)
    if lane_mask & (lane_mask - 1):  # Several lanes tie: take the lowest atom index.
        min_offset = -reduce_max(select_less(best_scores, max_score, -np.inf, 0 - best_offsets))
        tied_offsets = select_less(best_scores, max_score, np.inf, best_offsets)
        lane_mask = compare_less_equal(tied_offsets, min_offset)
    lane = find_lowest_bit(lane_mask)
    return int(extract_lane(best_offsets, lane)) + lane, max_score
