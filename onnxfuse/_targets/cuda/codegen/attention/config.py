"""The configs of the attention template, and the choice among them."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from onnxfuse._codegen.generator import Schedule
from onnxfuse._plan_ir.host_expr import HostExpr, Number, ceil_div, maximum, minimum
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import Family, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.attention.cost import estimated_nanoseconds
from onnxfuse._targets.cuda.codegen.attention.problem import AttentionConfig, AttentionLoop, AttentionProblem
from onnxfuse._targets.cuda.codegen.template import busy_splits

# From the most work per shared-memory load to the least. The last one fits every problem.
ATTENTION_CONFIGS = (
    AttentionConfig(query_warps=4, key_warps=1, column_warps=1, warp_queries=32, warp_keys=64),
    AttentionConfig(query_warps=4, key_warps=1, column_warps=1, warp_queries=32, warp_keys=32),
    AttentionConfig(query_warps=4, key_warps=1, column_warps=1, warp_queries=16, warp_keys=64),
    AttentionConfig(query_warps=4, key_warps=1, column_warps=1, warp_queries=16, warp_keys=32),
    AttentionConfig(query_warps=4, key_warps=1, column_warps=1, warp_queries=16, warp_keys=16),
    AttentionConfig(query_warps=4, key_warps=1, column_warps=2, warp_queries=16, warp_keys=16),
    AttentionConfig(query_warps=2, key_warps=1, column_warps=2, warp_queries=16, warp_keys=16),
    AttentionConfig(query_warps=1, key_warps=4, column_warps=1, warp_queries=16, warp_keys=16),
    AttentionConfig(query_warps=1, key_warps=2, column_warps=2, warp_queries=16, warp_keys=16),
    AttentionConfig(query_warps=1, key_warps=1, column_warps=4, warp_queries=16, warp_keys=16),
)
# For half types only: wgmma takes 32-bit operands only K-major, and V is not.
WGMMA_ATTENTION_CONFIGS = (
    AttentionConfig(
        query_warps=8, key_warps=1, column_warps=1, warp_queries=16, warp_keys=64, loop=AttentionLoop.WGMMA
    ),
    AttentionConfig(
        query_warps=4, key_warps=1, column_warps=1, warp_queries=16, warp_keys=64, loop=AttentionLoop.WGMMA
    ),
)
SPECIALIZED_ATTENTION_CONFIGS = tuple(
    AttentionConfig(
        query_warps=warps,
        key_warps=1,
        column_warps=1,
        warp_queries=16,
        warp_keys=keys,
        loop=AttentionLoop.SPECIALIZED,
    )
    for warps, keys in ((12, 128), (8, 128), (12, 64), (8, 64))
)
SPLIT_ATTENTION_CONFIGS = tuple(replace(x, loop=AttentionLoop.SPLIT_MMA) for x in ATTENTION_CONFIGS)
# One block does the whole split-KV fix-up, so each split must have enough work to pay for it.
_MAX_SPLITS, _MIN_KEYS_PER_SPLIT = 64, 128
# It merges the partials one after another, so past this many a split needs more keys still.
_CHEAP_SPLITS, _MIN_KEYS_PER_FURTHER_SPLIT = 32, 256


def _fitting(problem: AttentionProblem, arch: GpuArch) -> list[AttentionConfig]:
    is_half = problem.fastest_math is Math.HALF
    configs = (
        SPECIALIZED_ATTENTION_CONFIGS * (is_half and arch.allows(Family.SPECIALIZED_ATTENTION))
        + WGMMA_ATTENTION_CONFIGS * (is_half and arch.has_wgmma)
        + SPLIT_ATTENTION_CONFIGS * (problem.fastest_math is Math.SPLIT_TF32)
        + ATTENTION_CONFIGS
    )
    return [x for x in configs if problem.fits(x, arch)]


def max_splits(config: AttentionConfig, tiles: Number, arch: GpuArch) -> Number:
    """The largest split-KV factor, for any number of keys, at which all blocks run in one wave."""
    if config.needs_full_gpu:
        return 1
    return maximum(minimum(2 * arch.multiprocessors // tiles, _MAX_SPLITS), 1)


def default_splits(config: AttentionConfig, limit: HostExpr, queries: HostExpr, keys: HostExpr) -> HostExpr:
    # Each block should read far more than the partial that it writes.
    min_keys = maximum(4 * minimum(queries, config.queries), _MIN_KEYS_PER_SPLIT)
    paying = minimum(keys // min_keys, maximum(keys // _MIN_KEYS_PER_FURTHER_SPLIT, _CHEAP_SPLITS))
    return busy_splits(ceil_div(keys, config.keys), maximum(minimum(limit, paying), 1))


def candidates(problem: AttentionProblem, arch: GpuArch, keys: int) -> Iterator[Schedule[AttentionConfig]]:
    """Each legal config, with each useful split-KV factor."""
    for config in _fitting(problem, arch):
        steps, limit = ceil_div(keys, config.keys), max_splits(config, problem.tiles(config), arch)
        counts = {busy_splits(steps, count) for count in range(1, limit + 1)}
        yield from (Schedule(config, count) for count in sorted(counts))


@functools.lru_cache(maxsize=4096)
def choose(problem: AttentionProblem, arch: GpuArch) -> AttentionConfig:
    """The first config that fits and that the queries fill.

    It uses split tf32 or warp specialization only if that is estimated to pay.
    """

    def is_worthwhile(config: AttentionConfig) -> bool:
        if config.is_specialized:
            # Its producer waits for each copy that TMA does not make, and it has no split-KV to fill the GPU.
            return problem.loads_asynchronously and 2 * problem.tiles(config) > arch.multiprocessors
        if config.needs_full_gpu:
            fills_the_gpu = problem.tiles(config) >= 2 * arch.multiprocessors
            return fills_the_gpu and problem.queries > config.queries * 3 // 4
        return config.query_warps == 1 or problem.queries > config.warp_queries

    def ranking(config: AttentionConfig) -> float:
        # Not the real number of keys, so that a growing KV cache keeps its kernel.
        keys = max(problem.queries, _MIN_KEYS_PER_SPLIT)
        nanoseconds = estimated_nanoseconds(problem, arch, keys, config, 1)
        return cost_model.ranking_nanoseconds(nanoseconds, config.math(problem.fastest_math))

    worthwhile = list(filter(is_worthwhile, _fitting(problem, arch)))
    unspecialized = [x for x in worthwhile if not x.is_specialized]
    unsplit = next(x for x in unspecialized if x.loop is not AttentionLoop.SPLIT_MMA)
    return min(unspecialized[0], unsplit, *(x for x in worthwhile if x.is_specialized), key=ranking)
