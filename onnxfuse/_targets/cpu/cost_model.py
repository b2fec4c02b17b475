"""A CPU's rates, for the fusion planner. They are nominal figures, not measurements."""

from dataclasses import replace

from onnxfuse._lowering.cost import REFERENCE, CostModel
from onnxfuse._targets.cpu.arch import CpuArch

_GIGAHERTZ, _VECTOR_UNITS = 3, 2


def cost_model_of(arch: CpuArch) -> CostModel:
    """Of one core, so that what is fused, and so the order of a sum, never depends on the thread count."""
    lanes_per_ns = _GIGAHERTZ * _VECTOR_UNITS * arch.lanes
    return replace(
        REFERENCE,
        launch_ns=200,
        memory_bytes_per_ns=15,
        gemm_flops_per_ns=2 * lanes_per_ns,
        instructions_per_ns=lanes_per_ns,
        operand_stall_ns_per_k=0,  # a computed operand is packed, as any other is
        reduction_ns=10,
    )
