"""Emits the loaders of the GEMM's A and B operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, as_plain_load, extent_of
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Dim, Variable
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, TmaTensor, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, dispatch_on_column
from onnxfuse._targets.cuda.codegen.gemm.gather import Gather, gather_for
from onnxfuse._targets.cuda.codegen.gemm.im2col import Im2colOperand, im2col_operand
from onnxfuse._targets.cuda.codegen.mma.operands import (
    Hoisted,
    computed_vector,
    copy_vector,
    is_copied,
    leading_read,
)
from onnxfuse._targets.cuda.codegen.mma.tma import tensor_map_layout
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template, next_power_of_two
from onnxfuse._targets.cuda.weights import PACKED_ROW_BYTES

_NARROWEST_CP_ASYNC = 4  # bytes


@dataclass(frozen=True)
class _Source:
    """An operand, or one of several B operands that lie side by side in a tile."""

    operand: Scalar
    frame: Frame
    mn: Variable  # the frame's row or column
    axes: Axes  # the M or N axes


class OperandTile:
    """The loader of A or B. Its vectors have `width` elements, along K if `k_major` and else along M or N.

    `tile_k` and `max_width` override the defaults of a shared-memory tile. `k_major` forces that direction.
    """

    def __init__(
        self,
        template: Template[GemmKernel, Any],
        size_class: SizeClass,
        side: Literal["a", "b"],
        tile_k: int = 0,
        max_width: int = 0,
        k_major: bool = False,
    ) -> None:
        self._template, self._size_class, self._side = template, size_class, side
        self._kernel = kernel = template.kernel
        self._frame = frame = Frame(kernel, kernel.n, tile_k=tile_k)
        self._dtype = kernel.dtype if side == "a" else kernel.b_dtype
        self._chunk = max_width or VECTOR_BYTES // byte_size(kernel.dtype)
        if side == "a":
            self._sources = [_Source(operand=kernel.a, frame=frame, mn=frame.row, axes=kernel.m)]
        elif kernel.b is not None:
            self._sources = [_Source(operand=kernel.b, frame=frame, mn=frame.column, axes=kernel.n)]
        else:
            frames = [Frame(kernel, part.n, "part_column", tile_k) for part in kernel.parts]
            self._sources = [
                _Source(operand=b, frame=part_frame, mn=part_frame.column, axes=part.n)
                for part, part_frame in zip(kernel.parts, frames, strict=True)
                for b in part.b_operands
            ]
        self.k_major, self.width = self._access(k_major)
        self._gather = self._cheaper_gather() if side == "a" and not k_major else None
        if self._gather:
            self.k_major, self.width = True, self._chunk

    @property
    def copies(self) -> int:
        """The copy instructions per 16 bytes."""
        return self._gather.copies if self._gather else self._chunk // self.width

    @property
    def is_plain(self) -> bool:
        """Whether it is an unguarded K-major copy in 16-byte vectors, which takes few registers."""
        operand = self._sources[0].operand
        is_read = isinstance(operand, Read) and not operand.guard and len(self._sources) == 1
        return is_read and self.is_copied and self.k_major and self.copies == 1

    @property
    def is_copied(self) -> bool:
        layouts = self._template.layouts
        return not self._gather and any(is_copied(x.operand, layouts, self._dtype) for x in self._sources)

    @property
    def is_rounded(self) -> bool:
        """Whether the tile is already rounded to tf32 when threads, not TMA, fill it."""
        layouts = self._template.layouts
        return bool(self._gather) or all(
            self._is_packed(x.operand) or not is_copied(x.operand, layouts, self._dtype)
            for x in self._sources
        )

    @cached_property
    def stored_bits(self) -> int:
        """The bits per element in the operand's main tensor."""
        source = self._sources[0]
        if (read := leading_read(source.operand)) is None:
            return self._dtype.bitwidth
        probe = self._template.probe(self._size_class, source.frame.coordinates, source.frame.k, 8)
        return (
            8 * byte_size(self._template.layouts[read.tensor].dtype) // (probe.lanes_per_element(read) or 1)
        )

    @cached_property
    def tensor_map(self) -> tuple[Dim, list[Axes], list[Dim]] | Im2colOperand | None:
        """The tensor map's layout, or None if TMA cannot load this operand."""
        (source, *others), kernel = self._sources, self._kernel
        if others or self._size_class.wide or not (isinstance(source.operand, Read) and self.is_copied):
            return None
        probe = self._template.probe(self._size_class, {}, Variable("lane", self._chunk), self._chunk)
        tiled = tensor_map_layout(probe, source.operand, kernel.k, source.axes, kernel.batch)
        if tiled or self._side == "b" or not self._template.arch.allows(Family.IM2COL):
            return tiled
        layout = self._template.layouts[source.operand.tensor]
        return im2col_operand(kernel, source.operand, layout, probe.lanes, self._frame.tile_k)

    def lines(self, builder: KernelBuilder, extent: int, threads: int, by_tma: bool) -> list[str]:
        """Defines the type `TileA` and the loader `loader_a`, or those of B."""
        side, frame = self._side, self._frame
        layout = (
            f"true, {self._chunk}, true"
            if by_tma
            else f"{flag(self.k_major)}, {self.width}, {flag(self.is_rounded)}"
        )
        tile = f"using Tile{side.upper()} = Tile<{TYPES[self._dtype]}, {extent}, {frame.tile_k}, {layout}>;"
        if by_tma:
            return [tile, *self._tma_loader(builder, extent)]
        if self._gather:
            return [tile, *self._gather.lines(builder, extent, threads)]
        hoisted, locating = Hoisted(frame.k_tile), ExprEmitter(builder, {})
        if len(self._sources) == 1:
            copy = self._copy(builder, self._sources[0], hoisted)
        else:
            copy = self._branches(lambda source: [*self._copy(builder, source), "return;"])
        located = f"Pack<Index, {next_power_of_two(len(hoisted.parts))}>"
        parts, parameters = ", ".join(map(locating.index, hoisted.parts)), self._parameters
        return [
            tile,
            *functor(
                f"locate_{side}",
                f"{parameters}, Index k",
                [*locating.lines(), f"return {located}{{{parts}}};"],
            ),
            *functor(
                f"copy_{side}", f"u32 to, const {located}& located, {parameters}, Index k_tile, Index k", copy
            ),
            f"const auto loader_{side} = loader<Tile{side.upper()}, {threads}>(locate_{side}, copy_{side});",
        ]

    def register_lines(self, builder: KernelBuilder, to_tf32: bool) -> list[str]:
        """Defines `load_a` or `load_b`, which load to registers for the GEMV."""

        def loading(source: _Source) -> list[str]:
            emitter, limits, operand = self._emitter(builder, source), self._limits(source), source.operand
            rounds = to_tf32 and not self._is_packed(operand)
            if rounds or not (isinstance(operand, Read) and is_copied(operand, builder.layouts, self._dtype)):
                return [
                    *computed_vector(emitter, operand, self._dtype, limits, rounds, "is_full"),
                    "return vector;",
                ]
            in_memory = emitter.condition(map(emitter.placed, operand.guard))
            inside = f"{in_memory} & (is_full || {emitter.condition(limits)})"
            as_plain_load = f"load_if<{self.width}>({inside}, {emitter.address(operand)})"
            return [*emitter.lines(), f"return {as_plain_load};"]

        lines = loading(self._sources[0]) if len(self._sources) == 1 else self._branches(loading)
        return functor(
            f"load_{self._side}", f"{self._parameters}, Index k_tile, Index k, bool is_full", lines
        )

    @property
    def _parameters(self) -> str:
        return f"Index batch, Index {'row' if self._side == 'a' else 'column'}"

    def _tma_loader(self, builder: KernelBuilder, extent: int) -> list[str]:
        read = self._sources[0].operand
        assert self.tensor_map and isinstance(read, Read)
        rounds = self._template.fastest_math is Math.TF32 and not self._is_packed(read)
        if isinstance(self.tensor_map, Im2colOperand):
            return self.tensor_map.lines(builder, self._frame, extent, rounds)
        (start, groups, strides), side, frame = self.tensor_map, self._side, self._frame
        box = (frame.tile_k, extent, *(1 for _ in groups[2:]))
        mapped = TmaTensor(
            tensor=read.tensor,
            dtype=self._dtype,
            start=start,
            extents=tuple(map(extent_of, groups)),
            strides=tuple(strides),
            box=box,
            rounds_to_tf32=rounds,
        )
        emitter = ExprEmitter(builder, frame.coordinates)
        coordinates = ", ".join(emitter.index(emitter.placed(axis.expr)) for (axis,) in groups[2:])
        return [
            *functor(
                f"batch_coordinates_{side}",
                "Index batch",
                [*emitter.lines(), f"return Pack<int, 4>{{{coordinates}}};"],
            ),
            f"const auto loader_{side} = tma_loader<Tile{side.upper()}, {len(groups)}>(",
            f"    {builder.tensor_map(mapped)}, batch_coordinates_{side});",
        ]

    def _cheaper_gather(self) -> Gather | None:
        """The gather loader, if it takes fewer copy instructions than the vectors that `_access` found."""
        copies = self._chunk // self.width
        if self._kernel.kind != "conv" or copies == 1:
            return None
        is_async = self.width * byte_size(self._dtype) >= _NARROWEST_CP_ASYNC and is_copied(
            self._kernel.a, self._template.layouts, self._dtype
        )
        gather = gather_for(self._template, self._size_class, self._frame, is_async)
        return gather if gather and gather.copies < copies else None

    def _is_packed(self, operand: Scalar) -> bool:
        return isinstance(operand, Read) and self._template.layouts[operand.tensor].packed

    def _access(self, only_k_major: bool) -> tuple[bool, int]:
        if not self._kernel.k:
            return True, 1
        # Tensor cores take 8-bit operands only K-major.
        width, directions = (
            self._chunk,
            (True,) if only_k_major or byte_size(self._dtype) == 1 else (True, False),
        )
        while width > 1:
            for k_major in directions:
                if all(self._is_vectorizable(source, k_major, width) for source in self._sources):
                    return k_major, width
            width //= 2
        # Scalar copies: K-major only if K is contiguous in memory.
        first = self._sources[0]
        read = leading_read(first.operand)
        if not first.axes or read is None or len(directions) == 1:
            return True, 1
        return self._template.has_unit_stride(self._size_class, read, self._kernel.k[-1]), 1

    def _is_vectorizable(self, source: _Source, k_major: bool, width: int) -> bool:
        if self._is_packed(source.operand):
            return k_major
        if not k_major and len(self._sources) > 1 and width > INTERLEAVED_COLUMNS:
            return False
        along, axes = (source.frame.k, self._kernel.k) if k_major else (source.mn, source.axes)
        probe = self._template.probe(self._size_class, source.frame.coordinates, along, width)
        read = leading_read(source.operand)
        sharing = 1 if read is None else probe.lanes_per_element(read)
        is_one_access = sharing == 1 or (sharing is not None and not as_plain_load(source.operand))
        return is_one_access and probe.lanes.is_multiple(extent_of(axes))

    def _emitter(self, builder: KernelBuilder, source: _Source) -> ExprEmitter:
        return ExprEmitter(
            builder, source.frame.coordinates, source.frame.k if self.k_major else source.mn, self.width
        )

    def _limits(self, source: _Source) -> list[Dim]:
        is_padded = (
            self._is_packed(source.operand) and source.frame.tile_k * self.stored_bits <= 8 * PACKED_ROW_BYTES
        )
        return [] if is_padded else [extent_of(self._kernel.k) - 1 - source.frame.global_k]

    def _copy(self, builder: KernelBuilder, source: _Source, hoisted: Hoisted | None = None) -> list[str]:
        emitter, to_tf32 = self._emitter(builder, source), self._template.fastest_math is Math.TF32
        return copy_vector(
            builder, emitter, source.operand, self._dtype, self._limits(source), hoisted, to_tf32
        )

    def _branches(self, lines_for: Callable[[_Source], list[str]]) -> list[str]:
        """Dispatches among horizontally fused B operands that were not concatenated at load time."""
        sources, span = iter(self._sources), 1 if self.k_major else self.width
        return dispatch_on_column(self._kernel, span, lambda *_: lines_for(next(sources)))
