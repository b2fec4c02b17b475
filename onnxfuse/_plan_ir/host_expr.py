"""Expressions that the host evaluates from a run's sizes: grids, byte counts, offsets and scalar arguments.

Unlike the index algebra of `_symbolic`, they have min and max, and no normal form. A constant is a plain
`int`, so one formula serves concrete and symbolic sizes alike.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir import real_sizes
from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Scalar, walk
from onnxfuse._symbolic.expression import Atom, Dim, Division, Expr, Quotient, terms_of

Sizes: TypeAlias = Mapping[Any, int]  # by the symbol's name

SYMBOL, CALL = "symbol", "call"
_INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": lambda a, b: a if a < b else b,  # faster than the built-in
    "max": lambda a, b: a if a > b else b,
    "gcd": math.gcd,
    "==": operator.eq,
}
_interned: weakref.WeakValueDictionary[tuple[str, tuple[Any, ...]], HostOp] = weakref.WeakValueDictionary()


class HostOp:
    """A symbol, an integer operation, or a typed one such as `float32.mul`. All are interned."""

    __slots__ = ("__weakref__", "op", "operands")
    op: str
    operands: tuple[Any, ...]  # expressions, or a symbol's name

    def __new__(cls, op: str, *operands: Any) -> HostOp:
        if (found := _interned.get((op, operands))) is None:
            found = _interned[op, operands] = super().__new__(cls)
            found.op, found.operands = op, operands
        return found

    def __bool__(self) -> bool:
        raise TypeError("a decision on a size must go through a guard")

    def __add__(self, other: HostExpr) -> HostExpr:
        return self if other == 0 else HostOp("+", self, other)

    def __sub__(self, other: HostExpr) -> HostExpr:
        return self if other == 0 else HostOp("-", self, other)

    def __rsub__(self, other: int) -> HostExpr:
        return HostOp("-", other, self)

    def __mul__(self, other: HostExpr) -> HostExpr:
        return 0 if other == 0 else self if other == 1 else HostOp("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: HostExpr) -> HostExpr:
        return self if other == 1 else HostOp("//", self, other)

    def __rfloordiv__(self, other: int) -> HostExpr:
        return HostOp("//", other, self)

    def __mod__(self, other: HostExpr) -> HostExpr:
        return 0 if other == 1 else HostOp("%", self, other)

    def __rmod__(self, other: int) -> HostExpr:
        return HostOp("%", other, self)


HostExpr: TypeAlias = int | HostOp
Number = TypeVar("Number", int, HostExpr)  # a formula of ints gives an int


def ceil_div(a: Number, b: Number) -> Number:
    return (a + (b - 1)) // b


def round_up(a: Number, multiple: Number) -> Number:
    return ceil_div(a, multiple) * multiple


def minimum(*operands: Number) -> Number:
    return _reduced("min", operands)


def maximum(*operands: Number) -> Number:
    return _reduced("max", operands)


def gcd(*operands: Number) -> Number:
    return _reduced("gcd", operands)


def _reduced(op: str, operands: Sequence[Any]) -> Any:
    constants = [x for x in operands if isinstance(x, int)]
    rest = [x for x in dict.fromkeys(operands) if not isinstance(x, int)]
    rest += [functools.reduce(_INTEGER_OPS[op], constants)] if constants else []
    return functools.reduce(functools.partial(HostOp, op), rest)


def equal(a: HostExpr, b: HostExpr) -> HostExpr:
    """1 or 0."""
    return int(a == b) if isinstance(a, int) and isinstance(b, int) else HostOp("==", a, b)


def call(function: str, *arguments: HostExpr) -> HostOp:
    """The result of a C function that a built library holds. No `Evaluator` takes it."""
    return HostOp(CALL, function, *arguments)


def host(x: Dim | HostExpr) -> HostExpr:
    """A size of the index algebra as a host expression."""
    return _polynomial(x) if isinstance(x, Expr) else x


@functools.lru_cache(maxsize=4096)
def _polynomial(x: Expr) -> HostExpr:
    total: HostExpr = 0
    for monomial, factor in sorted(terms_of(x), key=lambda term: (term[1] < 0, not term[0])):
        term = functools.reduce(operator.mul, map(_atom, monomial), 1) * abs(factor)
        total = total + term if factor > 0 else total - term
    return total


def _atom(atom: Atom) -> HostExpr:
    if not isinstance(atom, Division):
        return HostOp(SYMBOL, str(atom))
    numerator, divisor = host(atom.numerator), host(atom.divisor)
    return numerator // divisor if isinstance(atom, Quotient) else numerator % divisor


def host_scalar(root: Scalar) -> HostExpr:
    """A typed value that a model computes from sizes, such as `float(height) * 0.7`."""
    done: dict[Scalar, HostExpr] = {}
    for x in walk([root]):
        dtype = x.dtype.name.lower()
        if isinstance(x, Apply):
            done[x] = HostOp(f"{dtype}.{x.function}", *map(done.__getitem__, x.operands))
        elif isinstance(x, Constant):
            done[x] = HostOp(f"{dtype}.from_bits", real_sizes.bits_of(x.value))
        else:
            assert isinstance(x, IndexValue)
            done[x] = HostOp(f"{dtype}.from_size", host(x.value))
    return done[root]


def bits(x: HostExpr) -> HostExpr:
    """The bit pattern of a typed value, as an unsigned integer."""
    return HostOp("bits", x)


def postorder(roots: Iterable[Any]) -> Iterator[HostOp]:
    """Each operation once, after its operands."""
    seen: set[HostOp] = set()
    pending = [(x, False) for x in reversed(list(roots))]
    while pending:
        x, is_ready = pending.pop()
        if is_ready:
            yield x
        elif isinstance(x, HostOp) and x not in seen:
            seen.add(x)
            pending += [(x, True), *((operand, False) for operand in reversed(x.operands))]


class Evaluator:
    """Evaluates several expressions at once, and each shared subexpression only once."""

    def __init__(self, roots: Iterable[HostExpr]) -> None:
        roots = list(roots)
        ops = list(postorder(roots))
        symbols, computed = [x for x in ops if x.op == SYMBOL], [x for x in ops if x.op != SYMBOL]
        operands = (*roots, *(operand for x in computed for operand in x.operands))
        self._constants = list(dict.fromkeys(x for x in operands if isinstance(x, int)))
        registers = {x: number for number, x in enumerate([*self._constants, *symbols, *computed])}
        self._symbols = [x.operands[0] for x in symbols]
        self._program = [
            (_function(x.op, len(x.operands)), registers[x.operands[0]], registers[x.operands[-1]])
            for x in computed
        ]
        self._results = [registers[x] for x in roots]

    def __call__(self, sizes: Sizes) -> list[Any]:
        registers = self._constants + [sizes[name] for name in self._symbols]
        for function, a, b in self._program:
            registers.append(function(registers[a], registers[b]))
        return [registers[x] for x in self._results]


def evaluate(x: HostExpr, sizes: Sizes) -> int:
    return x if isinstance(x, int) else _evaluator_of(x)(sizes)[0]


@functools.lru_cache(maxsize=4096)
def _evaluator_of(x: HostOp) -> Evaluator:
    return Evaluator([x])


@functools.cache
def _function(op: str, arity: int) -> Callable[[Any, Any], Any]:
    """Takes two operands. A unary operation is given its own twice."""
    if op in _INTEGER_OPS:
        return _INTEGER_OPS[op]
    if op == "bits":
        return lambda x, _: real_sizes.bits_of(x)
    type_name, function = op.split(".")
    dtype = DataType[type_name.upper()]
    if function == "from_bits":
        return lambda x, _: real_sizes.from_bits(x, dtype)
    if function == "from_size":
        return lambda x, _: np.int64(x)
    return lambda *operands: real_sizes.applied(function, dtype, *operands[:arity])
