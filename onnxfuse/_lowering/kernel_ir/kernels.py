"""The kernel IR: what a kernel computes, independent of threads, tiles and memory layout.

A kernel is a set of loops and the scalar expressions of its prologues and epilogues. An accumulator or a
reduction's result appears in those as a Read, whose value the template supplies.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TypeAlias

from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Predicate, Read, Scalar, position, walk
from onnxfuse._ir.tensor import Combine, Tensor
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Atom, Dim, Variable, lookups_in, variables_of
from onnxfuse._symbolic.indexing import Index, dense_strides, element_count, offset_of, unflatten

Axes: TypeAlias = tuple[Variable, ...]  # nested loops, outermost first

_USUAL_TILE = 96
# `Store.part` for the reduced value of a group or of a whole tensor, as opposed to an element or a row.
REDUCED = -1


def extent_of(*groups: Iterable[Variable]) -> Dim:
    return element_count(tuple(variable.extent for axes in groups for variable in axes))


def unflatten_axes(flat: Dim, axes: Axes) -> dict[Atom, Dim]:
    """Each of `axes` in terms of one row-major index over them all."""
    return dict(zip(axes, unflatten(flat, [axis.extent for axis in axes]), strict=True))


def flat_index(axes: Axes) -> Dim:
    """The row-major index over `axes`: the inverse of `unflatten_axes`."""
    return offset_of([axis.expr for axis in axes], dense_strides([axis.extent for axis in axes]))


@lru_cache(maxsize=1024)
def tiles_over(axes: Axes) -> Dim:
    """About how many tiles cover `axes`. Each of them loads the other operand again."""
    return (extent_of(axes) + _USUAL_TILE - 1) // _USUAL_TILE


def as_plain_load(operand: Scalar) -> Read | None:
    """The Read that `operand` consists of, if it is a plain load or a load padded with one value.

    An indirect load does not count: its index must be loaded first, under the operand's own bounds.
    """
    match operand:
        case Apply(function="select", operands=(Predicate(conditions=conditions), Read() as read, fill)):
            is_padded = set(conditions) == set(read.guard) and not fill.variables
            return as_plain_load(read) if is_padded else None
    return operand if isinstance(operand, Read) and not operand.lookups else None


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    index: Index
    value: Scalar
    part: int = 0  # which loop nest it is in, where a kernel has several


@dataclass(frozen=True)
class ReduceOp:
    result: Read
    combine: Combine
    value: Scalar
    # Set when `value` is (x - mean(x))^2, to x, so that one pass over x can find the result.
    variance_of: Scalar | None = None


def values_of(holders: Iterable[Store | ReduceOp]) -> tuple[Scalar, ...]:
    return tuple(x.value for x in holders)


@dataclass(frozen=True)
class Work:
    """Expressions, and the loops they are evaluated in."""

    axes: Axes
    scalars: tuple[Scalar, ...]
    repeats: Dim = 1  # zero for what only unusual data needs


@dataclass(frozen=True)
class Kernel:
    kind: str
    stores: tuple[Store, ...]
    precision: str = field(default="fp32", kw_only=True)  # how float32 operands are multiplied

    @property
    def loops(self) -> list[Axes]:
        """The groups of axes that a template flattens into one loop each."""
        raise NotImplementedError

    @property
    def work(self) -> list[Work]:
        raise NotImplementedError

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        """The values that the template computes itself."""
        return ()

    @property
    def operand_work(self) -> list[Work]:
        """The expressions of the GEMM operands, prologues included."""
        return []

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return tuple(scalar for work in self.operand_work for scalar in work.scalars)

    def stores_of(self, part: int) -> list[Store]:
        return [store for store in self.stores if store.part == part]

    @property
    def gemm_flops(self) -> Dim:
        return 0

    @cached_property
    def scalars(self) -> list[Scalar]:
        supplied = set(self.supplied)
        roots = [root for work in self.work for root in work.scalars]
        return [scalar for scalar in walk(roots, supplied.__contains__) if scalar not in supplied]

    @cached_property
    def reads(self) -> list[Read]:
        return [scalar for scalar in self.scalars if isinstance(scalar, Read)]

    @property
    def usual_reads(self) -> list[Read]:
        """Without those that only unusual data needs."""
        return self.reads

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(read.tensor for read in self.reads))

    @cached_property
    def outputs(self) -> list[Tensor]:
        return list(dict.fromkeys(store.tensor for store in self.stores))

    @property
    def stored_values(self) -> tuple[Scalar, ...]:
        return values_of(self.stores)


@dataclass(frozen=True)
class MapKernel(Kernel):
    """Elementwise over `axes`. With a `reduction`, each point first reduces a window of `taps`."""

    axes: Axes
    taps: Axes = ()
    reduction: ReduceOp | None = None

    @property
    def loops(self) -> list[Axes]:
        return [self.axes, self.taps]

    @property
    def work(self) -> list[Work]:
        window = [Work(self.axes + self.taps, (self.reduction.value,))] if self.reduction else []
        indirect = (position(x) for store in self.stores for x in store.index if lookups_in(x))
        return [*window, Work(self.axes, (*self.stored_values, *indirect))]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        return (self.reduction.result,) if self.reduction else ()

    @property
    def gemm_flops(self) -> Dim:
        return 2 * extent_of(self.axes, self.taps) if self.kind == "conv" else 0


@dataclass(frozen=True)
class ScatterIndexKernel(MapKernel):
    """An atomic-max scatter: its one store has an indirect index, and unwritten elements hold -1."""


@dataclass(frozen=True)
class AccumulationKernel(Kernel):
    """Does its one store over `axes`, and then combines each `update` into that tensor, in order.

    Only updates that differ in the `writers` alone can meet, and they do if they have the same `slot`.
    """

    axes: Axes
    before: Axes
    writers: Axes
    after: Axes
    update: Store
    combine: Combine
    slot: Dim
    slots: Dim

    @property
    def copy(self) -> MapKernel:
        return MapKernel(kind=self.kind, stores=self.stores, axes=self.axes)

    @property
    def update_scalars(self) -> tuple[Scalar, ...]:
        return self.update.value, position(self.slot)

    @property
    def loops(self) -> list[Axes]:
        return [self.axes, self.before + self.writers + self.after]

    @property
    def work(self) -> list[Work]:
        return [*self.copy.work, Work(self.loops[1], self.update_scalars)]


@dataclass(frozen=True)
class BundleKernel(Kernel):
    """Horizontally fused pointwise kernels over different shapes, which share only the launch."""

    domains: tuple[Axes, ...]

    @property
    def members(self) -> list[MapKernel]:
        return [
            MapKernel(
                kind=self.kind,
                stores=tuple(replace(store, part=0) for store in self.stores_of(part)),
                axes=axes,
                precision=self.precision,
            )
            for part, axes in enumerate(self.domains)
        ]

    @property
    def loops(self) -> list[Axes]:
        return list(self.domains)

    @property
    def work(self) -> list[Work]:
        return [work for member in self.members for work in member.work]


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    """Row reductions, each of which may use the results of earlier ones. The `totals` reduce all elements."""

    rows: Axes
    columns: Axes
    reductions: tuple[ReduceOp, ...]
    totals: tuple[ReduceOp, ...] = ()

    @property
    def loops(self) -> list[Axes]:
        return [self.rows, self.columns]

    @property
    def row_stores(self) -> list[Store]:
        return [x for x in self.stores_of(0) if variables_of(*x.index).isdisjoint(self.columns)]

    @property
    def element_stores(self) -> list[Store]:
        return [x for x in self.stores_of(0) if not variables_of(*x.index).isdisjoint(self.columns)]

    @property
    def work(self) -> list[Work]:
        return [
            Work(self.rows + self.columns, values_of([*self.reductions, *self.totals, *self.element_stores])),
            Work(self.rows, values_of(self.row_stores)),
            Work((), values_of(self.stores_of(REDUCED))),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        return tuple(op.result for op in (*self.reductions, *self.totals))


@dataclass(frozen=True)
class ScanKernel(ReduceKernel):
    """An inclusive scan: its one reduction gives, at each column, the result for the row up to there."""


@dataclass(frozen=True)
class RankingKernel(Kernel):
    """At each of a row's `ranks`, the `result` is the column whose `value` has that rank."""

    rows: Axes
    columns: Axes
    ranks: Axes
    value: Scalar
    is_descending: bool
    result: Read

    @property
    def loops(self) -> list[Axes]:
        return [self.rows, self.columns, self.ranks]

    @property
    def work(self) -> list[Work]:
        return [
            Work(self.rows + self.columns, (self.value,)),
            Work(self.rows + self.ranks, self.stored_values),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        return (self.result,)


@dataclass(frozen=True)
class CausalBound:
    """A causal mask hides all but a query's first `keys`. Later queries see no fewer."""

    keys: Dim
    score: Scalar  # of those first keys
    mask_threshold: float  # masked keys still contribute to a row whose largest score is at most this


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """qk = scale * Q K^T; probability = softmax(score) over the keys; result = weight V."""

    dtype: DataType
    batch: Axes
    queries: Axes
    keys: Axes
    head_dim: Axes
    v_head_dim: Axes
    query: Scalar
    key: Scalar
    value: Scalar
    qk: Read
    scale: float
    score: Scalar
    probability: Scalar
    is_shifted: bool  # the model subtracts the largest score; if not, a row can overflow or vanish into NaN
    weight: Scalar  # proportional to the probability, unless that is NaN
    result: Read
    causal_bound: CausalBound | None = None

    @property
    def loops(self) -> list[Axes]:
        return [self.batch, self.queries, self.keys, self.head_dim, self.v_head_dim]

    @property
    def operand_work(self) -> list[Work]:
        return [
            Work(self.batch + self.queries + self.head_dim, (self.query,)),
            Work(self.batch + self.keys + self.head_dim, (self.key,), tiles_over(self.queries)),
            Work(self.batch + self.keys + self.v_head_dim, (self.value,), tiles_over(self.queries)),
        ]

    @property
    def work(self) -> list[Work]:
        return [
            *self.operand_work,
            Work(self.batch + self.queries + self.keys, (self.score, self.weight)),
            Work(self.batch + self.queries + self.v_head_dim, self.stored_values),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        return self.qk, self.probability, self.result

    @property
    def gemm_flops(self) -> Dim:
        return (
            2
            * extent_of(self.batch, self.queries, self.keys)
            * (extent_of(self.head_dim) + extent_of(self.v_head_dim))
        )
