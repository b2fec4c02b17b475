"""Kernels whose points are independent: elementwise ops, pooling windows and scatter index maps."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Read
from onnxfuse._ir.tensor import Tensor, identity_of
from onnxfuse._lowering.kernel_ir.kernels import (
    Axes,
    BundleKernel,
    MapKernel,
    ReduceOp,
    ScatterIndexKernel,
    extent_of,
)
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Loop
from onnxfuse._targets.cpu.codegen.template import Template, grain_size, task_range
from onnxfuse._targets.cpu.codegen.vector_loop import Access, VectorLoop, stride_along
from onnxfuse._targets.cpu.codegen.window import SlidingWindowTemplate, accumulation, factors_of

_FEW_PLANES = 4  # as an image has


class MapTemplate(Template[MapKernel | BundleKernel, None]):
    """Each member of a bundle takes a range of the tasks."""

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        tasks: HostExpr = 0
        settings = {}
        for number, member in enumerate(self._members):
            points, taps = (host(extent_of(axes)) for axes in (member.axes, member.taps))
            settings[f"grain{number}"] = grain = grain_size(points, taps, self.arch.lanes)
            settings[f"tasks{number}"] = ceil_div(points, grain)
            tasks += ceil_div(points, grain)
        function = self._write(self.builder())
        return self.variant(function.launch(f"vectors of {self.arch.lanes}", tasks, settings=settings))

    @cached_property
    def _members(self) -> list[MapKernel]:
        return self.kernel.members if isinstance(self.kernel, BundleKernel) else [self.kernel]

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        body = []
        for number, member in enumerate(self._members):
            points = builder.extent(extent_of(member.axes))
            lines = [
                task_range(builder, "first", "end", f"grain{number}", points),
                *self._points(builder, member),
            ]
            if member is not self._members[-1]:
                tasks = builder.setting(f"tasks{number}")
                lines = [*braced(f"if (task < {tasks})", [*lines, "return;"]), f"task -= {tasks};"]
            body += lines
        return builder.finish(self.kernel.kind, body)

    def _points(self, builder: KernelBuilder, kernel: MapKernel) -> list[str]:
        reduction = kernel.reduction
        accesses = self.accesses([reduction.value] if reduction else [], kernel.stores)
        axes = self._loop_order(builder, kernel.axes, accesses)
        simd = VectorLoop(builder, self.frame, axes, accesses, "point", "first", "end")
        emitter = simd.emitter()
        if reduction:
            for line in _window(builder, simd, kernel, reduction):
                emitter.add(line)
            emitter.compute(reduction.result, "acc")
        for store in kernel.stores:
            emitter.store(store)
        return emitter.lines()

    def _loop_order(self, builder: KernelBuilder, axes: Axes, accesses: Sequence[Access]) -> Axes:
        """To interleave a few planes, the lanes run along each. Otherwise most of them would be idle."""
        if len(axes) < 2 or not isinstance(axes[-1].extent, int) or axes[-1].extent > _FEW_PLANES:
            return axes
        reads = [x for x in accesses if isinstance(x, Read) and x.variables >= set(axes[-2:])]
        are_planar = all(stride_along(builder, self.frame, x, axes[:-1]) == 1 for x in reads)
        is_longer = not isinstance(axes[-2].extent, int) or axes[-2].extent > _FEW_PLANES
        return (*axes[:-2], axes[-1], axes[-2]) if reads and are_planar and is_longer else axes


def _window(builder: KernelBuilder, simd: VectorLoop, kernel: MapKernel, reduction: ReduceOp) -> list[str]:
    frame, loops, value = simd.frame, [], reduction.value
    for number, axis in enumerate(kernel.taps):
        tap = Variable(f"tap{number}", axis.extent)
        frame = frame.at(tap.expr, (axis,))
        loops.append(Loop(tap, f"for (Index {tap.name} = 0; {tap.name} < {tap.extent}; ++{tap.name})"))
    emitter = ExprEmitter(builder, frame, simd.vector, loops)
    emitter.add(accumulation(reduction, "acc", map(emitter.value, factors_of(reduction))))
    start = printer.literal(identity_of(reduction.combine, value.dtype))
    return [f"v{printer.lane_type(value.dtype)} acc = {start};", *emitter.lines()]


def map_template(
    kernel: MapKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch
) -> Template[Any, None]:
    return SlidingWindowTemplate.of(kernel, layouts, arch) or MapTemplate(kernel, layouts, arch)


class ScatterIndexTemplate(Template[ScatterIndexKernel, None]):
    """A single task in index order, so that the last update of each element wins."""

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        return self.variant(self._write(self.builder()).launch("the last writer of each element", 1))

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        kernel, (store,) = self.kernel, self.kernel.stores
        points, size = (builder.extent(x) for x in (extent_of(kernel.axes), store.tensor.size))
        emitter = VectorLoop(builder, self.frame, kernel.axes, [], "point", "0", points).emitter()
        emitter.store(store)
        clearing = f"__builtin_memset({builder.output(store.tensor)}, -1, {size} * sizeof(i32));"
        return builder.finish(kernel.kind, [clearing, *emitter.lines()])
