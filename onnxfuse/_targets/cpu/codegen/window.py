"""Pooling and depthwise convolution on channels-last tensors, several neighbouring pixels at a time.

Their accumulators hide each other's latency, and they share the pixels and the weights that they load.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from onnx_ir import DataType

from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Apply, Conditions, Predicate, Read, Scalar
from onnxfuse._ir.tensor import Tensor, identity_of
from onnxfuse._lowering.kernel_ir.kernels import MapKernel, ReduceOp, extent_of
from onnxfuse._plan_ir.host_expr import ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable, substitute, variables_of
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, nested
from onnxfuse._targets.cpu.codegen.sliding import Slide, slide_of
from onnxfuse._targets.cpu.codegen.template import Template, grain_size, task_range
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop

_MAX_PIXELS = 16  # that one block loads from a line
_MIN_BLOCK = 3


def factors_of(reduction: ReduceOp) -> tuple[Scalar, ...]:
    """Two for a multiply-add, and else the one value."""
    match reduction.combine, reduction.value:
        case "add", Apply(DataType.FLOAT, "mul", factors):
            return factors
    return (reduction.value,)


def accumulation(reduction: ReduceOp, acc: str, factors: Iterable[str]) -> str:
    match list(factors):
        case [a, b]:
            return f"{acc} = multiply_add({a}, {b}, {acc});"
        case values:
            return f"{acc} = {printer.vector_op(reduction.combine, reduction.value.dtype, [acc, *values])};"


class SlidingWindowTemplate(Template[MapKernel, None]):
    def __init__(
        self, kernel: MapKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch, slide: Slide
    ) -> None:
        super().__init__(kernel, layouts, arch)
        self._slide = slide
        accumulators = 6 if arch.name == "AVX2" else 8  # it has half the registers
        self._block = min(accumulators, (_MAX_PIXELS - slide.span) // slide.stride + 1)

    @classmethod
    def of(
        cls, kernel: MapKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch
    ) -> "SlidingWindowTemplate | None":
        if kernel.reduction is None or len(kernel.axes) < 2:
            return None
        (pixel, *weights), position = factors_of(kernel.reduction), kernel.axes[-2]
        slide = slide_of(pixel, position, kernel.taps[-1:])
        if slide is None or any(position in x.variables for x in weights):
            return None
        self = cls(kernel, layouts, arch, slide)
        return self if self._block >= _MIN_BLOCK else None

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        kernel, builder = self.kernel, self.builder()
        blocks_per_line = ceil_div(host(self._slide.position.extent), self._block)
        blocks = host(extent_of(kernel.axes[:-2])) * blocks_per_line
        grain = grain_size(blocks, host(extent_of(kernel.axes[-1:], kernel.taps)) * self._block)
        launch = builder.finish(kernel.kind, self._body(builder)).launch(
            f"{self._block} pixels x vectors of {self.arch.lanes}",
            ceil_div(blocks, grain),
            settings={"grain": grain, "blocks": blocks, "blocks_per_line": blocks_per_line},
        )
        return self.variant(launch)

    def _body(self, builder: KernelBuilder) -> list[str]:
        kernel, slide, block, reduction = self.kernel, self._slide, self._block, self.kernel.reduction
        assert reduction
        line, channels = Variable("line", extent_of(kernel.axes[:-2])), kernel.axes[-1:]
        frame, count = self.frame.at(line.expr, kernel.axes[:-2]), builder.extent(extent_of(channels))
        simd = VectorLoop(builder, frame, channels, [], "channel", "0", count)

        position = Variable("position", slide.position.extent)
        loop = Loop(position, "for (Index position = start; position < start + width; ++position)")
        epilogue = ExprEmitter(builder, simd.frame.at(position.expr, (slide.position,)), simd.vector, [loop])
        epilogue.compute(reduction.result, "results[position - start]")
        for store in kernel.stores:
            epilogue.store(store)

        vector, dtype = f"v{printer.lane_type(reduction.value.dtype)}", reduction.value.dtype
        vectors = [
            f"#define EACH_POSITION UNROLLED for (int i = 0; i < {block}; ++i)",
            f"{vector} acc[{block}], results[{block}];",
            f"EACH_POSITION acc[i] = {printer.literal(identity_of(reduction.combine, dtype))};",
            *self._taps(builder, simd, reduction),
            "EACH_POSITION results[i] = acc[i];",
            *epilogue.lines(),
        ]
        per_line, length = builder.setting("blocks_per_line"), builder.extent(position.extent)
        blocks = [
            f"const Index line = quotient(block, {per_line}), start = (block - line * {per_line}) * {block};",
            f"const Index width = index_min({length} - start, {block});",
            *nested(simd.loops, vectors),
        ]
        return [
            task_range(builder, "first", "end", "grain", builder.setting("blocks")),
            *braced("for (Index block = first; block < end; ++block)", blocks),
        ]

    def _taps(self, builder: KernelBuilder, simd: VectorLoop, reduction: ReduceOp) -> list[str]:
        slide, frame, loops, (value, *weights) = self._slide, simd.frame, [], factors_of(reduction)
        for number, axis in enumerate(self.kernel.taps[:-1]):
            tap = Variable(f"tap{number}", axis.extent)
            frame = frame.at(tap.expr, (axis,))
            loops.append(Loop(tap, f"for (Index {tap.name} = 0; {tap.name} < {tap.extent}; ++{tap.name})"))

        tap = Variable("tap", slide.taps)
        loop = Loop(tap, f"UNROLLED for (int tap = 0; tap < {slide.taps}; ++tap)")
        updates = ExprEmitter(builder, frame.at(tap.expr, (slide.tap,)), simd.vector, [loop])
        own = f"pixels[i * {slide.stride} + tap * {slide.dilation} + {slide.first_offset}]"
        updates.add(f"EACH_POSITION {accumulation(reduction, 'acc[i]', [own, *map(updates.value, weights)])}")
        return nested(loops, [*self._pixels(builder, frame, simd, value), *updates.lines()])

    def _pixels(self, builder: KernelBuilder, frame: Frame, simd: VectorLoop, value: Scalar) -> list[str]:
        """Loads a block's `pixels` from one line. Away from the edges, one check of padding serves all."""
        slide, count = self._slide, self._slide.pixels(self._block)
        pixel, each = (
            Variable("pixel", slide.pixels(slide.position.extent)),
            f"for (int i = 0; i < {count}; ++i)",
        )

        def loads(opening: str, step: str) -> ExprEmitter:
            loop = Loop(pixel, opening, [f"const Index pixel = start * {slide.stride} + {step};"])
            return ExprEmitter(builder, slide.at(frame, pixel.expr), simd.vector, [loop])

        # A line's last block repeats its last pixel, for positions whose results are dropped.
        edge = loads(each, f"index_min(i, (width - 1) * {slide.stride} + {slide.span - 1})")
        inner = loads(f"UNROLLED {each}", "i")
        # An affine condition that holds at both ends holds between them.
        inner.assumed = {
            x
            for x in map(inner.placed, _padding_of(value))
            if inner.lanes.is_uniform(x)
            and pixel not in variables_of(substitute(x, {pixel: pixel.expr + 1}) - x)
        }
        edge.add(f"edge[i] = {edge.value(value)};")
        inner.add(f"pixels[i] = {inner.value(value)};")
        start, check = (
            Variable("start", slide.position.extent).expr * slide.stride,
            ExprEmitter(builder, Frame()),
        )
        placed = filter(inner.assumed.__contains__, map(inner.placed, _padding_of(value)))
        ends = [substitute(x, {pixel: start + end}) for x in placed for end in (0, count - 1)]
        is_inside, vector = check.condition(ends), f"v{printer.lane_type(value.dtype)}"
        at_an_edge = [f"{vector} edge[{count}];", *edge.lines(), f"UNROLLED {each} pixels[i] = edge[i];"]
        return [
            f"{vector} pixels[{count}];",
            *check.lines(),
            *braced(f"if (width == {self._block} && {is_inside})", inner.lines()),
            *braced("else", at_an_edge),
        ]


def _padding_of(value: Scalar) -> Conditions:
    """The conditions outside which `value` is padding."""
    match value:
        case (
            Read(guard=conditions) | Apply(function="select", operands=(Predicate(conditions=conditions), *_))
        ):
            return conditions
    return ()
