"""Emits scalar expressions as straight-line code over the lanes of one vector.

Lane-invariant values and vector loads are hoisted above the unrolled loop over the lanes.
"""

from collections.abc import Mapping

from onnx_ir import DataType

from onnxfuse._codegen.expressions import Coordinates, ExprEmitterBase
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import compute_type
from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Predicate, Read, Scalar, unrounded
from onnxfuse._lowering.kernel_ir.kernels import Store
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Variable,
    terms_of,
)
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder
from onnxfuse._targets.cuda.codegen.printer import TYPES, application, function_of, literal


class ExprEmitter(ExprEmitterBase):
    _builder: KernelBuilder

    def __init__(
        self, builder: KernelBuilder, coordinates: Coordinates, along: Variable | None = None, width: int = 1
    ) -> None:
        super().__init__(builder, coordinates, along, width)
        self._before: list[str] = []
        self._per_lane: list[str] = []
        self._after: list[str] = []
        self._as_stored: dict[tuple[Scalar, DataType], str] = {}  # lets a copy skip widen and narrow

    @property
    def lane(self) -> str:
        return "lane" if self.width > 1 else "0"

    def lines(self, defers_stores: bool = False) -> list[str]:
        """With `defers_stores`, they end by returning a functor that does the vector stores."""
        loop = []
        if self._per_lane:
            loop = [
                "#pragma unroll",
                *braced(f"for (int lane = 0; lane < {self.width}; ++lane)", self._per_lane),
            ]
        stores = braced("return [=]", self._after, "};") if defers_stores and self._after else self._after
        return [*self._before, *loop, *stores]

    def include(self, *headers: str) -> None:
        self._builder.include(*headers)

    def before_lanes(self, text: str) -> str:
        """Defines a lane-invariant value and returns its name."""
        return self._define("auto", "p", text, False)

    def for_each_lane(self, statement: str) -> None:
        self._section(self.width > 1).append(statement)

    def store(self, store: Store) -> None:
        pointer, dtype = self._builder.output(store.tensor), self._builder.layouts[store.tensor].dtype
        scalar = unrounded(store.value, dtype)
        value, offset = self.value(scalar), self.offset(store.tensor, store.index)
        if compute_type(dtype) != dtype:
            value = self._as_stored.get((scalar, dtype), f"narrow<{TYPES[dtype]}>({value})")
        if self.width > 1 and self.lanes.is_contiguous(offset):
            name = f"result{next(self._builder.numbers)}"
            self._before.append(f"Pack<{TYPES[dtype]}, {self.width}> {name};")
            self._per_lane.append(f"{name}[lane] = {value};")
            self._after.append(f"store({pointer} + ({self.index(offset)}), {name});")
        else:
            self.for_each_lane(f"{pointer}[{self.index(offset, self.width > 1)}] = {value};")

    def lanes_per_element(self, read: Read) -> int | None:
        """How many lanes share each loaded element, or None if one vector load cannot serve them all."""
        if not all(self.lanes.agree_on_sign(self.placed(x)) for x in read.guard):
            return None
        return self.lanes.per_element(self.offset(read.tensor, read.index))

    def is_contiguous(self, read: Read) -> bool:
        return self.lanes_per_element(read) == 1

    def _element(self, scalar: Scalar, per_lane: bool) -> str:
        return self.value(scalar)

    def _define_index(self, atom: Atom, text: str, per_lane: bool) -> str:
        # Not "i", which would make i8 and i32 hide the types.
        return self._define("Index", "at", text, per_lane)

    def _emit(self, scalar: Scalar) -> str:
        if isinstance(scalar, Constant):
            return literal(scalar)
        varies = self.varies(scalar)
        if isinstance(scalar, Read):
            return self._read(scalar, varies)
        if isinstance(scalar, IndexValue):
            text = self._sum(terms_of(self.placed(scalar.value)), varies, cast="i64")
        elif isinstance(scalar, Predicate):
            text = self.condition(map(self.placed, scalar.conditions), varies)
        else:
            assert isinstance(scalar, Apply)
            text = application(function_of(scalar), scalar.dtype, [self._texts[x] for x in scalar.operands])
        return self._define(TYPES[scalar.dtype], "v", text, varies)

    def _read(self, read: Read, varies: bool) -> str:
        pointer, dtype = self._builder.input(read.tensor), self._builder.layouts[read.tensor].dtype
        together = self.lanes_per_element(read) if varies else None
        placed = self.offset(read.tensor, read.index)
        # Lanes that are a fixed step apart share one address.
        step = self.lanes.step(placed) if varies and not together and not read.guard else None
        offset = self.index(placed, varies and not together and not isinstance(step, int))
        guard = self.condition(map(self.placed, read.guard), varies and not together)
        widened = "widen({})" if compute_type(dtype) != dtype else "{}"
        if together:
            count = self.width // together
            call = f"load<{count}>(" if guard == "true" else f"load_if<{count}>({guard}, "
            pack = self.before_lanes(f"{call}{pointer} + ({offset}))")
            return self._widened(read, f"{pack}[lane]" if together == 1 else f"{pack}[lane / {together}]")
        if isinstance(step, int):
            first = self.before_lanes(f"{pointer} + ({offset})")
            return self._widened(read, self._define("auto", "v", f"{first}[lane * {step}]", True))
        text = widened.format(f"{pointer}[{offset}]")
        return self._define(
            TYPES[read.dtype], "v", text if guard == "true" else f"{guard} ? {text} : 0", varies
        )

    def _widened(self, read: Read, text: str) -> str:
        dtype = self._builder.layouts[read.tensor].dtype
        self._as_stored[read, dtype] = text
        return f"widen({text})" if compute_type(dtype) != dtype else text

    def _define(self, type_name: str, prefix: str, text: str, per_lane: bool) -> str:
        name = f"{prefix}{next(self._builder.numbers)}"
        self._section(per_lane).append(f"const {type_name} {name} = {text};")
        return name

    def _section(self, per_lane: bool) -> list[str]:
        return self._per_lane if per_lane else self._before


def returning(emitter: ExprEmitter, scalar: Scalar) -> list[str]:
    value = emitter.value(scalar)
    return [*emitter.lines(), f"return {value};"]


def declare_sizes(builder: KernelBuilder, sizes: Mapping[str, Dim]) -> list[str]:
    emitter = ExprEmitter(builder, {})
    declarations = [f"const Index {name} = {emitter.index(size)};" for name, size in sizes.items()]
    return emitter.lines() + declarations
