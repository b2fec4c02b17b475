"""Recognises an A operand that TMA can load in im2col mode, and emits its loader.

The mode is specified in the PTX ISA, under "im2col mode", and its limits at cuTensorMapEncodeIm2col.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._ir.scalar import Read
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, unflatten_axes
from onnxfuse._plan_ir.launches import Im2col
from onnxfuse._symbolic.bounds import constant_range
from onnxfuse._symbolic.expression import (
    Dim,
    Variable,
    is_nonnegative,
    lone_atom,
    substitute,
    value_range,
    variables_of,
)
from onnxfuse._symbolic.indexing import unflatten
from onnxfuse._symbolic.lanes import Lanes
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, TmaTensor, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame

_MOST_SPATIAL_AXES, _LARGEST_TRAVERSAL_STRIDE = 3, 8
_CORNER_BITS = 16  # the spatial axes share them, and as many for the offsets
_ANY_COUNT = 2**31  # a tile may start past the last row, and then lies in an image that does not exist


@dataclass(frozen=True, kw_only=True)
class _SpatialAxis:
    """An axis of the image whose index is `lower + output * traversal_stride + offset`."""

    extent: Dim
    stride: Dim
    output: Variable | None  # None if there is only one
    traversal_stride: int
    lower: Dim
    offset: Dim  # of the taps alone, from 0 to `last_offset`
    last_offset: int

    @property
    def outputs(self) -> Dim:
        return self.output.extent if self.output else 1

    @property
    def upper(self) -> Dim:
        """Where the last window starts, counted from the last pixel."""
        return self.lower + (self.outputs - 1) * self.traversal_stride - (self.extent - 1)

    def fits(self, bits: int) -> bool:
        """Whether its corners and offsets fit `bits` at every size."""
        corners = constant_range(self.lower), constant_range(self.upper)
        limit = 1 << (bits - 1)
        # CUTLASS leaves out the largest offset on sm_90.
        return (
            all(x and -limit <= x[0] and x[1] < limit for x in corners) and self.last_offset < 2 * limit - 1
        )


@dataclass(frozen=True, kw_only=True)
class Im2colOperand:
    """A read of a channels-last image. `spatial` goes from the innermost axis out, as a tensor map's do."""

    read: Read
    layout: TensorLayout
    k: Axes
    channels: Dim
    first_channel: Dim  # of the group
    spatial: tuple[_SpatialAxis, ...]
    images: Dim
    image_stride: Dim

    def lines(self, builder: KernelBuilder, frame: Frame, extent: int, rounds_to_tf32: bool) -> list[str]:
        """Defines `loader_a`, for a tile of `extent` rows."""
        builder.include("gemm/im2col")
        axes = self.spatial
        mapped = TmaTensor(
            tensor=self.read.tensor,
            dtype=self.layout.dtype,
            start=self.layout.offset,
            extents=(self.channels, *(x.extent for x in axes), self.images),
            strides=(*(x.stride for x in axes), self.image_stride),
            box=(frame.tile_k, extent),
            rounds_to_tf32=rounds_to_tf32,
            im2col=Im2col(
                lower=tuple(x.lower for x in axes),
                upper=tuple(x.upper for x in axes),
                traversal_strides=tuple(x.traversal_stride for x in axes),
            ),
        )

        def returning(length: int, emitter: ExprEmitter, values: Iterable[Dim]) -> list[str]:
            listed = ", ".join(emitter.index(emitter.placed(x)) for x in values)
            return [*emitter.lines(), f"return Pack<int, {length}>{{{listed}}};"]

        row = Variable("row", _ANY_COUNT).expr
        image, *outputs = unflatten(row, [_ANY_COUNT, *(x.outputs for x in reversed(axes))])
        window = (x.lower + at * x.traversal_stride for x, at in zip(axes, reversed(outputs), strict=True))
        pixel = returning(5, ExprEmitter(builder, frame.coordinates), [self.first_channel, *window, image])
        taps = unflatten_axes(frame.k_tile.expr * frame.tile_k, self.k)
        tap = returning(4, ExprEmitter(builder, taps), [self.k[-1].expr, *(x.offset for x in axes)])
        arguments = f"{builder.tensor_map(mapped)}, pixel_a, tap_a"
        return [
            *functor("pixel_a", "Index batch, Index row", pixel),
            *functor("tap_a", "Index k_tile", tap),
            f"const auto loader_a = im2col_loader<TileA, {len(axes) + 2}>({arguments});",
        ]


def im2col_operand(
    kernel: GemmKernel, read: Read, layout: TensorLayout, lanes: Lanes, tile_k: int
) -> Im2colOperand | None:
    """None unless the tensor map is within the driver's limits at every size. `lanes` are 16 bytes wide."""
    if not kernel.k:
        return None
    channel, taps = kernel.k[-1], kernel.k[:-1]
    axes = [x for x in zip(read.index, read.tensor.shape, layout.strides, strict=True) if x[:2] != (0, 1)]
    if (innermost := next((x for x in axes if channel in variables_of(x[0])), None)) is None:
        return None
    axes.remove(innermost)
    first_channel, channels, channel_stride = innermost[0] - channel.expr, *innermost[1:]
    # A k-tile may not run on into the next tap or group. Past the tensor's last channel it gets zeros.
    has_whole_tiles = channel.extent % tile_k == 0 or (
        not taps and first_channel + channel.extent == channels
    )
    if channel_stride != 1 or not has_whole_tiles or not variables_of(first_channel) <= set(kernel.batch):
        return None
    has_images = bool(axes and kernel.m) and lone_atom(axes[0][0]) == kernel.m[0]
    sliding, outputs = axes[has_images:], kernel.m[has_images:]
    spatial = tuple(filter(None, (_spatial_axis(*x, outputs, taps) for x in reversed(sliding))))
    if not 1 <= len(spatial) == len(sliding) <= _MOST_SPATIAL_AXES:
        return None
    image_stride = axes[0][2] if has_images else spatial[-1].stride * spatial[-1].extent
    strides = [*(x.stride for x in spatial), image_stride]
    spans = [channels, *(x.stride * x.extent for x in spatial)]
    edges = {x for index, extent, _ in sliding for x in (index, extent - 1 - index)}
    if not (
        tuple(x.output for x in reversed(spatial) if x.output) == outputs
        and set(read.guard) <= edges  # TMA pads only at the tensor's own edges
        and all(x.fits(_CORNER_BITS // len(spatial)) for x in spatial)
        # The driver documents only tensor maps in which each stride spans the previous dimension.
        and all(is_nonnegative(stride - span) for stride, span in zip(strides, spans, strict=True))
        and all(map(lanes.is_multiple, [layout.offset, first_channel, *strides]))
    ):
        return None
    return Im2colOperand(
        read=read,
        layout=layout,
        k=kernel.k,
        channels=channels,
        first_channel=first_channel,
        spatial=spatial,
        images=kernel.m[0].extent if has_images else 1,
        image_stride=image_stride,
    )


def _spatial_axis(index: Dim, extent: Dim, stride: Dim, outputs: Axes, taps: Axes) -> _SpatialAxis | None:
    output = next((x for x in outputs if x in variables_of(index)), None)
    in_first_window = substitute(index, {output: 0}) if output else index
    step = substitute(index, {output: 1}) - in_first_window if output else 1
    reach = value_range(in_first_window) if variables_of(in_first_window) <= set(taps) else None
    if not (reach and isinstance(last := reach[1] - reach[0], int) and isinstance(step, int)):
        return None
    is_affine = index == in_first_window + (output.expr * step if output else 0)
    if not is_affine or not 1 <= step <= _LARGEST_TRAVERSAL_STRIDE:
        return None
    return _SpatialAxis(
        extent=extent,
        stride=stride,
        output=output,
        traversal_stride=step,
        lower=reach[0],
        offset=in_first_window - reach[0],
        last_offset=last,
    )
