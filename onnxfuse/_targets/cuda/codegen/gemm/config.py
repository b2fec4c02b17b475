"""The GEMM configs, and the choice among them.

To add a config, add a row to one of the tables. `candidates` drops it where it does not fit, and cost.py
ranks it.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from onnxfuse._codegen.generator import Schedule
from onnxfuse._plan_ir.host_expr import ceil_div
from onnxfuse._plan_ir.launches import (
    LAST_COUNTER,
)
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import Family, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.gemm.cost import estimated_nanoseconds
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig, GemmProblem, Mainloop, PersistentProblem
from onnxfuse._targets.cuda.codegen.template import busy_splits

GEMM_CONFIGS = (
    GemmConfig(tile_m=128, tile_n=128, warps_m=2, warps_n=2, stages=3),
    GemmConfig(tile_m=128, tile_n=128, warps_m=2, warps_n=4, stages=3),
    GemmConfig(tile_m=128, tile_n=64, warps_m=2, warps_n=2, stages=3),
    GemmConfig(tile_m=64, tile_n=128, warps_m=2, warps_n=2, stages=3),
    GemmConfig(tile_m=64, tile_n=64, warps_m=2, warps_n=2, stages=3),
    GemmConfig(tile_m=64, tile_n=64, warps_m=2, warps_n=2, stages=6),
    GemmConfig(tile_m=32, tile_n=64, warps_m=2, warps_n=2, stages=6),
    GemmConfig(tile_m=32, tile_n=32, warps_m=2, warps_n=2, stages=8),
    GemmConfig(tile_m=16, tile_n=64, warps_m=1, warps_n=4, stages=6),
    GemmConfig(tile_m=16, tile_n=32, warps_m=1, warps_n=2, stages=8),
)
# Only for the longest reduction groups, which no other small tile holds.
_LONG_GROUP_CONFIGS = (
    GemmConfig(tile_m=32, tile_n=128, warps_m=1, warps_n=4, stages=4),
    GemmConfig(tile_m=128, tile_n=32, warps_m=4, warps_n=1, stages=4),
)
# For an SM that has room for this, but for only one block of the first config, as on an A100.
_ONE_BLOCK_CONFIG = GemmConfig(tile_m=128, tile_n=256, warps_m=2, warps_n=4, stages=3)
# With the scales beside its fragments, a thread that had over 32 accumulators would spill.
INT8_BLOCKS_CONFIGS = tuple(
    replace(x, mainloop=Mainloop.INT8_BLOCKS)
    for x in (
        GemmConfig(tile_m=128, tile_n=64, warps_m=4, warps_n=2, stages=3),
        *GEMM_CONFIGS,
        *_LONG_GROUP_CONFIGS,
    )
    if x.acc_per_thread <= 32
)
WGMMA_GEMM_CONFIGS = (
    GemmConfig(tile_m=128, tile_n=256, warps_m=8, warps_n=1, stages=4, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=128, tile_n=192, warps_m=8, warps_n=1, stages=4, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=128, tile_n=128, warps_m=8, warps_n=1, stages=3, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=128, tile_n=128, warps_m=8, warps_n=1, stages=6, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=128, tile_n=64, warps_m=8, warps_n=1, stages=4, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=128, tile_n=64, warps_m=8, warps_n=1, stages=3, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=64, tile_n=128, warps_m=4, warps_n=1, stages=4, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=64, tile_n=128, warps_m=4, warps_n=1, stages=3, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=64, tile_n=64, warps_m=4, warps_n=1, stages=3, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=64, tile_n=64, warps_m=4, warps_n=1, stages=6, mainloop=Mainloop.WGMMA),
    GemmConfig(tile_m=64, tile_n=32, warps_m=4, warps_n=1, stages=8, mainloop=Mainloop.WGMMA),
)
PERSISTENT_GEMM_CONFIGS = (
    GemmConfig(tile_m=128, tile_n=256, warps_m=8, warps_n=1, stages=4, mainloop=Mainloop.COOPERATIVE),
    GemmConfig(tile_m=128, tile_n=192, warps_m=8, warps_n=1, stages=4, mainloop=Mainloop.COOPERATIVE),
    GemmConfig(tile_m=128, tile_n=128, warps_m=8, warps_n=1, stages=6, mainloop=Mainloop.COOPERATIVE),
    GemmConfig(tile_m=128, tile_n=128, warps_m=4, warps_n=1, stages=6, mainloop=Mainloop.PING_PONG),
    GemmConfig(tile_m=128, tile_n=64, warps_m=4, warps_n=1, stages=8, mainloop=Mainloop.PING_PONG),
    GemmConfig(tile_m=64, tile_n=128, warps_m=4, warps_n=1, stages=8, mainloop=Mainloop.PING_PONG),
    GemmConfig(tile_m=128, tile_n=128, warps_m=8, warps_n=1, stages=4, mainloop=Mainloop.SPLIT_WGMMA),
    GemmConfig(tile_m=128, tile_n=64, warps_m=8, warps_n=1, stages=6, mainloop=Mainloop.SPLIT_WGMMA),
)
# Tensor cores take 8 rows at no extra cost. With SIMT each row is more work, so M = 1 has its own kernel.
GEMV_TILE_M, _GEMV_SIMT_TILE_M = 8, (1, 4)
GEMV_TILE_N, _GEMV_WARPS = 32, (4, 8)


def gemv_config(tile_m: int, tile_n: int, warps: int) -> GemmConfig:
    return GemmConfig(
        tile_m=tile_m, tile_n=tile_n, warps_m=warps, warps_n=1, stages=0, mainloop=Mainloop.GEMV
    )


def _persistent_configs(
    problem: GemmProblem, traits: PersistentProblem, arch: GpuArch
) -> Iterator[GemmConfig]:
    is_split = problem.fastest_math is Math.SPLIT_TF32
    multicasts = arch.allows(Family.CLUSTER_MULTICAST) and all(traits.by_tma) and not is_split
    # Ping-pong would leave the tensor cores idle while a consumer loads fragments or promotes.
    must_cooperate = traits.a_in_registers or problem.is_fp8 or traits.reduces
    for config in PERSISTENT_GEMM_CONFIGS:
        if config.splits_operands != is_split or config.tile_n % problem.group[1]:
            continue
        if must_cooperate and config.mainloop is Mainloop.PING_PONG:
            continue
        excess = config.shared_bytes(problem.acc_bytes, traits.reduces) - arch.shared_bytes
        if (stages := config.stages - max(ceil_div(excess, config.stage_bytes), 0)) >= 3:
            yield replace(config, stages=stages)
            if multicasts and problem.m > config.tile_m:
                yield replace(config, stages=stages, cluster=2)


def _configs(problem: GemmProblem, arch: GpuArch) -> Iterator[GemmConfig]:
    height, width = problem.group

    def staged(config: GemmConfig) -> GemmConfig:
        """Without cp.async, more stages would hide nothing."""
        return replace(config, stages=2) if arch.is_turing else config

    if problem.has_int8_blocks:
        yield from map(staged, INT8_BLOCKS_CONFIGS)
        return
    if problem.gemv:
        heights = _GEMV_SIMT_TILE_M if problem.gemv.math is Math.SIMT else (GEMV_TILE_M,)
        tile_m, tile_n = next((x for x in heights if x >= problem.m), 0), max(GEMV_TILE_N, width)
        if tile_m and tile_n <= 64:
            yield from (gemv_config(tile_m, tile_n, warps) for warps in _GEMV_WARPS)
    if problem.persistent:
        yield from _persistent_configs(problem, problem.persistent, arch)
    if problem.supports_wgmma:
        yield from (x for x in WGMMA_GEMM_CONFIGS if x.tile_n % width == 0)
    if arch.shared_bytes < 2 * GEMM_CONFIGS[0].shared_bytes(problem.acc_bytes) and not arch.is_turing:
        yield _ONE_BLOCK_CONFIG
    for config in GEMM_CONFIGS + (_LONG_GROUP_CONFIGS if max(height, width) > 64 else ()):
        yield staged(config)
        if problem.fastest_math is Math.SPLIT_TF32:
            yield replace(config, mainloop=Mainloop.SPLIT_MMA)


def _fits_registers(problem: GemmProblem, config: GemmConfig) -> bool:
    if config.is_persistent and problem.persistent:
        # Its consumers hold no loader, and take the producer's registers unless it computes an operand.
        return problem.acc_registers(config) <= (64 if any(problem.persistent.is_computed) else 128)
    # wgmma needs no registers for fragments, and TMA none for addresses.
    is_lean = problem.has_plain_loaders or (config.mainloop is Mainloop.WGMMA and problem.is_copied)
    is_lean &= config.math(problem.fastest_math) is not Math.SIMT
    if config.acc_per_thread > (128 if is_lean else 256 // problem.acc_bytes):
        return False
    return problem.acc_registers(config) <= 128


def candidates(problem: GemmProblem, arch: GpuArch) -> Iterator[Schedule[GemmConfig]]:
    """Each legal config, with each useful split-K factor."""
    height, width = problem.group
    for config in dict.fromkeys(_configs(problem, arch)):
        if (
            config.tile_m >= height
            and config.tile_n >= width
            and _fits_registers(problem, config)
            and config.shared_bytes(problem.acc_bytes) <= arch.shared_bytes
        ):
            tiles, trips = problem.tiles(config), problem.iterations(config)
            resident = 0 if config.cluster > 1 else 1 if config.is_persistent else 4
            max_blocks = min(resident * arch.multiprocessors, LAST_COUNTER)
            splits = {busy_splits(trips, n) for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}
            yield from (Schedule(config, n) for n in sorted(splits) if n == 1 or tiles * n <= max_blocks)


def ranked(problem: GemmProblem, arch: GpuArch) -> list[Schedule[GemmConfig]]:
    """The candidates, fastest first. A legal GEMV always leads, since nothing reads B with less work."""

    def order(schedule: Schedule[GemmConfig]) -> tuple[bool, float]:
        config, splits = schedule
        nanoseconds, math = (
            estimated_nanoseconds(problem, arch, config, splits),
            config.math(problem.fastest_math),
        )
        return config.mainloop is not Mainloop.GEMV, cost_model.ranking_nanoseconds(nanoseconds, math)

    return sorted(candidates(problem, arch), key=order)


@functools.lru_cache(maxsize=4096)
def choose(problem: GemmProblem, arch: GpuArch) -> Schedule[GemmConfig]:
    return ranked(problem, arch)[0]
