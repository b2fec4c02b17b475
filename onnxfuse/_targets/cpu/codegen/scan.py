"""The scan template. A row's terms and results are vectors, and its running total goes lane by lane."""

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import ScanKernel, extent_of
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder
from onnxfuse._targets.cpu.codegen.sweep import Sweep
from onnxfuse._targets.cpu.codegen.template import Template, ceil_div, share_of, task_range


class ScanTemplate(Template[ScanKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        rows, columns = (evaluate(extent_of(axes), sizes) for axes in self.kernel.loops)
        share = share_of(rows, columns)
        return [
            self.function(None, self._write).call(
                sizes, "scan of whole rows", ceil_div(rows, share), share=share
            )
        ]

    def _write(self, builder: KernelBuilder) -> Function:
        kernel, (fold,) = self.kernel, self.kernel.reductions
        row, dtype = Variable("row", extent_of(kernel.rows)), fold.value.dtype
        columns, accesses = (
            builder.extent(extent_of(kernel.columns)),
            self.accesses([fold.value], kernel.stores),
        )
        sweep = Sweep(
            builder, self.frame.at(row.expr, kernel.rows), kernel.columns, accesses, "column", "0", columns
        )
        emitter, lanes = sweep.emitter(), printer.lane_type(dtype)
        combined = printer.wrapped(f"total {'+' if fold.combine == 'add' else '*'} totals[lane]", dtype)
        emitter.add(f"v{lanes} totals = {emitter.value(fold.value)};")
        emitter.for_each_lane(lambda: f"totals[lane] = total = {combined};")
        emitter.compute(fold.result, "totals")
        for store in kernel.stores:
            emitter.store(store)
        lines = [f"{lanes} total = {printer.number(identity_of(fold.combine, dtype))};", *emitter.lines()]
        rows = task_range(builder, "top", "bottom", "share", builder.extent(row.extent))
        return builder.finish(
            kernel.kind, [rows, *braced("for (Index row = top; row < bottom; ++row)", lines)]
        )
