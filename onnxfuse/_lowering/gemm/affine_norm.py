"""Recognise a norm, however it is spelled, as an affine function of its input.

Layer, RMS and L2 norms all expand to `scale * (x + shift) * gain + bias`, where the scale and the shift vary
only with the row, and the gain and the bias only with the column.
"""

import functools
import operator
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Read, Scalar, constant, unrounded, walk
from onnxfuse._ir.tensor import Placeholder
from onnxfuse._lowering.kernel_ir.kernels import Axes

_ONE: Scalar = constant(1, DataType.FLOAT)
_MINUS_ONE = constant(-1, DataType.FLOAT)
_MOST_TERMS = 8


class AffineNorm(NamedTuple):
    scale: Scalar
    shift: Scalar | None
    gain: Scalar
    bias: Scalar | None


_Term = tuple[Scalar, ...]  # the factors of a product


def as_affine_norm(value: Scalar, x: Scalar, columns: Axes, rounded_to: DataType) -> AffineNorm | None:
    """None if `value` is no such function of `x`. Roundings to the type `rounded_to` are dropped."""

    def is_of_row(y: Scalar) -> bool:
        return y.variables.isdisjoint(columns)

    def is_factor(y: Scalar) -> bool:
        return y is x or is_of_row(y) or (y.variables <= set(columns) and _is_constant(y))

    expanded: dict[Scalar, list[_Term]] = {}
    for y in walk([value], is_factor):
        terms: list[_Term] | None = None
        if is_factor(y):
            terms = [(y,)]
        elif (inner := unrounded(y, rounded_to)) is not y:
            terms = expanded[inner]
        elif isinstance(y, Apply):
            terms = _expanded(y.function, [expanded[operand] for operand in y.operands], x)
        if terms is None or len(terms) > _MOST_TERMS or y.dtype != DataType.FLOAT:
            return None
        expanded[y] = terms

    linear = [term for term in expanded[value] if x in term]
    if len(linear) != 1 or linear[0].count(x) != 1:
        return None
    common = Counter(y for y in linear[0] if y is not x)
    shifts, biases = [], []
    for term in (term for term in expanded[value] if x not in term):
        rest = list((Counter(term) - common).elements())
        if all(y.variables <= set(columns) and _is_constant(y) for y in term):
            biases.append(_product(term))
        elif common <= Counter(term) and all(map(is_of_row, rest)):
            shifts.append(_product(rest))
        else:
            return None
    return AffineNorm(
        scale=_product(y for y in common.elements() if is_of_row(y)),
        shift=functools.reduce(operator.add, shifts) if shifts else None,
        gain=_product(y for y in common.elements() if not is_of_row(y)),
        bias=functools.reduce(operator.add, biases) if biases else None,
    )


def times(a: Scalar, b: Scalar) -> Scalar:
    return a if b is _ONE else b if a is _ONE else a * b


def _product(factors: Iterable[Scalar]) -> Scalar:
    return functools.reduce(times, factors, _ONE)


def _is_constant(y: Scalar) -> bool:
    """Whether it reads only weights. Its variables cannot tell, since a single row needs none."""
    tensors = (one.tensor for one in walk([y]) if isinstance(one, Read))
    return all(isinstance(one, Placeholder) and one.data is not None for one in tensors)


def _expanded(function: str, operands: list[list[_Term]], x: Scalar) -> list[_Term] | None:
    match function, operands:
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a + [(_MINUS_ONE, *term) for term in b]
        case "neg", [a]:
            return [(_MINUS_ONE, *term) for term in a]
        case "mul", [a, b]:
            return [first + second for first in a for second in b]
        case "div", [a, [divisor]] if x not in divisor:
            return [(*term, *(1 / y for y in divisor)) for term in a]
    return None
