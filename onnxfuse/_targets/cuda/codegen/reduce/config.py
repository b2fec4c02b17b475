"""The configs of the reduction template, and the choice among them.

A row that fits is *persistent*: read once and kept in registers between passes. A longer one is *looped*:
read from memory in each pass. If such rows are too few to fill the GPU they are *split*: each pass is a
launch in which several blocks share a row, and the last to finish combines their partials.
"""

from dataclasses import dataclass

from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.template import ceil_div, next_power_of_two

_MAX_PERSISTENT_ELEMENTS, _MAX_PERSISTENT_REGISTERS = 32, 64  # per thread
_MAX_THREADS_PER_ROW, _ACROSS_ROWS_THREADS, _MIN_THREADS = 512, 256, 128
_BLOCKS_PER_MULTIPROCESSOR = 4  # what it takes to keep the memory busy


@dataclass(frozen=True)
class ReduceConfig:
    threads_per_row: int
    rows: int  # per block
    across_rows: bool  # adjacent threads take adjacent rows, as in a column reduction
    width: int
    items: int = 0  # vectors per thread of a persistent row; 0 if rows are looped
    split: bool = False

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows

    def words(self, splits: int) -> str:
        looping = f"split over {splits} blocks" if self.split else "looped"
        return f"{self.threads_per_row} threads per row, {'persistent' if self.items else looping}"


@dataclass(frozen=True)
class ReduceProblem:
    rows: int
    columns: int
    # Where a size is symbolic, one config must serve a whole class of its values.
    rows_are_static: bool
    columns_are_static: bool
    across_rows: bool
    width: int
    persistent_registers: int  # per element


def choose(problem: ReduceProblem, arch: GpuArch) -> tuple[ReduceConfig, int]:
    """The config, and the number of blocks that share a row."""
    across_rows, width = problem.across_rows, problem.width
    vectors = problem.columns // width
    if not problem.columns_are_static:
        vectors = max(next_power_of_two(vectors), 32)
    max_elements = min(
        _MAX_PERSISTENT_ELEMENTS, _MAX_PERSISTENT_REGISTERS // max(problem.persistent_registers, 1)
    )
    max_items = max(max_elements // width, 1)
    if across_rows:
        rows = min(next_power_of_two(problem.rows), 32) if problem.rows_are_static else 32
        threads_per_row = max(min(next_power_of_two(vectors), _ACROSS_ROWS_THREADS // rows), 32 // rows)
    else:
        # Few loads per thread keep the latency low. The largest group takes more if it must.
        threads_per_row = next_power_of_two(max(ceil_div(vectors, min(max_items, 4)), min(vectors, 32)))
        threads_per_row = min(threads_per_row, _MAX_THREADS_PER_ROW)
        rows = max(_MIN_THREADS // threads_per_row, 1)
    if (items := ceil_div(vectors, threads_per_row)) <= max_items:
        return ReduceConfig(
            threads_per_row=threads_per_row, rows=rows, across_rows=across_rows, width=width, items=items
        ), 1

    if not across_rows:
        threads_per_row, rows = _MAX_THREADS_PER_ROW, 1
    wanted = _BLOCKS_PER_MULTIPROCESSOR * arch.multiprocessors // ceil_div(problem.rows, rows)
    splits = max(min(wanted, problem.columns // (threads_per_row * width * 4)), 1)
    config = ReduceConfig(
        threads_per_row=threads_per_row, rows=rows, across_rows=across_rows, width=width, split=splits > 1
    )
    return config, splits
