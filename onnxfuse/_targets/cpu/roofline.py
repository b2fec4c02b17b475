"""A CPU's nominal peak rates, over all its threads."""

from onnx_ir import DataType

from onnxfuse._target_api.roofline import Roofline
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.cost_model import cost_model_of

_MOST_STREAMING_CORES = 8  # that add to the memory's bandwidth
# The operands, and what is gained over a direct product. Winograd's transforms take back part of its gain.
_ARITHMETIC = {
    "float": (DataType.FLOAT, 1),
    "Winograd 2x2": (DataType.FLOAT, 1.6),
    "Winograd 4x4": (DataType.FLOAT, 2.4),
    "half": (DataType.BFLOAT16, 1),
    "8-bit": (DataType.INT8, 1),
}


def cpu_roofline(arch: CpuArch) -> Roofline:
    core = cost_model_of(arch)
    flops = {
        name: gain * cost_model_of(arch, operands).gemm_flops_per_ns * arch.threads
        for name, (operands, gain) in _ARITHMETIC.items()
    }
    return Roofline(
        name=f"{arch.name} processor",
        arch=arch.name,
        bytes=core.memory_bytes_per_ns * min(arch.threads, _MOST_STREAMING_CORES),
        flops=flops,
        instructions=core.instructions_per_ns * arch.threads,
        launch=core.launch_ns,
    )
