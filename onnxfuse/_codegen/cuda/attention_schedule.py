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


SCHEDULES = tuple(
    Schedule(w, r, k) for w, r in ((4, 32), (8, 16), (4, 16), (2, 16), (1, 16)) for k in (64, 32)
)


@dataclass(frozen=True)
class Problem:
    batch: int
    queries: int
    keys: int
    depth: int  # this and the width are padded to whole steps
    width: int
    math: str
    element_bytes: int

    def blocks(self, schedule: Schedule) -> int:
        return self.batch * ceil_div(self.queries, schedule.queries)

    def shared_bytes(self, schedule: Schedule) -> int:
        def tile(lines: int, length: int) -> int:
            return tile_bytes(lines, length * self.element_bytes)

        stage = tile(schedule.keys, self.depth) + tile(schedule.keys, self.width)
        return tile(schedule.queries, self.depth) + 2 * stage


def candidates(problem: Problem, target: Target) -> Iterator[Schedule]:
    for schedule in SCHEDULES:
        sums_per_thread = schedule.rows * (schedule.keys + problem.width) // 32
        if sums_per_thread <= 160 and problem.shared_bytes(schedule) <= target.shared_bytes:
            yield schedule


def choose(problem: Problem, target: Target) -> Schedule:
    keys = 64 if max(problem.depth, problem.width) * problem.element_bytes <= 256 else 32
    return Schedule(4 if problem.blocks(Schedule(4, 16, keys)) >= target.multiprocessors else 2, 16, keys)
