"""Straight-line code for scalar expressions, over the lanes of one vector access.

What all lanes share, and each load that they can make together, comes before a loop over the lanes.
"""

from collections.abc import Iterable, Mapping, Sequence

from onnx_ir import DataType

from onnxfuse._codegen.cuda.source import Source, braced
from onnxfuse._codegen.cuda.spelling import TYPES, application, function_of, literal
from onnxfuse._codegen.launch import Shared
from onnxfuse._lowering.kernels import Store
from onnxfuse._ops.dtypes import compute_type
from onnxfuse._ops.scalar import Apply, Constant, Inside, Position, Read, Scalar, unrounded, walk
from onnxfuse._ops.tensor import Tensor
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Division,
    Lookup,
    Quotient,
    Symbol,
    Variable,
    is_nonnegative,
    substitute,
    terms_of,
)
from onnxfuse._symbolic.indexing import Index, offset_of
from onnxfuse._symbolic.lanes import Lanes

Coordinates = dict[Atom, Dim]


class Block:
    """`coordinates` give the loop variables of the expressions in terms of variables of the C code."""

    def __init__(
        self, source: Source, coordinates: Coordinates, along: Variable | None = None, width: int = 1
    ) -> None:
        self._source, self._coordinates, self.width = source, coordinates, width
        self.lanes = Lanes(along, width, source.multiples, self._is_shared)
        self._before: list[str] = []
        self._per_lane: list[str] = []
        self._after: list[str] = []
        self._texts: dict[Scalar, str] = {}
        self._as_stored: dict[tuple[Scalar, DataType], str] = {}  # a copy need not widen and narrow again
        self._varying: dict[Scalar, bool] = {}
        self._atoms: dict[tuple[Atom, bool], str] = {}
        self._placed: dict[Dim, Dim] = {}

    @property
    def lane(self) -> str:
        return "lane" if self.width > 1 else "0"

    def lines(self) -> list[str]:
        loop = []
        if self._per_lane:
            loop = [
                "#pragma unroll",
                *braced(f"for (int lane = 0; lane < {self.width}; ++lane)", self._per_lane),
            ]
        return [*self._before, *loop, *self._after]

    def bind(self, scalar: Scalar, text: str, varying: bool = True) -> None:
        """Use `text` for a value that the surrounding code already has."""
        self._texts[scalar], self._varying[scalar] = text, varying and self.width > 1

    def before_lanes(self, text: str) -> str:
        """The name of a value that all lanes share."""
        return self._define("auto", "p", text, False)

    def for_each_lane(self, statement: str) -> None:
        self._section(self.width > 1).append(statement)

    def value(self, root: Scalar) -> str:
        for scalar in walk([root], self._texts.__contains__):
            if scalar not in self._texts:
                self._texts[scalar] = self._emit(scalar)
        return self._texts[root]

    def store(self, store: Store) -> None:
        pointer, dtype = self._source.output(store.tensor), self._source.storage[store.tensor].dtype
        scalar = unrounded(store.value, dtype)
        value, offset = self.value(scalar), self.offset(store.tensor, store.index)
        if compute_type(dtype) != dtype:
            value = self._as_stored.get((scalar, dtype), f"narrow<{TYPES[dtype]}>({value})")
        if self.width > 1 and self.lanes.is_contiguous(offset):
            name = f"result{next(self._source.numbers)}"
            self._before.append(f"Pack<{TYPES[dtype]}, {self.width}> {name};")
            self._per_lane.append(f"{name}[lane] = {value};")
            self._after.append(f"store({pointer} + ({self.index(offset)}), {name});")
        else:
            self.for_each_lane(f"{pointer}[{self.index(offset, self.width > 1)}] = {value};")

    def offset(self, tensor: Tensor, index: Index) -> Dim:
        storage = self._source.storage[tensor]
        return self.placed(offset_of(index, storage.strides) + storage.offset)

    def address(self, read: Read) -> str:
        """Of the first lane's element."""
        return f"{self._source.input(read.tensor)} + ({self.index(self.offset(read.tensor, read.index))})"

    def placed(self, x: Dim) -> Dim:
        if x not in self._placed:
            self._placed[x] = substitute(x, self._coordinates)
        return self._placed[x]

    def lanes_per_element(self, read: Read) -> int | None:
        """If one access serves all the lanes, how many of them share each element that it loads."""
        if not all(self.lanes.agree_on_sign(self.placed(x)) for x in read.guard):
            return None
        return self.lanes.per_element(self.offset(read.tensor, read.index))

    def is_contiguous(self, read: Read) -> bool:
        return self.lanes_per_element(read) == 1

    def condition(self, conditions: Iterable[Dim], per_lane: bool = False) -> str:
        """That each of the placed `conditions` is >= 0."""
        return self.tests((x for x in conditions if not is_nonnegative(x)), per_lane)

    def tests(self, conditions: Iterable[Dim], per_lane: bool = False) -> str:
        """The same, without leaving out those that the variables' ranges settle."""
        tests, pending = [], list(dict.fromkeys(conditions))
        while pending:
            x = pending.pop(0)
            other = next((y for y in pending if isinstance(span := x + y, int) and span >= 0), None)
            if other is not None:
                # Both bounds in one comparison, since a negative index is a huge unsigned one.
                pending.remove(other)
                tests.append(f"Unsigned({self.index(x, per_lane)}) <= {x + other}")
                continue
            plus = [(monomial, factor) for monomial, factor in terms_of(x) if factor > 0]
            minus = [(monomial, -factor) for monomial, factor in terms_of(x) if factor < 0]
            tests.append(f"{self._sum(plus, per_lane)} >= {self._sum(minus, per_lane)}")
        return " & ".join(f"({test})" for test in tests) if len(tests) > 1 else "".join(tests) or "true"

    def index(self, x: Dim, per_lane: bool = False) -> str:
        """A placed index in the current lane, or else in the first."""
        return self._sum(terms_of(x), per_lane)

    def _sum(self, terms: Sequence[tuple[tuple[Atom, ...], int]], per_lane: bool, cast: str = "") -> str:
        parts = []
        # Sizes sort by an arbitrary number; ordering the text keeps equal kernels equal.
        for monomial, factor in terms:
            factors = sorted(
                f"{cast}({text})" if cast else text for text in (self._atom(x, per_lane) for x in monomial)
            )
            parts.append(
                (
                    factor < 0,
                    not monomial,
                    " * ".join(factors + [str(abs(factor))] * (abs(factor) != 1 or not monomial)),
                )
            )
        text = "".join(f" {'-' if negative else '+'} {part}" for negative, _, part in sorted(parts))
        return text.removeprefix(" + ").strip() or "0"

    def _atom(self, atom: Atom, per_lane: bool) -> str:
        if isinstance(atom, Symbol):
            return self._source.size(atom)
        per_lane = per_lane and not self.lanes.is_uniform(atom.expr)
        if isinstance(atom, Variable):
            return f"({atom.name} + lane)" if per_lane else atom.name
        if (atom, per_lane) not in self._atoms:
            if isinstance(atom, Division):
                function = "quotient" if isinstance(atom, Quotient) else "modulo"
                function = function if is_nonnegative(atom.numerator) else f"floor_{function}"
                text = f"{function}({self.index(atom.numerator, per_lane)}, {self.index(atom.divisor)})"
            else:
                assert isinstance(atom, Lookup)
                is_used = self.condition(map(self.placed, atom.guard), per_lane)
                status = self._source.shared(Shared.STATUS)
                value, extent = self.value(atom.source), self.index(atom.extent)
                text = f"checked_index({value}, {extent}, {is_used}, {status})"
            # Not "i", which would make i8 and i32 hide the types.
            self._atoms[atom, per_lane] = self._define("Index", "at", text, per_lane)
        return self._atoms[atom, per_lane]

    def _is_shared(self, lookup: Lookup) -> bool:
        guard = map(self.placed, lookup.guard)
        return not self.varies(lookup.source) and all(map(self.lanes.agree_on_sign, guard))

    def varies(self, root: Scalar) -> bool:
        for scalar in walk([root], self._varying.__contains__):
            if scalar not in self._varying:
                self._varying[scalar] = self.width > 1 and not self._is_uniform(scalar)
        return self._varying[root]

    def _is_uniform(self, scalar: Scalar) -> bool:
        lanes = self.lanes
        if isinstance(scalar, Read):
            offset = self.offset(scalar.tensor, scalar.index)
            return lanes.is_uniform(offset) and all(lanes.agree_on_sign(self.placed(x)) for x in scalar.guard)
        if isinstance(scalar, Inside):
            return all(lanes.agree_on_sign(self.placed(x)) for x in scalar.conditions)
        if isinstance(scalar, Position):
            return lanes.is_uniform(self.placed(scalar.value))
        return not any(self._varying[argument] for argument in scalar.arguments)

    def _emit(self, scalar: Scalar) -> str:
        if isinstance(scalar, Constant):
            return literal(scalar)
        varies = self.varies(scalar)
        if isinstance(scalar, Read):
            return self._read(scalar, varies)
        if isinstance(scalar, Position):
            text = self._sum(terms_of(self.placed(scalar.value)), varies, cast="i64")
        elif isinstance(scalar, Inside):
            text = self.condition(map(self.placed, scalar.conditions), varies)
        else:
            assert isinstance(scalar, Apply)
            text = application(function_of(scalar), scalar.dtype, [self._texts[x] for x in scalar.operands])
        return self._define(TYPES[scalar.dtype], "v", text, varies)

    def _read(self, read: Read, varies: bool) -> str:
        pointer, dtype = self._source.input(read.tensor), self._source.storage[read.tensor].dtype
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
        dtype = self._source.storage[read.tensor].dtype
        self._as_stored[read, dtype] = text
        return f"widen({text})" if compute_type(dtype) != dtype else text

    def _define(self, type_name: str, prefix: str, text: str, per_lane: bool) -> str:
        name = f"{prefix}{next(self._source.numbers)}"
        self._section(per_lane).append(f"const {type_name} {name} = {text};")
        return name

    def _section(self, per_lane: bool) -> list[str]:
        return self._per_lane if per_lane else self._before


def returning(block: Block, scalar: Scalar) -> list[str]:
    value = block.value(scalar)
    return [*block.lines(), f"return {value};"]


def declare_sizes(source: Source, sizes: Mapping[str, Dim]) -> list[str]:
    block = Block(source, {})
    declarations = [f"const Index {name} = {block.index(size)};" for name, size in sizes.items()]
    return block.lines() + declarations
