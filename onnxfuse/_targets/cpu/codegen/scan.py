"""The scan template. Loads and stores are vectorized, and the running value is carried lane by lane."""

from typing import Any

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import ScanKernel, extent_of
from onnxfuse._plan_ir.host_expr import ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.template import Template, grain_size, task_range
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop


class ScanTemplate(Template[ScanKernel, None]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        rows, columns = (host(extent_of(axes)) for axes in self.kernel.loops)
        function, grain = self._write(self.builder()), grain_size(rows, columns)
        return self.variant(
            function.launch("scan of whole rows", ceil_div(rows, grain), settings={"grain": grain})
        )

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        kernel, (reduction,) = self.kernel, self.kernel.reductions
        row, dtype = Variable("row", extent_of(kernel.rows)), reduction.value.dtype
        columns, accesses = (
            builder.extent(extent_of(kernel.columns)),
            self.accesses([reduction.value], kernel.stores),
        )
        simd = VectorLoop(
            builder, self.frame.at(row.expr, kernel.rows), kernel.columns, accesses, "column", "0", columns
        )
        emitter, lanes = simd.emitter(), printer.lane_type(dtype)
        combined = printer.wrapped(f"carry {'+' if reduction.combine == 'add' else '*'} prefix[lane]", dtype)
        emitter.add(f"v{lanes} prefix = {emitter.value(reduction.value)};")
        emitter.for_each_lane(lambda: f"prefix[lane] = carry = {combined};")
        emitter.compute(reduction.result, "prefix")
        for store in kernel.stores:
            emitter.store(store)
        lines = [
            f"{lanes} carry = {printer.number(identity_of(reduction.combine, dtype))};",
            *emitter.lines(),
        ]
        rows = task_range(builder, "first_row", "end_row", "grain", builder.extent(row.extent))
        return builder.finish(
            kernel.kind, [rows, *braced("for (Index row = first_row; row < end_row; ++row)", lines)]
        )
