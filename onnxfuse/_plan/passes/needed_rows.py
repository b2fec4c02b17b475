"""Compute only the rows that later kernels read, as when a classifier takes one token of the last layer.

It goes back from the last kernel. If all that is read of a kernel's results comes from a range of one of its
loops, the loop shrinks to that range, and so do the results. The kernel then reads less in turn.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from onnxfuse._ir.scalar import Read, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    AttentionKernel,
    Axes,
    Kernel,
    MapKernel,
    ReduceKernel,
    Store,
)
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._plan.kernel_graph import KernelGraph, KernelStep, PassContext
from onnxfuse._plan.passes.kernel_editing import may_edit_loop, with_accesses, with_loop
from onnxfuse._plan.passes.row_ranges import RowRange, covering_both, ranges_read, split_row
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Quotient,
    Remainder,
    Variable,
    divide_exactly,
    lone_atom,
)
from onnxfuse._symbolic.indexing import Index

# A range of one loop, as a RowRange of width 1.
_Cut = tuple[Variable, RowRange]


def keep_needed_rows(graph: KernelGraph, context: PassContext) -> KernelGraph:
    demand, steps = _Demand(graph, context.trace.shape_env.nonnegative), list[KernelStep]()
    for step in reversed(graph.steps):
        for kernel in [step.kernel] if step.ring else demand.narrowed(step.kernel):
            demand.note(kernel, may_change=not step.ring)
            steps.append(step if kernel is step.kernel else replace(step, kernel=kernel))
    if not (ranges := demand.chosen):
        return graph
    kept = {x: rows.rows_of(x) for x, rows in ranges.items()}

    def moved(tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
        return (kept[tensor], ranges[tensor].kept_index(tensor, index)) if tensor in kept else (tensor, index)

    steps = [
        x
        if kept.keys().isdisjoint([*x.kernel.inputs, *x.kernel.outputs])
        else replace(x, kernel=with_accesses(x.kernel, moved))
        for x in reversed(steps)
    ]
    aliases = {kept.get(x, x): kept.get(original, original) for x, original in graph.aliases.items()}
    return replace(graph, steps=steps, aliases=aliases, cut_from={new: old for old, new in kept.items()})


class _Demand:
    """What the kernels so far, which are the later ones, read of each tensor."""

    def __init__(self, graph: KernelGraph, guards: Collection[Dim]) -> None:
        self._owner, self._guards = graph.owner, guards
        self._aliases: dict[Tensor, list[Tensor]] = defaultdict(list)
        for alias in graph.aliases:
            self._aliases[graph.owner(alias)].append(alias)
        self._ranges: dict[Tensor, list[RowRange]] = {}  # each holds all that is read
        self._need_whole(graph.results.values())
        self._written = written = set[Tensor]()
        for kernel in graph.kernels:
            owners = set(map(graph.owner, kernel.outputs))
            self._need_whole([*(owners & written), *(x for x in kernel.outputs if x in graph.aliases)])
            written |= owners
        self.chosen: dict[Tensor, RowRange] = {}

    def note(self, kernel: Kernel, may_change: bool) -> None:
        if not may_change or isinstance(kernel, TransferKernel):
            self._need_whole([*kernel.inputs, *kernel.outputs])
            return
        indices = walk(lookup.source for x in kernel.scalars for lookup in x.lookups)
        self._need_whole(x.tensor for x in indices if isinstance(x, Read))
        for read in kernel.reads:
            owner = self._owner(read.tensor)
            if owner in self._written and (known := self._ranges.get(owner)) != []:
                found = ranges_read(read, self._guards)
                self._ranges[owner] = found if known is None else covering_both(known, found)

    def narrowed(self, kernel: Kernel) -> list[Kernel]:
        """What takes the place of `kernel`."""
        if not any(map(self._ranges.get, kernel.outputs)):
            return [kernel]
        if isinstance(kernel, GemmKernel) and len(kernel.parts) > 1:
            # Attention may need other rows of the queries than of the keys and values beside them.
            by_cut: dict[_Cut | None, list[int]] = defaultdict(list)
            for part in range(len(kernel.parts)):
                by_cut[self._cut_of(_with_parts(kernel, [part]))].append(part)
            if len(by_cut) > 1:
                return [self._shortened(_with_parts(kernel, parts)) for parts in by_cut.values()]
        return [self._shortened(kernel)]

    def _need_whole(self, tensors: Iterable[Tensor]) -> None:
        self._ranges |= {self._owner(x): [] for x in tensors}

    def _shortened(self, kernel: Kernel) -> Kernel:
        if (cut := self._cut_of(kernel)) is None:
            return kernel
        for store in kernel.stores:
            rows = dict(self._cuts(store))[cut]
            self.chosen |= dict.fromkeys([store.tensor, *self._aliases[store.tensor]], rows)
        return _over_range(kernel, *cut)

    def _cut_of(self, kernel: Kernel) -> _Cut | None:
        if not kernel.stores or len(kernel.stores) > len(kernel.outputs):
            return None
        first, *others = (dict(self._cuts(x)) for x in kernel.stores)
        shared = (cut for cut in first if all(cut in x for x in others))
        return next(
            (x for x in shared if x[0] in _independent_loops(kernel) and may_edit_loop(kernel, x[0])), None
        )

    def _cuts(self, store: Store) -> Iterator[tuple[_Cut, RowRange]]:
        """Each range that is read of the store's tensor and that one loop makes."""
        for rows in self._ranges.get(store.tensor, ()):
            axis = rows.axis_of(store.tensor)
            if axis is None or any(rows.axis_of(x) is None for x in self._aliases[store.tensor]):
                continue
            loop = lone_atom(split_row(store.index[axis], store.tensor.shape[axis], rows.period)[1])
            if isinstance(loop, Remainder) and loop.divisor == rows.period:
                loop = lone_atom(loop.numerator)
            if isinstance(loop, Variable) and divide_exactly(loop.extent, rows.period) is not None:
                yield (loop, rows._replace(width=1)), rows


def _over_range(kernel: Kernel, loop: Variable, rows: RowRange) -> Kernel:
    extent = rows.kept_of(loop.extent)
    new = None if extent == 1 else Variable(loop.name, extent)
    kept = new.expr if new else 0
    values: dict[Atom, Dim] = {loop: rows.original_row(kept, loop.extent)}
    if loop.extent != rows.period:  # only the guards know that the range lies within a period
        values[Quotient(loop.expr, rows.period)] = kept // rows.length
        values[Remainder(loop.expr, rows.period)] = rows.start + kept % rows.length
    return with_loop(kernel, loop, new, values)


def _independent_loops(kernel: Kernel) -> Axes:
    """Those whose turns share nothing."""
    match kernel:
        case GemmKernel(kind="gemm") if kernel.groups is None or kernel.groups.height == 1:
            return kernel.batch + kernel.m
        case AttentionKernel():
            return kernel.batch + kernel.queries
        case ReduceKernel(totals=()):
            return kernel.rows
        case MapKernel(reduction=None) if type(kernel) is MapKernel:
            return kernel.axes
    return ()


def _with_parts(kernel: GemmKernel, numbers: list[int]) -> GemmKernel:
    stores = (replace(x, part=place) for place, part in enumerate(numbers) for x in kernel.stores_of(part))
    return replace(kernel, parts=tuple(kernel.parts[x] for x in numbers), stores=tuple(stores))
