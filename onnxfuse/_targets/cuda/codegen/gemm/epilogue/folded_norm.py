"""Instantiates folded_norm.cuh, which finishes a folded norm's statistics before the epilogue runs."""

from typing import Any

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.prepack import data_of, static
from onnxfuse._codegen.reduce_passes import plan_passes, reused_values
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._lowering.kernel_ir.gemm import NORM_CHUNK, NORMALIZED, FoldedNorm, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, unflatten_axes, values_of
from onnxfuse._plan_ir.host_expr import ceil_div, round_up
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, returning
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig, NormProblem
from onnxfuse._targets.cuda.codegen.reduce.config import ReduceConfig
from onnxfuse._targets.cuda.codegen.reduce.rows import RowEmitter, row_latency_nanoseconds
from onnxfuse._targets.cuda.codegen.template import Template

_WIDTH = 4  # as in the header
_MAX_PERSISTENT_CHUNKS = 16  # per thread


def start_of_finish(kernel: GemmKernel) -> list[str]:
    return ["apply_norm(output);"] if kernel.norm else []


def bind_row_factors(emitter: ExprEmitter, kernel: GemmKernel) -> None:
    """For an epilogue whose lanes share one `row`."""
    if kernel.norm:
        factors = emitter.before_lanes("load<4>(Norm::state_of(row).factors)")
        for number, factor in enumerate(kernel.norm.factors):
            emitter.bind(factor, f"{factors}[{number}]", varying=False)


class NormEmitter:
    def __init__(self, template: Template[GemmKernel, Any], size_class: SizeClass, norm: FoldedNorm) -> None:
        self._template, self._size_class, self._norm = template, size_class, norm
        self._kernel = kernel = template.kernel
        self._k, self._n, self._chunks = static(list(map(extent_of, (kernel.k, kernel.n, norm.chunks))))
        self._inputs = [
            x for x in walk([norm.normalized]) if isinstance(x, Read) and x.variables & set(kernel.k)
        ]

    @cached_property
    def problem(self) -> NormProblem:
        """If no row needs correcting."""
        kernel, reductions, layouts = self._kernel, self._norm.reductions, self._template.layouts
        stored = [x.tensor for x in kernel.stores_of(NORMALIZED)]
        loaded = [x.tensor for x in self._inputs if stored and data_of(x.tensor) is None]
        return NormProblem(
            latency=row_latency_nanoseconds(plan_passes(reductions, [], one_pass_variance=False)),
            partial_bytes=4 * self._chunks * len(self._template.reads_in(values_of(reductions))),
            result_bytes=self._k * sum(byte_size(layouts[x].dtype) for x in loaded + stored),
        )

    def lines(self, builder: KernelBuilder, config: GemmConfig) -> list[str]:
        """Defines the type `Norm`, and `apply_norm`, which takes an `Output` tile."""
        builder.include("reduce/reduce", "gemm/epilogue/groups", "gemm/epilogue/folded_norm")
        rows, stores = self._row_emitter(config), self._kernel.stores_of(NORMALIZED)
        share = round_up(ceil_div(self._k, ceil_div(self._n, config.tile_n)), _WIDTH) if stores else 0
        storing = self._emitter(builder)
        storing.bind(self._norm.normalized, "values[lane]")
        for store in stores:
            storing.store(store)
        b = OperandTile(self._template, self._size_class, "b", NORM_CHUNK, _WIDTH, k_major=True)
        body = [
            f"using Group = EpilogueGroup<{rows.config.threads_per_row}, {config.threads}>;",
            f"using Inputs = Pack<Pack<float, {_WIDTH}>, {len(self._inputs)}>;",
            "const Index batch = output.batch;",
            *functor("reduce_row", "Index row", self._reduce_row(builder, rows), "RowState"),
            *functor("load_inputs", "Index row, Index k", self._load_inputs(builder)),
            *functor(
                "normalize",
                "Index row, Index k, const Inputs& inputs, const RowState& state",
                self._normalize(builder),
            ),
            *functor("store_y", "Index row, Index k, const Norm::Vector& values", storing.lines()),
            *b.register_lines(builder, to_tf32=False),
            *self._pivot_functors(builder),
            f"if (Norm::reduce_rows<Group, {share}>(output, reduce_row, load_inputs, normalize, store_y))",
            "  Norm::correct_rows(output, N, load_pivot, load_chunk_sums, load_inputs, normalize, load_b);",
        ]
        return [
            f"using Norm = FoldedNorm<Output, {config.threads}, {self._k}, {NORM_CHUNK}>;",
            *functor("apply_norm", "const Output& output", body),
        ]

    def _reduce_row(self, builder: KernelBuilder, rows: RowEmitter) -> list[str]:
        norm, chunk = self._norm, Variable("chunk", self._chunks)
        lines = [
            "constexpr bool is_active = true;",
            f"constexpr Index chunks = {self._chunks};",
            *rows.register_declarations(),
        ]
        for number in range(len(rows.passes)):
            emitter = ExprEmitter(builder, self._coordinates(chunk, norm.chunks), chunk, rows.config.width)
            rows.elements(emitter, number)
            lines += rows.one_pass(number, emitter.lines())
        emitter = ExprEmitter(builder, self._coordinates(chunk, norm.chunks))
        rows.bind_reductions(emitter)
        scale, shift, is_in_range = map(emitter.value, (norm.scale, norm.shift, norm.is_in_range))
        has_pivots = emitter.value(norm.pivots.is_any) if norm.pivots else "false"
        statistics = ", ".join(map(emitter.value, norm.statistics))
        state = f"{{{scale}, {shift}, 1}}, {has_pivots}, {{{statistics}}}, {is_in_range}"
        return [*lines, *emitter.lines(), f"return {{{state}}};"]

    def _pivot_functors(self, builder: KernelBuilder) -> list[str]:
        """Without pivots they are never called."""
        chunk, column = Variable("chunk", self._chunks), Variable("column", round_up(self._n, _WIDTH))
        coordinates = self._coordinates(chunk, self._norm.chunks) | unflatten_axes(
            column.expr, self._kernel.n
        )
        pivot, sums = ["return 0;"], ["return {};"]
        if pivots := self._norm.pivots:
            pivot = returning(ExprEmitter(builder, coordinates), pivots.value)
            emitter = ExprEmitter(builder, coordinates)
            address = emitter.address(pivots.chunk_sums)
            sums = [*emitter.lines(), f"return load<{_WIDTH}>({address});"]
        return [
            *functor("load_pivot", "Index row, Index chunk", pivot, "float"),
            *functor("load_chunk_sums", "Index chunk, Index column", sums, "Norm::Vector"),
        ]

    def _row_emitter(self, config: GemmConfig) -> RowEmitter:
        """The widest loads that leave every thread of a group some work."""
        norm, threads = self._norm, min(config.threads // config.tile_m, 32)
        width = next(
            x for x in (4, 2, 1) if x == 1 or (self._chunks % x == 0 and self._chunks >= x * threads)
        )
        items = ceil_div(self._chunks, width * threads)
        is_persistent = items * width <= _MAX_PERSISTENT_CHUNKS
        passes = plan_passes(norm.reductions, [], one_pass_variance=not is_persistent)
        supplied = set(self._kernel.supplied)
        return RowEmitter(
            config=ReduceConfig(
                threads_per_row=threads,
                rows=config.threads // threads,
                across_rows=False,
                width=width,
                items=items if is_persistent else 0,
            ),
            reductions=norm.reductions,
            passes=passes,
            persistent=reused_values(passes, supplied, lambda x: not x.variables.isdisjoint(norm.chunks)),
            length=self._chunks,
            variable="chunk",
        )

    def _load_inputs(self, builder: KernelBuilder) -> list[str]:
        emitter = self._emitter(builder)
        for number, read in enumerate(self._inputs):
            emitter.for_each_lane(f"inputs[{number}][lane] = {emitter.value(read)};")
        return ["Inputs inputs;", *emitter.lines(), "return inputs;"]

    def _normalize(self, builder: KernelBuilder) -> list[str]:
        emitter = self._emitter(builder)
        for number, read in enumerate(self._inputs):
            emitter.bind(read, f"inputs[{number}][lane]")
        for number, result in enumerate(self._norm.statistics):
            emitter.bind(result, f"state.statistics[{number}]", varying=False)
        emitter.for_each_lane(f"values[lane] = {emitter.value(self._norm.normalized)};")
        return ["Norm::Vector values;", *emitter.lines(), "return values;"]

    def _emitter(self, builder: KernelBuilder) -> ExprEmitter:
        k = Variable("k", self._k)
        return ExprEmitter(builder, self._coordinates(k, self._kernel.k), k, _WIDTH)

    def _coordinates(self, variable: Variable, axes: Axes) -> Coordinates:
        return Frame(self._kernel, self._kernel.n).coordinates | unflatten_axes(variable.expr, axes)
