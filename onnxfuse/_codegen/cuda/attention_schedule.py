"""The schedules of the attention template, and the choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxfuse._codegen.cuda.operands import tile_bytes
from onnxfuse._codegen.cuda.target import Target
from onnxfuse._codegen.cuda.template import ceil_div


@dataclass(frozen=True)
class Schedule:
    warps: int
    rows: int  # queries per warp
    keys: int  # per step

    @property
    def queries(self) -> int:
        return self.warps * self.rows


# From the most work per load of shared memory to the least.
SCHEDULES = (
    Schedule(4, 32, 64),
    Schedule(4, 32, 32),
    Schedule(4, 16, 64),
    Schedule(4, 16, 32),
    Schedule(2, 16, 32),
    Schedule(4, 16, 16),
)
# Of the registers that grow with a schedule. Past this ptxas was seen to spill.
_MOST_REGISTERS = 144


@dataclass(frozen=True)
class Problem:
    batch: int
    queries: int
    keys: int
    depth: int  # this and the width are padded to whole steps
    width: int
    math: str
    element_bytes: int
    loads_per_score: float  # in the hooks; one that all queries share counts half

    def blocks(self, schedule: Schedule) -> int:
        return self.batch * ceil_div(self.queries, schedule.queries)

    def shared_bytes(self, schedule: Schedule) -> int:
        def tile(lines: int, length: int) -> int:
            return tile_bytes(lines, length * self.element_bytes)

        stage = tile(schedule.keys, self.depth) + tile(schedule.keys, self.width)
        return tile(schedule.queries, self.depth) + 2 * stage


def candidates(problem: Problem, target: Target) -> Iterator[Schedule]:
    for schedule in SCHEDULES:
        per_row = problem.width + schedule.keys * (1 + min(problem.loads_per_score, 2))
        rounding = max(problem.depth, problem.width) * schedule.keys / 64 if problem.math == "Tf32" else 0
        fits = schedule.rows * per_row / 32 + rounding <= _MOST_REGISTERS
        if fits and problem.shared_bytes(schedule) <= target.shared_bytes:
            yield schedule


def choose(problem: Problem, target: Target) -> Schedule:
    """The first that fits, taking 32 queries per warp only if there are enough to fill the GPU."""

    def is_worthwhile(schedule: Schedule) -> bool:
        is_full = (
            problem.queries > schedule.queries * 3 // 4
            and problem.blocks(schedule) >= 2 * target.multiprocessors
        )
        return schedule.rows == 16 or is_full

    return next(filter(is_worthwhile, candidates(problem, target)))
