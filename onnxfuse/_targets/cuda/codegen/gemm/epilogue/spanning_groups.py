"""The epilogue that reduces groups of a GEMM's output, where a group may span several tiles."""

from dataclasses import dataclass

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.reduce_passes import plan_passes
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, Groups
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, extent_of
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host
from onnxfuse._plan_ir.launches import (
    LAST_COUNTER,
    GlobalScratch,
)
from onnxfuse._symbolic.expression import Dim
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.epilogue.folded_norm import bind_row_factors
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce.state import JointState

# Each round of the last block's final reduction waits for memory. Past this many, a launch is faster.
_MAX_ROUNDS, _LOADS_IN_FLIGHT = 8, 4


@dataclass(frozen=True)
class GroupThreads:
    """The threads per group: for its partial within a tile, and for the final reduction over tiles."""

    per_tile: int
    final: int
    needs_launch: bool


class SpanningGroups:
    def __init__(self, kernel: GemmKernel, groups: Groups) -> None:
        self._kernel, self._groups, (self._part,) = kernel, groups, kernel.parts
        self._frame = Frame(kernel, self._part.n)
        (only,) = plan_passes(groups.reductions, [], one_pass_variance=True)
        self._state = JointState(only.accumulations)
        self.kept = self._common_value()

    def group_threads(self, config: GemmConfig, sizes: SizeGuards) -> GroupThreads:
        """Any choice is right at any size."""
        count, height, width = map(sizes.upper_bound, (self._count, self._groups.height, self._groups.width))
        part_tile_n, threads = config.tile_n // self._part.interleave, config.threads
        tiles = ceil_div(height, config.tile_m) * ceil_div(width, part_tile_n)
        overlapped = ceil_div(config.tile_m, height) * ceil_div(part_tile_n, width)
        # A group of several warps synchronizes the block, which a producer warpgroup would not join.
        largest = 32 if config.is_persistent else threads
        per_tile = largest if overlapped == 1 else 1 if width == 1 or overlapped >= threads else 32

        def rounds(size: int) -> int:
            return ceil_div(count, threads // size) * ceil_div(tiles, size * _LOADS_IN_FLIGHT)

        final = min((1, 32, largest), key=rounds)
        needs_launch = count > 1 and rounds(final) > _MAX_ROUNDS
        if needs_launch:
            final = next((size for size in (1, 32) if tiles <= 2 * size * _LOADS_IN_FLIGHT), largest)
        return GroupThreads(per_tile=per_tile, final=final, needs_launch=needs_launch)

    def state_bytes(self, config: GemmConfig) -> HostExpr:
        """Of the partial states of all tiles."""
        batches, m, n, height, width = map(host, self._sizes.values())
        part_tile_n = config.tile_n // self._part.interleave
        slots = (ceil_div(m, config.tile_m) + m // height) * (ceil_div(n, part_tile_n) + n // width)
        return batches * slots * self._state.nbytes

    def final_blocks(self, config: GemmConfig, group_threads: GroupThreads) -> HostExpr:
        return ceil_div(host(self._count), config.threads // group_threads.final)

    @property
    def _count(self) -> Dim:
        batches, m, n, height, width = self._sizes.values()
        return batches * (m // height) * (n // width)

    def lines(self, builder: KernelBuilder, config: GemmConfig, group_threads: GroupThreads) -> list[str]:
        """The end of `finish`, after the elementwise epilogue has written `kept` back to the tile."""
        part, emitter = self._part, ExprEmitter(builder, self._frame.coordinates)
        acc = [
            f"*Output::at<{part.interleave}>(tile_row, tile_column, {gemm})"
            for gemm in range(len(part.results))
        ]
        if self.kept is None:
            bind_results(emitter, part, acc)
            bind_row_factors(emitter, self._kernel)
        else:
            emitter.bind(self.kept, f"bit_cast<{TYPES[self.kept.dtype]}>({acc[0]})")
        self._state.accumulate(emitter)
        lines = [
            *self._declarations(builder, config),
            "const Index batch = output.batch;",
            *functor(
                "accumulate",
                "State& state, Index row, Index column, u32 tile_row, u32 tile_column",
                emitter.lines(),
            ),
            "Output::Owners::sync();",
            f"groups.write_partials<{group_threads.per_tile}>(",
            f"    batch, output.row, output.column / {part.interleave},",
            "    states, identity, combine_op, accumulate);",
        ]
        if group_threads.needs_launch:
            return lines
        counter = f"{builder.global_scratch(GlobalScratch.COUNTERS)} + {LAST_COUNTER}"
        tiles = f"batches * ceil_quotient(M, {config.tile_m}) * ceil_quotient(N, {config.tile_n})"
        return [
            *lines,
            f"if (!Output::Owners::is_last({counter}, {tiles})) return;",
            *self._finish(builder, group_threads, "0, 1"),
        ]

    def final_function(
        self, builder: KernelBuilder, config: GemmConfig, group_threads: GroupThreads
    ) -> KernelFunction:
        body = [
            *self._declarations(builder, config),
            *self._finish(builder, group_threads, "blockIdx.x, gridDim.x"),
        ]
        return builder.finish("split_reduce", f"{config.threads}, 1", body)

    @property
    def _sizes(self) -> dict[str, Dim]:
        return {
            "batches": extent_of(self._kernel.batch),
            "total_m": extent_of(self._kernel.m),
            "part_n": extent_of(self._part.n),
            "height": self._groups.height,
            "width": self._groups.width,
        }

    def _declarations(self, builder: KernelBuilder, config: GemmConfig) -> list[str]:
        shape = f"{config.tile_m}, {config.tile_n // self._part.interleave}, {config.threads}"
        builder.include("reduce/reduce", "gemm/epilogue/groups")
        return [
            *declare_sizes(builder, self._sizes),
            f"const SpanningGroups<{shape}> groups = {{{', '.join(self._sizes)}}};",
            *self._state.declarations(builder),
        ]

    def _finish(self, builder: KernelBuilder, group_threads: GroupThreads, blocks: str) -> list[str]:
        emitter = ExprEmitter(builder, self._frame.coordinates)
        self._state.bind_results(emitter)
        for store in self._kernel.stores_of(REDUCED):
            emitter.store(store)
        return [
            *functor("store_group", "Index batch, Index row, Index column, State state", emitter.lines()),
            f"groups.reduce_and_store<{group_threads.final}>(",
            f"    {blocks}, states, identity, combine_op, store_group);",
        ]

    def _common_value(self) -> Scalar | None:
        """The last value that fits an accumulator and through which alone the reductions use the result."""
        values, results = [x.value for x in self._state.accumulations], set(self._part.results)
        fitting = (x for x in walk(values) if byte_size(x.dtype) == byte_size(self._kernel.acc_dtype))
        common = [x for x in fitting if results.isdisjoint(walk(values, {x}.__contains__))]
        return common[-1] if common else None
