"""The accumulation template: one launch copies the input, and a second applies the updates in their order."""

from typing import Any

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._lowering.kernel_ir.kernels import AccumulationKernel, extent_of
from onnxfuse._plan_ir.host_expr import ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.pointwise import MapTemplate
from onnxfuse._targets.cpu.codegen.template import Template, grain_size, task_range
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop

_COMBINED = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
}


class AccumulationTemplate(Template[AccumulationKernel, None]):
    """Tasks divide only the axes before the writers, so no two update one element."""

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        kernel, copy = self.kernel, MapTemplate(self.kernel.copy, self.layouts, self.arch)
        copy.operands = self.operands
        rows, each = host(extent_of(kernel.before)), host(extent_of(kernel.writers, kernel.after))
        grain = grain_size(rows, each)
        launch = self._write(self.builder()).launch(
            "the updates in order", ceil_div(rows, grain), settings={"grain": grain * each}
        )
        return self.variant(*copy.generate(None).launches, launch)

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        kernel, update = self.kernel, self.kernel.update
        axes, dtype = kernel.before + kernel.writers + kernel.after, update.tensor.dtype
        accesses = self.accesses(kernel.update_scalars, [update])
        emitter = VectorLoop(builder, self.frame, axes, accesses, "point", "first", "end", False).emitter()
        value, offset = emitter.value(update.value), emitter.offset(update.tensor, update.index)
        pointer, element = builder.output(update.tensor), printer.memory_type(dtype)
        if emitter.lanes.step(offset) == 1:
            emitter.add(f"{element}* const slot = {pointer} + ({emitter.index(offset)});")
            emitter.add(f"const v{printer.lane_type(dtype)} held = load_{element}(slot, {emitter.count});")
            combined = printer.vector_op(kernel.combine, dtype, ["held", value])
            emitter.add(f"store_{element}(slot, {combined}, {emitter.count});")
        else:
            combined = _COMBINED[kernel.combine].format("(*slot)", f"{value}[lane]")
            slot = f"{element}* const slot = {pointer}"
            emitter.for_each_lane(lambda: f"{slot} + ({emitter.index(offset, True)}); *slot = {combined};")
        points = task_range(builder, "first", "end", "grain", builder.extent(extent_of(axes)))
        return builder.finish(kernel.kind, [points, *emitter.lines()])
