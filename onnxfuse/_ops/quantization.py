"""Quantization and dequantization, and the QLinear ops that do both around a float op."""

from collections.abc import Sequence
from functools import partial

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import BYTES, FLOAT8S, HALVES, QUANTIZED_TYPES, limits
from onnxfuse._ir.scalar import Scalar, apply, cast, equal, maximum, minimum, select
from onnxfuse._ir.tensor import Map, Placeholder, Reader, ShapeTensor, Tensor
from onnxfuse._ops.compose import (
    along_axis,
    elementwise,
    mean,
    reduce,
    replaced,
    reshape,
    strided,
    transpose,
)
from onnxfuse._ops.conv_pool import pool
from onnxfuse._ops.pointwise import saturated
from onnxfuse._ops.registry import OPS, Call, Describe, Kind, op
from onnxfuse._symbolic.expression import Dim, product
from onnxfuse._symbolic.indexing import Index

_REALS = HALVES | {DataType.FLOAT}
_TARGETS = QUANTIZED_TYPES | {DataType.INT16, DataType.UINT16}


def centered(value: Scalar, zero: Scalar | None = None) -> Scalar:
    """A quantized `value` less its zero point."""
    wide = DataType.FLOAT if value.dtype == DataType.FLOAT else DataType.INT32
    if zero is None or cast(zero, wide) is scalar.constant(0, wide):
        return cast(value, wide)
    return cast(value, wide) - cast(zero, wide)


def dequantized(value: Scalar, scale: Scalar, zero: Scalar | None = None, *, dtype: DataType) -> Scalar:
    return cast(cast(centered(value, zero), scale.dtype) * scale, dtype)


def quantized(steps: Scalar, zero: Scalar | None = None, *, dtype: DataType, saturate: bool = True) -> Scalar:
    """Round `steps`, a real divided by its scale, and add the zero point."""
    if dtype not in FLOAT8S:
        steps = apply("rint", steps)
    if zero is not None and cast(zero, steps.dtype) is not scalar.constant(0, steps.dtype):
        steps += cast(zero, steps.dtype)
    return saturated(steps, dtype) if saturate or dtype not in FLOAT8S else cast(steps, dtype)


def present(*tensors: Tensor | None) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def single(x: Tensor | None) -> Tensor | None:
    """`x` as a scalar if all its elements are known to be equal, as most zero points are."""
    if isinstance(x, Placeholder) and x.data is not None and x.size != 1:
        elements = x.data.numpy()
        if (elements == elements.flat[0]).all():
            return ShapeTensor(x.dtype, (), (elements.flat[0],))
    return reshape(x, ()) if x is not None and x.size == 1 else x


def per_tensor(call: Call, *slots: int) -> list[Tensor]:
    found = present(*map(call.optional, slots))
    call.require(all(x.size == 1 for x in found), "it has several scales or zero points where one belongs")
    return [reshape(x, ()) for x in found]


def bit_fields(x: Tensor, bits: int) -> Tensor:
    """The fields that are packed into each byte of `x`, lowest first, along its last axis."""
    count = 8 // bits

    def element(at: Reader, index: Index) -> Scalar:
        return scalar.bit_field(at(x, (*index[:-1], index[-1] // count)), index[-1] % count * bits, bits)

    return x if count == 1 else Map(x.dtype, (*x.shape[:-1], x.shape[-1] * count), element, operands=(x,))


def per_block(call: Call, blocks: Tensor, axis: int, size: int, shape: Sequence[Dim]) -> Tensor:
    """Each element of `blocks`, repeated for the `size` positions along `axis` that it serves."""
    call.require(size > 0, "its block size is not positive")
    if blocks.rank == 0:
        return blocks
    call.require_equal(blocks.shape, replaced(tuple(shape), axis, (shape[axis] + size - 1) // size))
    if (uniform := single(blocks)) is not None and uniform.rank == 0:
        return uniform
    return strided(blocks, tuple(shape), lambda index: replaced(index, axis, index[axis] // size))


def _parameters(call: Call) -> list[Tensor]:
    """The scale and any zero point, shaped to broadcast against the first input."""
    x, axis, block = call[0], call.attribute("axis", 1), call.attribute("block_size", 0)
    call.require(call[1].dtype in _REALS, f"no kernel scales by {call[1].dtype.name.lower()}")

    def spread(parameter: Tensor) -> Tensor:
        if parameter.size == 1:
            return reshape(parameter, ())
        if block:
            return per_block(call, parameter, call.axis(axis, x.rank), block, x.shape)
        shaped, uniform = along_axis(call, parameter, call.axis(axis, x.rank), x), single(parameter)
        return uniform if uniform is not None and uniform.rank == 0 else shaped

    return list(map(spread, call.inputs[1:]))


@op("QuantizeLinear com.microsoft::QuantizeLinear", Kind.POINTWISE)
def quantize(call: Call) -> Tensor:
    zero_point, saturate = call.optional(2), bool(call.attribute("saturate", 1))
    target = DataType(
        call.attribute("output_dtype", 0) or (zero_point.dtype if zero_point else DataType.UINT8)
    )
    call.require(target in _TARGETS, f"no kernel quantizes to {target.name.lower()}")
    # Unless told otherwise ONNX Runtime divides in float32, whatever the type of the scale.
    precision = DataType(call.attribute("precision", 0) or DataType.FLOAT)
    call.require(precision in _REALS, f"no kernel quantizes in {precision.name.lower()}")

    def quantize_one(x: Scalar, scale: Scalar, zero: Scalar | None = None) -> Scalar:
        steps = cast(cast(cast(x, call[0].dtype), precision) / cast(scale, precision), precision)
        return quantized(steps, zero, dtype=target, saturate=saturate)

    return elementwise(call, quantize_one, call[0], *_parameters(call), dtype=target, shape=call[0].shape)


@op("DequantizeLinear", Kind.POINTWISE, cheap=True)
@op(
    "com.microsoft::DequantizeLinear",
    Kind.POINTWISE,
    cheap=True,
    fits_a_function=lambda types: types[0] == DataType.FLOAT,
)
def dequantize(call: Call) -> Tensor:
    target = DataType(call.attribute("output_dtype", 0) or call[1].dtype)
    real = partial(dequantized, dtype=target)
    return elementwise(call, real, call[0], *_parameters(call), dtype=target, shape=call[0].shape)


@op("DynamicQuantizeLinear", Kind.REDUCTION)
def dynamic_quantize(call: Call) -> list[Tensor]:
    x, byte = call[0], DataType.UINT8
    low, high = (reshape(reduce(x, combine, range(x.rank)), ()) for combine in ("min", "max"))

    def step(least: Scalar, most: Scalar) -> Scalar:
        span = maximum(most, 0) - minimum(least, 0)
        return select(equal(span, 0), 1, span / limits(byte)[1])

    scale = elementwise(call, step, low, high)
    zero = elementwise(
        call, lambda a, s: quantized(0 - minimum(a, 0) / s, dtype=byte), low, scale, dtype=byte
    )
    return [_quantize(call, x, byte, scale, zero), scale, zero]


def _dequantize_input(call: Call, slot: int) -> Tensor:
    """The input in `slot`, by the scale and the zero point that follow it."""
    call.require(call[slot].dtype in BYTES, "an input is not quantized")
    real = partial(dequantized, dtype=DataType.FLOAT)
    return elementwise(call, real, call[slot], *per_tensor(call, slot + 1, slot + 2), dtype=DataType.FLOAT)


def _quantize(call: Call, x: Tensor, dtype: DataType, *parameters: Tensor) -> Tensor:
    return elementwise(
        call, lambda a, scale, *zero: quantized(a / scale, *zero, dtype=dtype), x, *parameters, dtype=dtype
    )


def _register_qlinear(name: str, kind: Kind, work: Describe, operands: int = 1) -> None:
    """Enter the op that dequantizes its `operands`, does `work`, and quantizes the result."""

    @op(f"com.microsoft::{name}", kind)
    def describe(call: Call) -> Tensor:
        reals = [_dequantize_input(call, 3 * place) for place in range(operands)]
        if channels_last := call.attribute("channels_last", 0):
            call.require(call[0].rank > 2, "its input is not an image")
            reals = [transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]) for x in reals]
        result = work(call.with_inputs(*reals))
        assert isinstance(result, Tensor)
        if channels_last:
            result = transpose(result, [0, *range(2, result.rank), 1])
        return _quantize(call, result, call[0].dtype, *per_tensor(call, 3 * operands, 3 * operands + 1))


_register_qlinear("QLinearAdd", Kind.POINTWISE, OPS["Add"].describe, operands=2)
_register_qlinear("QLinearMul", Kind.POINTWISE, OPS["Mul"].describe, operands=2)
_register_qlinear("QLinearSigmoid", Kind.POINTWISE, OPS["Sigmoid"].describe)
_register_qlinear("QLinearLeakyRelu", Kind.POINTWISE, OPS["LeakyRelu"].describe)
_register_qlinear("QLinearAveragePool", Kind.ANCHOR, pool)
_register_qlinear(
    "QLinearGlobalAveragePool", Kind.REDUCTION, lambda call: mean(call, call[0], range(2, call[0].rank))
)


@op("com.microsoft::QLinearConcat", Kind.POINTWISE, fits_a_function=lambda types: False)
def quantized_concat(call: Call) -> Tensor:
    reals = [_dequantize_input(call, slot) for slot in range(2, len(call.node.inputs), 3)]
    joined = call.standard("Concat", *reals, axis=call.attribute("axis"))
    return _quantize(call, joined, call[1].dtype, *per_tensor(call, 0, 1))


@op("com.microsoft::GatherBlockQuantized", Kind.VIEW)
def gather_block_quantized(call: Call) -> Tensor:
    table, indices, scales, zeros = call[0], call[1], call[2], call.optional(3)
    axis = call.axis(call.attribute("gather_axis", 0), table.rank)
    blocked = call.axis(call.attribute("quantize_axis", 1), table.rank)
    size, bits = call.attribute("block_size", 128), call.attribute("bits", 4)
    call.require(table.size != 0, "it gathers from an empty tensor")
    parameters = present(scales, zeros)
    if table.dtype == DataType.UINT8:
        call.require(bits in (2, 4, 8), f"no kernel unpacks fields of {bits} bits")
        call.require(blocked == table.rank - 1, "its bytes are not packed along its blocks")
        table = bit_fields(table, bits)
        parameters = [scales, packed_zeros(call, zeros, bits, scales.shape)]
    spread = (per_block(call, x, blocked, size, table.shape) for x in parameters)
    reals = elementwise(call, partial(dequantized, dtype=scales.dtype), table, *spread, dtype=scales.dtype)
    count, end = table.shape[axis], axis + indices.rank

    def element(at: Reader, index: Index) -> Scalar:
        place, limit = cast(at(indices, index[axis:end]), DataType.INT64), scalar.position(count)
        is_valid = (place >= -limit) & (place < limit)
        found = at.lookup(select(is_valid, place, 0), count)
        return select(is_valid, at(reals, (*index[:axis], found, *index[end:])), 0)

    return Map(reals.dtype, replaced(table.shape, axis, *indices.shape), element, operands=(reals, indices))


def packed_zeros(call: Call, zeros: Tensor | None, bits: int, shape: Sequence[Dim]) -> Tensor:
    """Zero points of `shape`, from rows that are packed into whole bytes. The default is mid-range."""
    if zeros is None:
        return ShapeTensor(DataType.UINT8, (), (1 << bits - 1,))
    rows = (*shape[:-1], (shape[-1] * bits + 7) // 8)
    call.require_equal([zeros.size], [product(rows)])
    return strided(bit_fields(reshape(zeros, rows), bits), tuple(shape), lambda index: index)
