"""SIMD vectors of 16 floats as a numba type, for kernels whose operands must stay in registers.

`load(array, index)` reads 16 consecutive elements along the last axis, which must be contiguous.
Nothing is bounds-checked. `+`, `-`, `*` and `/` are element-wise and also accept scalars. LLVM maps
the 16 lanes to the vector registers that the processor has.

An `@intrinsic` is callable from kernels only. Its definition receives numba's typing context and
the *types* of the arguments, and returns a signature and a function `emit_code`, which receives
their LLVM *values*. Functions named `emit_*` append LLVM instructions to `builder`.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 16
# The width of `load_partial`: one row of an 8×8 patch, and one AVX2 register of float32.
HALF_LANE_COUNT = 8

type Intrinsic = Callable[..., Any]


def round_up_to_lanes(count: int) -> int:
    """Return `count` rounded up to a multiple of `LANE_COUNT`."""
    return -(-count // LANE_COUNT) * LANE_COUNT


class VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector with `lane_count` elements of type `dtype`."""

    def __init__(self, dtype: Any, lane_count: int = LANE_COUNT) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """The data model that represents a `VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def intrinsic(definition: Callable[..., Any]) -> Intrinsic:
    """Apply `numba.extending.intrinsic`, with a return type that mypy accepts."""
    return cast(Intrinsic, extending.intrinsic(definition))


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    """Return the lanes at `lane_indices` of the concatenation of `first` and `second`."""
    shuffle_mask = ir.VectorType(ir.IntType(32), len(lane_indices))(lane_indices)
    return builder.shuffle_vector(first, second, shuffle_mask)


def emit_concatenation(builder: Any, quarters: list[Any]) -> Any:
    """Return one vector with the lanes of four vectors, each of `LANE_COUNT / 4` lanes."""
    halves = [
        emit_shuffle(builder, quarters[i], quarters[i + 1], list(range(HALF_LANE_COUNT)))
        for i in (0, 2)
    ]
    return emit_shuffle(builder, halves[0], halves[1], list(range(LANE_COUNT)))


def emit_broadcast(builder: Any, scalar: Any, lane_count: int = LANE_COUNT) -> Any:
    """Return a vector with `scalar` in each of `lane_count` lanes."""
    vector = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    vector = builder.insert_element(vector, scalar, ir.IntType(32)(0))
    return emit_shuffle(builder, vector, vector, [0] * lane_count)


def emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """Return the int32 sums of each two adjacent products of two vectors, read as int16.

    LLVM compiles this to `pmaddwd`, or with an accumulation to `vpdpwssd`.
    """
    count = 2 * LANE_COUNT
    narrow_type, wide_type = (ir.VectorType(ir.IntType(width), count) for width in (16, 32))
    operands = [builder.sext(builder.bitcast(x, narrow_type), wide_type) for x in (left, right)]
    products = builder.mul(*operands)
    even, odd = (
        emit_shuffle(builder, products, products, list(range(start, count, 2))) for start in (0, 1)
    )
    return builder.add(even, odd)


def _emit_as_vector(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: VectorType
) -> Any:
    """Return `value` if it is a vector, or else cast and broadcast it to `vector_type`."""
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    return emit_broadcast(builder, scalar, vector_type.lane_count)


def _emit_vector_operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return all arguments as vectors of the signature's return type."""
    return [
        _emit_as_vector(context, builder, value, value_type, signature.return_type)
        for value, value_type in zip(values, signature.args, strict=True)
    ]


def emit_llvm_call(
    builder: Any, name: str, return_type: Any, arguments: list[Any], **options: Any
) -> Any:
    """Return the result of calling the LLVM intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def _get_type_suffix(vector_type: VectorType) -> str:
    """Return the suffix that selects an LLVM intrinsic's overload, such as "v16f32"."""
    return f"v{vector_type.lane_count}f{vector_type.dtype.bitwidth}"


def emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, indices: list[Any]
) -> Any:
    """Return a pointer to the vector that starts at `array[*indices]`."""
    array_struct = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, array_struct, indices)
    pointer_type = context.get_value_type(VectorType(array_type.dtype)).as_pointer()
    return builder.bitcast(pointer, pointer_type)


def emit_operand_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return a vector pointer for an intrinsic whose first two arguments are `array, index`."""
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        components = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
    else:
        components = zip([values[1]], [index_type], strict=True)
    indices = [
        context.cast(builder, value, value_type, types.intp) for value, value_type in components
    ]
    return emit_vector_pointer(context, builder, array_type, values[0], indices)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the `LANE_COUNT` elements that start at `array[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(emit_operand_pointer(context, builder, signature, values), align=1)

    return VectorType(array.dtype)(array, index), emit_code


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write all lanes of `vector` to the elements that start at `array[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = emit_operand_pointer(context, builder, signature, values)
        builder.store(values[2], builder.bitcast(pointer, values[2].type.as_pointer()), align=1)

    return types.void(array, index, VectorType(array.dtype, vector.lane_count)), emit_code


@intrinsic
def store_int16(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Round the lanes of `vector` to int16, and write them from the address of `array[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        name = f"rint.{_get_type_suffix(vector)}"
        rounded = emit_llvm_call(builder, name, values[2].type, [values[2]])
        integers = builder.fptosi(rounded, ir.VectorType(ir.IntType(16), vector.lane_count))
        pointer = emit_operand_pointer(context, builder, signature, values)
        builder.store(integers, builder.bitcast(pointer, integers.type.as_pointer()), align=1)

    return types.void(array, index, vector), emit_code


@intrinsic
def load_partial(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Return `HALF_LANE_COUNT` lanes: the first `count` from `array[index]` on, the others zero.

    There is no matching masked store, because it is very slow on AMD processors before Zen 4.
    """
    vector_type = VectorType(array.dtype, HALF_LANE_COUNT)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int32 = ir.IntType(32)
        zeros = context.get_value_type(vector_type)(None)
        counts = emit_broadcast(builder, builder.trunc(values[2], int32), HALF_LANE_COUNT)
        lane_mask = builder.icmp_signed("<", counts.type(list(range(HALF_LANE_COUNT))), counts)
        pointer = emit_operand_pointer(context, builder, signature, values)
        alignment = int32(1)
        name = f"masked.load.{_get_type_suffix(vector_type)}.p0"
        return emit_llvm_call(builder, name, zeros.type, [pointer, alignment, lane_mask, zeros])

    return vector_type(array, index, types.int64), emit_code


def _emit_square_row_pointers(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return pointers to the four rows of the 4×4 block that starts at `array[index]`."""
    array_type = signature.args[0]
    strides = context.make_array(array_type)(context, builder, values[0]).strides
    row_stride = builder.extract_value(strides, array_type.ndim - 2)
    pointer_type = context.get_value_type(VectorType(array_type.dtype, 4)).as_pointer()
    origin = emit_operand_pointer(context, builder, signature, values)
    pointers = [builder.bitcast(origin, pointer_type)]
    for _ in range(3):
        pointers.append(cgutils.pointer_add(builder, pointers[-1], row_stride))
    return pointers


@intrinsic
def load_square(_: Any, array: Any, index: Any) -> Any:
    """Return the 4×4 block over the last two axes at `array[index]`, in row-major order."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _emit_square_row_pointers(context, builder, signature, values)
        return emit_concatenation(builder, [builder.load(pointer, align=1) for pointer in pointers])

    return VectorType(array.dtype)(array, index), emit_code


@intrinsic
def add_square(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Add `vector` to the 4×4 block at `array[index]`. This is the adjoint of `load_square`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = _emit_square_row_pointers(context, builder, signature, values)
        for row, pointer in enumerate(pointers):
            addend = emit_shuffle(builder, values[2], values[2], list(range(4 * row, 4 * row + 4)))
            builder.store(builder.fadd(builder.load(pointer, align=1), addend), pointer, align=1)

    return types.void(array, index, VectorType(array.dtype)), emit_code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch `array[index]` into the CPU cache, so that a later `load` does not stall."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = emit_operand_pointer(context, builder, signature, values)
        read_access, max_locality, data_cache = map(ir.IntType(32), (0, 3, 1))
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        arguments = [address, read_access, max_locality, data_cache]
        emit_llvm_call(builder, "prefetch.p0", ir.VoidType(), arguments)

    return types.void(array, index), emit_code


@intrinsic
def broadcast(_: Any, array: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane. `array` only supplies the dtype."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_as_vector(context, builder, values[1], value, signature.return_type)

    return VectorType(array.dtype)(array, value), emit_code


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return `vector[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.dtype(vector, index), emit_code


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in an order that LLVM chooses."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = context.get_constant(vector.dtype, -0.0)
        name = f"vector.reduce.fadd.{_get_type_suffix(vector)}"
        return emit_llvm_call(builder, name, zero.type, [zero, *values], fastmath=("reassoc",))

    return vector.dtype(vector), emit_code


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes, none of which may be NaN."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"vector.reduce.fmax.{_get_type_suffix(vector)}"
        return emit_llvm_call(builder, name, values[0].type.element, values, fastmath=("nnan",))

    return vector.dtype(vector), emit_code


def _define_elementwise(name: str) -> Intrinsic:
    """Return an intrinsic that applies the unary LLVM intrinsic `llvm.<name>` to each lane."""

    def apply_elementwise(_: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            overload_name = f"{name}.{_get_type_suffix(vector)}"
            return emit_llvm_call(builder, overload_name, values[0].type, values)

        return vector(vector), emit_code

    return intrinsic(apply_elementwise)


fabs = _define_elementwise("fabs")
sqrt = _define_elementwise("sqrt")


@intrinsic
def approximate_log2(_: Any, vector: Any) -> Any:
    """Return the base-2 logarithm of positive float32 lanes, to within 0.0002."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        float_vector = values[0].type
        int_vector = ir.VectorType(ir.IntType(32), vector.lane_count)

        def emit_multiply_add(*operands: Any) -> Any:
            """Return `a * b + c` for three operands, each a vector or a Python float."""
            arguments = [float_vector(x) if isinstance(x, float) else x for x in operands]
            name = f"fmuladd.{_get_type_suffix(vector)}"
            return emit_llvm_call(builder, name, float_vector, arguments)

        # For x = 2**e * (1 + m), the bit pattern as an integer is 2**23 * (e + 127 + m). That gives
        # e + m, and log2(1 + m) - m is approximated by m * (1 - m) times a quadratic in m.
        bits = builder.bitcast(values[0], int_vector)
        linear_estimate = emit_multiply_add(builder.sitofp(bits, float_vector), 2.0**-23, -127.0)
        mantissa = builder.sitofp(builder.and_(bits, int_vector(2**23 - 1)), float_vector)
        mantissa = builder.fmul(mantissa, float_vector(2.0**-23))
        quadratic = emit_multiply_add(mantissa, 0.0803, -0.2367)
        quadratic = emit_multiply_add(quadratic, mantissa, 0.4381)
        parabola = emit_multiply_add(builder.fneg(mantissa), mantissa, mantissa)
        return emit_multiply_add(quadratic, parabola, linear_estimate)

    return vector(vector), emit_code


@intrinsic
def select_less(_: Any, vector: Any, bound: Any, if_less: Any, otherwise: Any) -> Any:
    """Return `if_less if vector < bound else otherwise`, element-wise."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right, *choices = _emit_vector_operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return vector(vector, bound, if_less, otherwise), emit_code


@intrinsic
def compare_less_equal(_: Any, vector: Any, bound: Any) -> Any:
    """Return a bit mask in which bit i is set if lane i of `vector <= bound` is true."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bounds = _emit_as_vector(context, builder, values[1], bound, vector)
        lane_mask = builder.fcmp_ordered("<=", values[0], bounds)
        return builder.zext(builder.bitcast(lane_mask, ir.IntType(LANE_COUNT)), ir.IntType(64))

    return types.int64(vector, bound), emit_code


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """Return the number of set bits in the integer `bits`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(values[0])

    return bits(bits), emit_code


@intrinsic
def find_lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit in the integer `bits`, or its width if it is 0."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return bits(bits), emit_code


@intrinsic
def find_highest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the highest set bit in the non-zero integer `bits`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        leading_zeros = builder.ctlz(values[0], cgutils.true_bit)
        return builder.sub(leading_zeros.type(bits.bitwidth - 1), leading_zeros)

    return bits(bits), emit_code


def _register_arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    """Implement the binary `operators` for vectors with the LLVM `instruction`."""

    def infer_result_type(left: Any, right: Any) -> VectorType | None:
        """Return the first operand type that is a vector, or None if neither is."""
        return next((operand for operand in (left, right) if isinstance(operand, VectorType)), None)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _emit_vector_operands(context, builder, signature, values)
        # "contract" allows a multiplication and an addition to fuse into one instruction.
        return getattr(builder, instruction)(*operands, flags=("contract",))

    overloads = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
    for binary_operator in operators:
        type_callable(binary_operator)(lambda context: infer_result_type)
        for operand_types in overloads:
            lower_builtin(binary_operator, *operand_types)(emit_code)


_register_arithmetic("fadd", operator.add, operator.iadd)
_register_arithmetic("fsub", operator.sub, operator.isub)
_register_arithmetic("fmul", operator.mul, operator.imul)
_register_arithmetic("fdiv", operator.truediv, operator.itruediv)
