"""The launch of a transfer between ranks. It has no source, and is the same on every target."""

from typing import Any

from onnxfuse._codegen.generator import Generator, Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel, TransferRange
from onnxfuse._plan_ir.host_expr import HostExpr, host
from onnxfuse._plan_ir.launches import Launch, Message, Text, Transfer, Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Atom, nested_atoms


class TransferGenerator(Generator[TransferKernel, None]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        kernel, description = self.kernel, self._description()
        transfer = Transfer(
            pattern=kernel.kind,
            dtype=kernel.inputs[0].dtype,
            sent=tuple(map(self._message, kernel.sent)),
            received=tuple(map(self._message, kernel.received)),
            description=description,
        )
        buffers = tuple(range(len(self.operands)))
        return Variant((Launch(kernel=None, buffers=buffers, transfer=transfer, schedule=description),))

    @cached_property
    def atoms(self) -> list[Atom]:
        kernel = self.kernel
        sizes = [size for x in (*kernel.sent, *kernel.received) for size in (x.start, x.length)]
        return nested_atoms(*sizes, *(size for x in kernel.signature if not isinstance(x, str) for size in x))

    def _message(self, piece: TransferRange) -> Message[HostExpr]:
        start, nbytes = (host(x * byte_size(piece.tensor.dtype)) for x in (piece.start, piece.length))
        return Message(self.operands.index(piece.tensor), start, nbytes, piece.peer)

    def _description(self) -> Text:
        pieces: list[str | HostExpr] = []
        for term in self.kernel.signature:
            if isinstance(term, str):
                pieces += [" ", term]
            else:
                pieces += [" ", "[", *[x for size in term for x in (", ", host(size))][1:], "]"]
        return tuple(pieces[1:])
