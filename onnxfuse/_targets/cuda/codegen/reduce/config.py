"""The schedules of the reduction template, and the choice among them.

A row that fits is *held*: read once and kept in registers between passes. A longer one is
*streamed* from memory in each pass. If such rows are too few to fill the GPU they are *split*:
each pass is a launch in which blocks share a row and the last to finish combines their parts.
"""

from dataclasses import dataclass

from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.template import ceil_div, power_of_two_above

_MOST_HELD_ELEMENTS, _MOST_HELD_REGISTERS = 32, 64  # per thread
_LARGEST_TEAM, _ACROSS_THREADS, _FEWEST_THREADS = 512, 256, 128
_BLOCKS_PER_MULTIPROCESSOR = 4  # what it takes to keep the memory busy


@dataclass(frozen=True)
class Schedule:
    team: int
    rows: int  # per block
    across: bool  # neighbouring threads take neighbouring rows
    width: int
    items: int = 0  # vectors that each thread holds; 0 if rows are streamed
    split: bool = False

    @property
    def threads(self) -> int:
        return self.team * self.rows

    def words(self, splits: int) -> str:
        streaming = f"split over {splits} blocks" if self.split else "streamed"
        return f"{self.team} threads per row, {'held in registers' if self.items else streaming}"


@dataclass(frozen=True)
class Problem:
    rows: int
    columns: int
    # Where a size is symbolic, one schedule must serve a whole class of its values.
    rows_are_static: bool
    columns_are_static: bool
    across: bool
    width: int
    held_registers: int  # per element


def choose(problem: Problem, arch: GpuArch) -> tuple[Schedule, int]:
    """The schedule, and the number of blocks that share a row."""
    across, width = problem.across, problem.width
    vectors = problem.columns // width
    if not problem.columns_are_static:
        vectors = max(power_of_two_above(vectors), 32)
    most_elements = min(_MOST_HELD_ELEMENTS, _MOST_HELD_REGISTERS // max(problem.held_registers, 1))
    most_items = max(most_elements // width, 1)
    if across:
        rows = min(power_of_two_above(problem.rows), 32) if problem.rows_are_static else 32
        team = max(min(power_of_two_above(vectors), _ACROSS_THREADS // rows), 32 // rows)
    else:
        # Few loads per thread keep the latency low; the largest team takes more if it must.
        team = power_of_two_above(max(ceil_div(vectors, min(most_items, 4)), min(vectors, 32)))
        team = min(team, _LARGEST_TEAM)
        rows = max(_FEWEST_THREADS // team, 1)
    if (items := ceil_div(vectors, team)) <= most_items:
        return Schedule(team, rows, across, width, items), 1

    if not across:
        team, rows = _LARGEST_TEAM, 1
    wanted = _BLOCKS_PER_MULTIPROCESSOR * arch.multiprocessors // ceil_div(problem.rows, rows)
    splits = max(min(wanted, problem.columns // (team * width * 4)), 1)
    return Schedule(team, rows, across, width, split=splits > 1), splits
