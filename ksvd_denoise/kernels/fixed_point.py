"""Matrix products of 16-bit integers, which x86 computes up to twice as fast as those of float32.

The left operand holds *activations*: multiples of `ACTIVATION_STEP` in an int16 array. The right
one is a `QuantizedMatrix`. Each function also accepts float32 operands, and then does not round, so
one kernel serves both precisions.
"""

import platform
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.kernels.jit import overload_subroutine
from ksvd_denoise.kernels.linalg import (
    TILE_ROWS,
    allocate_aligned,
    get_register_file_bytes,
    multiply_matrices,
)
from ksvd_denoise.kernels.simd import (
    LANE_COUNT,
    VectorType,
    emit_broadcast,
    emit_llvm_call,
    emit_operand_pointer,
    emit_pair_products,
    emit_vector_pointer,
    intrinsic,
    load,
    store,
)

# Other processors have no instruction that adds pairs of products, and are faster in float32.
HAS_PAIRED_PRODUCTS = platform.machine().lower() in ("x86_64", "amd64")
# Activations saturate at ±128, which bounds the base-2 logarithm of any float32.
ACTIVATION_STEP = 2.0**-8
# The absolute values in a column sum to at most this, so its dot product with any int16 vector,
# and each partial sum, fits in int32.
MAX_COLUMN_SUM = 2**16 - 1
_INT16_RANGE = -(2**15), 2**15 - 1


class QuantizedMatrix(NamedTuple):
    """A matrix whose columns are integers times a scale, and a bias to add to its products."""

    # (n_columns / LANE_COUNT, depth / 2, 2 LANE_COUNT), with each two rows interleaved
    panels: NDArray[np.int16]
    scales: FloatArray  # (n_columns,), including `ACTIVATION_STEP`
    bias: FloatArray  # (n_columns,)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, without the bias and rounded up to even, and that of columns."""
        return 2 * self.panels.shape[1], len(self.scales)


type Matrix = FloatArray | QuantizedMatrix


def get_activation_dtype(matrix: Matrix) -> type[np.generic]:
    """Return the dtype of the activations that `matrix` multiplies."""
    return np.int16 if isinstance(matrix, QuantizedMatrix) else np.float32


def quantize_matrix(matrix: FloatArray, *, has_bias: bool) -> QuantizedMatrix:
    """Return `matrix`, whose width is a multiple of `LANE_COUNT`, rounded to 16 bits.

    If `has_bias`, the last row is the bias, and is not rounded.
    """
    depth, n_columns = len(matrix) - has_bias, matrix.shape[1]
    magnitudes = abs(matrix[:depth].astype(np.float64))
    # Rounding adds at most 1/2 to each magnitude.
    steps = np.maximum(
        magnitudes.sum(axis=0) / (MAX_COLUMN_SUM - depth / 2),
        magnitudes.max(axis=0) / _INT16_RANGE[1],
    )
    integers = np.zeros((depth + depth % 2, n_columns), np.int16)
    integers[:depth] = np.rint(matrix[:depth] / np.where(steps > 0, steps, 1))
    pairs = integers.reshape(-1, 2, n_columns // LANE_COUNT, LANE_COUNT).transpose(2, 0, 3, 1)
    panels: Any = allocate_aligned((*pairs.shape[:2], 2 * LANE_COUNT), np.int16)
    panels[:] = pairs.reshape(panels.shape)
    bias = matrix[depth] if has_bias else np.zeros(n_columns)
    scales = steps * ACTIVATION_STEP
    return QuantizedMatrix(panels, scales.astype(np.float32), bias.astype(np.float32))


@intrinsic
def store_activations(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the elements from `array[index]` on. In int16 it rounds and saturates."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        result, lane_count = values[2], vector.lane_count
        if array.dtype == types.int16:
            int_vector, suffix = ir.VectorType(ir.IntType(32), lane_count), f"v{lane_count}i32"
            scaled = builder.fmul(result, result.type(1 / ACTIVATION_STEP))
            name = f"lrint.{suffix}.v{lane_count}f32"
            result = emit_llvm_call(builder, name, int_vector, [scaled])
            for name, bound in zip(("smax", "smin"), _INT16_RANGE, strict=True):
                arguments = [result, int_vector(bound)]
                result = emit_llvm_call(builder, f"{name}.{suffix}", int_vector, arguments)
            result = builder.trunc(result, ir.VectorType(ir.IntType(16), lane_count))
        pointer = emit_operand_pointer(context, builder, signature, values)
        builder.store(result, builder.bitcast(pointer, result.type.as_pointer()), align=1)

    return types.void(array, index, VectorType(types.float32, vector.lane_count)), emit_code


@intrinsic
def load_activations(_: Any, array: Any, index: Any) -> Any:
    """Return the float32 vector that `store_activations` wrote at `array[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = builder.load(emit_operand_pointer(context, builder, signature, values), align=1)
        if array.dtype != types.int16:
            return result
        float_vector = context.get_value_type(signature.return_type)
        return builder.fmul(builder.sitofp(result, float_vector), float_vector(ACTIVATION_STEP))

    return VectorType(types.float32)(array, index), emit_code


@intrinsic
def _multiply_tile(
    _: Any, left: Any, panels: Any, scales: Any, bias: Any, out: Any, origin: Any
) -> Any:
    """Compute `TILE_ROWS` rows of one panel of a product. `origin` is (first row, panel index)."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first_row, panel = cgutils.unpack_tuple(builder, values[5])
        constant = first_row.type
        column = builder.mul(panel, constant(LANE_COUNT))
        sum_type = ir.VectorType(ir.IntType(32), LANE_COUNT)
        pairs_type = ir.VectorType(ir.IntType(16), 2 * LANE_COUNT)
        panel_shape = context.make_array(panels)(context, builder, values[1]).shape

        def emit_pointer(argument_index: int, *indices: Any) -> Any:
            """Return a pointer to the vector at `indices` in an array argument."""
            array_type, array = signature.args[argument_index], values[argument_index]
            return emit_vector_pointer(context, builder, array_type, array, list(indices))

        def emit_load(value_type: Any, pointer: Any) -> Any:
            """Return the value of `value_type` at `pointer`."""
            return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)

        # The accumulators take at most half of the register file.
        row_step = min(TILE_ROWS, get_register_file_bytes(context) // 2 // (4 * LANE_COUNT))
        for start in range(0, TILE_ROWS, row_step):
            rows = [builder.add(first_row, constant(start + i)) for i in range(row_step)]
            accumulators = [cgutils.alloca_once_value(builder, sum_type(None)) for _ in rows]
            with cgutils.for_range(builder, builder.extract_value(panel_shape, 1)) as loop:
                weights = emit_load(pairs_type, emit_pointer(1, panel, loop.index, constant(0)))
                inner_index = builder.add(loop.index, loop.index)
                for row, accumulator in zip(rows, accumulators, strict=True):
                    pair = emit_load(ir.IntType(32), emit_pointer(0, row, inner_index))
                    factors = builder.bitcast(emit_broadcast(builder, pair), pairs_type)
                    term = emit_pair_products(builder, factors, weights)
                    builder.store(builder.add(builder.load(accumulator), term), accumulator)
            scale, offset = (builder.load(emit_pointer(i, column), align=1) for i in (2, 3))
            for row, accumulator in zip(rows, accumulators, strict=True):
                total = builder.sitofp(builder.load(accumulator), scale.type)
                total = builder.fmul(total, scale, flags=("contract",))
                total = builder.fadd(total, offset, flags=("contract",))
                builder.store(total, emit_pointer(4, row, column), align=1)

    return types.void(left, panels, scales, bias, out, types.UniTuple(types.intp, 2)), emit_code


def multiply_activations(
    left: NDArray[Any], right: Matrix, out: FloatArray, n_rows: int, has_bias: bool
) -> None:
    """Compute `out[:n_rows] = left[:n_rows] @ right`, in whole tiles. Only kernels can call it.

    If `has_bias`, the last row of `right` is added to each row of the result instead. A
    `QuantizedMatrix` must have been created with the same `has_bias`.
    """
    raise NotImplementedError


@overload_subroutine(multiply_activations)
def _select_product(left: Any, right: Any, out: Any, n_rows: Any, has_bias: Any) -> Any:
    """Return the implementation of `multiply_activations` for the numba type `right`."""
    return _multiply_floats if isinstance(right, types.Array) else _multiply_integers


def _multiply_floats(
    left: FloatArray, right: FloatArray, out: FloatArray, n_rows: int, has_bias: bool
) -> None:
    """Implement `multiply_activations` for float32."""
    depth = len(right) - has_bias
    multiply_matrices(left, right, out, n_rows, depth)
    for row in range(n_rows if has_bias else 0):
        for column in range(0, right.shape[1], LANE_COUNT):
            store(out, (row, column), load(out, (row, column)) + load(right, (depth, column)))


def _multiply_integers(
    left: NDArray[np.int16], right: QuantizedMatrix, out: FloatArray, n_rows: int, has_bias: bool
) -> None:
    """Implement `multiply_activations` for int16."""
    for panel in range(len(right.panels)):
        for row in range(0, n_rows, TILE_ROWS):
            _multiply_tile(left, right.panels, right.scales, right.bias, out, (row, panel))
