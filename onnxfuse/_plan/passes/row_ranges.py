"""The rows of a tensor that a kernel reads, described so that a reshape does not change the description."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from onnxfuse._ir.scalar import Read
from onnxfuse._ir.tensor import Tensor
from onnxfuse._ops.compose import replaced, strided
from onnxfuse._symbolic.expression import (
    Dim,
    Remainder,
    Variable,
    divide_exactly,
    from_terms,
    is_nonnegative,
    lone_atom,
    recombine,
    terms_of,
    variables_of,
)
from onnxfuse._symbolic.indexing import Index, dense_strides


class RowRange(NamedTuple):
    """In row-major order, with `width` elements to a row: `length` rows from `start`, in every `period`."""

    width: Dim
    period: Dim
    start: Dim
    length: Dim

    def axis_of(self, tensor: Tensor) -> int | None:
        """The axis that counts the rows, if there is one."""
        for axis, stride in enumerate(dense_strides(tensor.shape)):
            if stride == self.width and divide_exactly(tensor.shape[axis], self.period) is not None:
                return axis
        return None

    def contains(self, other: "RowRange") -> bool:
        before = other.start - self.start
        is_alike = (self.width, self.period) == (other.width, other.period)
        return is_alike and is_nonnegative(before) and is_nonnegative(self.length - other.length - before)

    def kept_of(self, extent: Dim) -> Dim:
        return extent // self.period * self.length

    def original_row(self, kept: Dim, extent: Dim) -> Dim:
        """The place of a kept row among all `extent` rows."""
        if extent == self.period:
            return self.start + kept
        return kept // self.length * self.period + self.start + kept % self.length

    def kept_index(self, tensor: Tensor, index: Index) -> Index:
        """The place in `rows_of(tensor)` of an element that is in the range."""
        axis = self.axis_of(tensor)
        assert axis is not None
        periods, row = split_row(index[axis], tensor.shape[axis], self.period)
        return replaced(index, axis, recombine(periods * self.length + row - self.start))

    def rows_of(self, tensor: Tensor) -> Tensor:
        axis = self.axis_of(tensor)
        assert axis is not None
        extent = tensor.shape[axis]
        return strided(
            tensor,
            replaced(tensor.shape, axis, self.kept_of(extent)),
            lambda index: replaced(index, axis, self.original_row(index[axis], extent)),
        )


def ranges_read(read: Read, guards: Collection[Dim]) -> list[RowRange]:
    """Each holds all that `read` touches, and leaves out much of the tensor. All `guards` are at least 0."""
    if read.guard:  # only the guard keeps its index in bounds
        return []

    def holds(x: Dim) -> bool:
        return any(is_nonnegative(x - guard) for guard in (0, *guards))

    shape, ranges = read.tensor.shape, []
    for place, extent, width in zip(read.index, shape, dense_strides(shape), strict=True):
        for period in _periods(place, extent):
            found = _start_and_length(split_row(place, extent, period)[1])
            if found and _is_much_less(found[1], period):
                start, length = found
                if period == extent or (holds(start) and holds(period - start - length)):
                    ranges.append(RowRange(width, period, start, length))
    return ranges


def covering_both(first: list[RowRange], second: list[RowRange]) -> list[RowRange]:
    """Of the ranges that hold one read or the other, those that hold both."""
    pairs = [pair for a in first for b in second for pair in ((a, b), (b, a))]
    return list(dict.fromkeys(outer for outer, inner in pairs if outer.contains(inner)))


def _periods(place: Dim, extent: Dim) -> Iterator[Dim]:
    """An axis may merge several, as the rows of a Gemm do a batch and its tokens."""
    yield extent
    for monomial, factor in terms_of(place):
        if factor > 0 and any(x.variables for x in monomial):
            period = from_terms([(tuple(x for x in monomial if not x.variables), factor)])
            if period not in (1, extent) and divide_exactly(extent, period) is not None:
                yield period


def split_row(place: Dim, extent: Dim, period: Dim) -> tuple[Dim, Dim]:
    """The whole periods that loops add to a `place` among `extent` rows, and the rest."""
    if extent == period:
        return 0, place
    terms = (from_terms([x]) for x in terms_of(place))
    periods = sum(divide_exactly(x, period) or 0 for x in terms if variables_of(x))
    return periods, place - periods * period


def _start_and_length(row: Dim) -> tuple[Dim, Dim] | None:
    start = from_terms(x for x in terms_of(row) if not variables_of(from_terms([x])))
    if row == start:
        return start, 1
    match lone_atom(row - start):
        case Variable(extent=length):
            return start, length
        case Remainder(numerator=numerator, divisor=length) if _takes_every_value(numerator, length):
            return start, length
    return None


def _takes_every_value(numerator: Dim, divisor: Dim) -> bool:
    """Otherwise the range could reach past the tensor."""
    loop = lone_atom(numerator)
    return isinstance(loop, Variable) and divide_exactly(loop.extent, divisor) is not None


def _is_much_less(length: Dim, period: Dim) -> bool:
    if isinstance(period, int):
        return not isinstance(length, int) or 2 * length <= period
    return not isinstance(period - length, int)
