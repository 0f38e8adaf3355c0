"""The state of `LANE_COUNT` signals that `lane_omp` codes together."""

from typing import Any, NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.kernels.jit import subroutine
from ksvd_denoise.kernels.linalg import allocate_aligned
from ksvd_denoise.kernels.simd import LANE_COUNT, load
from ksvd_denoise.sparse.atoms import PackedAtoms
from ksvd_denoise.sparse.steps import load_four_vectors, subtract_four_vectors

# With more atoms, the rows of the Gram matrix that a batch reads no longer stay in the L2 cache.
MAX_LANE_STEPS = 16


class Lanes(NamedTuple):
    """Arrays that have one entry, or one row, for each signal of a batch."""

    updates_residuals: bool  # Whether each signal is overwritten with its residual
    signal_indices: IntArray  # (lane,)
    squared_norms: FloatArray  # (lane,)
    tolerances: FloatArray  # (lane,)
    min_reductions: FloatArray  # (lane,)
    scales: FloatArray  # (lane,) factors that give each signal the norm `QUANTIZED_NORM**2`
    scaled_signals: FloatArray  # (lane, length)
    quantized_signals: IntArray  # (lane, length / 2), pairs of int16
    correlations: FloatArray  # (lane, n_atoms), times `scales`
    maxima: FloatArray  # (lane, 3, LANE_COUNT), the best scores, their offsets, the second best
    selected_atoms: IntArray  # (step, lane)
    factor: FloatArray  # (step, earlier step, lane), the Cholesky factor with an inverted diagonal
    projections: FloatArray  # (step, lane), of the signal on each orthogonalized atom
    coefficients: FloatArray  # (step, lane)
    scaled_coefficients: FloatArray  # (step, lane), times `scales`


def allocate_lanes(atoms: PackedAtoms, updates_residuals: bool) -> Lanes:
    """Return storage for `MAX_LANE_STEPS` steps, in the dtype of `atoms`."""
    (n_atoms, length), dtype = atoms.rows.shape, atoms.rows.dtype
    steps_shape = MAX_LANE_STEPS, LANE_COUNT
    # One allocation, because each takes as long as coding several signals.
    values = allocate_aligned((MAX_LANE_STEPS + 4, *steps_shape), dtype)
    quantized_signals: Any = allocate_aligned((LANE_COUNT, length // 2), np.int32)
    return Lanes(
        updates_residuals=updates_residuals,
        signal_indices=np.zeros(LANE_COUNT, np.uint64),
        squared_norms=values[0, 0],
        tolerances=values[0, 1],
        min_reductions=values[0, 2],
        scales=values[0, 3],
        scaled_signals=allocate_aligned((LANE_COUNT, length), dtype),
        quantized_signals=quantized_signals,
        correlations=allocate_aligned((LANE_COUNT, n_atoms), dtype),
        maxima=allocate_aligned((LANE_COUNT, 3, LANE_COUNT), dtype),
        selected_atoms=np.zeros(steps_shape, np.uint32),
        factor=values[4:],
        projections=values[1],
        coefficients=values[2],
        scaled_coefficients=values[3],
    )


@subroutine
def subtract_code(
    row: FloatArray, matrix: FloatArray, column: int, code: tuple[Any, Any, Any, int]
) -> Any:
    """Return the vector at `column` of `row - code @ matrix`.

    `code` is (selected_atoms, coefficients, lane, count).
    """
    selected_atoms, coefficients, lane, count = code
    vector = load(row, column)
    for step in range(count):
        vector -= coefficients[step, lane] * load(matrix, (selected_atoms[step, lane], column))
    return vector


@subroutine
def subtract_code_unrolled(
    row: FloatArray, matrix: FloatArray, column: int, code: tuple[Any, Any, Any, int]
) -> Any:
    """Return four consecutive results of `subtract_code`, with one pass over the code."""
    selected_atoms, coefficients, lane, count = code
    vectors = load_four_vectors(row, column)
    for step in range(count):
        entries = load_four_vectors(matrix[selected_atoms[step, lane]], column)
        vectors = subtract_four_vectors(vectors, coefficients[step, lane], entries)
    return vectors
