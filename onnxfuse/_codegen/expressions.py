"""The base of both expression emitters: index arithmetic, guards and the analysis of uniformity."""

from collections.abc import Iterable, Sequence

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.parameters import Parameters
from onnxfuse._ir.scalar import IndexValue, Predicate, Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._plan_ir.launches import GlobalScratch
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Division,
    Lookup,
    Quotient,
    Symbol,
    Variable,
    is_nonnegative,
    memoized,
    substitute,
    terms_of,
)
from onnxfuse._symbolic.indexing import Index, offset_of
from onnxfuse._symbolic.lanes import Lanes

Coordinates = dict[Atom, Dim]


# A kernel's variants differ in what they know of alignment, and share all of this arithmetic.
@memoized
def _offset(layout: TensorLayout, *index: Dim) -> Dim:
    return offset_of(index, layout.strides) + layout.offset


@memoized
def _substituted(x: Dim, axes: tuple[Atom, ...], *positions: Dim) -> Dim:
    return substitute(x, dict(zip(axes, positions, strict=True)))


class ExprEmitterBase:
    """`coordinates` give the kernel's axes in terms of the generated code's variables.

    The `width` lanes take consecutive values of `along`. An index is *placed* once those are substituted.
    """

    def __init__(
        self,
        builder: Parameters,
        coordinates: Coordinates,
        along: Variable | None,
        width: int,
        is_aligned: bool = True,
    ) -> None:
        self._builder, self._coordinates, self.width = builder, coordinates, width
        self.lanes = Lanes(along, width, builder.multiples, self._is_shared, is_aligned)
        self._texts: dict[Scalar, str] = {}
        self._varying: dict[Scalar, bool] = {}
        self._atoms: dict[tuple[Atom, bool], str] = {}
        self._placed: dict[Dim, Dim] = {}

    def bind(self, scalar: Scalar, text: str, varying: bool = True) -> None:
        """Uses `text` for a value that the surrounding code has already computed."""
        self._texts[scalar], self._varying[scalar] = text, varying and self.width > 1

    def value(self, root: Scalar) -> str:
        for scalar in walk([root], self._texts.__contains__):
            if scalar not in self._texts:
                self._texts[scalar] = self._emit(scalar)
        return self._texts[root]

    def offset(self, tensor: Tensor, index: Index) -> Dim:
        return self.placed(_offset(self._builder.layouts[tensor], *index))

    def address(self, read: Read) -> str:
        """The address of the first lane's element."""
        return f"{self._builder.input(read.tensor)} + ({self.index(self.offset(read.tensor, read.index))})"

    def placed(self, x: Dim) -> Dim:
        if x not in self._placed:
            self._placed[x] = _substituted(x, tuple(self._coordinates), *self._coordinates.values())
        return self._placed[x]

    def condition(self, conditions: Iterable[Dim], per_lane: bool = False) -> str:
        """A C condition that each of the placed `conditions` is >= 0."""
        return self.bounds_checks((x for x in conditions if not is_nonnegative(x)), per_lane)

    def bounds_checks(self, conditions: Iterable[Dim], per_lane: bool = False) -> str:
        """Like `condition`, but keeps the checks that the variables' ranges already prove."""
        checks, pending = [], list(dict.fromkeys(conditions))
        while pending:
            x = pending.pop(0)
            other = next((y for y in pending if isinstance(span := x + y, int) and span >= 0), None)
            if other is not None:
                # Both bounds in one comparison, since a negative index is a huge unsigned one.
                pending.remove(other)
                checks.append(f"Unsigned({self.index(x, per_lane)}) <= {x + other}")
                continue
            plus = [(monomial, factor) for monomial, factor in terms_of(x) if factor > 0]
            minus = [(monomial, -factor) for monomial, factor in terms_of(x) if factor < 0]
            checks.append(f"{self._sum(plus, per_lane)} >= {self._sum(minus, per_lane)}")
        return " & ".join(f"({check})" for check in checks) if len(checks) > 1 else "".join(checks) or "true"

    def index(self, x: Dim, per_lane: bool = False) -> str:
        """Prints a placed index, for the current lane if `per_lane` and otherwise for the first."""
        return self._sum(terms_of(x), per_lane)

    def _sum(self, terms: Sequence[tuple[tuple[Atom, ...], int]], per_lane: bool, cast: str = "") -> str:
        parts = []
        # Symbols sort by an arbitrary number, so sort the text to give equal kernels equal source.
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
            return self._builder.size(atom)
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
                status = self._builder.global_scratch(GlobalScratch.STATUS)
                value, extent = self._element(atom.source, per_lane), self.index(atom.extent)
                text = f"checked_index({value}, {extent}, {is_used}, {status}, {atom.problem:d})"
            self._atoms[atom, per_lane] = self._define_index(atom, text, per_lane)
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
        if isinstance(scalar, Predicate):
            return all(lanes.agree_on_sign(self.placed(x)) for x in scalar.conditions)
        if isinstance(scalar, IndexValue):
            return lanes.is_uniform(self.placed(scalar.value))
        return not any(self._varying[argument] for argument in scalar.arguments)

    def _emit(self, scalar: Scalar) -> str:
        """Defines `scalar`, whose operands are all defined, and returns its name."""
        raise NotImplementedError

    def _element(self, scalar: Scalar, per_lane: bool) -> str:
        """The value in the current lane if `per_lane`, and otherwise in the first."""
        raise NotImplementedError

    def _define_index(self, atom: Atom, text: str, per_lane: bool) -> str:
        raise NotImplementedError
