"""Emits the loaders of attention's Q, K and V tiles."""

import itertools
from typing import Any, Literal, NamedTuple

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, extent_of, unflatten_axes
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Dim, Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, TmaTensor, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.mma.operands import copy_vector, is_copied, tile_bytes
from onnxfuse._targets.cuda.codegen.mma.tma import tensor_map_layout
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

Side = Literal["query", "key", "value"]
_PANEL_BYTES, _MAX_TMA_RANK = 128, 5


def coordinates_of(kernel: AttentionKernel, **positions: Dim) -> Coordinates:
    """The kernel's axes, from five flat positions. One that is not given is the variable of its name."""
    coordinates: Coordinates = {}
    for name, axes in zip(("batch", "query", "key", "dim", "column"), kernel.loops, strict=True):
        coordinates |= unflatten_axes(positions.get(name, Variable(name, extent_of(axes)).expr), axes)
    return coordinates


class _TensorMapLayout(NamedTuple):
    start: Dim
    groups: list[Axes]
    strides: list[Dim]


class Operand:
    """Q, K or V. A row is one query's or one key's, and a step is one tile's rows."""

    def __init__(self, template: Template[AttentionKernel, Any], size_class: SizeClass, side: Side) -> None:
        self._template, self._size_class, self._side = template, size_class, side
        self._kernel = kernel = template.kernel
        self._scalar = {"query": kernel.query, "key": kernel.key, "value": kernel.value}[side]
        self._row_name, self._rows = ("query", kernel.queries) if side == "query" else ("key", kernel.keys)
        self._along_name, self._along = (
            ("column", kernel.v_head_dim) if side == "value" else ("dim", kernel.head_dim)
        )
        self._chunk = VECTOR_BYTES // byte_size(kernel.dtype)

    @property
    def is_copied(self) -> bool:
        return is_copied(self._scalar, self._template.layouts, self._kernel.dtype)

    @cached_property
    def tensor_map(self) -> _TensorMapLayout | None:
        """None if TMA cannot load this operand."""
        read, template, batch = self._scalar, self._template, self._kernel.batch
        if self._size_class.wide or not (isinstance(read, Read) and self.is_copied):
            return None
        probe = template.probe(self._size_class, {}, Variable("lane", self._chunk), self._chunk)
        # A tensor map's axes go by rising stride, and the heads may lie between a row and the next.
        orders = [(self._rows, batch)]
        outer = [x for x in (*batch, *self._rows) if x in read.variables]
        if len(self._rows) == 1 and 0 < len(outer) < _MAX_TMA_RANK:
            orders += [(x[-1:], x[:-1]) for x in itertools.permutations(outer)]
        layouts = (tensor_map_layout(probe, read, self._along, *order) for order in orders)
        return next((_TensorMapLayout(*x) for x in layouts if x and self._rows in x[1]), None)

    def copy(self, builder: KernelBuilder, rows: int, length: int) -> list[str]:
        """Defines the tile's type, such as `Key`, and `copy_key`, which copies one vector."""
        return self._copy(builder, rows, length)[0]

    def _copy(self, builder: KernelBuilder, rows: int, length: int) -> tuple[list[str], int]:
        """The same, and the vector's width."""
        extent, along = extent_of(self._rows), Variable(self._along_name, length)
        row = Variable("step", (extent + rows - 1) // rows).expr * rows + Variable("row", rows).expr
        coordinates = coordinates_of(self._kernel, **{self._row_name: row, along.name: along.expr})
        width = self._template.dividing_width(self._size_class, extent_of(self._along), self._chunk)
        while width > 1 and not (
            isinstance(self._scalar, Read)
            and self._template.probe(self._size_class, coordinates, along, width).is_contiguous(self._scalar)
        ):
            width //= 2
        limits = [extent - 1 - row, extent_of(self._along) - 1 - along.expr]
        emitter = ExprEmitter(builder, coordinates, along, width)
        copy = copy_vector(builder, emitter, self._scalar, self._kernel.dtype, limits)
        parameters = f"u32 to, Index batch, Index step, Index row, Index {along.name}"
        return [self._tile(rows, length, width), *functor(f"copy_{self._side}", parameters, copy)], width

    def producer_loader(self, builder: KernelBuilder, rows: int, length: int) -> list[str]:
        """Defines the tile's type, such as `Key`, and `load_key`, a loader of specialized.cuh."""
        side, read, dtype = self._side, self._scalar, self._kernel.dtype
        if self.tensor_map is None:
            lines, width = self._copy(builder, rows, length)
            settings = f"{side.title()}, {width}, {flag(not self.is_copied)}"
            return [*lines, f"const auto load_{side} = copied_rows<{settings}>(copy_{side});"]
        assert isinstance(read, Read)
        start, groups, strides = self.tensor_map
        panel = min(tile_bytes(1, length * byte_size(dtype)), _PANEL_BYTES) // byte_size(dtype)
        mapped = TmaTensor(
            tensor=read.tensor,
            dtype=dtype,
            start=start,
            extents=tuple(map(extent_of, groups)),
            strides=tuple(strides),
            box=(panel, *(rows if x == self._rows else 1 for x in groups[1:])),
            rounds_to_tf32=False,
        )
        name, emitter = builder.tensor_map(mapped), ExprEmitter(builder, coordinates_of(self._kernel))
        box = ", ".join(
            "row" if x == self._rows else emitter.index(emitter.placed(x[0].expr)) for x in groups[1:]
        )
        return [
            self._tile(rows, length, self._chunk),
            *functor(
                f"{side}_box",
                "Index batch, Index row",
                [*emitter.lines(), f"return Pack<int, 8>{{0, {box}}};"],
            ),
            f"const auto load_{side} = tma_rows<{side.title()}, {len(groups)}>({name}, {side}_box);",
        ]

    def _tile(self, rows: int, length: int, width: int) -> str:
        is_value = self._side == "value"
        mn, k = (length, rows) if is_value else (rows, length)
        layout = f"{flag(not is_value)}, {width}, false, {flag(is_value)}"
        return f"using {self._side.title()} = Tile<{TYPES[self._kernel.dtype]}, {mn}, {k}, {layout}>;"
