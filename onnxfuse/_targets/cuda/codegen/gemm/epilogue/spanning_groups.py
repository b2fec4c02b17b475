"""The hooks that reduce groups of a product's results where a group may lie in several tiles."""

from dataclasses import dataclass

from onnxfuse._codegen.launch import LAST_COUNTER, GlobalScratch, Sizes
from onnxfuse._codegen.reduce_passes import plan_passes
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, Groups
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, extent_of
from onnxfuse._symbolic.expression import Dim, evaluate
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.config import GemmConfig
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
    def __init__(self, kernel: GemmKernel, groups: Groups) -> None:
        self._kernel, self._groups, (self._part,) = kernel, groups, kernel.parts
        self._frame = Frame(kernel, self._part.n)
        (only,) = plan_passes(groups.reductions, [], one_pass_variance=True)
        self._state = JointState(only.accumulations)
        self.kept = self._common_value()

    def plan(self, tiling: GemmConfig, sizes: Sizes) -> tuple[Teamwork, int, int]:
        """The teams, the bytes of the partial states, and the blocks of a launch that finishes them."""
        batches, rows, columns, height, width = (evaluate(x, sizes) for x in self._sizes.values())
        across, threads = tiling.tile_n // self._part.interleave, tiling.threads
        count = batches * (rows // height) * (columns // width)
        tiles = ceil_div(height, tiling.tile_m) * ceil_div(width, across)
        met = ceil_div(tiling.tile_m, height) * ceil_div(across, width)
        leaving = threads if met == 1 else 1 if width == 1 or met >= threads else 32

        def rounds(team: int) -> int:
            return ceil_div(count, threads // team) * ceil_div(tiles, team * _LOADS_IN_FLIGHT)

        finishing = min((1, 32, threads), key=rounds)
        needs_a_launch = count > 1 and rounds(finishing) > _MOST_ROUNDS
        if needs_a_launch:
            finishing = next((team for team in (1, 32) if tiles <= 2 * team * _LOADS_IN_FLIGHT), threads)
        teamwork, blocks = Teamwork(leaving, finishing, needs_a_launch), ceil_div(count, threads // finishing)
        slots = (ceil_div(rows, tiling.tile_m) + rows // height) * (
            ceil_div(columns, across) + columns // width
        )
        return teamwork, batches * slots * self._state.nbytes, blocks

    def lines(self, builder: KernelBuilder, tiling: GemmConfig, teamwork: Teamwork) -> list[str]:
        """For the end of `finish`, when the epilogue has left the `kept` value in the tile."""
        part, emitter = self._part, ExprEmitter(builder, self._frame.coordinates)
        sums = [f"*Results::at<{part.interleave}>(down, across, {turn})" for turn in range(len(part.results))]
        if self.kept is None:
            bind_results(emitter, part, sums)
        else:
            emitter.bind(self.kept, f"reinterpreted<{TYPES[self.kept.dtype]}>({sums[0]})")
        self._state.include(emitter)
        lines = [
            *self._declarations(builder, tiling),
            "const Index batch = results.batch;",
            *hook("include", "State& state, Index row, Index column, u32 down, u32 across", emitter.lines()),
            "__syncthreads();",
            f"groups.leave<{teamwork.leaving}>(",
            f"    batch, results.row, results.column / {part.interleave}, states, start, combined, include);",
        ]
        if teamwork.needs_a_launch:
            return lines
        counter = f"{builder.shared(GlobalScratch.COUNTERS)} + {LAST_COUNTER}"
        return [
            *lines,
            f"if (!arrives_last({counter}, gridDim.x)) return;",
            *self._finish(builder, teamwork, "0, 1"),
        ]

    def finishing_function(self, builder: KernelBuilder, tiling: GemmConfig, teamwork: Teamwork) -> Function:
        body = [
            *self._declarations(builder, tiling),
            *self._finish(builder, teamwork, "blockIdx.x, gridDim.x"),
        ]
        return builder.finish(
            "split_reduce", ["reduce/reduce", "gemm/epilogue/groups"], f"{tiling.threads}, 1", body
        )

    @property
    def _sizes(self) -> dict[str, Dim]:
        return {
            "batches": extent_of(self._kernel.batch),
            "all_rows": extent_of(self._kernel.m),
            "own_columns": extent_of(self._part.n),
            "height": self._groups.height,
            "width": self._groups.width,
        }

    def _declarations(self, builder: KernelBuilder, tiling: GemmConfig) -> list[str]:
        shape = f"{tiling.tile_m}, {tiling.tile_n // self._part.interleave}, {tiling.threads}"
        return [
            *declare_sizes(builder, self._sizes),
            f"const SpanningGroups<{shape}> groups = {{{', '.join(self._sizes)}}};",
            *self._state.declarations(builder),
        ]

    def _finish(self, builder: KernelBuilder, teamwork: Teamwork, blocks: str) -> list[str]:
        emitter = ExprEmitter(builder, self._frame.coordinates)
        self._state.bind_results(emitter)
        for store in self._kernel.stores_of(REDUCED):
            emitter.store(store)
        return [
            *hook("store_group", "Index batch, Index row, Index column, State state", emitter.lines()),
            f"groups.finish<{teamwork.finishing}>({blocks}, states, start, combined, store_group);",
        ]

    def _common_value(self) -> Scalar | None:
        """The last value that carries all that the folds need of a result, and fits in its place."""
        terms, results = [x.term for x in self._state.accumulations], set(self._part.results)
        fitting = (x for x in walk(terms) if byte_size(x.dtype) == byte_size(self._kernel.acc_dtype))
        common = [x for x in fitting if results.isdisjoint(walk(terms, {x}.__contains__))]
        return common[-1] if common else None
