"""A CPU's rates, for the fusion planner. They are nominal figures, not measurements."""

from dataclasses import replace

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES
from onnxfuse._lowering.cost import REFERENCE, CostModel
from onnxfuse._targets.cpu.arch import CpuArch

_GIGAHERTZ, _VECTOR_UNITS = 3, 2


def cost_model_of(arch: CpuArch, operands: DataType = DataType.FLOAT) -> CostModel:
    """Of one core, so that what is fused, and so the order of a sum, never depends on the thread count."""
    lanes_per_ns = _GIGAHERTZ * _VECTOR_UNITS * arch.lanes
    return replace(
        REFERENCE,
        launch_ns=200,
        memory_bytes_per_ns=15,
        gemm_flops_per_ns=round(2 * lanes_per_ns * _speedup(arch, operands)),
        instructions_per_ns=lanes_per_ns,
        operand_stall_ns_per_k=0,  # a computed operand is packed, as any other is
        reduction_ns=10,
    )


def _speedup(arch: CpuArch, operands: DataType) -> float:
    """Of a GEMM's peak, over that in float32."""
    if operands not in BYTES:
        return 2 if operands == DataType.BFLOAT16 and arch.has_bf16 else 1
    if "VNNI" in arch.features or "dot products" in arch.features:
        return 4
    # Four products of each lane take two multiplies, or many more on narrower vectors.
    return 2 if arch.lanes >= 8 else 0.7
