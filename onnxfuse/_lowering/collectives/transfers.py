"""Collectives as steps of a plan: a transfer between ranks, with kernels that arrange what it moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from onnxfuse._ir.tensor import CollectiveResult, ShapeTensor, Tensor
from onnxfuse._lowering.kernel_ir.kernels import Axes, Kernel, Work
from onnxfuse._lowering.lower import Boundary, lower, reshaped_from
from onnxfuse._lowering.region import Region
from onnxfuse._ops.compose import reshape
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Shape

# Words and shapes that describe a transfer. Ranks whose terms are equal have sends that meet.
Terms = tuple[str | Shape, ...]


class Piece(NamedTuple):
    """Neighbouring elements of a row-major tensor, and the rank that they go to or come from."""

    tensor: Tensor
    start: Dim
    length: Dim
    peer: int = 0

    @classmethod
    def whole(cls, tensor: Tensor, peer: int = 0) -> "Piece":
        return cls(tensor, 0, tensor.size, peer)


@dataclass(frozen=True)
class TransferKernel(Kernel):
    """Its kind is a collective of one piece, or an "exchange", in which sends and receives go together."""

    sent: tuple[Piece, ...]
    received: tuple[Piece, ...]
    terms: Terms

    @property
    def loops(self) -> list[Axes]:
        return []

    @property
    def work(self) -> list[Work]:
        return []

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(x.tensor for x in self.sent))

    @cached_property
    def outputs(self) -> list[Tensor]:
        return list(dict.fromkeys(x.tensor for x in self.received))


def terms_about(tensor: Tensor) -> Terms:
    return tensor.dtype.name.lower(), tensor.shape


def in_memory(tensor: Tensor, boundary: Boundary, kernels: list[Kernel]) -> Tensor:
    """A stored tensor with these elements in this order. If there is none, `kernels` gains what makes it."""
    found = reshaped_from(tensor, boundary)
    if found is None or isinstance(found, ShapeTensor):
        found = reshape(tensor, tensor.shape)
        kernels.append(lower([found], boundary))
    return found


def lower_blocking(outputs: Sequence[Tensor], boundary: Boundary, terms: Terms) -> list[Kernel]:
    """The steps of one collective node, each of which waits for the one before."""
    kernels: list[Kernel] = []
    stored: set[Tensor] = set()

    def is_stored(tensor: Tensor) -> bool:
        return tensor in stored or boundary(tensor)

    for collected in (x for x in Region(outputs, boundary).tensors if isinstance(x, CollectiveResult)):
        source = in_memory(collected.operands[0], is_stored, kernels)
        target = next((x for x in outputs if reshaped_from(x, [collected].__contains__)), collected)
        kernels.append(
            TransferKernel(collected.pattern, (), (Piece.whole(source),), (Piece.whole(target),), terms)
        )
        stored.add(target)
    return kernels + [lower([x], is_stored) for x in outputs if x not in stored]
