"""The scatter index map: one launch clears it, and an atomicMax then finds each element's last writer."""

from typing import Any

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._lowering.kernel_ir.kernels import ScatterIndexKernel, extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Dim, Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.template import Template

_THREADS = 256


class ScatterIndexTemplate(Template[ScatterIndexKernel, SizeClass]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> SizeClass:
        return self.size_class(sizes)

    def generate(self, key: SizeClass) -> Variant:
        return Variant.of(
            self.function(key, words, write).launch(words, ceil_div(host(points), _THREADS), threads=_THREADS)
            for words, write, points in (
                ("clearing the index map", self._clear, self.kernel.outputs[0].size),
                ("the last writer of each element", self._last_writer, extent_of(self.kernel.axes)),
            )
        )

    def _clear(self, builder: KernelBuilder) -> KernelFunction:
        (result,) = self.kernel.outputs
        return self._for_each(builder, result.size, [f"{builder.output(result)}[point] = -1;"])

    def _last_writer(self, builder: KernelBuilder) -> KernelFunction:
        (store,), points = self.kernel.stores, extent_of(self.kernel.axes)
        emitter = ExprEmitter(builder, unflatten_axes(Variable("point", points).expr, self.kernel.axes))
        offset, value = emitter.index(emitter.offset(store.tensor, store.index)), emitter.value(store.value)
        emitter.for_each_lane(f"atomicMax({builder.output(store.tensor)} + ({offset}), {value});")
        return self._for_each(builder, points, emitter.lines())

    def _for_each(self, builder: KernelBuilder, points: Dim, lines: list[str]) -> KernelFunction:
        body = [
            *declare_sizes(builder, {"points": points}),
            f"const Index point = Index(blockIdx.x) * {_THREADS} + threadIdx.x;",
            *braced("if (point < points)", lines),
        ]
        return builder.finish(self.kernel.kind, str(_THREADS), body)
