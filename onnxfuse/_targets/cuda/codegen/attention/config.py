"""The configs of the attention template, and the choice among them."""

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxfuse._codegen.generator import Schedule
from onnxfuse._plan_ir.host_expr import HostExpr, Number, ceil_div, maximum, minimum
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.mma.operands import tile_bytes
from onnxfuse._targets.cuda.codegen.template import busy_splits


class AttentionLoop(enum.StrEnum):
    """The values are part of the tuning file's format."""

    MMA = "mma"  # mma.sync, or SIMT
    SPLIT_MMA = "split_mma"  # mma.sync on split tf32 operands
    WGMMA = "wgmma"


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """How a block's warps divide its queries, the keys of each step and the output's columns."""

    query_warps: int
    key_warps: int
    column_warps: int  # these all compute the same scores
    warp_queries: int
    warp_keys: int
    loop: AttentionLoop = AttentionLoop.MMA

    def settings(self) -> dict[str, int | str]:
        """These keys and values are part of the tuning file's format."""
        return {
            "query_warps": self.query_warps,
            "key_warps": self.key_warps,
            "column_warps": self.column_warps,
            "warp_queries": self.warp_queries,
            "warp_keys": self.warp_keys,
            "loop": self.loop.value,
        }

    def math(self, fastest: Math) -> Math:
        """The arithmetic of this config, where the types and the precision allow `fastest`."""
        return fastest if self.loop is AttentionLoop.SPLIT_MMA else fastest.unsplit

    @property
    def threads(self) -> int:
        return 32 * self.query_warps * self.key_warps * self.column_warps

    @property
    def queries(self) -> int:
        return self.query_warps * self.warp_queries

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    def tiles(self, batch: Number, queries: Number) -> Number:
        return batch * ceil_div(queries, self.queries)

    @property
    def needs_full_gpu(self) -> bool:
        return self.queries > 64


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
SPLIT_ATTENTION_CONFIGS = tuple(replace(x, loop=AttentionLoop.SPLIT_MMA) for x in ATTENTION_CONFIGS)
# Limits on the registers that grow with a config. Past these ptxas was seen to spill.
_MAX_REGISTERS, _MAX_REGISTERS_WITH_Q, _MAX_WARP_COLUMNS = 144, 160, 128
_PROMOTED_COLUMNS = 64  # at most, in AttentionSm80
# One block does the whole split-KV fix-up, so each split must have enough work to pay for it.
_MAX_SPLITS, _MIN_KEYS_PER_SPLIT = 32, 128


class AttentionProblem(NamedTuple):
    """What selects a config. The number of keys is left out, since it decides only the splits."""

    batch: int
    queries: int
    head_dim: int  # padded to whole MMA steps
    v_head_dim: int
    fastest_math: Math
    element_bytes: int
    loads_per_score: float  # in score_mod and weight; one that all queries share counts half

    def tiles(self, config: AttentionConfig) -> int:
        return config.tiles(self.batch, self.queries)

    def warp_columns(self, config: AttentionConfig) -> int:
        # wgmma reads whole panels of the values.
        multiple = 64 if config.loop is AttentionLoop.WGMMA and self.v_head_dim > 32 else 16
        return ceil_div(self.v_head_dim, multiple * config.column_warps) * multiple

    def columns(self, config: AttentionConfig) -> int:
        return config.column_warps * self.warp_columns(config)

    def partial_bytes(self, config: AttentionConfig) -> int:
        """The size of one key group's softmax state. Mirrors PartialSoftmax."""
        per_thread = config.warp_queries * (self.warp_columns(config) + 16) // 8
        return config.threads // config.key_warps * per_thread

    def shared_bytes(self, config: AttentionConfig, arch: GpuArch) -> int:
        def tile(lines: int, length: int) -> int:
            return tile_bytes(lines, length * self.element_bytes)

        stage = tile(config.keys, self.head_dim) + tile(config.keys, self.columns(config))
        fixup = (config.key_warps - 1) * self.partial_bytes(config)
        return max(tile(config.queries, self.head_dim) + stages(arch) * stage, fixup)

    def registers(self, config: AttentionConfig) -> float:
        """Per thread: the output accumulators, the scores and the functors' loads."""
        columns, keys = self.warp_columns(config), config.warp_keys
        per_query = columns + keys * (1 + min(self.loads_per_score, 2))
        if config.loop is AttentionLoop.SPLIT_MMA:
            # The partial accumulators, and the split V fragments in flight.
            per_query += max(min(columns, _PROMOTED_COLUMNS), keys) + columns / 3
        rounding = max(self.head_dim, columns) * keys / 64 if self.fastest_math is Math.TF32 else 0
        return config.warp_queries * per_query / 32 + rounding

    def q_in_registers(self, config: AttentionConfig) -> bool:
        q_registers = config.warp_queries * self.head_dim * self.element_bytes // 128
        fits = q_registers <= 32 and self.registers(config) + q_registers <= _MAX_REGISTERS_WITH_Q
        return fits and self.fastest_math not in (Math.SIMT, Math.SPLIT_TF32)


def stages(arch: GpuArch) -> int:
    return 1 if arch.is_turing else 2


def _fitting(problem: AttentionProblem, arch: GpuArch) -> Iterator[AttentionConfig]:
    wgmma = WGMMA_ATTENTION_CONFIGS * (arch.has_wgmma and problem.fastest_math is Math.HALF)
    for config in (
        wgmma + SPLIT_ATTENTION_CONFIGS * (problem.fastest_math is Math.SPLIT_TF32) + ATTENTION_CONFIGS
    ):
        if (
            problem.registers(config) <= _MAX_REGISTERS
            and problem.warp_columns(config) <= _MAX_WARP_COLUMNS
            and problem.shared_bytes(config, arch) <= arch.shared_bytes
        ):
            yield config


def max_splits(config: AttentionConfig, tiles: Number, arch: GpuArch) -> Number:
    """The largest split-KV factor, for any number of keys, at which all blocks run in one wave."""
    if config.needs_full_gpu:
        return 1
    return maximum(minimum(2 * arch.multiprocessors // tiles, _MAX_SPLITS), 1)


def default_splits(config: AttentionConfig, limit: HostExpr, queries: HostExpr, keys: HostExpr) -> HostExpr:
    # Each block should read far more than the partial that it writes.
    min_keys = maximum(4 * minimum(queries, config.queries), _MIN_KEYS_PER_SPLIT)
    return busy_splits(ceil_div(keys, config.keys), maximum(minimum(limit, keys // min_keys), 1))


def candidates(problem: AttentionProblem, arch: GpuArch, keys: int) -> Iterator[Schedule[AttentionConfig]]:
    """Each legal config, with each useful split-KV factor."""
    for config in _fitting(problem, arch):
        steps, limit = ceil_div(keys, config.keys), max_splits(config, problem.tiles(config), arch)
        counts = {busy_splits(steps, count) for count in range(1, limit + 1)}
        yield from (Schedule(config, count) for count in sorted(counts))


@functools.lru_cache(maxsize=4096)
def choose(problem: AttentionProblem, arch: GpuArch) -> AttentionConfig:
    """The first config that fits and that the queries fill. It uses split tf32 only if that pays."""

    def is_worthwhile(config: AttentionConfig) -> bool:
        if config.needs_full_gpu:
            fills_the_gpu = problem.tiles(config) >= 2 * arch.multiprocessors
            return fills_the_gpu and problem.queries > config.queries * 3 // 4
        return config.query_warps == 1 or problem.queries > config.warp_queries

    worthwhile = list(filter(is_worthwhile, _fitting(problem, arch)))
    if problem.fastest_math is not Math.SPLIT_TF32:
        return worthwhile[0]

    def ranking(config: AttentionConfig) -> float:
        # Not the real number of keys, so that a growing KV cache keeps its kernel.
        keys = max(problem.queries, _MIN_KEYS_PER_SPLIT)
        nanoseconds = estimated_nanoseconds(problem, arch, keys, config, 1)
        return cost_model.ranking_nanoseconds(nanoseconds, config.math(problem.fastest_math))

    return min(
        worthwhile[0], next(x for x in worthwhile if x.loop is not AttentionLoop.SPLIT_MMA), key=ranking
    )


_SOFTMAX_INSTRUCTIONS, _BLOCK_NANOSECONDS, _STEP_NANOSECONDS = 7, 1500, 400  # per score; per block; per step


def estimated_nanoseconds(
    problem: AttentionProblem, arch: GpuArch, keys: int, config: AttentionConfig, splits: int
) -> float:
    """A warp's GEMMs and its softmax do not overlap, and only other blocks hide its latency."""
    scores, warps = config.queries * config.keys, config.threads // 32
    flops = 2 * scores * (problem.head_dim * config.column_warps + problem.columns(config))
    math = config.math(problem.fastest_math)
    share = 1 if config.loop is AttentionLoop.WGMMA else 0.63 if math is Math.SIMT else arch.mma_share
    busy = flops / (share * cost_model.peak_flops_per_nanosecond(arch, math))
    if math is Math.SPLIT_TF32:
        elements = flops / 2 * (1 / config.warp_queries + 1 / config.warp_keys)
        splitting = cost_model.issue_nanoseconds(arch, cost_model.SPLITTING_INSTRUCTIONS * elements)
        busy = cost_model.overlapped(busy, splitting)
    busy += cost_model.issue_nanoseconds(arch, scores * (_SOFTMAX_INSTRUCTIONS + 2 * problem.loads_per_score))
    busy *= arch.multiprocessors * max(4 / warps, 1)
    blocks = ceil_div(problem.tiles(config) * splits, arch.multiprocessors)
    registers = min(96 + int(problem.registers(config)), 255)
    waves = ceil_div(
        blocks, arch.resident_blocks(config.threads, registers, problem.shared_bytes(config, arch))
    )
    steps = ceil_div(ceil_div(keys, config.keys), splits)
    working = steps * cost_model.overlapped(blocks * busy, waves * _STEP_NANOSECONDS)
    return working + (waves + (splits > 1)) * _BLOCK_NANOSECONDS
