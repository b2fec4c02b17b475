"""The few primitives that every op is written in. Each says how one element is computed."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import onnx_ir as ir

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import limits
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Conditions, Constant, IndexValue, Scalar
from onnxfuse._symbolic.expression import Dim, Expr, Lookup, is_nonnegative, is_within
from onnxfuse._symbolic.indexing import Index, Shape, dense_strides, element_count, offset_of

Combine: TypeAlias = Literal["add", "mul", "max", "min"]
Element: TypeAlias = Callable[["Reader", Index], Scalar]
Term: TypeAlias = Callable[["Reader", Index, Index], Scalar]


@dataclass(eq=False, repr=False)
class Tensor:
    """Each dimension is the constant 0 or at least 1."""

    dtype: ir.DataType
    shape: Shape
    operands: tuple[Tensor, ...] = field(default=(), kw_only=True)

    @property
    def size(self) -> Dim:
        return element_count(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(eq=False, repr=False)
class Placeholder(Tensor):
    """Already in memory: an input, or a constant with its `data`."""

    data: ir.TensorProtocol | None = None


@dataclass(eq=False, repr=False)
class ShapeTensor(Tensor):
    """A small tensor whose elements the host knows, in row-major order.

    They are symbolic sizes, NumPy scalars, or scalar expressions for floats that are computed from sizes.
    """

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Link:
    """A one-to-one match between the elements of a tensor and those of an operand."""

    operand: Tensor
    down: Callable[[Index], Index]
    up: Callable[[Index], Index]


class View(enum.IntEnum):
    NONE = 0
    STRIDED = 1  # each element is one element of the operand, found by index arithmetic alone
    RESHAPE = 2  # and their order is kept


@dataclass(eq=False, repr=False)
class Map(Tensor):
    element: Element
    links: tuple[Link, ...] = ()
    view: View = View.NONE
    is_fusion_barrier: bool = False  # a node that needs several kernels is best split here
    pieces: tuple[Link, ...] = ()  # operands that tile it; each `down` holds only within its piece
    read_whole: tuple[Tensor, ...] = ()  # operands that it needs all of, as it does those linked


@dataclass(eq=False, repr=False)
class Update(Tensor):
    """Its first operand, with some elements changed in that one's own memory."""

    changes: Shape
    change: Callable[[Reader, Index], tuple[Index, Scalar]]  # the place and the value of one


@dataclass(eq=False, repr=False)
class Reduction(Tensor):
    """Reduces its one operand over `axes`, which stay as axes of size 1."""

    combine: Combine
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Scan(Tensor):
    """An inclusive scan of its one operand along `axis`."""

    combine: Combine
    axis: int


@dataclass(eq=False, repr=False)
class ScatterIndex(Tensor):
    """A scatter's index map: element (row, n) is the last column where the operand's row holds n, or -1."""


@dataclass(eq=False, repr=False)
class Accumulation(Tensor):
    """Its first operand, with each element of the second combined into it in row-major order.

    An update's index is its place, except that `target` gives what stands for its axes `writers`.
    """

    combine: Combine
    writers: range
    target: Callable[[Reader, Index], Index]


@dataclass(eq=False, repr=False)
class Ranking(Tensor):
    """The first places along `axis`, in the stably sorted order of its one operand. NaN is the largest."""

    MOST: ClassVar[int] = 2048  # places, which a GPU keeps in shared memory

    axis: int
    is_descending: bool


@dataclass(eq=False, repr=False)
class Window(Tensor):
    """A sliding window, as in pooling or depthwise convolution: each element reduces `term` over `taps`."""

    combine: Combine
    taps: Shape
    term: Term
    name: Literal["pool", "conv"]


@dataclass(eq=False, repr=False)
class Contraction(Tensor):
    """Each element sums a * b over `k`. M and N follow from which operand reads which axis."""

    k: Shape
    a: Term
    b: Term
    name: Literal["gemm", "conv"]
    a_block: int = 0  # if set, a kernel may round a to int8, with a scale for each block of this many k


@dataclass(eq=False, repr=False)
class CollectiveResult(Tensor):
    """The result of a collective over each rank's one operand. Both are treated as flat buffers."""

    pattern: Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]


def identity_of(combine: Combine, dtype: ir.DataType) -> Constant:
    lowest, highest = limits(dtype)
    return scalar.constant({"add": 0, "mul": 1, "max": lowest, "min": highest}[combine], dtype)


def known_scalar(value: Any, dtype: ir.DataType) -> Scalar:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Expr):
        return scalar.cast(scalar.position(value), dtype)
    return scalar.constant(value, dtype)


class Reader:
    """Gives the expression for an element, inlining every Map up to the tensors in `boundary`."""

    def __init__(self, boundary: Callable[[Tensor], bool]) -> None:
        self.boundary = boundary
        self.guard: Conditions = ()
        self.elements: dict[tuple[Tensor, Index, Conditions], Scalar] = {}
        self._lookups: dict[tuple[Scalar, Dim, Conditions, Problem], Lookup] = {}

    def __call__(self, tensor: Tensor, index: Index) -> Scalar:
        key = (tensor, index, self.guard)
        if key not in self.elements:
            self.elements[key] = self.element(tensor, index)
        return self.elements[key]

    def element(self, tensor: Tensor, index: Index) -> Scalar:
        if isinstance(tensor, ShapeTensor):
            return _shape_tensor_element(tensor, index)
        if isinstance(tensor, Placeholder) and tensor.data is not None and tensor.size == 1:
            return scalar.constant(tensor.data.numpy().reshape(()), tensor.dtype)
        if isinstance(tensor, Placeholder) or self.boundary(tensor):
            return scalar.read(tensor, index, self.guard)
        if isinstance(tensor, Map):
            return tensor.element(self, index)
        return scalar.read(tensor, index)

    def when(self, conditions: Iterable[Dim], then: Callable[[], Scalar], otherwise: Scalar) -> Scalar:
        """`then()` where every condition is >= 0; elsewhere it touches no memory."""
        open_conditions = tuple(x for x in conditions if not is_nonnegative(x))
        if any(is_nonnegative(-x - 1) for x in open_conditions):
            return otherwise
        outer = self.guard
        self.guard = tuple(dict.fromkeys(outer + open_conditions))
        try:
            return scalar.select(scalar.inside(open_conditions), then(), otherwise)
        finally:
            self.guard = outer

    def lookup(self, value: Scalar, extent: Dim, problem: Problem = Problem.INDEX) -> Dim:
        """`value` as an index into an axis of size `extent`, counted from the end if negative."""
        if isinstance(value, Constant | IndexValue):
            direct = int(value.value) if isinstance(value, Constant) else value.value
            for index in (direct, direct + extent):
                if is_within(index, extent):
                    return index
        key = (value, extent, self.guard, problem)
        if key not in self._lookups:
            self._lookups[key] = Lookup(len(self._lookups), *key)
        return self._lookups[key].expr


def _shape_tensor_element(tensor: ShapeTensor, index: Index) -> Scalar:
    place = offset_of(index, dense_strides(tensor.shape))
    if isinstance(place, int):
        return known_scalar(tensor.values[min(max(place, 0), len(tensor.values) - 1)], tensor.dtype)
    choices = [known_scalar(value, tensor.dtype) for value in tensor.values]
    result = choices[-1]
    for number in reversed(range(len(choices) - 1)):
        if choices[number] is not choices[number + 1]:
            result = scalar.select(scalar.inside((number - place,)), choices[number], result)
    return result
