"""The kinds of arithmetic that a GEMM or attention kernel multiplies with."""

import enum

from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOAT8S, HALVES, QUANTIZED_TYPES
from onnxfuse._support.precision import PLAIN_FP32, keeps_float32
from onnxfuse._targets.cuda.arch import GpuArch

INT8_MMA_K = 32


class Math(enum.StrEnum):
    """The values are the report's `arithmetic`, and so part of its format."""

    SIMT = "float"  # fused multiply-adds, with no tensor core
    SPLIT_TF32 = "split tf32"  # float32 on tensor cores, with each operand as a high and a low part
    TF32 = "tf32"
    HALF = "half"
    BYTE = "8-bit"  # int8 or fp8

    @property
    def cuda(self) -> str:
        """The enumerator of warp_mma.cuh."""
        return f"Math::{self.name.title().replace('_', '')}"

    @property
    def unsplit(self) -> "Math":
        """What a mainloop that does not split its operands uses instead."""
        return Math.SIMT if self is Math.SPLIT_TF32 else self


def operand_dtype(dtype: DataType, precision: str, arch: GpuArch) -> DataType:
    """The operand type: `dtype`, or a wider one where the tensor cores lack it or are too inexact."""
    # float16 MMAs also keep more accumulator bits than fp8 ones.
    if dtype in FLOAT8S and (keeps_float32(precision) or not arch.has_fp8):
        return DataType.FLOAT16
    return DataType.FLOAT if dtype == DataType.BFLOAT16 and arch.is_turing else dtype


def fastest_math_for(dtype: DataType, precision: str, arch: GpuArch) -> Math:
    if dtype in HALVES:
        return Math.HALF
    if dtype in QUANTIZED_TYPES:
        return Math.BYTE
    if dtype != DataType.FLOAT or precision == PLAIN_FP32 or arch.is_turing:
        return Math.SIMT
    return Math.SPLIT_TF32 if precision == "fp32" else Math.TF32
