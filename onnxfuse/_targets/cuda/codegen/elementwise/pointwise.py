"""The pointwise and pooling templates. Each thread computes one vector of adjacent outputs."""

from collections.abc import Sequence
from typing import Any

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Apply
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import BundleKernel, MapKernel, ReduceOp, extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable
from onnxfuse._symbolic.indexing import unflatten
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES, application, literal
from onnxfuse._targets.cuda.codegen.template import Template

_THREADS = 128
_MAX_UNROLLED_TAPS = 27


class MapTemplate(Template[MapKernel, SizeClass]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> SizeClass:
        return self.size_class(sizes)

    def generate(self, key: SizeClass) -> Variant:
        return _variant(self, [self], key)

    def width(self, size_class: SizeClass) -> int:
        kernel = self.kernel
        points = extent_of(kernel.axes)
        width = self.max_vector_width([*kernel.outputs, *(x for x in kernel.inputs if x.size == points)])
        if kernel.reduction and kernel.axes:
            # Lanes that straddle two windows could share no load.
            return self.dividing_width(size_class, kernel.axes[-1].extent, min(width, 8))
        return width if kernel.axes else 1

    def body(self, builder: KernelBuilder, size_class: SizeClass, width: int, block_index: str) -> list[str]:
        points = extent_of(self.kernel.axes)
        body = [
            *declare_sizes(builder, {"points": points}),
            f"Index point = ({block_index} * {_THREADS} + threadIdx.x) * {width};",
        ]
        body += braced(f"if (point + {width} <= points)", self._vector(builder, size_class, width))
        if self.dividing_width(size_class, points, width) < width:
            tail = [
                "#pragma unroll 1",
                *braced("for (; point < points; ++point)", self._vector(builder, size_class, 1)),
            ]
            body[-1:] = braced("} else", tail)
        return body

    def _vector(self, builder: KernelBuilder, size_class: SizeClass, width: int) -> list[str]:
        kernel = self.kernel
        point = Variable("point", extent_of(kernel.axes))
        if kernel.reduction:
            coordinates = unflatten_axes(point.expr, kernel.axes)
            window = self._window(builder, kernel.reduction, coordinates, point, width)
            return window + self.epilogue(
                ExprEmitter(builder, coordinates, point, width), kernel.reduction.result, "window"
            )
        emitter = ExprEmitter(builder, self._coordinates(size_class, point, width), point, width)
        for store in kernel.stores:
            emitter.store(store)
        return emitter.lines()

    def _coordinates(self, size_class: SizeClass, point: Variable, width: int) -> Coordinates:
        """Row-major order, or 2-D patches that coalesce both sides if a full-size input is transposed."""
        axes = self.kernel.axes
        full = [x for x in self.kernel.reads if x.variables.issuperset(axes)]
        for other, read in (
            (axis, x) for axis in axes[:-1] for x in full if self.has_unit_stride(size_class, x, axis)
        ):
            # A warp reads and writes whole 32-byte sectors.
            lines = 16 if byte_size(self.layouts[read.tensor].dtype) < 4 else 8
            patch_rows = self.dividing_width(size_class, other.extent, lines)
            patch_columns = self.dividing_width(size_class, axes[-1].extent, 32 // lines * width)
            if patch_rows >= 4 and patch_columns > width and isinstance(extent_of([other, axes[-1]]), int):
                rest = [axis for axis in axes[:-1] if axis != other]
                shape = [
                    *(x.extent for x in rest),
                    axes[-1].extent // patch_columns,
                    other.extent // patch_rows,
                    patch_rows,
                    patch_columns,
                ]
                *outer, patch_column, patch_row, line, position = unflatten(point.expr, shape)
                patch = [*outer, patch_row * patch_rows + line, patch_column * patch_columns + position]
                return dict(zip([*rest, other, axes[-1]], patch, strict=True))
        return unflatten_axes(point.expr, axes)

    def _window(
        self,
        builder: KernelBuilder,
        reduction: ReduceOp,
        coordinates: Coordinates,
        point: Variable,
        width: int,
    ) -> list[str]:
        taps = extent_of(self.kernel.taps)
        assert isinstance(taps, int)
        emitter = ExprEmitter(
            builder, coordinates | unflatten_axes(Variable("tap", taps).expr, self.kernel.taps), point, width
        )
        total, value = f"window[{emitter.lane}]", reduction.value
        if reduction.combine == "add" and isinstance(value, Apply) and value.function == "mul":
            combined = f"multiply_add({', '.join(map(emitter.value, value.operands))}, {total})"
        else:
            combined = application(reduction.combine, value.dtype, [total, emitter.value(value)])
        emitter.for_each_lane(f"{total} = {combined};")
        start = ", ".join([literal(identity_of(reduction.combine, value.dtype))] * width)
        return [
            f"{TYPES[value.dtype]} window[] = {{{start}}};",
            f"#pragma unroll {taps if taps <= _MAX_UNROLLED_TAPS else 4}",
            *braced(f"for (Index tap = 0; tap < {taps}; ++tap)", emitter.lines()),
        ]


class BundleTemplate(Template[BundleKernel, SizeClass]):
    """Horizontally fused pointwise kernels. Each member takes a range of the blocks."""

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> SizeClass:
        return self.size_class(sizes)

    def generate(self, key: SizeClass) -> Variant:
        return _variant(self, self._members, key)

    @cached_property
    def _members(self) -> list[MapTemplate]:
        return [MapTemplate(x, self.layouts, self.arch) for x in self.kernel.members]


def _variant(template: Template[Any, Any], members: Sequence[MapTemplate], size_class: SizeClass) -> Variant:
    kind, widths = template.kernel.kind, [x.width(size_class) for x in members]
    counts = [extent_of(member.kernel.axes) for member in members]

    def write(builder: KernelBuilder) -> KernelFunction:
        if len(members) == 1:
            body = members[0].body(builder, size_class, widths[0], "Index(blockIdx.x)")
            return builder.finish(kind, str(_THREADS), body)
        body = ["Index block = blockIdx.x;"]
        for member, width, points in zip(members, widths, counts, strict=True):
            blocks = declare_sizes(builder, {"blocks": (points + _THREADS * width - 1) // (_THREADS * width)})
            work = braced(
                "if (block < blocks)", [*member.body(builder, size_class, width, "block"), "return;"]
            )
            body += braced("", [*blocks, *work, "block -= blocks;"])
        return builder.finish(kind, str(_THREADS), body)

    function = template.function(size_class, None, write)
    blocks = sum(ceil_div(host(x), _THREADS * width) for x, width in zip(counts, widths, strict=True))
    each = " or ".join(map(str, sorted(set(widths))))
    words = f"{each} element{'s' * (max(widths) > 1)} per thread"
    words = f"{len(members)} loops in one launch, {words}" if len(members) > 1 else words
    launch = function.launch(words, blocks, threads=_THREADS)
    return Variant.of([launch], arithmetic=template.fastest_math.value)
