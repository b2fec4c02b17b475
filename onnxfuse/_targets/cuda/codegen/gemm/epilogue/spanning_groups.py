"""The hooks that reduce groups of a product's results where a group may lie in several tiles."""

from dataclasses import dataclass

from onnxfuse._codegen.launch import LAST_COUNTER, Shared, Sizes
from onnxfuse._codegen.reduce_passes import plan_passes
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._lowering.kernel_ir.gemm import Groups, ProductKernel
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, extent_of
from onnxfuse._symbolic.expression import Dim, evaluate
from onnxfuse._targets.cuda.codegen.builder import Function, Source, hook
from onnxfuse._targets.cuda.codegen.emitter import Block, declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.config import Tiling
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce.state import JointState
from onnxfuse._targets.cuda.codegen.template import ceil_div

# One block waits for memory in each round of finishing. Past this many, another launch is quicker.
_MOST_ROUNDS, _LOADS_IN_FLIGHT = 8, 4


@dataclass(frozen=True)
class Teamwork:
    """The threads that take a group together, within a tile and then over its tiles."""

    leaving: int
    finishing: int
    needs_a_launch: bool


class SpanningGroups:
    def __init__(self, kernel: ProductKernel, groups: Groups) -> None:
        self._kernel, self._groups, (self._part,) = kernel, groups, kernel.parts
        self._frame = Frame(kernel, self._part.columns)
        (only,) = plan_passes(groups.folds, [], one_pass_variance=True)
        self._state = JointState(only.accumulations)
        self.kept = self._common_value()

    def plan(self, tiling: Tiling, sizes: Sizes) -> tuple[Teamwork, int, int]:
        """The teams, the bytes of the partial states, and the blocks of a launch that finishes them."""
        batches, rows, columns, height, width = (evaluate(x, sizes) for x in self._sizes.values())
        across, threads = tiling.columns // self._part.turns, tiling.threads
        count = batches * (rows // height) * (columns // width)
        tiles = ceil_div(height, tiling.rows) * ceil_div(width, across)
        met = ceil_div(tiling.rows, height) * ceil_div(across, width)
        leaving = threads if met == 1 else 1 if width == 1 or met >= threads else 32

        def rounds(team: int) -> int:
            return ceil_div(count, threads // team) * ceil_div(tiles, team * _LOADS_IN_FLIGHT)

        finishing = min((1, 32, threads), key=rounds)
        needs_a_launch = count > 1 and rounds(finishing) > _MOST_ROUNDS
        if needs_a_launch:
            finishing = next((team for team in (1, 32) if tiles <= 2 * team * _LOADS_IN_FLIGHT), threads)
        teamwork, blocks = Teamwork(leaving, finishing, needs_a_launch), ceil_div(count, threads // finishing)
        slots = (ceil_div(rows, tiling.rows) + rows // height) * (
            ceil_div(columns, across) + columns // width
        )
        return teamwork, batches * slots * self._state.nbytes, blocks

    def lines(self, source: Source, tiling: Tiling, teamwork: Teamwork) -> list[str]:
        """For the end of `finish`, when the epilogue has left the `kept` value in the tile."""
        part, block = self._part, Block(source, self._frame.coordinates)
        sums = [f"*Results::at<{part.turns}>(down, across, {turn})" for turn in range(len(part.results))]
        if self.kept is None:
            bind_results(block, part, sums)
        else:
            block.bind(self.kept, f"reinterpreted<{TYPES[self.kept.dtype]}>({sums[0]})")
        self._state.include(block)
        lines = [
            *self._declarations(source, tiling),
            "const Index batch = results.batch;",
            *hook("include", "State& state, Index row, Index column, u32 down, u32 across", block.lines()),
            "__syncthreads();",
            f"groups.leave<{teamwork.leaving}>(",
            f"    batch, results.row, results.column / {part.turns}, states, start, combined, include);",
        ]
        if teamwork.needs_a_launch:
            return lines
        counter = f"{source.shared(Shared.COUNTERS)} + {LAST_COUNTER}"
        return [
            *lines,
            f"if (!arrives_last({counter}, gridDim.x)) return;",
            *self._finish(source, teamwork, "0, 1"),
        ]

    def finishing_function(self, source: Source, tiling: Tiling, teamwork: Teamwork) -> Function:
        body = [*self._declarations(source, tiling), *self._finish(source, teamwork, "blockIdx.x, gridDim.x")]
        return source.finish(
            "split_reduce", ["reduce/reduce", "gemm/epilogue/groups"], f"{tiling.threads}, 1", body
        )

    @property
    def _sizes(self) -> dict[str, Dim]:
        return {
            "batches": extent_of(self._kernel.batch),
            "all_rows": extent_of(self._kernel.rows),
            "own_columns": extent_of(self._part.columns),
            "height": self._groups.height,
            "width": self._groups.width,
        }

    def _declarations(self, source: Source, tiling: Tiling) -> list[str]:
        shape = f"{tiling.rows}, {tiling.columns // self._part.turns}, {tiling.threads}"
        return [
            *declare_sizes(source, self._sizes),
            f"const SpanningGroups<{shape}> groups = {{{', '.join(self._sizes)}}};",
            *self._state.declarations(source),
        ]

    def _finish(self, source: Source, teamwork: Teamwork, blocks: str) -> list[str]:
        block = Block(source, self._frame.coordinates)
        self._state.bind_results(block)
        for store in self._kernel.stores_of(REDUCED):
            block.store(store)
        return [
            *hook("store_group", "Index batch, Index row, Index column, State state", block.lines()),
            f"groups.finish<{teamwork.finishing}>({blocks}, states, start, combined, store_group);",
        ]

    def _common_value(self) -> Scalar | None:
        """The last value that carries all that the folds need of a result, and fits in its place."""
        terms, results = [x.term for x in self._state.accumulations], set(self._part.results)
        fitting = (x for x in walk(terms) if byte_size(x.dtype) == byte_size(self._kernel.sum_dtype))
        common = [x for x in fitting if results.isdisjoint(walk(terms, {x}.__contains__))]
        return common[-1] if common else None
