"""The pointwise and window templates: a thread computes one vector of neighbouring results."""

from collections.abc import Sequence

from onnxfuse._codegen.cuda.block import Block, Coordinates, declare_sizes, spread
from onnxfuse._codegen.cuda.source import Function, SizeClass, Source, braced
from onnxfuse._codegen.cuda.spelling import TYPES, application, literal
from onnxfuse._codegen.cuda.template import Template, ceil_div
from onnxfuse._codegen.launch import KernelCall, Sizes
from onnxfuse._lowering.kernels import Fold, MapKernel, extent_of
from onnxfuse._ops.scalar import Apply, Read
from onnxfuse._ops.tensor import identity_of
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._symbolic.indexing import unflatten

_THREADS = 128
_MOST_UNROLLED_TAPS = 27


class MapTemplate(Template[MapKernel]):
    def calls(self, sizes: Sizes) -> list[KernelCall]:
        size_class = self.size_class(sizes)
        width = self.cached(size_class, lambda: self._width(size_class))
        function = self.function(size_class, width, lambda source: self._write(source, size_class, width))
        grid = (ceil_div(evaluate(extent_of(self.kernel.axes), sizes), _THREADS * width), 1, 1)
        schedule = f"{width} per thread"
        return [
            KernelCall(
                function.code, schedule, grid, _THREADS, 0, function.arguments(sizes, {}), self.kernel.kind
            )
        ]

    def _width(self, size_class: SizeClass) -> int:
        kernel = self.kernel
        points = extent_of(kernel.axes)
        width = self.widest([*kernel.outputs, *(x for x in kernel.inputs if x.size == points)])
        if kernel.fold and kernel.axes:
            # Lanes that straddle two windows could share no load.
            return self.dividing_width(size_class, kernel.axes[-1].extent, min(width, 8))
        return width if kernel.axes else 1

    def _write(self, source: Source, size_class: SizeClass, width: int) -> Function:
        points = extent_of(self.kernel.axes)
        body = [
            *declare_sizes(source, {"points": points}),
            f"Index point = (Index(blockIdx.x) * {_THREADS} + threadIdx.x) * {width};",
        ]
        body += braced(f"if (point + {width} <= points)", self._vector(source, width))
        if self.dividing_width(size_class, points, width) < width:
            tail = ["#pragma unroll 1", *braced("for (; point < points; ++point)", self._vector(source, 1))]
            body[-1:] = braced("} else", tail)
        return source.finish(self.kernel.kind, [], str(_THREADS), body)

    def _vector(self, source: Source, width: int) -> list[str]:
        kernel = self.kernel
        point = Variable("point", extent_of(kernel.axes))
        coordinates = self._coordinates(source, point, width)
        window = self._window(source, kernel.fold, coordinates, point, width) if kernel.fold else []
        block = Block(source, coordinates, point, width)
        if kernel.fold:
            block.bind(kernel.fold.result, f"window[{block.lane}]")
        for store in kernel.stores:
            block.store(store)
        return window + block.lines()

    def _coordinates(self, source: Source, point: Variable, width: int) -> Coordinates:
        """Row by row or, if a full-size input runs along another axis, in patches that suit both."""
        axes = self.kernel.axes

        def runs_along(read: Read, axis: Variable) -> bool:
            block = Block(source, {}, axis, 2)
            return block.lanes.step(block.offset(read.tensor, read.index)) == 1

        def part_of(axis: Variable, choices: Sequence[int]) -> int:
            return next((n for n in choices if Block(source, {}, axis, n).lanes.is_multiple(axis.extent)), 0)

        full = [x for x in self.kernel.reads if x.variables >= set(axes) and not self.kernel.fold]
        for other in (axis for axis in axes[:-1] if any(runs_along(x, axis) for x in full)):
            tall, wide = part_of(other, (8, 4)), part_of(axes[-1], (4 * width, 2 * width))
            if tall and wide and isinstance(extent_of([other, axes[-1]]), int):
                rest = [axis for axis in axes[:-1] if axis != other]
                patches = [axes[-1].extent // wide, other.extent // tall]
                *outer, across, down, line, place = unflatten(
                    point.expr, [*(x.extent for x in rest), *patches, tall, wide]
                )
                return {
                    **dict(zip(rest, outer, strict=True)),
                    other: down * tall + line,
                    axes[-1]: across * wide + place,
                }
        return spread(point.expr, axes)

    def _window(
        self, source: Source, fold: Fold, coordinates: Coordinates, point: Variable, width: int
    ) -> list[str]:
        taps = extent_of(self.kernel.taps)
        assert isinstance(taps, int)
        block = Block(
            source, coordinates | spread(Variable("tap", taps).expr, self.kernel.taps), point, width
        )
        total, value = f"window[{block.lane}]", fold.value
        if fold.combine == "add" and isinstance(value, Apply) and value.function == "mul":
            combined = f"multiply_add({', '.join(map(block.value, value.operands))}, {total})"
        else:
            combined = application(fold.combine, value.dtype, [total, block.value(value)])
        block.for_each_lane(f"{total} = {combined};")
        start = ", ".join([literal(identity_of(fold.combine, value.dtype))] * width)
        return [
            f"{TYPES[value.dtype]} window[] = {{{start}}};",
            f"#pragma unroll {taps if taps <= _MOST_UNROLLED_TAPS else 4}",
            *braced(f"for (Index tap = 0; tap < {taps}; ++tap)", block.lines()),
        ]
