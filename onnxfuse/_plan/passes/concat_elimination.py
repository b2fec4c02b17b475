"""Let producers store their results straight into a concatenation, which then needs no launch."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxfuse._ir.tensor import Tensor, Update
from onnxfuse._lowering.cost import MOST_TENSORS
from onnxfuse._lowering.kernel_ir.kernels import AccumulationKernel, Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._lowering.moves import moved_pieces
from onnxfuse._plan.kernel_graph import KernelGraph, PassContext


def eliminate_concats(graph: KernelGraph, context: PassContext) -> KernelGraph:
    kernels = _store_in_place(graph.kernels, graph.exposed)
    steps = [replace(graph.steps[number], kernel=kernel) for number, kernel in kernels.items()]
    launched = {x.fused_op for x in steps}
    gone = [x.fused_op for x in graph.steps if x.fused_op and x.fused_op not in launched]
    return replace(graph, steps=steps, stored_in_place=gone)


def _store_in_place(kernels: Sequence[Kernel], kept: Collection[Tensor]) -> dict[int, Kernel]:
    """The kernels that remain, by their index in `kernels`. `kept` tensors are needed afterwards."""
    remaining = dict(enumerate(kernels))
    writers: dict[Tensor, set[int]] = defaultdict(set)
    moved: set[Tensor] = set()
    fixed = {
        x for one in kernels if isinstance(one, TransferKernel | AccumulationKernel) for x in one.outputs
    }
    for number, kernel in enumerate(kernels):
        if changed := _producers_storing_for(kernel, remaining, writers):
            del remaining[number]
            moved.update(kernel.inputs)
        for place, one in (changed or {number: kernel}).items():
            remaining[place] = one
            for tensor in set(one.outputs) - fixed:
                if not isinstance(tensor, Update):  # its kernel stores only a part of it
                    writers[tensor].add(place)
    unread = moved - {x for kernel in remaining.values() for x in kernel.inputs} - set(kept)
    for number, kernel in remaining.items():
        if not unread.isdisjoint(kernel.outputs):
            remaining[number] = replace(
                kernel, stores=tuple(x for x in kernel.stores if x.tensor not in unread)
            )
    return remaining


def _producers_storing_for(
    kernel: Kernel, kernels: dict[int, Kernel], writers: dict[Tensor, set[int]]
) -> dict[int, Kernel]:
    """If `kernel` only concatenates: its producers, changed to store straight into its results."""
    changed: dict[int, Kernel] = {}
    for move in moved_pieces(kernel, writers.__contains__):
        for number in sorted(writers[move.piece]):
            producer = changed.get(number, kernels[number])
            added = (
                replace(x, tensor=move.whole, index=move.place(x.index))
                for x in producer.stores
                if x.tensor is move.piece
            )
            changed[number] = replace(producer, stores=(*producer.stores, *added))
    return changed if all(len(x.inputs) + len(x.stores) <= MOST_TENSORS for x in changed.values()) else {}
