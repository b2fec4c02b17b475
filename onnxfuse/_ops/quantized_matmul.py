"""Matrix multiplications and convolutions of quantized operands, written in terms of the plain ones."""

import math
from collections.abc import Callable

from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOAT8S
from onnxfuse._ir.scalar import Scalar, cast
from onnxfuse._ir.tensor import Tensor
from onnxfuse._ops.compose import added, along_axis, elementwise, reshape, strided, transpose
from onnxfuse._ops.conv_pool import convolution
from onnxfuse._ops.matmul import matmul
from onnxfuse._ops.quantization import (
    bit_fields,
    centered,
    dequantized,
    packed_zeros,
    per_block,
    per_tensor,
    present,
    quantized,
    single,
)
from onnxfuse._ops.registry import Call, Kind, op

_INT8_LEVEL, _INT8_BLOCK_SIZES = 4, (16, 32, 64, 128, 256)


def _centered(call: Call, values: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = DataType.FLOAT if values.dtype in FLOAT8S else DataType.INT32
    return elementwise(call, centered, values, *present(zero), dtype=dtype, shape=values.shape)


def _per_row(x: Tensor | None) -> Tensor | None:
    x = single(x)
    return reshape(x, (*x.shape, 1)) if x is not None and x.rank == 1 else x


def _per_filter(call: Call, x: Tensor | None, axis: int, like: Tensor) -> Tensor | None:
    x = single(x)
    return x if x is None or x.rank == 0 else along_axis(call, x, axis, like)


def _integer_matmul(call: Call, a: int, a_zero: int, b: int, b_zero: int) -> Tensor:
    """The MatMul of the inputs in these slots, each less its zero point."""
    left = _centered(call, call[a], _per_row(call.optional(a_zero)))
    return call.standard("MatMul", left, _centered(call, call[b], single(call.optional(b_zero))))


def _integer_convolution(call: Call, x_zero: int, w: int, w_zero: int, bias: Tensor | None = None) -> Tensor:
    image = _centered(call, call[0], *per_tensor(call, x_zero))
    weight = _centered(call, call[w], _per_filter(call, call.optional(w_zero), 0, call[w]))
    return convolution(call.with_inputs(image, weight, bias))


def _scaled(call: Call, accumulators: Tensor, *scales: Tensor, alpha: float = 1, dtype: DataType) -> Tensor:
    def real(accumulator: Scalar, a: Scalar, b: Scalar) -> Scalar:
        return cast(accumulator, DataType.FLOAT) * ((a if alpha == 1 else alpha * a) * b)

    return elementwise(call, real, accumulators, *scales, dtype=dtype, shape=accumulators.shape)


def _requantized(
    call: Call, accumulators: Tensor, *scales: Tensor | None, output: int, alpha: float = 1
) -> Tensor:
    """By the scale in slot `output` and the zero point after it, rounding as ONNX Runtime does."""
    dtype = call[output + 1].dtype

    def requantize(accumulator: Scalar, a: Scalar, b: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        factor = (a if alpha == 1 else alpha * a) * b / scale
        return quantized(cast(accumulator, DataType.FLOAT) * factor, zero, dtype=dtype)

    parameters = [*present(*scales), *per_tensor(call, output, output + 1)]
    return elementwise(call, requantize, accumulators, *parameters, dtype=dtype, shape=accumulators.shape)


@op("MatMulInteger", Kind.ANCHOR)
def matmul_integer(call: Call) -> Tensor:
    return _integer_matmul(call, 0, 2, 1, 3)


@op("QLinearMatMul", Kind.ANCHOR)
def quantized_matmul(call: Call) -> Tensor:
    has_vector = min(call[0].rank, call[3].rank) == 1
    scales = per_tensor(call, 1, 4) if has_vector else [_per_row(call[1]), single(call[4])]
    return _requantized(call, _integer_matmul(call, 0, 2, 3, 5), *scales, output=6)


@op("com.microsoft::MatMulIntegerToFloat", Kind.ANCHOR)
def matmul_integer_to_float(call: Call) -> Tensor:
    scales = present(single(call[2]), single(call[3]))
    return added(
        call, _scaled(call, _integer_matmul(call, 0, 4, 1, 5), *scales, dtype=call[2].dtype), call.optional(6)
    )


@op("com.microsoft::QGemm", Kind.ANCHOR)
def quantized_gemm(call: Call) -> Tensor:
    a, b = call[0], call[3]
    call.require(a.rank == b.rank == 2, "its inputs are not matrices")
    a = transpose(a, [1, 0]) if call.attribute("transA", 0) else a
    b = transpose(b, [1, 0]) if call.attribute("transB", 0) else b
    left = _centered(call, a, *per_tensor(call, 2))
    accumulators = added(
        call, call.standard("MatMul", left, _centered(call, b, single(call.optional(5)))), call.optional(6)
    )
    scales, alpha = [*per_tensor(call, 1), *present(single(call[4]))], call.attribute("alpha", 1.0)
    if call.optional(7) is None:
        return _scaled(call, accumulators, *scales, alpha=alpha, dtype=DataType.FLOAT)
    return _requantized(call, accumulators, *scales, output=7, alpha=alpha)


@op("ConvInteger", Kind.ANCHOR)
def convolution_integer(call: Call) -> Tensor:
    return _integer_convolution(call, 2, 1, 3)


@op("QLinearConv", Kind.ANCHOR)
def quantized_convolution(call: Call) -> Tensor:
    accumulators = _integer_convolution(call, 2, 3, 5, call.optional(8))
    return _requantized(
        call, accumulators, *per_tensor(call, 1), _per_filter(call, call[4], 1, accumulators), output=6
    )


def activation_block(attribute: Callable[[str, int], int]) -> int:
    """The length of the blocks in which a kernel may round MatMulNBits' activations to int8, or 0.

    The other levels of accuracy allow 16-bit floats, which would gain nothing.
    """
    size, is_asked = attribute("block_size", 0), attribute("accuracy_level", 0) == _INT8_LEVEL
    suits = size in _INT8_BLOCK_SIZES and attribute("K", 0) % size == 0 and attribute("bits", 4) in (4, 8)
    return size if is_asked and suits else 0


@op("com.microsoft::MatMulNBits", Kind.ANCHOR)
def matmul_n_bits(call: Call) -> Tensor:
    k, n, size = (call.attribute(name, 0) for name in ("K", "N", "block_size"))
    bits, scales, zeros = call.attribute("bits", 4), call[2], call.optional(3)
    call.require(call.optional(4) is None, "its blocks are shuffled by g_idx")
    a_block = activation_block(call.attribute)
    call.require(not call.attribute("weight_prepacked", 0), "its weight is packed for another runtime")
    call.require(bits in (2, 4, 8), f"no kernel unpacks fields of {bits} bits")
    call.require(min(k, n, size) > 0 and size % 4 == 0, "its sizes are malformed")
    blocks, shape = (n, -(-k // size)), (n, k)

    def reshaped(x: Tensor, *sizes: int) -> Tensor:
        call.require_equal([x.size], [math.prod(sizes)])
        return reshape(x, sizes)

    fields = bit_fields(reshaped(call[1], n, blocks[1] * size * bits // 8), bits)
    values, dtype = strided(fields, shape, lambda index: index), call[0].dtype
    if zeros is None or zeros.dtype == DataType.UINT8:
        zeros = packed_zeros(call, zeros, bits, blocks)
    else:
        zeros, a_block = reshaped(zeros, *blocks), 0  # ONNX Runtime keeps float activations here too

    def real(value: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        # A zero point that is not packed may be any real.
        return dequantized(cast(value, zero.dtype), scale, zero, dtype=dtype)

    parameters = (per_block(call, x, 1, size, shape) for x in (reshaped(scales, *blocks), zeros))
    weight = elementwise(call, real, values, *parameters, dtype=dtype)
    return added(
        call, matmul(call.with_inputs(call[0], transpose(weight, [1, 0])), a_block), call.optional(5)
    )
