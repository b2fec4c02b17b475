"""Matches int4 dequantization, and emits the fast conversion of int4.cuh for it."""

from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, FLOATS
from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Read, Scalar
from onnxfuse._symbolic.expression import Remainder, divide_exactly, lone_atom
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter

_PER_WORD = 8
_EXACT = ("round_float16", "round_bfloat16", "cast")  # exact on integers this small


class _Int4(NamedTuple):
    byte: Read
    is_signed: bool = False
    zeros: tuple[Scalar, ...] = ()


def dequantized_int4(emitter: ExprEmitter, operand: Scalar, dtype: DataType) -> str | None:
    """The current lane of `operand`, if that is (q - zero) * scale over whole 32-bit words of int4."""
    if not (isinstance(operand, Apply) and operand.function == "mul") or emitter.width % _PER_WORD:
        return None
    centered, scale = operand.operands
    int4 = _match_int4(emitter, centered)
    if int4 is None or operand.dtype != DataType.FLOAT or any(map(emitter.varies, (scale, *int4.zeros))):
        return None
    emitter.include("mma/tiles", "mma/int4")
    zero = " + ".join(f"float({emitter.value(x)})" for x in int4.zeros) or "0"
    factor = emitter.value(scale)
    is_half = isinstance(scale, Read) and scale.tensor.dtype == dtype == DataType.FLOAT16
    words = f"load<{emitter.width // _PER_WORD}>(reinterpret_cast<const u32*>({emitter.address(int4.byte)}))"
    flip = "0x88888888" if int4.is_signed else "0"
    values = emitter.before_lanes(
        f"dequantize_int4<{flip}>({words}, {zero}, {f'narrow<f16>({factor})' if is_half else factor})"
    )
    return f"{values}[lane]"


def _match_int4(emitter: ExprEmitter, x: Scalar) -> _Int4 | None:
    match x:
        case Apply(
            function="bit_field",
            operands=(Read(guard=()) as byte, IndexValue(value=first), Constant(value=4)),
        ):
            half = lone_atom(divide_exactly(emitter.placed(first), 4) or 0)
            in_order = (
                isinstance(half, Remainder)
                and half.divisor == 2
                and emitter.lanes.is_contiguous(half.numerator)
            )
            return _Int4(byte) if in_order and emitter.lanes_per_element(byte) == 2 else None
        case Apply(function="xor", operands=(inner, Constant(value=8))):
            int4 = _match_int4(emitter, inner)
            return int4._replace(is_signed=True) if int4 and int4 == _Int4(int4.byte) else None
        case Apply(function="sub", operands=(inner, zero)) if _is_small_integer(zero):
            int4 = _match_int4(emitter, inner)
            # A difference of bytes could wrap.
            may_wrap = x.dtype in BYTES and not (x.dtype == DataType.INT8 and _is_eight(zero))
            if int4 and not (may_wrap or len(int4.zeros) > all(map(_is_eight, int4.zeros))):
                return int4._replace(zeros=(*int4.zeros, zero))
        case Apply(function=function, operands=(inner,)) if function in _EXACT:
            int4 = _match_int4(emitter, inner)
            is_wide = x.dtype in (*FLOATS, DataType.INT32)
            return int4 if int4 and (is_wide or (x.dtype in BYTES and not int4.zeros)) else None
    return None


def _is_eight(x: Scalar) -> bool:
    return isinstance(x, Constant) and x.value == 8


def _is_small_integer(x: Scalar) -> bool:
    if isinstance(x, Constant):
        return -128 <= x.value <= 128 and x.value % 1 == 0
    if isinstance(x, Apply) and x.function == "cast" and x.dtype in (DataType.FLOAT, DataType.INT32):
        return _is_small_integer(x.operands[0])
    return x.dtype in BYTES
