"""The hooks that fill the matmul template's operand tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from onnxfuse._codegen.launch import PACKED_ROW_BYTES
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, loaded
from onnxfuse._symbolic.expression import Dim, Variable
from onnxfuse._targets.cuda.codegen.builder import BoxedTensor, KernelBuilder, SizeClass, flag, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, by_sibling
from onnxfuse._targets.cuda.codegen.mma.operands import (
    Hoisted,
    computed_piece,
    copy_piece,
    is_copied,
    leading_read,
)
from onnxfuse._targets.cuda.codegen.mma.tma import box_layout
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template, power_of_two_above


@dataclass(frozen=True)
class _Piece:
    """An operand, or one of several that lie side by side in a tile."""

    operand: Scalar
    frame: Frame
    line: Variable  # of the frame: the row or the column
    axes: Axes  # that it runs over


class OperandTile:
    """One side of the product. Neighbouring lanes run along its depth or across it, `width` at a time.

    `terms` are those of a slab, and `widest` is the most lanes, where they are not those of a tile.
    `along_depth` leaves no choice of direction.
    """

    def __init__(
        self,
        template: Template[GemmKernel],
        size_class: SizeClass,
        side: str,
        terms: int = 0,
        widest: int = 0,
        along_depth: bool = False,
    ) -> None:
        self._template, self._size_class, self._side = template, size_class, side
        self._kernel = kernel = template.kernel
        self._frame = frame = Frame(kernel, kernel.n, terms=terms)
        self._dtype = kernel.dtype if side == "left" else kernel.b_dtype
        self._chunk = widest or VECTOR_BYTES // byte_size(kernel.dtype)
        if side == "left":
            self._pieces = [_Piece(kernel.a, frame, frame.row, kernel.m)]
        elif kernel.b is not None:
            self._pieces = [_Piece(kernel.b, frame, frame.column, kernel.n)]
        else:
            frames = [Frame(kernel, part.n, "own", terms) for part in kernel.parts]
            self._pieces = [
                _Piece(right, own, own.column, part.n)
                for part, own in zip(kernel.parts, frames, strict=True)
                for right in part.b_operands
            ]
        self.along_depth, self.width = self._access(along_depth)

    @property
    def copies(self) -> int:
        """That 16 bytes take."""
        return self._chunk // self.width

    @property
    def is_plain(self) -> bool:
        """Whether filling it takes hardly any registers."""
        operand = self._pieces[0].operand
        is_read = isinstance(operand, Read) and not operand.guard and len(self._pieces) == 1
        copied = is_copied(operand, self._template.layouts, self._dtype)
        return is_read and copied and self.along_depth and self.copies == 1

    @property
    def is_copied(self) -> bool:
        return any(is_copied(x.operand, self._template.layouts, self._dtype) for x in self._pieces)

    @property
    def is_rounded(self) -> bool:
        """Whether a tile that threads fill is fit for tf32 tensor cores as it is."""
        layouts = self._template.layouts
        return all(
            self._is_packed(x.operand) or not is_copied(x.operand, layouts, self._dtype) for x in self._pieces
        )

    @cached_property
    def stored_bits(self) -> int:
        """Of each term, in the tensor that the operand mostly comes from."""
        piece = self._pieces[0]
        if (read := leading_read(piece.operand)) is None:
            return self._dtype.bitwidth
        probe = self._template.probe(self._size_class, piece.frame.coordinates, piece.frame.term, 8)
        return (
            8 * byte_size(self._template.layouts[read.tensor].dtype) // (probe.lanes_per_element(read) or 1)
        )

    @cached_property
    def boxes(self) -> tuple[Dim, list[Axes], list[Dim]] | None:
        """As `box_layout`, if TMA can fill the tiles."""
        (piece, *others), kernel = self._pieces, self._kernel
        if others or self._size_class.wide or not (isinstance(piece.operand, Read) and self.is_copied):
            return None
        probe = self._template.probe(self._size_class, {}, Variable("lane", self._chunk), self._chunk)
        return box_layout(probe, piece.operand, kernel.k, piece.axes, kernel.batch)

    def lines(self, builder: KernelBuilder, extent: int, threads: int, by_tma: bool) -> list[str]:
        """Defines the type `Left` and the loader `left`, or those of the right."""
        side, frame = self._side, self._frame
        layout = (
            f"true, {self._chunk}, true"
            if by_tma
            else f"{flag(self.along_depth)}, {self.width}, {flag(self.is_rounded)}"
        )
        tile = f"using {side.title()} = Tile<{TYPES[self._dtype]}, {extent}, {frame.terms}, {layout}>;"
        if by_tma:
            return [tile, *self._box_loader(builder, extent)]
        hoisted, locating = Hoisted(frame.slab), ExprEmitter(builder, {})
        if len(self._pieces) == 1:
            copy = self._copy(builder, self._pieces[0], hoisted)
        else:
            copy = self._branches(lambda piece: [*self._copy(builder, piece), "return;"])
        located = f"Pack<Index, {power_of_two_above(len(hoisted.parts))}>"
        parts, place = ", ".join(map(locating.index, hoisted.parts)), self._place
        return [
            tile,
            *hook(
                f"locate_{side}", f"{place}, Index term", [*locating.lines(), f"return {located}{{{parts}}};"]
            ),
            *hook(f"copy_{side}", f"u32 to, const {located}& located, {place}, Index slab, Index term", copy),
            f"const auto {side} = loader<{side.title()}, {threads}>(locate_{side}, copy_{side});",
        ]

    def register_lines(self, builder: KernelBuilder, to_tf32: bool) -> list[str]:
        """Defines `load_left` or `load_right`, for the thin product."""

        def loading(piece: _Piece) -> list[str]:
            emitter, limits, operand = self._block(builder, piece), self._limits(piece), piece.operand
            rounds = to_tf32 and not self._is_packed(operand)
            if rounds or not (isinstance(operand, Read) and is_copied(operand, builder.layouts, self._dtype)):
                return [
                    *computed_piece(emitter, operand, self._dtype, limits, rounds, "is_whole"),
                    "return piece;",
                ]
            in_memory = emitter.condition(map(emitter.placed, operand.guard))
            inside = f"{in_memory} & (is_whole || {emitter.condition(limits)})"
            loaded = f"load_if<{self.width}>({inside}, {emitter.address(operand)})"
            return [*emitter.lines(), f"return {loaded};"]

        lines = loading(self._pieces[0]) if len(self._pieces) == 1 else self._branches(loading)
        return hook(f"load_{self._side}", f"{self._place}, Index slab, Index term, bool is_whole", lines)

    @property
    def _place(self) -> str:
        return f"Index batch, Index {'row' if self._side == 'left' else 'column'}"

    def _box_loader(self, builder: KernelBuilder, extent: int) -> list[str]:
        read = self._pieces[0].operand
        assert self.boxes and isinstance(read, Read)
        (start, groups, strides), side, frame = self.boxes, self._side, self._frame
        box = (frame.terms, extent, *(1 for _ in groups[2:]))
        rounds = self._template.math == "Tf32" and not self._is_packed(read)
        boxed = BoxedTensor(
            read.tensor, self._dtype, start, tuple(map(extent_of, groups)), tuple(strides), box, rounds
        )
        emitter = ExprEmitter(builder, frame.coordinates)
        corner = ", ".join(emitter.index(emitter.placed(axis.expr)) for (axis,) in groups[2:])
        return [
            *hook(f"corner_{side}", "Index batch", [*emitter.lines(), f"return Pack<int, 4>{{{corner}}};"]),
            f"const auto {side} =",
            f"    box_loader<{side.title()}, {len(groups)}>({builder.boxes(boxed)}, corner_{side});",
        ]

    def _is_packed(self, operand: Scalar) -> bool:
        return isinstance(operand, Read) and self._template.layouts[operand.tensor].packed

    def _access(self, only_along_depth: bool) -> tuple[bool, int]:
        if not self._kernel.k:
            return True, 1
        # Tensor cores take bytes only from lines that run along the depth.
        width, directions = (
            self._chunk,
            (True,) if only_along_depth or byte_size(self._dtype) == 1 else (True, False),
        )
        while width > 1:
            for along_depth in directions:
                if all(self._lines_up(piece, along_depth, width) for piece in self._pieces):
                    return along_depth, width
            width //= 2
        # Element by element: along the depth only if that is where the neighbours are.
        first = self._pieces[0]
        read = leading_read(first.operand)
        if not first.axes or read is None or len(directions) == 1:
            return True, 1
        return self._template.runs_along(self._size_class, read, self._kernel.k[-1]), 1

    def _lines_up(self, piece: _Piece, along_depth: bool, width: int) -> bool:
        if self._is_packed(piece.operand):
            return along_depth
        if not along_depth and len(self._pieces) > 1 and width > INTERLEAVED_COLUMNS:
            return False
        along, axes = (piece.frame.term, self._kernel.k) if along_depth else (piece.line, piece.axes)
        probe = self._template.probe(self._size_class, piece.frame.coordinates, along, width)
        read = leading_read(piece.operand)
        sharing = 1 if read is None else probe.lanes_per_element(read)
        is_one_access = sharing == 1 or (sharing is not None and not loaded(piece.operand))
        return is_one_access and probe.lanes.is_multiple(extent_of(axes))

    def _block(self, builder: KernelBuilder, piece: _Piece) -> ExprEmitter:
        return ExprEmitter(
            builder, piece.frame.coordinates, piece.frame.term if self.along_depth else piece.line, self.width
        )

    def _limits(self, piece: _Piece) -> list[Dim]:
        is_padded = (
            self._is_packed(piece.operand) and piece.frame.terms * self.stored_bits <= 8 * PACKED_ROW_BYTES
        )
        return [] if is_padded else [extent_of(self._kernel.k) - 1 - piece.frame.depth_position]

    def _copy(self, builder: KernelBuilder, piece: _Piece, hoisted: Hoisted | None = None) -> list[str]:
        emitter, to_tf32 = self._block(builder, piece), self._template.math == "Tf32"
        return copy_piece(builder, emitter, piece.operand, self._dtype, self._limits(piece), hoisted, to_tf32)

    def _branches(self, lines_for: Callable[[_Piece], list[str]]) -> list[str]:
        """Siblings that could not be joined on load."""
        pieces, span = iter(self._pieces), 1 if self.along_depth else self.width
        return by_sibling(self._kernel, span, lambda *_: lines_for(next(pieces)))
