"""A transfer between ranks, as a step of a plan."""

from dataclasses import dataclass
from typing import NamedTuple

from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Axes, Kernel, Work
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Shape

# Words and shapes that describe a transfer. Ranks compare them to check that their sends and receives match.
TransferSignature = tuple[str | Shape, ...]


class TransferRange(NamedTuple):
    """A contiguous range of a row-major tensor, and the rank that it goes to or comes from."""

    tensor: Tensor
    start: Dim
    length: Dim
    peer: int = 0

    @classmethod
    def whole(cls, tensor: Tensor, peer: int = 0) -> "TransferRange":
        return cls(tensor, 0, tensor.size, peer)


@dataclass(frozen=True)
class TransferKernel(Kernel):
    """Its `kind` is a collective over one range, or "exchange" for grouped sends and receives."""

    sent: tuple[TransferRange, ...]
    received: tuple[TransferRange, ...]
    signature: TransferSignature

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
