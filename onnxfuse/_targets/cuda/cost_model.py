"""What the templates' time estimates share. docs/performance.md has the model, and how far it is off."""

import math

from onnxfuse._targets.cuda.arch import GpuArch

# From one kernel's last store to the next one's first loaded value, within a CUDA graph.
LAUNCH_NANOSECONDS = 2500
MEMORY_NANOSECONDS = 550  # for a load that misses every cache
_REACHED_BANDWIDTH = 0.9
# Of the tensor cores' float16 rate.
_TENSOR_CORE_SHARES = {"Half": 1, "Tf32": 0.5, "Split": 0.25, "Codes": 2}
SPLITTING_INSTRUCTIONS = 4  # for each element of a fragment
_USUAL_ERROR = 1.2  # of a kernel's estimate, as a factor


def peak_flops_per_nanosecond(arch: GpuArch, math: str) -> float:
    return 1000 * (
        arch.float_teraflops if math == "Exact" else arch.half_teraflops * _TENSOR_CORE_SHARES[math]
    )


def traffic_nanoseconds(arch: GpuArch, nbytes: float) -> float:
    return nbytes / (_REACHED_BANDWIDTH * arch.gigabytes_per_second)


def issuing_nanoseconds(arch: GpuArch, thread_instructions: float) -> float:
    """Each multiprocessor issues four warp instructions a cycle."""
    return thread_instructions / (128 * arch.multiprocessors * arch.gigahertz)


def ranking_nanoseconds(nanoseconds: float, math: str) -> float:
    """Short sums are more exact unsplit, so splitting must win by more than an estimate may be off."""
    return (LAUNCH_NANOSECONDS + nanoseconds) * (_USUAL_ERROR if math == "Split" else 1)


def overlapped(*nanoseconds: float) -> float:
    """Costs that overlap: their maximum, with its corner rounded as measured ones are."""
    return math.hypot(*nanoseconds)
