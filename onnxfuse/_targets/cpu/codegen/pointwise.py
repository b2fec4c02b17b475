"""Kernels whose points are independent: pointwise work, windows and the inversion of a scatter."""

from functools import cached_property

from onnx_ir import DataType

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Apply
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import (
    BundleKernel,
    MapKernel,
    ReduceOp,
    ScatterIndexKernel,
    extent_of,
)
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Loop
from onnxfuse._targets.cpu.codegen.sweep import Sweep
from onnxfuse._targets.cpu.codegen.template import Template, ceil_div, share_of, task_range


class MapTemplate(Template[MapKernel | BundleKernel]):
    """Each member of a bundle takes a range of the tasks."""

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        tasks, settings = 0, {}
        for number, member in enumerate(self._members):
            points, taps = (evaluate(extent_of(axes), sizes) for axes in (member.axes, member.taps))
            settings[f"share{number}"] = share = share_of(points, taps, self.arch.lanes)
            settings[f"tasks{number}"] = ceil_div(points, share)
            tasks += ceil_div(points, share)
        function = self.function(None, self._write)
        return [function.call(sizes, f"vectors of {self.arch.lanes}", tasks, 0, None, **settings)]

    @cached_property
    def _members(self) -> list[MapKernel]:
        return self.kernel.members if isinstance(self.kernel, BundleKernel) else [self.kernel]

    def _write(self, builder: KernelBuilder) -> Function:
        body = []
        for number, member in enumerate(self._members):
            points = builder.extent(extent_of(member.axes))
            lines = [
                task_range(builder, "first", "end", f"share{number}", points),
                *self._points(builder, member),
            ]
            if member is not self._members[-1]:
                tasks = builder.setting(f"tasks{number}")
                lines = [*braced(f"if (task < {tasks})", [*lines, "return;"]), f"task -= {tasks};"]
            body += lines
        return builder.finish(self.kernel.kind, body)

    def _points(self, builder: KernelBuilder, kernel: MapKernel) -> list[str]:
        fold = kernel.reduction
        accesses = self.accesses([fold.value] if fold else [], kernel.stores)
        sweep = Sweep(builder, self.frame, kernel.axes, accesses, "point", "first", "end")
        emitter = sweep.emitter()
        if fold:
            for line in _window(builder, sweep, kernel, fold):
                emitter.add(line)
            emitter.compute(fold.result, "window")
        for store in kernel.stores:
            emitter.store(store)
        return emitter.lines()


def _window(builder: KernelBuilder, sweep: Sweep, kernel: MapKernel, fold: ReduceOp) -> list[str]:
    frame, loops, value = sweep.frame, [], fold.value
    for number, axis in enumerate(kernel.taps):
        tap = Variable(f"tap{number}", axis.extent)
        frame = frame.at(tap.expr, (axis,))
        loops.append(Loop(tap, f"for (Index {tap.name} = 0; {tap.name} < {tap.extent}; ++{tap.name})"))
    emitter = ExprEmitter(builder, frame, sweep.vector, loops)
    match fold.combine, value:
        case "add", Apply(DataType.FLOAT, "mul", factors):
            emitter.add(f"window = multiply_add({', '.join(map(emitter.value, factors))}, window);")
        case _:
            emitter.add(
                f"window = {printer.on_vectors(fold.combine, value.dtype, ['window', emitter.value(value)])};"
            )
    start = printer.literal(identity_of(fold.combine, value.dtype))
    return [f"v{printer.lane_type(value.dtype)} window = {start};", *emitter.lines()]


class ScatterIndexTemplate(Template[ScatterIndexKernel]):
    """One task, in which the last to write a place has the largest value."""

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        return [self.function(None, self._write).call(sizes, "the last writer of each place", 1)]

    def _write(self, builder: KernelBuilder) -> Function:
        kernel, (store,) = self.kernel, self.kernel.stores
        points, places = (builder.extent(x) for x in (extent_of(kernel.axes), store.tensor.size))
        emitter = Sweep(builder, self.frame, kernel.axes, [], "point", "0", points).emitter()
        emitter.store(store)
        clearing = f"__builtin_memset({builder.output(store.tensor)}, -1, {places} * sizeof(i32));"
        return builder.finish(kernel.kind, [clearing, *emitter.lines()])
