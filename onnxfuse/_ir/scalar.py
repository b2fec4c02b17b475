"""Target-neutral expressions for one element of a tensor.

Equal expressions are the same object, so `is` compares them and shared work is done once.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS, compute_type
from onnxfuse._support.locks import global_lock
from onnxfuse._symbolic.expression import Dim, Variable, lookups_in, variables_of
from onnxfuse._symbolic.indexing import Index

if TYPE_CHECKING:
    from onnxfuse._ir.tensor import Tensor

Operand: TypeAlias = "Scalar | float"
Conditions: TypeAlias = tuple[Dim, ...]  # they hold when each is >= 0

_PREDICATES = frozenset({"less", "less_equal", "equal"})


@dataclass(eq=False, repr=False)
class Scalar:
    dtype: DataType

    @property
    def arguments(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Dim, ...]:
        return ()

    def __post_init__(self) -> None:
        self.lookups = lookups_in(*self.indices)
        self.dependencies: tuple[Scalar, ...] = self.arguments + tuple([x.source for x in self.lookups])
        self.variables: frozenset[Variable] = variables_of(*self.indices).union(
            *[x.variables for x in self.dependencies]
        )

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Scalar:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Scalar:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        """Integers round toward zero, as in ONNX."""
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("less_equal", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return apply("xor", self, other)

    def __invert__(self) -> Scalar:
        return apply("not", self)


@dataclass(eq=False, repr=False)
class Constant(Scalar):
    value: Any  # a NumPy scalar of the dtype


@dataclass(eq=False, repr=False)
class IndexValue(Scalar):
    """An index or a size, as a number."""

    value: Dim

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.value,)


@dataclass(eq=False, repr=False)
class Predicate(Scalar):
    conditions: Conditions

    @property
    def indices(self) -> tuple[Dim, ...]:
        return self.conditions


@dataclass(eq=False, repr=False)
class Read(Scalar):
    """An element of a tensor. Where `guard` fails, nothing is read and the value is zero."""

    tensor: Tensor
    index: Index
    guard: Conditions

    @property
    def indices(self) -> tuple[Dim, ...]:
        return self.index + self.guard


@dataclass(eq=False, repr=False)
class Apply(Scalar):
    """One of the few primitives that every target implements."""

    function: str
    operands: tuple[Scalar, ...]

    @property
    def arguments(self) -> tuple[Scalar, ...]:
        return self.operands


_Kind = TypeVar("_Kind", bound=Scalar)
_interned: weakref.WeakValueDictionary[tuple[type, Hashable], Any] = weakref.WeakValueDictionary()
_interning = global_lock()


def _intern(kind: type[_Kind], *fields: Any, key: Hashable = None) -> _Kind:
    # Objects enter the key by id, so that the table keeps no model alive.
    entry = (kind, fields if key is None else key)
    with _interning:
        scalar = _interned.get(entry)
        if scalar is None:
            scalar = _interned[entry] = kind(*fields)
    return scalar


def constant(value: Any, dtype: DataType) -> Constant:
    return _whole_constant(value, dtype) if type(value) is int else _constant(value, dtype)


@functools.lru_cache(maxsize=1024)
def _whole_constant(value: int, dtype: DataType) -> Constant:
    """Shape arithmetic asks for the same few many thousands of times. Floats cannot be keys: -0.0 == 0.0."""
    return _constant(value, dtype)


def _constant(value: Any, dtype: DataType) -> Constant:
    dtype = compute_type(dtype)
    with np.errstate(over="ignore"):
        number = np.asarray(value).astype(dtype.numpy())[()]
    return _intern(Constant, dtype, number, key=(dtype, number.tobytes()))


def position(value: Dim) -> Scalar:
    if isinstance(value, int):
        return constant(value, DataType.INT64)
    return _intern(IndexValue, DataType.INT64, value)


def inside(conditions: Conditions) -> Scalar:
    return _intern(Predicate, DataType.BOOL, conditions) if conditions else constant(True, DataType.BOOL)


def read(tensor: Tensor, index: Index, guard: Conditions = ()) -> Read:
    return _intern(Read, compute_type(tensor.dtype), tensor, index, guard, key=(id(tensor), index, guard))


def _apply(function: str, operands: tuple[Scalar, ...], dtype: DataType) -> Scalar:
    return _intern(Apply, dtype, function, operands, key=(dtype, function, tuple(map(id, operands))))


def _promote(operands: Iterable[Operand]) -> tuple[Scalar, ...]:
    operands = tuple(operands)
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    return tuple(x if isinstance(x, Scalar) else constant(x, dtype) for x in operands)


def apply(function: str, *operands: Operand) -> Scalar:
    scalars = _promote(operands)
    match function, scalars:
        case "add", (Apply(DataType.FLOAT, "erf", (x,)), Constant(value=1)) | (
            Constant(value=1),
            Apply(DataType.FLOAT, "erf", (x,)),
        ):
            return _one_plus_erf(x)
    return _apply(function, scalars, DataType.BOOL if function in _PREDICATES else scalars[0].dtype)


def _one_plus_erf(x: Scalar) -> Scalar:
    """1 + erf(x), as in GELU. Only its absolute error matters, which saves half the work and a division."""
    match x:
        case Apply(function="div", operands=(numerator, Constant(value=divisor))) if (
            1 <= abs(divisor) <= 2**24
        ):
            x = numerator * (1 / float(divisor))
    return apply("one_plus_erf", x)


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    first, second = _promote([if_true, if_false])
    if isinstance(condition, Constant):
        return first if condition.value else second
    reads_zero_outside = (
        isinstance(condition, Predicate)
        and isinstance(first, Read)
        and set(condition.conditions) <= set(first.guard)
    )
    if reads_zero_outside and second is constant(0, second.dtype):
        return first
    return _apply("select", (condition, first, second), first.dtype)


def cast(x: Scalar, dtype: DataType) -> Scalar:
    """ONNX's Cast, without saturation: a narrow target rounds, though the result stays in a wider type."""
    wide = compute_type(dtype)
    if isinstance(x, Constant) and (x.dtype not in FLOATS or wide in FLOATS):
        x = constant(x.value, wide)
    if x.dtype != wide:
        x = _apply("cast", (x,), wide)
    return x if wide == dtype else apply(f"round_{dtype.name.lower()}", x)


def unrounded(x: Scalar, dtype: DataType) -> Scalar:
    """What `x` was before it was rounded to the narrow type `dtype`, if it was."""
    return x.operands[0] if isinstance(x, Apply) and x.function == f"round_{dtype.name.lower()}" else x


def bit_field(byte: Scalar, first: Dim, count: int) -> Scalar:
    """`count` bits of an unsigned byte, from bit `first` up."""
    return apply("bit_field", byte, position(first), count)


def maximum(a: Operand, b: Operand) -> Scalar:
    """NaN if either is."""
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Scalar:
    return apply("min", a, b)


def equal(a: Operand, b: Operand) -> Scalar:
    return apply("equal", a, b)


def is_nan(x: Scalar) -> Scalar:
    return ~equal(x, x)


def with_operands(x: Apply, operands: Iterable[Scalar]) -> Scalar:
    return _apply(x.function, tuple(operands), x.dtype)


def with_reads(root: Scalar, change: Callable[[Read], Scalar]) -> Scalar:
    """`root` with each read changed. A read that only supplies an indirect index stays."""
    changed: dict[Scalar, Scalar] = {}
    for x in walk([root], lambda x: isinstance(x, Read)):
        if isinstance(x, Apply):
            changed[x] = with_operands(x, map(changed.__getitem__, x.operands))
        else:
            changed[x] = change(x) if isinstance(x, Read) else x
    return changed[root]


def with_indices(root: Scalar, change: Callable[[Dim], Dim]) -> Scalar:
    """`root`, which has no lookups, with each index changed."""
    changed: dict[Scalar, Scalar] = {}
    for x in walk([root]):
        match x:
            case Apply():
                changed[x] = with_operands(x, map(changed.__getitem__, x.operands))
            case Read():
                changed[x] = read(x.tensor, tuple(map(change, x.index)), tuple(map(change, x.guard)))
            case Predicate():
                changed[x] = inside(tuple(map(change, x.conditions)))
            case _:
                changed[x] = position(change(x.value)) if isinstance(x, IndexValue) else x
    return changed[root]


def walk(roots: Iterable[Scalar], stop: Callable[[Scalar], bool] = lambda _: False) -> Iterator[Scalar]:
    """The scalars that `roots` depend on, once each, in post-order. It does not descend past `stop`."""
    seen: set[Scalar] = set()
    path: list[tuple[Scalar, Iterator[Scalar]]] = []
    pending = iter(list(roots))
    while True:
        for scalar in pending:
            if scalar not in seen:
                seen.add(scalar)
                if scalar.dependencies and not stop(scalar):
                    path.append((scalar, pending))
                    pending = iter(scalar.dependencies)
                    break
                yield scalar
        else:
            if not path:
                return
            finished, pending = path.pop()
            yield finished
