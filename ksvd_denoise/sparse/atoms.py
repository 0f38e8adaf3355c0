"""The memory layout of atoms for the pursuit kernels."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ksvd_denoise.arrays.types import FloatArray, IntArray
from ksvd_denoise.kernels.fixed_point import HAS_PAIRED_PRODUCTS
from ksvd_denoise.kernels.jit import kernel
from ksvd_denoise.kernels.linalg import (
    TILE_ROWS,
    allocate_aligned,
    set_product_rows,
    split_panels,
    transpose_tile,
)
from ksvd_denoise.kernels.simd import LANE_COUNT, round_up_to_lanes
from ksvd_denoise.parallel import map_parallel

# With more atoms, the float32 Gram matrix exceeds 64 MB, so its rows are computed on demand.
MAX_GRAM_ATOMS = 4096
QUANTIZED_NORM = 32767  # The norm of an atom or a signal as int16. Their product fits int32.
GRAM_BLOCK_ROWS = 64  # One work item. Its atoms stay in the L2 cache.
MIN_PARALLEL_PRODUCTS = 2**26  # Fewer multiplications take less than a millisecond.


class PackedAtoms(NamedTuple):
    """Unit-norm atoms, with both `n_atoms` and `length` padded to a multiple of `LANE_COUNT`."""

    rows: FloatArray  # (n_atoms, length)
    columns: FloatArray  # (length, n_atoms), the transpose of `rows`
    panels: FloatArray  # The rows of `columns` that are not padding, after `split_panels`
    quantized_panels: IntArray  # As pairs of int16, or empty if floats are faster
    gram: FloatArray  # (n_atoms, n_atoms), or (0, n_atoms) above MAX_GRAM_ATOMS
    selection_weights: FloatArray  # (n_atoms,) factor on each correlation: 0 for a zero atom, or 1


def normalize_rows(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the rows scaled to unit norm, and their float64 norms. Zero rows stay zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))
    divisors = np.where(norms > 0, norms, 1)
    return (matrix / divisors[:, None]).astype(matrix.dtype), norms


def pad_to_lanes(matrix: FloatArray, n_rows: int | None = None) -> FloatArray:
    """Return an aligned copy of `matrix` whose rows are zero-padded to a multiple of `LANE_COUNT`.

    If `n_rows` is given, rows of zeros are appended up to that number.
    """
    shape = n_rows or len(matrix), round_up_to_lanes(matrix.shape[1])
    padded = allocate_aligned(shape, matrix.dtype)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded


@kernel
def _fill_gram_rows(rows: FloatArray, panels: FloatArray, gram: FloatArray, start: int) -> None:
    """Compute `GRAM_BLOCK_ROWS` rows of `gram` from the diagonal on, and their mirror image."""
    n_atoms, length = len(rows), panels.shape[1]
    stop = min(start + GRAM_BLOCK_ROWS, n_atoms)
    for column in range(start, n_atoms, 2 * LANE_COUNT):
        column_stop = min(column + 2 * LANE_COUNT, n_atoms)
        for row in range(start, stop, TILE_ROWS):
            set_product_rows(rows, panels, gram, row, (column, column_stop), (0, length))
        for tile_column in range(max(column, stop), column_stop, LANE_COUNT):
            for row in range(start, stop, LANE_COUNT):
                transpose_tile(gram, gram, row, tile_column)


def compute_gram_matrix(atoms: FloatArray) -> FloatArray:
    """Return `atoms @ atoms.T`, zero-padded on both axes to a multiple of `LANE_COUNT`.

    BLAS is avoided because its threads keep spinning and compete with those of the next pursuit.
    """
    rows = pad_to_lanes(atoms, round_up_to_lanes(len(atoms)))
    return _multiply_by_transpose(rows, split_panels(rows.T))


def _multiply_by_transpose(rows: FloatArray, panels: FloatArray) -> FloatArray:
    """Return the Gram matrix of the padded `rows`, given their transpose in `panels`."""
    gram = allocate_aligned((len(rows), len(rows)), rows.dtype)
    n_workers = None if len(rows) * rows.size > MIN_PARALLEL_PRODUCTS else 1
    fill_rows = partial(_fill_gram_rows, rows, panels, gram)
    list(map_parallel(fill_rows, range(0, len(rows), GRAM_BLOCK_ROWS), n_workers=n_workers))
    return gram


def pack_atoms(unit_atoms: FloatArray) -> PackedAtoms:
    """Return `unit_atoms`, shape (n_atoms, length), in the layout that the pursuits need."""
    padded_count = round_up_to_lanes(len(unit_atoms))
    rows = pad_to_lanes(unit_atoms, padded_count)
    length = unit_atoms.shape[1]
    panels = split_panels(rows.T[:length])
    columns = pad_to_lanes(panels.swapaxes(0, 1).reshape(length, -1), rows.shape[1])
    quantized_panels = np.empty((0, 0, LANE_COUNT), np.int32)
    if HAS_PAIRED_PRODUCTS:
        pairs = np.rint(QUANTIZED_NORM * rows).astype(np.int16).view(np.int32)
        quantized_panels = split_panels(pairs.T[: (length + 1) // 2])
    if padded_count <= MAX_GRAM_ATOMS:
        gram = _multiply_by_transpose(rows, panels)
    else:
        gram = allocate_aligned((0, padded_count), rows.dtype)
    selection_weights = allocate_aligned((padded_count,), rows.dtype)
    selection_weights[: len(unit_atoms)] = unit_atoms.any(axis=1)
    return PackedAtoms(rows, columns, panels, quantized_panels, gram, selection_weights)
