"""Recognise kernels that only concatenate whole tensors, so that producers can write in place."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnxfuse._ir.tensor import Map, Tensor, View
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._symbolic.indexing import Index


@dataclass(frozen=True)
class Move:
    """Each element of `piece` goes to `place(its index)` in `whole`."""

    piece: Tensor
    whole: Tensor
    place: Callable[[Index], Index]


def moved_pieces(kernel: Kernel, can_be_moved: Callable[[Tensor], bool]) -> list[Move]:
    """The copies that make up `kernel`, if it only concatenates tensors that `can_be_moved`. Else none."""
    if kernel.kind != "pointwise":
        return []
    moves: list[Move] = []
    for whole in kernel.outputs:
        found = _moves(Move(whole, whole, lambda index: index), kernel.inputs)
        if len(found) < 2 or not all(can_be_moved(move.piece) for move in found):
            return []
        moves += found
    return moves


def _moves(move: Move, in_memory: Collection[Tensor]) -> list[Move]:
    tensor = move.piece
    if tensor in in_memory:
        return [move]
    if not isinstance(tensor, Map):
        return []
    moves: list[Move] = []
    for link in tensor.pieces or (tensor.links if tensor.view != View.NONE else ()):
        inner = _moves(Move(link.operand, move.whole, _chained(link.up, move.place)), in_memory)
        if not inner:
            return []
        moves += inner
    return moves


def _chained(first: Callable[[Index], Index], second: Callable[[Index], Index]) -> Callable[[Index], Index]:
    return lambda index: second(first(index))
