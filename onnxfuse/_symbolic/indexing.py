"""Row-major index arithmetic."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

from onnxfuse._symbolic.expression import Dim, Variable, product, recombine

Shape: TypeAlias = tuple[Dim, ...]
Index: TypeAlias = tuple[Dim, ...]


@functools.lru_cache(maxsize=4096)
def element_count(shape: Shape) -> Dim:
    return product(shape)


def loop_index(prefix: str, shape: Sequence[Dim]) -> Index:
    """An index that runs over `shape`. An axis of size 1 needs no variable."""
    return _loop_index(prefix, tuple(shape))


@functools.lru_cache(maxsize=4096)
def _loop_index(prefix: str, shape: Shape) -> Index:
    return tuple(
        0 if size == 1 else Variable(f"{prefix}{axis}", size).expr for axis, size in enumerate(shape)
    )


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> tuple[Dim, ...]:
    """Strides without gaps, for axes stored in `order`, outermost first."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def offset_of(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    return recombine(sum(position * stride for position, stride in zip(index, strides, strict=True)))


def unflatten(position: Dim, shape: Sequence[Dim]) -> Index:
    # One axis at a time, so that each digit has the form that `recombine` looks for.
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), None)
    index: list[Dim] = [0] * len(shape)
    for axis in reversed(range(len(shape))):
        if axis == outermost:
            index[axis] = position
            break
        index[axis], position = position % shape[axis], position // shape[axis]
    return tuple(index)


def reshape_index(index: Index, source: Shape, target: Shape) -> Index:
    """The index in `target` of the element that `index` names in `source`."""
    if source and target and source[0] == target[0]:
        return (index[0], *reshape_index(index[1:], source[1:], target[1:]))
    if source and target and source[-1] == target[-1]:
        return (*reshape_index(index[:-1], source[:-1], target[:-1]), index[-1])
    return unflatten(offset_of(index, dense_strides(source)), target)
