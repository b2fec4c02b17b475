"""Look up a relative position's bias once for each distance, and not for each pair of tokens.

A result whose rows and columns choose a table's entry only by their difference is constant along its
diagonals, so one element of each is stored.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Read, Scalar, cast, position, read, walk, with_operands
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.attention.causal import as_position
from onnxfuse._lowering.kernel_ir.kernels import Axes, BundleKernel, Kernel, MapKernel, Store
from onnxfuse._plan.kernel_graph import KernelGraph, PassContext
from onnxfuse._plan.passes.kernel_editing import with_accesses
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Lookup,
    Variable,
    leaves_of,
    lone_atom,
    substitute,
)
from onnxfuse._symbolic.indexing import Index


class _Diagonals(NamedTuple):
    """`tensor` has the other axes of the original, and then one for the distance."""

    tensor: Tensor
    row_axis: int
    column_axis: int
    rows: Dim

    def index_of(self, original: Index) -> Index:
        others = (x for axis, x in enumerate(original) if axis not in (self.row_axis, self.column_axis))
        return *others, original[self.column_axis] - original[self.row_axis] + self.rows - 1


def store_by_distance(graph: KernelGraph, context: PassContext) -> KernelGraph:
    found: dict[Tensor, _Diagonals] = {}

    def shortened(axes: Axes, stores: list[Store]) -> tuple[Axes, list[Store]]:
        if len(stores) == 1 and (pair := _pair_of(stores[0], axes)) and _may_move(graph, stores[0].tensor):
            found[stores[0].tensor], axes, store = _by_distance(stores[0], axes, *pair)
            return axes, [store]
        return axes, stores

    def moved(tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
        return (found[tensor].tensor, found[tensor].index_of(index)) if tensor in found else (tensor, index)

    steps = []
    for step in graph.steps:
        kernel = _with_domains(step.kernel, shortened)
        if found and not found.keys().isdisjoint(kernel.inputs):
            kernel = with_accesses(kernel, moved)
        steps.append(step if kernel is step.kernel else replace(step, kernel=kernel))
    return replace(graph, steps=steps)


def _with_domains(kernel: Kernel, change: Callable[[Axes, list[Store]], tuple[Axes, list[Store]]]) -> Kernel:
    """`kernel` with each of its pointwise loop nests changed."""
    if not isinstance(kernel, BundleKernel) and (type(kernel) is not MapKernel or kernel.reduction):
        return kernel
    old = kernel.domains if isinstance(kernel, BundleKernel) else (kernel.axes,)
    domains, stores = zip(*(change(x, kernel.stores_of(part)) for part, x in enumerate(old)), strict=True)
    if domains == old:
        return kernel
    kernel = replace(kernel, stores=tuple(itertools.chain(*stores)))
    return (
        replace(kernel, domains=domains)
        if isinstance(kernel, BundleKernel)
        else replace(kernel, axes=domains[0])
    )


def _pair_of(store: Store, axes: Axes) -> tuple[int, int] | None:
    """The axes of the rows and the columns, if the store is a lookup by their distance."""
    if not isinstance(store.value, Read) or not store.value.lookups:
        return None
    loops = {
        loop: axis
        for axis, (place, extent) in enumerate(zip(store.index, store.tensor.shape, strict=True))
        if isinstance(loop := lone_atom(place), Variable) and loop.extent == extent
    }
    if set(loops) != set(axes) or sum(x != 0 for x in store.index) > len(axes):
        return None
    pairs = itertools.combinations((x for x in loops if x in store.value.variables), 2)
    return next(((loops[a], loops[b]) for a, b in pairs if _needs_only_distance(store.value, a, b)), None)


def _needs_only_distance(value: Scalar, row: Variable, column: Variable) -> bool:
    if any(lookup.guard or not isinstance(x, Read) for x in walk([value]) for lookup in x.lookups):
        return False
    for x in walk([value], lambda x: as_position(x) is not None):
        if (place := as_position(x)) is not None:
            may_wrap = any(y.dtype != DataType.INT64 for y in walk([x]) if isinstance(y, Apply))
            if may_wrap or substitute(place, {row: 0, column: column.expr - row.expr}) != place:
                return False
        elif not {row, column}.isdisjoint(leaves_of(*x.indices)):
            return False
    return True


def _may_move(graph: KernelGraph, tensor: Tensor) -> bool:
    """Whether one kernel writes it, and all that sees it is a load that `with_accesses` changes."""
    indices = walk(lookup.source for kernel in graph.kernels for x in kernel.scalars for lookup in x.lookups)
    return (
        tensor not in graph.exposed
        and sum(x.tensor is tensor for kernel in graph.kernels for x in kernel.stores) == 1
        and not any(isinstance(x, Read) and x.tensor is tensor for x in indices)
    )


def _by_distance(store: Store, axes: Axes, row_axis: int, column_axis: int) -> tuple[_Diagonals, Axes, Store]:
    tensor, pair = store.tensor, (row_axis, column_axis)
    row, column = (next(x for x in axes if x.expr == store.index[axis]) for axis in pair)
    distance = Variable(column.name, row.extent + column.extent - 1)
    others = [axis for axis in range(tensor.rank) if axis not in pair]
    short = Placeholder(tensor.dtype, (*(tensor.shape[axis] for axis in others), distance.extent))
    index = *(store.index[axis] for axis in others), distance.expr
    value = _placed(store.value, {row: row.extent - 1, column: distance.expr})
    return (
        _Diagonals(short, row_axis, column_axis, row.extent),
        (*(x for x in axes if x not in (row, column)), distance),
        replace(store, tensor=short, index=index, value=value),
    )


def _placed(root: Scalar, values: dict[Atom, Dim]) -> Scalar:
    """`root` with `values` in its arithmetic on indices, in that of its lookups too."""
    done: dict[Scalar, Scalar] = {}
    lookups: dict[Atom, Dim] = {}
    for x in walk([root], lambda x: as_position(x) is not None):
        if (place := as_position(x)) is not None:
            done[x] = cast(position(substitute(place, values)), x.dtype)
        elif isinstance(x, Read):
            for old in x.lookups:
                if old not in lookups:
                    lookups[old] = Lookup(
                        len(lookups), done[old.source], old.extent, old.guard, old.problem
                    ).expr
            index, guard = (tuple(substitute(y, lookups) for y in part) for part in (x.index, x.guard))
            done[x] = read(x.tensor, index, guard)
        else:
            done[x] = with_operands(x, map(done.__getitem__, x.operands)) if isinstance(x, Apply) else x
    return done[root]
