"""Integer expressions in one normal form: polynomials over atoms.

A constant is a plain `int`, so static shapes pay nothing. Equal expressions compare equal
whenever the rules here can show it, which is how a reshape and its inverse cancel.
Divisors are always positive, and division rounds down.
"""

from __future__ import annotations

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar

from onnxfuse._support.locks import cached_property, global_lock

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Range: TypeAlias = "tuple[Dim, Dim]"

_MOST_MEMOIZED = 4096  # results of each function
_Operands = ParamSpec("_Operands")
_Result = TypeVar("_Result")


class Atom(str):
    """An indivisible factor. Its text is its identity, so it hashes and sorts at C speed."""

    variables: frozenset[Variable] = frozenset()
    has_lookup = False

    @property
    def expr(self) -> Expr:
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A size that is known only when the model runs. It is at least 1."""

    def __new__(cls, number: int) -> Self:
        return super().__new__(cls, f"s{number:04}")


class Variable(Atom):
    """A loop index, from 0 up to but not including `extent`."""

    name: str
    extent: Dim

    def __new__(cls, name: str, extent: Dim) -> Self:
        self = super().__new__(cls, f"{name}<{extent}>")
        self.name, self.extent, self.variables = name, extent, frozenset([self])
        return self


class Lookup(Atom):
    """An index below `extent` that is read from memory, as Gather's is.

    It is checked where `guard` holds, and a bad one sets the bit `problem` of the status word.
    """

    source: Any
    extent: Dim
    guard: tuple[Dim, ...]
    problem: int
    has_lookup = True

    def __new__(cls, number: int, source: Any, extent: Dim, guard: tuple[Dim, ...], problem: int) -> Self:
        self = super().__new__(cls, f"l{number:04}<{id(source)},{extent},{guard},{problem}>")
        self.source, self.extent, self.guard, self.problem = source, extent, guard, problem
        self.variables = source.variables | variables_of(*guard)
        return self


class Division(Atom):
    """Each level of a nest uses the one below several times, so whatever descends must remember."""

    numerator: Dim
    divisor: Dim

    def __new__(cls, numerator: Dim, divisor: Dim) -> Self:
        # A digest, since the text of nested divisions doubles with each level.
        digest = hashlib.blake2b(f"{numerator},{divisor}".encode(), digest_size=12).hexdigest()
        self = super().__new__(cls, f"{cls.__name__}.{digest}")
        self.numerator, self.divisor, self.variables = numerator, divisor, variables_of(numerator)
        self.has_lookup = any(isinstance(x, Expr) and x.has_lookup for x in (numerator, divisor))
        return self

    @cached_property
    def bounds(self) -> Range | None:
        if isinstance(self, Remainder):
            return 0, self.divisor - 1
        if (inner := value_range(self.numerator)) is None:
            return None
        count = divide_exactly(inner[1] + 1, self.divisor)
        return inner[0] // self.divisor, inner[1] // self.divisor if count is None else count - 1

    @cached_property
    def least_size(self) -> int | None:
        """For a division of sizes, 1 or 0 if it can be shown to be at least that."""
        if isinstance(self, Remainder):
            return 0
        if not _size_is_nonnegative(self.numerator):
            return None
        return int(_size_is_nonnegative(self.numerator - self.divisor))


class Quotient(Division):
    pass


class Remainder(Division):
    pass


class Expr:
    """A polynomial that is not a constant.

    Equal polynomials are one object, so they hash and compare by identity.
    """

    __slots__ = ("__weakref__", "has_lookup", "terms", "variables")

    terms: Terms
    variables: frozenset[Variable]
    has_lookup: bool

    def __new__(cls, terms: Terms) -> Expr:
        if (known := _interned.get(terms)) is not None:
            return known
        self, atoms = super().__new__(cls), [atom for monomial, _ in terms for atom in monomial]
        self.terms = terms
        self.variables = frozenset().union(*[atom.variables for atom in atoms])
        self.has_lookup = any(atom.has_lookup for atom in atoms)
        with _interning:
            return _interned.setdefault(terms, self)

    def __repr__(self) -> str:
        return "+".join("*".join([str(factor), *monomial]) for monomial, factor in self.terms)

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if self == other else self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        return _quotient(self, divisor)

    def __rfloordiv__(self, numerator: int) -> Dim:
        return _quotient(numerator, self)

    def __mod__(self, divisor: Dim) -> Dim:
        return _remainder(self, divisor)

    def __rmod__(self, numerator: int) -> Dim:
        return _remainder(numerator, self)


_interned: weakref.WeakValueDictionary[Terms, Expr] = weakref.WeakValueDictionary()
_interning = global_lock()


def memoized(function: Callable[_Operands, _Result]) -> Callable[_Operands, _Result]:
    """Cache a function of expressions, since a model's layers repeat the same arithmetic.

    An expression with a lookup bypasses the cache, where it would keep its model's tensors alive.
    """
    cached: Any = functools.lru_cache(maxsize=_MOST_MEMOIZED)(function)

    @functools.wraps(function)
    def call(*operands: _Operands.args, **keywords: _Operands.kwargs) -> _Result:
        for x in operands:
            if type(x) is Expr and x.has_lookup:
                return function(*operands, **keywords)
        return cached(*operands, **keywords)

    return call


@memoized
def _sum(a: Expr, b: Dim) -> Dim:
    return from_terms((*a.terms, *terms_of(b)))


@memoized
def _product(a: Expr, b: Dim) -> Dim:
    return from_terms((tuple(sorted(p + q)), x * y) for p, x in a.terms for q, y in terms_of(b))


def terms_of(x: Dim) -> Terms:
    if isinstance(x, Expr):
        return x.terms
    return (((), x),) if x else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = sorted(term for term in sums.items() if term[1])
    if not kept:
        return 0
    return Expr(tuple(kept)) if kept[-1][0] else kept[0][1]


def product(factors: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for factor in factors:
        result = result * factor
    return result


def atoms_of(x: Dim) -> Iterator[Atom]:
    return (atom for monomial, _ in terms_of(x) for atom in monomial)


def lone_atom(x: Dim) -> Atom | None:
    match terms_of(x):
        case (((atom,), 1),):
            return atom
    return None


def variables_of(*expressions: Dim) -> frozenset[Variable]:
    return frozenset().union(*[x.variables for x in expressions if isinstance(x, Expr)])


def leaves_of(*expressions: Dim) -> list[Atom]:
    """The symbols, variables and lookups inside, at any depth."""
    return [atom for atom in nested_atoms(*expressions) if not isinstance(atom, Division)]


def lookups_in(*expressions: Dim) -> tuple[Lookup, ...]:
    holders = [x for x in expressions if isinstance(x, Expr) and x.has_lookup]
    return tuple(atom for atom in nested_atoms(*holders) if isinstance(atom, Lookup)) if holders else ()


def nested_atoms(*expressions: Dim) -> list[Atom]:
    seen: dict[Atom, None] = {}
    pending = list(expressions)
    while pending:
        for atom in atoms_of(pending.pop()):
            if atom not in seen:
                seen[atom] = None
                if isinstance(atom, Division):
                    pending += [atom.numerator, atom.divisor]
    return list(seen)


def substitute(x: Dim, values: Mapping[Atom, Dim]) -> Dim:
    done: dict[Atom, Dim] = {}

    def replace(atom: Atom) -> Dim:
        if atom in values or not isinstance(atom, Division):
            return values.get(atom, atom.expr)
        if atom not in done:
            numerator, divisor = visit(atom.numerator), visit(atom.divisor)
            done[atom] = numerator // divisor if isinstance(atom, Quotient) else numerator % divisor
        return done[atom]

    def visit(y: Dim) -> Dim:
        return recombine(sum(product(map(replace, monomial)) * factor for monomial, factor in terms_of(y)))

    return visit(x)


def evaluate(x: Dim, values: Mapping[Atom, int]) -> int:
    return x if isinstance(x, int) else _evaluate(x, values, {})


def _evaluate(x: Dim, values: Mapping[Atom, int], done: dict[Atom, int]) -> int:
    if isinstance(x, int):
        return x
    total = 0
    for monomial, term in x.terms:
        for atom in monomial:
            if isinstance(atom, Division):
                if atom not in done:
                    a, b = _evaluate(atom.numerator, values, done), _evaluate(atom.divisor, values, done)
                    done[atom] = a // b if isinstance(atom, Quotient) else a % b
                term *= done[atom]
            else:
                term *= values[atom]
        total += term
    return total


@memoized
def divide_exactly(x: Dim, divisor: Dim) -> Dim | None:
    """Polynomial long division; None unless nothing is left over."""

    def leading(y: Dim) -> tuple[Monomial, int]:
        return max(terms_of(y), key=lambda term: (len(term[0]), term[0]))

    divisor_monomial, divisor_factor = leading(divisor)
    quotient: Dim = 0
    while x != 0:
        monomial, factor = leading(x)
        rest = _without(monomial, divisor_monomial)
        if rest is None or factor % divisor_factor:
            return None
        step = from_terms([(rest, factor // divisor_factor)])
        quotient, x = quotient + step, x - step * divisor
    return quotient


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _varies(atom: Atom) -> bool:
    return bool(atom.variables) or isinstance(atom, Lookup)


def _coefficients(x: Dim) -> dict[Monomial, Dim]:
    """`x` as a polynomial in the atoms that vary within a launch, with sizes as coefficients."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, factor in terms_of(x):
        fixed = tuple(atom for atom in monomial if not _varies(atom))
        groups.setdefault(tuple(filter(_varies, monomial)), []).append((fixed, factor))
    return {varying: from_terms(terms) for varying, terms in groups.items()}


def _atom_range(atom: Atom) -> Range | None:
    if isinstance(atom, Variable | Lookup):
        return 0, atom.extent - 1
    assert isinstance(atom, Division)
    return atom.bounds


@memoized
def value_range(x: Dim) -> Range | None:
    """Inclusive bounds in terms of sizes alone, or None if there are none to show."""
    low: Dim = 0
    high: Dim = 0
    for varying, coefficient in _coefficients(x).items():
        least: Dim = 1
        most: Dim = 1
        for atom in varying:
            bounds = _atom_range(atom)
            if bounds is None or (len(varying) > 1 and not _size_is_nonnegative(bounds[0])):
                return None
            least, most = least * bounds[0], most * bounds[1]
        if varying and not _size_is_nonnegative(coefficient):
            if not _size_is_nonnegative(-coefficient):
                return None
            least, most = most, least
        low, high = low + coefficient * least, high + coefficient * most
    return low, high


@memoized
def _size_is_nonnegative(x: Dim) -> bool:
    if isinstance(x, int):
        return x >= 0
    # Count each atom from its least value; a polynomial with no negative factor is then >= 0.
    shifted: dict[Atom, Dim] = {}
    for atom in atoms_of(x):
        least = atom.least_size if isinstance(atom, Division) else 1
        if least is None:
            return False
        shifted[atom] = atom.expr + least
    if all(factor > 0 for _, factor in x.terms):
        return True
    counted = sum(product(shifted[atom] for atom in monomial) * factor for monomial, factor in x.terms)
    return all(factor > 0 for _, factor in terms_of(counted))


def is_nonnegative(x: Dim) -> bool:
    """Whether x >= 0 can be shown for every size and index. False means unknown."""
    if isinstance(x, int):
        return x >= 0
    bounds = value_range(x)
    return bounds is not None and _size_is_nonnegative(bounds[0])


@memoized
def is_within(x: Dim, extent: Dim) -> bool:
    bounds = value_range(x)
    return (
        bounds is not None
        and _size_is_nonnegative(bounds[0])
        and _size_is_nonnegative(extent - 1 - bounds[1])
    )


def _split(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """(whole, rest) with x == whole * divisor + rest, taking out the terms that divide."""
    if isinstance(divisor, int):
        whole = from_terms(
            (monomial, factor // divisor)
            for monomial, factor in terms_of(x)
            if not monomial or factor % divisor == 0
        )
    else:
        parts = (
            [from_terms([(varying, 1)]) * coefficient for varying, coefficient in _coefficients(x).items()]
            if len(divisor.terms) > 1
            else [from_terms([term]) for term in terms_of(x)]
        )
        whole = sum(divide_exactly(part, divisor) or 0 for part in parts)
    return whole, x - whole * divisor


def _common_factor(a: Dim, b: Dim) -> Dim:
    match terms_of(a), terms_of(b):
        case ((a_atoms, a_factor),), ((b_atoms, b_factor),):
            shared = tuple(
                sorted(atom for atom in set(a_atoms) if atom in b_atoms and isinstance(atom, Symbol))
            )
            return from_terms([(shared, math.gcd(a_factor, b_factor))])
    return a if _size_is_nonnegative(a - 1) and divide_exactly(b, a) is not None else 1


def _low_digit(x: Dim, divisor: Dim) -> tuple[Dim, Dim, Dim, Dim] | None:
    """(high, divisor / base, base, low) where x == high * base + low and 0 <= low < base."""
    for coefficient in _coefficients(x).values():
        base = _common_factor(coefficient, divisor)
        if base != 1 and base != divisor:
            high, low = _split(x, base)
            if is_within(low, base) and (rest := divide_exactly(divisor, base)) is not None:
                return high, rest, base, low
    return None


@memoized
def _quotient(x: Dim, divisor: Dim) -> Dim:
    if divisor == 1:
        return x
    whole, rest = _split(recombine(x), divisor)
    if is_within(rest, divisor):
        return whole
    if digit := _low_digit(rest, divisor):
        return whole + digit[0] // digit[1]
    inner = lone_atom(rest)
    if isinstance(inner, Quotient):
        return whole + inner.numerator // (inner.divisor * divisor)
    if isinstance(inner, Remainder) and (count := divide_exactly(inner.divisor, divisor)) is not None:
        return whole + inner.numerator // divisor % count
    return whole + Quotient(rest, divisor).expr


@memoized
def _remainder(x: Dim, divisor: Dim) -> Dim:
    if divisor == 1:
        return 0
    _, rest = _split(recombine(x), divisor)
    if is_within(rest, divisor):
        return rest
    if digit := _low_digit(rest, divisor):
        high, count, base, low = digit
        return high % count * base + low
    shift = dict(terms_of(rest)).get((), 0)
    inner = lone_atom(rest - shift)
    if isinstance(inner, Remainder) and divide_exactly(inner.divisor, divisor) is not None:
        return (inner.numerator + shift) % divisor
    return Remainder(rest, divisor).expr


@memoized
def recombine(x: Dim) -> Dim:
    """Put digits back together: x // d * d + x % d is x, and x // d % e * d + x % d is x % (d * e)."""
    if isinstance(x, int) or len(x.terms) < 2:
        return x
    remainders = sorted({atom for atom in atoms_of(x) if isinstance(atom, Remainder)})
    for low in remainders:
        scale = from_terms(
            (rest, factor) for monomial, factor in x.terms if (rest := _without(monomial, (low,))) is not None
        )
        high = low.numerator // low.divisor
        joins = [(high, low.numerator)]
        joins += [
            (other.expr, low.numerator % (low.divisor * other.divisor))
            for other in remainders
            if other.numerator == high
        ]
        for upper, joined in joins:
            digits = (upper * low.divisor + low.expr) * scale
            if joined != upper * low.divisor + low.expr and set(terms_of(digits)) <= set(x.terms):
                return recombine(x - digits + joined * scale)
    return x
