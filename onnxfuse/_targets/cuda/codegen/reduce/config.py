"""The configs of the reduction template, and the choice among them.

A row that fits is *persistent*: read once and kept in registers between passes. A longer one is *looped*:
read from memory in each pass. If such rows are too few to fill the GPU they are *split*: each pass is a
launch in which several blocks share a row, and the last to finish combines their partials.
"""

from dataclasses import dataclass

from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, maximum, minimum
from onnxfuse._plan_ir.launches import Text
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.template import next_power_of_two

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

    def words(self, splits: HostExpr) -> Text:
        looping: Text = ("split over ", splits, " blocks") if self.split else ("looped",)
        return f"{self.threads_per_row} threads per row, ", *(("persistent",) if self.items else looping)


@dataclass(frozen=True)
class ReduceProblem:
    rows: HostExpr
    columns: HostExpr
    across_rows: bool
    width: int
    persistent_registers: int  # per element


def choose(problem: ReduceProblem, arch: GpuArch, sizes: SizeGuards) -> tuple[ReduceConfig, HostExpr]:
    """The config, and the number of blocks that share a row."""
    across_rows, width = problem.across_rows, problem.width
    length = problem.columns // width
    # A symbolic length is rounded up, so that one config serves many.
    vectors = (
        length if isinstance(length, int) else sizes.power_of_two_bound(maximum(problem.columns // width, 32))
    )
    max_elements = min(
        _MAX_PERSISTENT_ELEMENTS, _MAX_PERSISTENT_REGISTERS // max(problem.persistent_registers, 1)
    )
    max_items = max(max_elements // width, 1)
    if across_rows:
        rows = min(next_power_of_two(problem.rows), 32) if isinstance(problem.rows, int) else 32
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
    splits = minimum(wanted, problem.columns // (threads_per_row * width * 4))
    split = sizes.at_least(splits, 2)
    config = ReduceConfig(
        threads_per_row=threads_per_row, rows=rows, across_rows=across_rows, width=width, split=split
    )
    return config, splits if split else 1
