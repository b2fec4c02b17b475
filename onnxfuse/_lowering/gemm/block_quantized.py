"""Recognizes the operands of a GEMM that is quantized in blocks along K, as MatMulNBits is."""

from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, cast, constant


class Dequantization(NamedTuple):
    """(code - zero) * scale"""

    byte: Read  # that holds the code
    code: Scalar  # unsigned
    bits: int
    zero: Scalar
    scale: Scalar

    @property
    def centered(self) -> Scalar | None:
        """code - zero, if int8 holds it. Where a GEMM has an `a_block`, a zero point is one of the codes."""
        if self.bits == 4:
            return cast(self.code, DataType.INT8) - cast(self.zero, DataType.INT8)
        is_symmetric = isinstance(self.zero, Constant) and self.zero.value == 128
        return cast(self.code ^ 0x80, DataType.INT8) if is_symmetric else None


def dequantization_of(b: Scalar) -> Dequantization | None:
    match _uncast(b):
        case Apply(function="mul", operands=(centered, scale)):
            code, zero = _uncast(centered), constant(0, DataType.FLOAT)
        case _:
            return None
    parts = code.operands if isinstance(code, Apply) and code.function == "sub" else (code, zero)
    parameters = cast(parts[1], DataType.FLOAT), scale
    match code := _uncast(parts[0]):
        case Apply(function="bit_field", operands=(Read() as byte, _, Constant(value=4))):
            return Dequantization(byte, code, 4, *parameters)
        case Read(dtype=DataType.UINT8) as byte:
            return Dequantization(byte, code, 8, *parameters)
    return None


def _uncast(x: Scalar) -> Scalar:
    while isinstance(x, Apply) and x.function in ("cast", "round_float16", "round_bfloat16"):
        (x,) = x.operands
    return x
