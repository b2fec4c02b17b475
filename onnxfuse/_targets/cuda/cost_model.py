"""Shared terms of the kernel time estimates. docs/performance.md has the model and its error."""

import math
from dataclasses import replace

from onnxfuse._lowering.cost import REFERENCE, CostModel
from onnxfuse._target_api.roofline import Roofline
from onnxfuse._targets.cuda.arch import GPUS, Family, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math

LAUNCH_NANOSECONDS = REFERENCE.launch_ns  # within a CUDA graph
# What a dependent launch hides of that. We have not measured it: published timings of two empty kernels in a
# graph give 0.96 us (pegainfer), and llama.cpp's decoding gained up to about 10%.
_HIDDEN_LAUNCH_NANOSECONDS = 1000
MEMORY_NANOSECONDS = 550  # for a load that misses every cache
_ACHIEVED_BANDWIDTH = 0.9
_A100 = GPUS["A100"]  # which the reference cost model describes
# Relative to the tensor cores' float16 rate.
_TENSOR_CORE_RATES = {Math.HALF: 1, Math.TF32: 0.5, Math.SPLIT_TF32: 0.25, Math.BYTE: 2}
SPLITTING_INSTRUCTIONS = 4  # to split one fragment element into high and low parts
_TYPICAL_ERROR = 1.2  # of a kernel's estimate, as a factor


def cost_model_of(arch: GpuArch) -> CostModel:
    """The reference's sustained rates, in proportion to the peaks of `arch`."""
    return replace(
        REFERENCE,
        memory_bytes_per_ns=round(
            REFERENCE.memory_bytes_per_ns * arch.gigabytes_per_second / _A100.gigabytes_per_second
        ),
        gemm_flops_per_ns=round(REFERENCE.gemm_flops_per_ns * arch.half_teraflops / _A100.half_teraflops),
        instructions_per_ns=round(
            REFERENCE.instructions_per_ns * arch.float_teraflops / _A100.float_teraflops
        ),
    )


def launch_nanoseconds(arch: GpuArch) -> int:
    """From one kernel's last store to the next one's first load of it, within a CUDA graph."""
    return LAUNCH_NANOSECONDS - _HIDDEN_LAUNCH_NANOSECONDS * arch.allows(Family.DEPENDENT_LAUNCH)


def peak_flops_per_nanosecond(arch: GpuArch, math: Math) -> float:
    return 1000 * (
        arch.float_teraflops if math is Math.SIMT else arch.half_teraflops * _TENSOR_CORE_RATES[math]
    )


def roofline_of(arch: GpuArch) -> Roofline:
    lacking = (Math.SPLIT_TF32, Math.TF32) if arch.is_turing else ()
    flops = {x.value: peak_flops_per_nanosecond(arch, x) for x in Math if x not in lacking}
    return Roofline(
        name=arch.name,
        arch=arch.arch,
        bytes=arch.gigabytes_per_second,
        flops=flops,
        instructions=1 / issue_nanoseconds(arch, 1),
        launch=launch_nanoseconds(arch),
    )


def traffic_nanoseconds(arch: GpuArch, nbytes: float) -> float:
    return nbytes / (_ACHIEVED_BANDWIDTH * arch.gigabytes_per_second)


def issue_nanoseconds(arch: GpuArch, thread_instructions: float) -> float:
    """Issue time over the whole GPU. Each SM issues four warp instructions a cycle."""
    return thread_instructions / (128 * arch.multiprocessors * arch.gigahertz)


def ranking_nanoseconds(nanoseconds: float, math: Math) -> float:
    """The sort key of a config.

    SIMT is more accurate than split tf32 for a short K, so the latter must win by more than the model's
    error.
    """
    return (LAUNCH_NANOSECONDS + nanoseconds) * (_TYPICAL_ERROR if math is Math.SPLIT_TF32 else 1)


def overlapped(*nanoseconds: float) -> float:
    """A smooth maximum of costs that overlap, which fits measurements better than a hard one."""
    return math.hypot(*nanoseconds)
