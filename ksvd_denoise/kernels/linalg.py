"""Products, transposes and inverses of matrices that fit in the L1 cache.

For such a product, the call overhead of BLAS exceeds the arithmetic. These routines work on whole
tiles, so callers pad rows to a multiple of `TILE_ROWS` and columns to a multiple of `LANE_COUNT`.
"""

import math
from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.jit import subroutine
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    Intrinsic,
    VectorType,
    broadcast,
    emit_broadcast,
    emit_concatenation,
    emit_pair_products,
    emit_shuffle,
    emit_vector_pointer,
    intrinsic,
    load,
    store,
)

type IndexRange = tuple[int, int]  # Start and stop

TILE_ROWS = 8  # The number of independent accumulators that saturates two multiply-add units.
CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> FloatArray:
    """Return zeros that start on a cache line, so that no vector load is split across lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def split_panels(matrix: NDArray[Any]) -> NDArray[Any]:
    """Return a padded `matrix` as panels of shape (n_columns / LANE_COUNT, n_rows, LANE_COUNT).

    A product reads its right operand by columns. The rows of a wide matrix compete for the same
    cache sets, whereas a panel is contiguous.
    """
    panels = allocate_aligned(
        (matrix.shape[1] // LANE_COUNT, len(matrix), LANE_COUNT), matrix.dtype
    )
    panels[:] = matrix.reshape(len(matrix), -1, LANE_COUNT).swapaxes(0, 1)
    return panels


def _define_tile_product(vector_count: int, *, subtract: bool) -> Intrinsic:
    """Return an intrinsic that computes one tile of `left[:, inner_range] @ right[inner_range]`.

    The intrinsic takes `left, right, out, origin, inner_range`. The tile has `TILE_ROWS` rows of
    `vector_count` vectors and starts at `origin`, a (row, column) index. It is subtracted from
    `out` if `subtract` is true, and stored there otherwise. Operands of dtype int32 hold pairs of
    int16, which are adjacent along the inner axis; their product can only be stored.
    """

    def multiply_tile(
        _: Any, left: Any, right: Any, out: Any, origin: Any, inner_range: Any
    ) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            first_row, first_column = cgutils.unpack_tuple(builder, values[3])
            rows = [builder.add(first_row, first_row.type(i)) for i in range(TILE_ROWS)]
            columns = [
                builder.add(first_column, first_column.type(i * LANE_COUNT))
                for i in range(vector_count)
            ]
            # The accumulators must stay in registers. If they need more than half of the register
            # file, the tile is computed in blocks.
            vector_bytes = LANE_COUNT * out.dtype.bitwidth // 8
            max_accumulators = get_register_file_bytes(context) // 2 // vector_bytes
            row_step = min(max_accumulators, TILE_ROWS)
            column_step = max(1, max_accumulators // TILE_ROWS)
            for i, j in product(range(0, TILE_ROWS, row_step), range(0, vector_count, column_step)):
                block = rows[i : i + row_step], columns[j : j + column_step]
                _emit_block_product(context, builder, signature, values, *block, subtract)

        index_pair = types.UniTuple(types.intp, 2)
        return types.void(left, right, out, index_pair, index_pair), emit_code

    return intrinsic(multiply_tile)


def get_register_file_bytes(context: Any) -> int:
    """Return the total size of the target processor's vector registers.

    AVX-512 has 32 registers of 64 bytes. Other processors have 16 of 32 bytes, or 32 of 16.
    """
    _, _, cpu_features = context.codegen().magic_tuple()
    return 2048 if "+avx512f" in cpu_features else 512


def _emit_block_product(
    context: Any,
    builder: Any,
    signature: Any,
    values: Any,
    rows: list[Any],
    columns: list[Any],
    subtract: bool,
) -> None:
    """Emit the loop of a tile product for the output vectors at `rows` × `columns`."""
    left_type, right_type, out_type = signature.args[:3]
    left, right, out, _, inner_range = values
    start, stop = cgutils.unpack_tuple(builder, inner_range)
    out_pointers = [
        emit_vector_pointer(context, builder, out_type, out, [row, column])
        for row, column in product(rows, columns)
    ]
    is_quantized = isinstance(left_type.dtype, types.Integer)
    out_vectors = [builder.load(pointer, align=1) for pointer in out_pointers]
    zeros = context.get_value_type(VectorType(left_type.dtype))(None)
    accumulators = [
        cgutils.alloca_once_value(builder, vector if subtract else zeros) for vector in out_vectors
    ]

    def emit_index(row: Any, column: Any) -> list[Any]:
        """Return the index of an entry of `right`, which is a matrix or from `split_panels`."""
        if right_type.ndim == 2:
            return [row, column]
        return [builder.udiv(column, column.type(LANE_COUNT)), row, column.type(0)]

    emit_update = builder.fsub if subtract else builder.fadd
    left_struct = context.make_array(left_type)(context, builder, left)
    with cgutils.for_range(builder, stop, start=start) as loop:
        right_pointers = [
            emit_vector_pointer(context, builder, right_type, right, emit_index(loop.index, column))
            for column in columns
        ]
        right_vectors = [builder.load(pointer, align=1) for pointer in right_pointers]
        for row_index, row in enumerate(rows):
            left_pointer = cgutils.get_item_pointer(
                context, builder, left_type, left_struct, [row, loop.index]
            )
            factor = emit_broadcast(builder, builder.load(left_pointer))
            for column_index, vector in enumerate(right_vectors):
                accumulator = accumulators[row_index * len(columns) + column_index]
                total = builder.load(accumulator)
                if is_quantized:
                    total = builder.add(total, emit_pair_products(builder, factor, vector))
                else:
                    term = builder.fmul(factor, vector, flags=("contract",))
                    total = emit_update(total, term, flags=("contract",))
                builder.store(total, accumulator)
    for accumulator, pointer in zip(accumulators, out_pointers, strict=True):
        total = builder.load(accumulator)
        if is_quantized:
            total = builder.sitofp(total, out_vectors[0].type)
        builder.store(total, pointer, align=1)


set_tile = _define_tile_product(1, subtract=False)
_set_two_tiles = _define_tile_product(2, subtract=False)
subtract_tile = _define_tile_product(1, subtract=True)


@subroutine
def set_product_rows(
    left: FloatArray,
    right: FloatArray,
    out: FloatArray,
    row: int,
    column_range: IndexRange,
    inner_range: IndexRange,
) -> None:
    """Compute `TILE_ROWS` rows, from `row` on, of a matrix product restricted to two ranges.

    The product is `out[:, column_range] = left[:, inner_range] @ right[inner_range, column_range]`.
    """
    start, stop = column_range
    for column in range(start, stop - LANE_COUNT, 2 * LANE_COUNT):
        _set_two_tiles(left, right, out, (row, column), inner_range)
    if (stop - start) % (2 * LANE_COUNT):
        set_tile(left, right, out, (row, stop - LANE_COUNT), inner_range)


@intrinsic
def transpose_tile(_: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Transpose the `LANE_COUNT`² tile at `source[row, column]` to `target[column, row]`.

    The two tiles must not overlap.
    """

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def emit_pointer(argument_index: int, row_offset: int, column_offset: int) -> Any:
            """Return a pointer into the tile of `source` (argument 0) or of `target` (1)."""
            top, left = values[2 + argument_index], values[3 - argument_index]
            indices = [
                builder.add(top, top.type(row_offset)),
                builder.add(left, left.type(column_offset)),
            ]
            array_type, array = signature.args[argument_index], values[argument_index]
            return emit_vector_pointer(context, builder, array_type, array, indices)

        # Shuffles are fast only within a group of four lanes, so loads move data between groups.
        group_pointer_type = context.get_value_type(VectorType(source.dtype, 4)).as_pointer()
        interleaved = [
            [
                group + lane + offset
                for group in range(0, LANE_COUNT, 4)
                for lane in lanes
                for offset in (0, LANE_COUNT)
            ]
            for lanes in ((0, 1), (2, 3))
        ]
        for first_column in range(0, LANE_COUNT, 4):
            vectors = []
            for first_row in range(4):
                pointers = [
                    emit_pointer(0, i, first_column) for i in range(first_row, LANE_COUNT, 4)
                ]
                groups = [
                    builder.load(builder.bitcast(pointer, group_pointer_type), align=1)
                    for pointer in pointers
                ]
                vectors.append(emit_concatenation(builder, groups))
            # Interleaving the first two vectors with the last two, twice, transposes each 4×4.
            for _ in range(2):
                vectors = [
                    emit_shuffle(builder, vectors[i], vectors[i + 2], lane_indices)
                    for i in range(2)
                    for lane_indices in interleaved
                ]
            for index, vector in enumerate(vectors):
                builder.store(vector, emit_pointer(1, first_column + index, 0), align=1)

    return types.void(source, target, types.intp, types.intp), emit_code


@subroutine
def multiply_matrices(
    left: NDArray[Any], right: NDArray[Any], out: FloatArray, n_rows: int, depth: int
) -> None:
    """Compute `out[:n_rows] = left[:n_rows, :depth] @ right[:depth]`. `right` may be in panels."""
    n_columns = right.shape[1] if right.ndim == 2 else len(right) * LANE_COUNT
    for start in range(0, n_columns, 2 * LANE_COUNT):
        column_range = start, min(start + 2 * LANE_COUNT, n_columns)
        for row in range(0, n_rows, TILE_ROWS):
            set_product_rows(left, right, out, row, column_range, (0, depth))


@subroutine
def invert_cholesky_factor(augmented: FloatArray, size: int) -> None:
    """Compute the inverse F of the Cholesky factor of a positive definite A, so that A⁻¹ = FᵀF.

    `augmented` is [A | F], with halves of equal width. The left half holds the upper triangle of A,
    whose `size` is a multiple of `TILE_ROWS`, and is overwritten. The right half receives the
    lower triangular F.
    """
    half_width = augmented.shape[1] // 2
    for top in range(0, size, TILE_ROWS):
        # Elimination on [A | I] changes only the columns from the diagonal of A to that of I.
        start = top - top % LANE_COUNT
        stop = half_width + start + LANE_COUNT
        for row in range(top, top + TILE_ROWS):
            for column in range(half_width, 2 * half_width, LANE_COUNT):
                store(augmented, (row, column), broadcast(augmented, 0))
            augmented[row, half_width + row] = 1
        for column in range(start, stop, LANE_COUNT):
            inner_range = max(0, column - half_width), top
            subtract_tile(augmented.T, augmented, augmented, (top, column), inner_range)
        for row in range(top, top + TILE_ROWS):
            pivot = augmented[row, row]
            for previous_row in range(top, row):
                pivot -= augmented[previous_row, row] * augmented[previous_row, row]
            scale = np.float32(1) / np.sqrt(pivot)
            for column in range(start, stop, LANE_COUNT):
                vector = load(augmented, (row, column))
                for previous_row in range(top, row):
                    vector -= augmented[previous_row, row] * load(augmented, (previous_row, column))
                store(augmented, (row, column), vector * scale)
