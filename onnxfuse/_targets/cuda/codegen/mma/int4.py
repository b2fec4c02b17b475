"""Recognises 4-bit codes that are dequantized, for the quick way of nibbles.cuh."""

from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, FLOATS
from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Read, Scalar
from onnxfuse._symbolic.expression import Remainder, divide_exactly, lone_atom
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter

_PER_WORD = 8
_EXACT = ("round_float16", "round_bfloat16", "cast")  # on integers as small as these


class _Codes(NamedTuple):
    byte: Read
    is_signed: bool = False
    zeros: tuple[Scalar, ...] = ()


def dequantized_nibbles(emitter: ExprEmitter, operand: Scalar, dtype: DataType) -> str | None:
    """The block's lane of `operand`, if that is (code - zero) * scale for whole words of codes."""
    if not (isinstance(operand, Apply) and operand.function == "mul") or emitter.width % _PER_WORD:
        return None
    steps, scale = operand.operands
    codes = _codes(emitter, steps)
    if codes is None or operand.dtype != DataType.FLOAT or any(map(emitter.varies, (scale, *codes.zeros))):
        return None
    zero = " + ".join(f"float({emitter.value(x)})" for x in codes.zeros) or "0"
    factor = emitter.value(scale)
    is_half = isinstance(scale, Read) and scale.tensor.dtype == dtype == DataType.FLOAT16
    words = f"load<{emitter.width // _PER_WORD}>(reinterpret_cast<const u32*>({emitter.address(codes.byte)}))"
    flip = "0x88888888" if codes.is_signed else "0"
    values = emitter.before_lanes(
        f"dequantized<{flip}>({words}, {zero}, {f'narrow<f16>({factor})' if is_half else factor})"
    )
    return f"{values}[lane]"


def _codes(emitter: ExprEmitter, x: Scalar) -> _Codes | None:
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
            return _Codes(byte) if in_order and emitter.lanes_per_element(byte) == 2 else None
        case Apply(function="xor", operands=(inner, Constant(value=8))):
            codes = _codes(emitter, inner)
            return codes._replace(is_signed=True) if codes and codes == _Codes(codes.byte) else None
        case Apply(function="sub", operands=(inner, zero)) if _is_small_integer(zero):
            codes = _codes(emitter, inner)
            # A difference of bytes could wrap.
            may_wrap = x.dtype in BYTES and not (x.dtype == DataType.INT8 and _is_eight(zero))
            if codes and not (may_wrap or len(codes.zeros) > all(map(_is_eight, codes.zeros))):
                return codes._replace(zeros=(*codes.zeros, zero))
        case Apply(function=function, operands=(inner,)) if function in _EXACT:
            codes = _codes(emitter, inner)
            is_wide = x.dtype in (*FLOATS, DataType.INT32)
            return codes if codes and (is_wide or (x.dtype in BYTES and not codes.zeros)) else None
    return None


def _is_eight(x: Scalar) -> bool:
    return isinstance(x, Constant) and x.value == 8


def _is_small_integer(x: Scalar) -> bool:
    if isinstance(x, Constant):
        return -128 <= x.value <= 128 and x.value % 1 == 0
    if isinstance(x, Apply) and x.function == "cast" and x.dtype in (DataType.FLOAT, DataType.INT32):
        return _is_small_integer(x.operands[0])
    return x.dtype in BYTES
