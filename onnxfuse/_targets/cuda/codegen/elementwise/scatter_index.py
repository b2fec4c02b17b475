"""The scatter index map: one launch clears it, and an atomicMax then finds each element's last writer."""

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._codegen.text import braced
from onnxfuse._lowering.kernel_ir.kernels import ScatterIndexKernel, extent_of, spread
from onnxfuse._symbolic.expression import Dim, Variable, evaluate
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.template import Template, ceil_div

_THREADS = 256


class ScatterIndexTemplate(Template[ScatterIndexKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        kernel, calls = self.kernel, []
        for words, write, points in (
            ("clearing the index map", self._clear, kernel.outputs[0].size),
            ("the last writer of each element", self._last_writer, extent_of(kernel.axes)),
        ):
            function = self.function(self.size_class(sizes), words, write)
            calls.append(
                function.call(sizes, words, (ceil_div(evaluate(points, sizes), _THREADS), 1, 1), _THREADS)
            )
        return calls

    def _clear(self, builder: KernelBuilder) -> Function:
        (result,) = self.kernel.outputs
        return self._for_each(builder, result.size, [f"{builder.output(result)}[point] = -1;"])

    def _last_writer(self, builder: KernelBuilder) -> Function:
        (store,), points = self.kernel.stores, extent_of(self.kernel.axes)
        emitter = ExprEmitter(builder, spread(Variable("point", points).expr, self.kernel.axes))
        offset, value = emitter.index(emitter.offset(store.tensor, store.index)), emitter.value(store.value)
        emitter.for_each_lane(f"atomicMax({builder.output(store.tensor)} + ({offset}), {value});")
        return self._for_each(builder, points, emitter.lines())

    def _for_each(self, builder: KernelBuilder, points: Dim, lines: list[str]) -> Function:
        body = [
            *declare_sizes(builder, {"points": points}),
            f"const Index point = Index(blockIdx.x) * {_THREADS} + threadIdx.x;",
            *braced("if (point < points)", lines),
        ]
        return builder.finish(self.kernel.kind, str(_THREADS), body)
