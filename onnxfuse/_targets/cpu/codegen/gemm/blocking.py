"""Chooses a GEMM's cache blocks MC, NC and KC. Each MC x NC block of C is one task."""

import functools
from typing import Generic, NamedTuple, TypeVar

from onnxfuse._plan_ir.host_expr import HostExpr, call, ceil_div, evaluate, maximum, minimum
from onnxfuse._targets.cpu.arch import MAX_KC, CpuArch, MicroTile
from onnxfuse._targets.cpu.codegen.template import even_block

_MAX_MC = 384
# For the MC x KC block of A: its percentage of L2, and the MC that KC must leave room for.
# Small micro-tiles need a longer KC to amortize a microkernel call.
_A_BLOCK_WIDE_NR, _A_BLOCK_NARROW_NR = (30, 128), (25, 32)
_MC_TO_REPAY_PACKING = 128  # each task packs or dequantizes its B again
_IMBALANCE = 0.4
KC_UNIT = 32  # so that each KC block starts on a vector and on a cache line
LEAST_MAX_KC = 256  # no K of up to this many elements is split
# In units of one vector FMA.
PACK_COST, _FETCH_COST, _STREAM_COST, _TASK_COST = 12, 4, 32, 1000
_MC_LIMIT = 1024
C_CONSTANTS = {
    "MAX_MC": _MAX_MC,
    "MC_LIMIT": _MC_LIMIT,
    "IMBALANCE": _IMBALANCE,
    "PACK_COST": PACK_COST,
    "FETCH_COST": _FETCH_COST,
    "STREAM_COST": _STREAM_COST,
    "TASK_COST": _TASK_COST,
}
_Size = TypeVar("_Size", covariant=True)  # an int, or an expression in a built library


class GemmProblem(NamedTuple, Generic[_Size]):
    batch: _Size
    m: _Size
    n_panels: _Size
    operands: int  # the most B operands that one panel has
    k: _Size  # in elements, of which one packs four 8-bit values
    element_bytes: int
    is_b_packed: bool
    is_a_in_place: bool
    a_cost: int = PACK_COST  # of fetching a vector of A


class Blocking(NamedTuple, Generic[_Size]):
    mc: _Size
    nc_panels: _Size  # NC / NR


def kc_for(
    m: HostExpr,
    k: HostExpr,
    element_bytes: int,
    is_b_packed: bool,
    arch: CpuArch,
    tile: MicroTile,
    unit: int = KC_UNIT,
) -> HostExpr:
    """In elements. It ignores the thread count, so that the order of accumulation does not depend on that."""
    budget, typical_mc = _a_block(element_bytes, arch, tile)
    typical_mc = typical_mc if is_b_packed else _MC_TO_REPAY_PACKING
    max_kc = minimum(maximum(budget // minimum(m, typical_mc), LEAST_MAX_KC), MAX_KC)
    return maximum(even_block(k, max_kc, unit), unit)


def _a_block(element_bytes: int, arch: CpuArch, tile: MicroTile) -> tuple[HostExpr, int]:
    percent, typical_mc = _A_BLOCK_WIDE_NR if tile.nr > 16 else _A_BLOCK_NARROW_NR
    return arch.cache_share(percent) // element_bytes, typical_mc


def chosen_at_run_time(problem: GemmProblem[HostExpr], arch: CpuArch, tile: MicroTile) -> Blocking[HostExpr]:
    """What `choose` gives, from its twin in runtime/blocking.c."""
    batch, m, n_panels, operands, k, element_bytes, is_b_packed, is_a_in_place, a_cost = problem
    budget, kc = _a_block(element_bytes, arch, tile)[0], kc_for(m, k, element_bytes, is_b_packed, arch, tile)
    sizes = batch, m, n_panels, operands, k, int(is_b_packed), int(is_a_in_place), a_cost, budget, kc
    both = call("gemm_blocking", *sizes, tile.mr, tile.nr, arch.lanes, arch.run_threads)
    return Blocking(mc=both % _MC_LIMIT, nc_panels=both // _MC_LIMIT)


@functools.lru_cache(maxsize=4096)
def choose(problem: GemmProblem[int], arch: CpuArch, tile: MicroTile) -> Blocking[int]:
    batch, m, n_panels, operands, k, element_bytes, is_b_packed, is_a_in_place, a_cost = problem
    budget = evaluate(_a_block(element_bytes, arch, tile)[0], {})
    kc = evaluate(kc_for(m, k, element_bytes, is_b_packed, arch, tile), {})
    max_mc = min(max(budget // kc, tile.mr), _MAX_MC)
    vectors = tile.nr * operands / arch.lanes
    is_a_reused = is_a_in_place and kc >= k  # by the next task

    def cost(blocking: Blocking[int]) -> float:
        tasks = batch * ceil_div(m, blocking.mc) * ceil_div(n_panels, blocking.nc_panels)
        per_b_vector = max(blocking.mc + (_FETCH_COST if is_b_packed else PACK_COST), _STREAM_COST)
        fetching_a = blocking.mc * a_cost / arch.lanes
        if is_a_reused:
            fetching_a *= max(blocking.nc_panels / n_panels, arch.threads / tasks)
        task = (blocking.nc_panels * vectors * per_b_vector + fetching_a) * k + _TASK_COST
        # Threads seldom finish together, so part of a task's time is lost at the end.
        return task * (ceil_div(tasks, arch.threads) + (arch.threads > 1) * _IMBALANCE)

    candidates = []
    for mc in _block_sizes(m, max_mc, tile.mr, arch.threads):
        # With several KC blocks, the accumulators must stay in L2 too.
        max_panels = n_panels if kc >= k else max(budget // 2 // (mc * tile.nr * operands), 1)
        candidates += [
            Blocking(mc=mc, nc_panels=x) for x in _block_sizes(n_panels, max_panels, 1, arch.threads)
        ]
    return min(candidates, key=cost)


def _block_sizes(count: int, limit: int, unit: int, threads: int) -> list[int]:
    fewest = ceil_div(count, limit)
    counts = {fewest, fewest + 1, *(fewest << bit for bit in range(1, threads.bit_length() + 5))}
    counts |= {ceil_div(x, threads) * threads for x in counts}
    sizes = {min(ceil_div(count, parts * size) * size, count) for parts in counts for size in (1, unit)}
    return sorted(sizes, reverse=True)
