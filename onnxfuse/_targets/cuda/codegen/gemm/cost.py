"""The fitted model of a GEMM kernel's time, which ranks the configs."""

from onnxfuse._plan_ir.host_expr import ceil_div
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GPUS, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.gemm.problem import (
    GEMV_LOADS_IN_FLIGHT,
    K_TILE_BYTES,
    GemmConfig,
    GemmProblem,
    Mainloop,
)

# Nanoseconds on one SM of an H200, fitted to the timings of benchmarks/gpu/schedules.py.
# Other GPUs get them in proportion to their clocks.
_FITTED = GPUS["H200"]
_A_ROW, _B_COLUMN = 1.3, 0.861  # loading one row or column of a k-tile
_NARROW_COPY = 0.5  # what each further copy instruction per 16 bytes adds to that, as a fraction
_LATENCY, _BLOCK = 424, 1330  # waiting for a k-tile; starting and ending a block
_SERIAL = 0.325  # the fraction of a k-tile's work that cannot overlap its own block's wait
_ELEMENT, _INSTRUCTION = 0.0428, 0.00465  # in the epilogue
_FIXUP, _FIXUP_ACC, _PARTIAL = 1300, 5.68, 0.155  # split-K: once; per accumulator of a thread; per element
_SIMT_EFFICIENCY = 0.63  # of the peak FMA rate
# Not fitted: the fraction of the peak that published wgmma kernels reach, and less than half of _SERIAL.
_WGMMA_EFFICIENCY, _WGMMA_SERIAL = 0.85, 0.15


def estimated_nanoseconds(problem: GemmProblem, arch: GpuArch, config: GemmConfig, splits: int) -> float:
    """The time of the busiest SM, which runs its blocks in waves."""
    config, area = config.for_k_tiles(problem.k_tiles), config.tile_m * config.tile_n
    slowdown, iterations = _FITTED.gigahertz / arch.gigahertz, ceil_div(problem.iterations(config), splits)
    is_gemv = config.mainloop is Mainloop.GEMV
    busy, latency = _gemv_iteration(arch, config) if is_gemv else _k_tile(problem, arch, config)
    per_element = _ELEMENT + _INSTRUCTION * problem.epilogue_instructions
    epilogue = slowdown * area * (per_element / splits + _PARTIAL * (splits > 1))

    def wave(blocks: int) -> float:
        mainloop = iterations * cost_model.overlapped(blocks * busy, latency)
        return blocks and mainloop + slowdown * _BLOCK + blocks * epilogue

    acc = problem.acc_registers(config)
    registers = 56 + acc if config.mainloop is Mainloop.WGMMA else min(72 + acc * 3 // 2, 255)
    resident = arch.resident_blocks(config.threads, registers, config.shared_bytes(problem.acc_bytes))
    full, rest = divmod(ceil_div(problem.tiles(config) * splits, arch.multiprocessors), resident)
    fixup = slowdown * (_FIXUP + splits * config.acc_per_thread * _FIXUP_ACC) if splits > 1 else 0
    return full * wave(resident) + wave(rest) + fixup


def _k_tile(problem: GemmProblem, arch: GpuArch, config: GemmConfig) -> tuple[float, float]:
    """How long one k-tile keeps an SM busy, and its latency for a block that has the SM to itself."""
    is_wgmma, slowdown = config.mainloop is Mainloop.WGMMA, _FITTED.gigahertz / arch.gigahertz
    math, tile_k = config.math(problem.fastest_math), K_TILE_BYTES / 4
    efficiency = _WGMMA_EFFICIENCY if is_wgmma else arch.mma_share
    if math is Math.SIMT:
        efficiency, tile_k = _SIMT_EFFICIENCY, tile_k * problem.k_tile_fill
    elif math is not Math.SPLIT_TF32:
        # tile_k and the tensor cores' rate scale alike with the type, so float16's figures serve for all.
        math, tile_k = Math.HALF, K_TILE_BYTES / 2
    rate = efficiency * cost_model.peak_flops_per_nanosecond(arch, math) / arch.multiprocessors
    splitting = 0.0
    if math is Math.SPLIT_TF32:
        elements = tile_k * (config.tile_m * config.warps_n + config.tile_n * config.warps_m)
        instructions = cost_model.SPLITTING_INSTRUCTIONS * elements + config.tile_m * config.tile_n
        splitting = cost_model.issue_nanoseconds(arch, instructions) * arch.multiprocessors
    a, b = (1 + _NARROW_COPY * (copies - 1) for copies in problem.copies)
    busy = cost_model.overlapped(
        config.tile_m * config.tile_n * 2 * tile_k / rate,
        splitting,
        slowdown * (config.tile_m * _A_ROW * a + config.tile_n * _B_COLUMN * b),
    )
    return busy, _LATENCY / (config.stages - 1) + (_WGMMA_SERIAL if is_wgmma else _SERIAL) * busy


def _gemv_iteration(arch: GpuArch, config: GemmConfig) -> tuple[float, float]:
    """The same two times, for one batch of every lane's loads."""
    columns = config.threads * GEMV_LOADS_IN_FLIGHT * 16 / K_TILE_BYTES
    return columns * _B_COLUMN * _FITTED.gigahertz / arch.gigahertz, cost_model.MEMORY_NANOSECONDS
