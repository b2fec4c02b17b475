"""Find a causal mask's bound for each query, so that a kernel can skip the masked key tiles.

The mask must follow from positions: by a comparison, in this kernel or in the one that stored the mask, or by
being a constant triangle. Whatever else is combined with it, such as padding, may be any data.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.scalar import (
    Apply,
    Constant,
    IndexValue,
    Predicate,
    Read,
    Scalar,
    cast,
    constant,
    inside,
    select,
    walk,
    with_operands,
)
from onnxfuse._ir.tensor import Map, Placeholder, Reader, Tensor
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, CausalBound
from onnxfuse._symbolic.expression import (
    Dim,
    Lookup,
    Variable,
    is_nonnegative,
    leaves_of,
    substitute,
    variables_of,
)

_MOST_INLINED = 60  # tensors behind a stored mask
_HIDING_SCORE = -1000  # exp of half of this is zero
_POSITION_TYPES = (DataType.INT32, DataType.INT64)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
}
_FOLDABLE: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not": np.invert,
    "xor": np.bitwise_xor,
}


def with_causal_bound(kernel: AttentionKernel) -> AttentionKernel:
    (key,) = kernel.keys
    factors = (
        x for x in walk([kernel.weight], lambda x: x is kernel.probability) if x is not kernel.probability
    )
    if not kernel.queries or any(key in variables_of(*x.indices) for x in factors):
        return kernel
    definitions = {x: definition(x, key) for x in kernel.reads if key in x.variables}
    conditions = (x for scalar in walk([kernel.score, *definitions.values()]) for x in _conditions(scalar))
    # Scores and data are only assumed to stay some way below the largest value of their type.
    ceiling = float(ml_dtypes.finfo(kernel.qk.tensor.dtype.numpy()).max) / 8
    for keys in dict.fromkeys(_first_hidden(x, key) for x in conditions):
        if keys is None or (queries := _with_position_first(kernel.queries, keys)) is None:
            continue
        hidden = _Side(key, keys, True, definitions).simplified(kernel.score)
        if (highest := _upper_bound(hidden, ceiling)) <= _HIDING_SCORE:
            visible = _Side(key, keys, False, definitions).simplified(kernel.score)
            # A mask that is causal and nothing more need not be read at all.
            both = select(inside((keys - 1 - key.expr,)), visible, hidden)
            score = both if _reads_of(both, kernel) < _reads_of(kernel.score, kernel) else kernel.score
            return replace(
                kernel, queries=queries, score=score, causal_bound=CausalBound(keys, visible, highest / 2)
            )
    return kernel


def _reads_of(score: Scalar, kernel: AttentionKernel) -> set[Scalar]:
    return {kernel.qk, *(x for x in walk([score], lambda x: x is kernel.qk) if isinstance(x, Read))}


def definition(read: Read, key: Variable) -> Scalar:
    """What `read` would be if the pointwise work behind it had not been stored."""
    if read.guard:
        return read
    inlined, pending = set[Tensor](), [read.tensor]
    while pending and len(inlined) < _MOST_INLINED:
        if isinstance(tensor := pending.pop(0), Map) and tensor not in inlined:
            inlined.add(tensor)
            pending += tensor.operands
    found = Reader(lambda x: x not in inlined)(read.tensor, read.index)
    return _rebuilt(found, lambda x: _as_triangle(x, key) if isinstance(x, Read) else x)


def _rebuilt(root: Scalar, change: Callable[[Scalar], Scalar]) -> Scalar:
    done: dict[Scalar, Scalar] = {}
    for x in walk([root], lambda x: not isinstance(x, Apply)):
        done[x] = change(
            with_operands(x, [done[operand] for operand in x.operands]) if isinstance(x, Apply) else x
        )
    return done[root]


_Triangle = tuple[
    int, Any, Any
]  # the lower triangle's last diagonal; its value if uniform; the value above it
_triangles: weakref.WeakKeyDictionary[Tensor, _Triangle | None] = weakref.WeakKeyDictionary()


def _as_triangle(read: Read, key: Variable) -> Scalar:
    tensor = read.tensor
    if not isinstance(tensor, Placeholder) or tensor.data is None or tensor.rank < 2 or read.guard:
        return read
    if key not in variables_of(read.index[-1]):
        return read
    if tensor not in _triangles:
        _triangles[tensor] = _find_triangle(tensor.data.numpy())
    if (found := _triangles[tensor]) is None:
        return read
    diagonal, below, above = found
    lower = read if below is None else constant(below, tensor.dtype)
    return select(inside((diagonal + read.index[-2] - read.index[-1],)), lower, constant(above, tensor.dtype))


def _find_triangle(values: np.ndarray) -> _Triangle | None:
    matrices = values.reshape(-1, *values.shape[-2:])
    above, below = matrices[0, 0, -1], matrices[0, -1, 0]
    differs = (matrices != above).any(axis=0)
    if not differs.any():
        return None
    rows, columns = differs.shape
    lasts = columns - 1 - differs[:, ::-1].argmax(axis=1)
    diagonal = int((lasts - np.arange(rows))[differs.any(axis=1)].max())
    is_even = (matrices == below).all(axis=0)[np.tri(rows, columns, diagonal, dtype=bool)].all()
    return diagonal, below if is_even else None, above


def as_position(x: Scalar) -> Dim | None:
    """`x` as an index, if it is arithmetic on indices alone."""
    if x.dtype not in _POSITION_TYPES:
        return None
    if isinstance(x, IndexValue | Constant):
        return x.value if isinstance(x, IndexValue) else int(x.value)
    if not isinstance(x, Apply) or x.function not in ("cast", *_ARITHMETIC):
        return None
    operands = list(map(as_position, x.operands))
    if None in operands:
        return None
    return operands[0] if x.function == "cast" else _ARITHMETIC[x.function](*operands)


def _conditions(x: Scalar) -> Iterator[Dim]:
    """If `x` depends on positions alone: the expressions that are all >= 0 where it holds."""
    if isinstance(x, Predicate):
        yield from x.conditions
    elif isinstance(x, Apply) and x.function in ("less", "less_equal"):
        low, high = map(as_position, x.operands)
        if low is not None and high is not None:
            yield high - low - int(x.function == "less")


def _first_hidden(condition: Dim, key: Variable) -> Dim | None:
    """The first key at which `condition` changes its truth value."""
    rest = substitute(condition, {key: 0})
    return rest + 1 if condition == rest - key.expr else -rest if condition == rest + key.expr else None


def _with_position_first(queries: Axes, keys: Dim) -> Axes | None:
    """An order in which a tile's first query sees the fewest keys, and its last the most."""
    leaves = list(leaves_of(keys))
    positions = [axis for axis in queries if axis in leaves]
    if len(positions) != 1 or any(isinstance(x, Lookup) for x in leaves):
        return None
    (position,) = positions
    grows = keys == substitute(keys, {position: 0}) + position.expr
    return (position, *(axis for axis in queries if axis != position)) if grows else None


class _Side:
    """One side of the causal bound: the keys from `edge` on if `is_hidden`, else those before it."""

    def __init__(self, key: Variable, edge: Dim, is_hidden: bool, definitions: dict[Read, Scalar]) -> None:
        self._key, self._edge, self._is_hidden, self._definitions = key, edge, is_hidden, definitions

    def simplified(self, root: Scalar) -> Scalar:
        """`root`, constant-folded with what holds for every key on this side."""

        def simplify(x: Scalar) -> Scalar:
            if not isinstance(x, Read) or x not in self._definitions:
                return self._constant_folded(x)
            known = _rebuilt(self._definitions[x], self._constant_folded)
            return known if self._is_hidden or isinstance(known, Constant) else x

        return _rebuilt(root, simplify)

    def _holds(self, condition: Dim) -> bool | None:
        bound = _first_hidden(condition, self._key)
        if bound is None or not is_nonnegative(self._edge - bound if self._is_hidden else bound - self._edge):
            return None
        rises = condition == self._key.expr - bound
        return rises == self._is_hidden

    def _constant_folded(self, x: Scalar) -> Scalar:
        if outcomes := set(map(self._holds, _conditions(x))):
            return (
                x if None in outcomes and False not in outcomes else constant(False not in outcomes, x.dtype)
            )
        match x:
            case Apply(function="select", operands=(Constant(value=condition), a, b)):
                return a if condition else b
            case Apply(
                DataType.BOOL, "and" | "or", (Constant() as fixed, other) | (other, Constant() as fixed)
            ):
                return other if bool(fixed.value) == (x.function == "and") else fixed
            case Apply(function="add", operands=(Constant(value=0), other) | (other, Constant(value=0))):
                return other
            case Apply(function="cast", operands=(Constant() as inner,)):
                return cast(inner, x.dtype)
            case Apply(function="round_float16" | "round_bfloat16", operands=(Constant(value=value),)):
                with np.errstate(over="ignore"):
                    return constant(value.astype(x.function.removeprefix("round_")), x.dtype)
            case Apply(function=function, operands=operands) if function in _FOLDABLE:
                values = [operand.value for operand in operands if isinstance(operand, Constant)]
                if len(values) == len(operands):
                    with np.errstate(all="ignore"):
                        return constant(_FOLDABLE[function](*values), x.dtype)
        return x


def _upper_bound(root: Scalar, ceiling: float) -> float:
    bounds: dict[Scalar, float] = {}
    for x in walk([root]):
        match x:
            case Constant(value=value):
                bound = float(value)
            case Apply(function="select" | "max", operands=(*_, a, b)):
                bound = max(bounds[a], bounds[b])
            case Apply(function="min", operands=(a, b)):
                bound = min(bounds[a], bounds[b])
            case Apply(function="add", operands=(a, b)):
                bound = bounds[a] + bounds[b]
            case Apply(
                function="mul", operands=(a, Constant(value=factor)) | (Constant(value=factor), a)
            ) if factor > 0:
                bound = bounds[a] * float(factor)
            case Apply(function="div", operands=(a, Constant(value=divisor))) if divisor > 0:
                bound = bounds[a] / float(divisor)
            case Apply(function="round_float16" | "round_bfloat16", operands=(a,)):
                bound = bounds[a]
            case _:
                bound = ceiling
        bounds[x] = math.inf if math.isnan(bound) or x.dtype not in FLOATS else bound
    return bounds[root]
