"""The schedules of the attention template, and the choice among them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from onnxfuse._codegen.launch import Choice
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.mma.operands import SPLIT_LOOP, math_in_loop, tile_bytes
from onnxfuse._targets.cuda.codegen.template import ceil_div


@dataclass(frozen=True)
class Schedule:
    """A block's warps share out its queries, the keys of each step, and the result's columns."""

    query_warps: int
    key_warps: int
    column_warps: int  # these all compute the same scores
    warp_queries: int
    warp_keys: int
    loop: Literal["mma", "split_mma", "wgmma"] = "mma"

    def settings(self) -> dict[str, int | str]:
        """These keys and values are part of the tuning file's format."""
        return {
            "query_warps": self.query_warps,
            "key_warps": self.key_warps,
            "column_warps": self.column_warps,
            "warp_queries": self.warp_queries,
            "warp_keys": self.warp_keys,
            "loop": self.loop,
        }

    @property
    def threads(self) -> int:
        return 32 * self.query_warps * self.key_warps * self.column_warps

    @property
    def queries(self) -> int:
        return self.query_warps * self.warp_queries

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    @property
    def is_for_a_full_gpu(self) -> bool:
        return self.queries > 64


# From the most work per load of shared memory to the least. The last one fits every problem.
SCHEDULES = (
    Schedule(4, 1, 1, 32, 64),
    Schedule(4, 1, 1, 32, 32),
    Schedule(4, 1, 1, 16, 64),
    Schedule(4, 1, 1, 16, 32),
    Schedule(4, 1, 1, 16, 16),
    Schedule(4, 1, 2, 16, 16),
    Schedule(2, 1, 2, 16, 16),
    Schedule(1, 4, 1, 16, 16),
    Schedule(1, 2, 2, 16, 16),
    Schedule(1, 1, 4, 16, 16),
)
# For half types only: wgmma cannot read 32-bit values along their keys.
WGMMA_SCHEDULES = (Schedule(8, 1, 1, 16, 64, "wgmma"), Schedule(4, 1, 1, 16, 64, "wgmma"))
SPLIT_SCHEDULES = tuple(replace(x, loop=SPLIT_LOOP) for x in SCHEDULES)
# Of the registers that grow with a schedule. Past these ptxas was seen to spill.
_MOST_REGISTERS, _MOST_WITH_QUERIES, _MOST_WARP_COLUMNS = 144, 160, 128
_PROMOTED_COLUMNS = 64  # at most, in WarpAttention
# One block joins the splits alone, so each must have been worth the wait.
_MOST_SPLITS, _LEAST_KEYS_PER_SPLIT = 32, 128


class Problem(NamedTuple):
    """All but the number of keys, which decides only the splits."""

    batch: int
    queries: int
    depth: int  # padded to whole steps
    width: int
    math: str
    element_bytes: int
    loads_per_score: float  # in the hooks; one that all queries share counts half

    def tiles(self, schedule: Schedule) -> int:
        return self.batch * ceil_div(self.queries, schedule.queries)

    def warp_columns(self, schedule: Schedule) -> int:
        # wgmma reads whole panels of the values.
        multiple = 64 if schedule.loop == "wgmma" and self.width > 32 else 16
        return ceil_div(self.width, multiple * schedule.column_warps) * multiple

    def columns(self, schedule: Schedule) -> int:
        return schedule.column_warps * self.warp_columns(schedule)

    def partial_bytes(self, schedule: Schedule) -> int:
        """What the warps that took the same keys hand on. Mirrors PartialSoftmax."""
        per_thread = schedule.warp_queries * (self.warp_columns(schedule) + 16) // 8
        return schedule.threads // schedule.key_warps * per_thread

    def shared_bytes(self, schedule: Schedule, arch: GpuArch) -> int:
        def tile(lines: int, length: int) -> int:
            return tile_bytes(lines, length * self.element_bytes)

        stage = tile(schedule.keys, self.depth) + tile(schedule.keys, self.columns(schedule))
        joining = (schedule.key_warps - 1) * self.partial_bytes(schedule)
        return max(tile(schedule.queries, self.depth) + stages(arch) * stage, joining)

    def registers(self, schedule: Schedule) -> float:
        """Of the results, the scores and what the hooks load."""
        columns, keys = self.warp_columns(schedule), schedule.warp_keys
        per_query = columns + keys * (1 + min(self.loads_per_score, 2))
        if schedule.loop == SPLIT_LOOP:
            # The partial sums, and the split values that are on their way.
            per_query += max(min(columns, _PROMOTED_COLUMNS), keys) + columns / 3
        rounding = max(self.depth, columns) * keys / 64 if self.math == "Tf32" else 0
        return schedule.warp_queries * per_query / 32 + rounding

    def holds_queries(self, schedule: Schedule) -> bool:
        held = schedule.warp_queries * self.depth * self.element_bytes // 128
        fits = held <= 32 and self.registers(schedule) + held <= _MOST_WITH_QUERIES
        return fits and self.math not in ("Exact", "Split")


def stages(arch: GpuArch) -> int:
    return 1 if arch.is_turing else 2


def _fitting(problem: Problem, arch: GpuArch) -> Iterator[Schedule]:
    wgmma = WGMMA_SCHEDULES * (arch.has_wgmma and problem.math == "Half")
    for schedule in wgmma + SPLIT_SCHEDULES * (problem.math == "Split") + SCHEDULES:
        if (
            problem.registers(schedule) <= _MOST_REGISTERS
            and problem.warp_columns(schedule) <= _MOST_WARP_COLUMNS
            and problem.shared_bytes(schedule, arch) <= arch.shared_bytes
        ):
            yield schedule


def most_splits(problem: Problem, schedule: Schedule, arch: GpuArch) -> int:
    """Among how many blocks a tile's keys may be shared, however many they are, for all to run at once."""
    if schedule.is_for_a_full_gpu:
        return 1
    return max(min(2 * arch.multiprocessors // problem.tiles(schedule), _MOST_SPLITS), 1)


@functools.lru_cache(maxsize=4096)
def _split_counts(steps: int, most: int) -> list[int]:
    """Those that leave no block without a step."""
    return sorted({ceil_div(steps, ceil_div(steps, count)) for count in range(1, most + 1)})


def candidates(problem: Problem, arch: GpuArch, keys: int) -> Iterator[Choice]:
    """Each legal schedule, with each useful number of blocks to share a tile's keys."""
    for schedule in _fitting(problem, arch):
        counts = _split_counts(ceil_div(keys, schedule.keys), most_splits(problem, schedule, arch))
        yield from (Choice(schedule, count) for count in counts)


@functools.lru_cache(maxsize=4096)
def _first_worthwhile(problem: Problem, arch: GpuArch) -> Schedule:
    """The first that fits and that the queries fill. It splits its operands only if that pays."""

    def is_worthwhile(schedule: Schedule) -> bool:
        if schedule.is_for_a_full_gpu:
            fills_the_gpu = problem.tiles(schedule) >= 2 * arch.multiprocessors
            return fills_the_gpu and problem.queries > schedule.queries * 3 // 4
        return schedule.query_warps == 1 or problem.queries > schedule.warp_queries

    worthwhile = list(filter(is_worthwhile, _fitting(problem, arch)))
    if problem.math != "Split":
        return worthwhile[0]

    def ranking(schedule: Schedule) -> float:
        # Not the real keys, so that a cache that grows keeps its kernel.
        keys = max(problem.queries, _LEAST_KEYS_PER_SPLIT)
        nanoseconds = estimated_nanoseconds(problem, arch, keys, schedule, 1)
        return cost_model.ranking_nanoseconds(nanoseconds, math_in_loop(problem.math, schedule.loop))

    return min(worthwhile[0], next(x for x in worthwhile if x.loop != SPLIT_LOOP), key=ranking)


def choose(problem: Problem, arch: GpuArch, keys: int) -> Choice:
    schedule = _first_worthwhile(problem, arch)
    # Each block should read far more than it hands on.
    least_keys = max(_LEAST_KEYS_PER_SPLIT, 4 * min(problem.queries, schedule.queries))
    counts = _split_counts(ceil_div(keys, schedule.keys), most_splits(problem, schedule, arch))
    return Choice(schedule, max(count for count in counts if count == 1 or count * least_keys <= keys))


_SOFTMAX_INSTRUCTIONS, _BLOCK_NANOSECONDS, _STEP_NANOSECONDS = 7, 1500, 400  # per score; per block; per step


def estimated_nanoseconds(
    problem: Problem, arch: GpuArch, keys: int, schedule: Schedule, splits: int
) -> float:
    """A warp's products and its softmax take turns, and only other blocks hide its waiting."""
    scores, warps = schedule.queries * schedule.keys, schedule.threads // 32
    flops = 2 * scores * (problem.depth * schedule.column_warps + problem.columns(schedule))
    math = math_in_loop(problem.math, schedule.loop)
    share = 1 if schedule.loop == "wgmma" else 0.63 if math == "Exact" else arch.mma_share
    busy = flops / (share * cost_model.peak_flops_per_nanosecond(arch, math))
    if math == "Split":
        elements = flops / 2 * (1 / schedule.warp_queries + 1 / schedule.warp_keys)
        splitting = cost_model.issuing_nanoseconds(arch, cost_model.SPLITTING_INSTRUCTIONS * elements)
        busy = cost_model.overlapped(busy, splitting)
    busy += cost_model.issuing_nanoseconds(
        arch, scores * (_SOFTMAX_INSTRUCTIONS + 2 * problem.loads_per_score)
    )
    busy *= arch.multiprocessors * max(4 / warps, 1)
    blocks = ceil_div(problem.tiles(schedule) * splits, arch.multiprocessors)
    registers = min(96 + int(problem.registers(schedule)), 255)
    waves = ceil_div(
        blocks, arch.resident_blocks(schedule.threads, registers, problem.shared_bytes(schedule, arch))
    )
    steps = ceil_div(ceil_div(keys, schedule.keys), splits)
    working = steps * cost_model.overlapped(blocks * busy, waves * _STEP_NANOSECONDS)
    return working + (waves + (splits > 1)) * _BLOCK_NANOSECONDS
