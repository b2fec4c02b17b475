"""The fitted model of a GEMM kernel's time, which ranks the configs."""

from onnxfuse._plan_ir.host_expr import ceil_div
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GPUS, GpuArch
from onnxfuse._targets.cuda.arithmetic import INT8_MMA_K, Math
from onnxfuse._targets.cuda.codegen.gemm.problem import (
    GEMV_LOADS_IN_FLIGHT,
    K_TILE_BYTES,
    WARPGROUP_THREADS,
    GemmConfig,
    GemmProblem,
    Mainloop,
    PersistentProblem,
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
# Not fitted: a row of a k-tile that TMA loads. A published kernel with 128 x 256 tiles reaches 778 TFLOP/s on
# an H100, and 799 when multicast saves a third of its rows. The two give this, and the efficiency above.
_TMA_ROW = 0.53
# Not fitted: shared memory delivers 128 bytes a cycle, and the tensor cores do 4,096 float16 FLOPs.
_FLOPS_PER_SHARED_BYTE = 4096 / 128
# Not fitted: a TMA store spares the float32 round trip through shared memory, taken as half of _ELEMENT.
_TMA_STORE_SHARE = 0.5
_SHUFFLE = 20  # not fitted: a shuffle, and the addition that waits for it
_SCALING, _UNPACKING = 3, 3  # instructions for a block's integer sum, and for one of its codes
_COMPUTED_IN_FLIGHT = 4  # not fitted: the vectors of a computed operand that a thread loads at once


def estimated_nanoseconds(problem: GemmProblem, arch: GpuArch, config: GemmConfig, splits: int) -> float:
    """The time of the busiest SM, which runs its blocks in waves."""
    if config.is_persistent:
        assert problem.persistent
        return _persistent(problem, problem.persistent, arch, config, splits)
    config = config.for_k_tiles(problem.k_tiles)
    slowdown, iterations = _FITTED.gigahertz / arch.gigahertz, ceil_div(problem.iterations(config), splits)
    is_gemv = config.mainloop is Mainloop.GEMV
    busy, latency = _gemv_iteration(arch, config) if is_gemv else _k_tile(problem, arch, config)
    epilogue = slowdown * _epilogue(problem, config, splits, _ELEMENT)

    def wave(blocks: int) -> float:
        mainloop = iterations * cost_model.overlapped(blocks * busy, latency)
        return blocks and mainloop + slowdown * (_BLOCK + _reductions(problem, config)) + blocks * epilogue

    acc = problem.acc_registers(config)
    registers = 56 + acc if config.mainloop is Mainloop.WGMMA else min(72 + acc * 3 // 2, 255)
    resident = arch.resident_blocks(config.threads, registers, config.shared_bytes(problem.acc_bytes))
    full, rest = divmod(ceil_div(problem.tiles(config) * splits, arch.multiprocessors), resident)
    return full * wave(resident) + wave(rest) + slowdown * _fixup(config, splits)


def _epilogue(problem: GemmProblem, config: GemmConfig, splits: int, storing: float) -> float:
    """A block's share of one tile's."""
    per_element = storing + _INSTRUCTION * problem.epilogue_instructions
    return config.tile_m * config.tile_n * (per_element / splits + _PARTIAL * (splits > 1))


def _reductions(problem: GemmProblem, config: GemmConfig) -> float:
    """The latency of a tile's groups and folded norm, during which its block does nothing else."""
    nanoseconds = config.acc_per_thread * problem.group_shuffles * _SHUFFLE
    if norm := problem.norm:
        row_bytes = norm.partial_bytes + norm.result_bytes / ceil_div(problem.n, config.tile_n)
        nanoseconds += norm.latency + config.tile_m * _A_ROW * row_bytes / K_TILE_BYTES
    return nanoseconds


def _fixup(config: GemmConfig, splits: int) -> float:
    return _FIXUP + splits * config.acc_per_thread * _FIXUP_ACC if splits > 1 else 0


def _persistent(
    problem: GemmProblem, traits: PersistentProblem, arch: GpuArch, config: GemmConfig, splits: int
) -> float:
    """A block starts once. With ping-pong, each epilogue but the last overlaps the next mainloop."""
    slowdown, tiles = _FITTED.gigahertz / arch.gigahertz, problem.tiles(config)
    turns = ceil_div(tiles, config.blocks(tiles, splits, arch.multiprocessors))
    mainloop = ceil_div(problem.k_tiles, splits) * _specialized_k_tile(problem, traits, arch, config)
    storing = _ELEMENT * (_TMA_STORE_SHARE if traits.stores_by_tma else 1)
    epilogue = slowdown * _epilogue(problem, config, splits, storing)
    epilogue += slowdown * _reductions(problem, config)
    period, last = mainloop + epilogue, mainloop + epilogue
    if config.mainloop is Mainloop.PING_PONG:
        # The last epilogue has half of the warps, and nothing beside it.
        period, last = cost_model.overlapped(mainloop, epilogue), mainloop + 2 * epilogue
    return (turns - 1) * period + last + slowdown * (_BLOCK + _fixup(config, splits))


def _specialized_k_tile(
    problem: GemmProblem, traits: PersistentProblem, arch: GpuArch, config: GemmConfig
) -> float:
    """Tensor cores and shared memory work in step, and the producer's loads overlap them."""
    tile_m, tile_n, products = config.tile_m, config.tile_n, 1 + config.splits_operands
    # Each 64 rows read their A and all of B. Splitting reads B once more, and writes it twice.
    shared_rows = (
        tile_m + tile_n + tile_m // 64 * (64 + products * tile_n) + 3 * tile_n * config.splits_operands
    )
    # tile_k and the tensor cores' rate scale alike with the type, so float16's figures serve for all.
    flops = K_TILE_BYTES * max(products * tile_m * tile_n, shared_rows * _FLOPS_PER_SHARED_BYTE)
    rate = _WGMMA_EFFICIENCY * cost_model.peak_flops_per_nanosecond(arch, Math.HALF) / arch.multiprocessors
    loading, waiting = 0.0, _LATENCY / (config.stages - 1)
    for side, (rows, row) in enumerate(((tile_m, _A_ROW), (tile_n / config.cluster, _B_COLUMN))):
        copies = problem.copies[side]
        loading += rows * (_TMA_ROW if traits.by_tma[side] else row * (1 + _NARROW_COPY * (copies - 1)))
        if traits.is_computed[side]:
            waiting += _LATENCY * rows * copies * K_TILE_BYTES / 16 / WARPGROUP_THREADS / _COMPUTED_IN_FLIGHT
    return cost_model.overlapped(flops / rate, loading * _FITTED.gigahertz / arch.gigahertz, waiting)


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
    instructions = 0.0
    if math is Math.SPLIT_TF32:
        elements = tile_k * (config.tile_m * config.warps_n + config.tile_n * config.warps_m)
        instructions = cost_model.SPLITTING_INSTRUCTIONS * elements + config.tile_m * config.tile_n
    elif config.mainloop is Mainloop.INT8_BLOCKS:
        instructions = K_TILE_BYTES * config.tile_n * (_SCALING * config.tile_m / INT8_MMA_K + _UNPACKING)
    a, b = (1 + _NARROW_COPY * (copies - 1) for copies in problem.copies)
    busy = cost_model.overlapped(
        config.tile_m * config.tile_n * 2 * tile_k / rate,
        cost_model.issue_nanoseconds(arch, instructions) * arch.multiprocessors,
        slowdown * (config.tile_m * _A_ROW * a + config.tile_n * _B_COLUMN * b),
    )
    return busy, _LATENCY / (config.stages - 1) + (_WGMMA_SERIAL if is_wgmma else _SERIAL) * busy


def _gemv_iteration(arch: GpuArch, config: GemmConfig) -> tuple[float, float]:
    """The same two times, for one batch of every lane's loads."""
    columns = config.threads * GEMV_LOADS_IN_FLIGHT * 16 / K_TILE_BYTES
    return columns * _B_COLUMN * _FITTED.gigahertz / arch.gigahertz, cost_model.MEMORY_NANOSECONDS
