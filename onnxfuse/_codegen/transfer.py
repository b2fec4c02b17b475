"""A transfer's call. It has no code, since MPI or NCCL carries it out."""

from onnxfuse._codegen.launch import Choice, Code, KernelCall, Message, Sizes, Transfer
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.transfer import Piece, TransferKernel
from onnxfuse._symbolic.expression import Symbol, evaluate, leaves_of


class TransferGenerator:
    def __init__(self, kernel: TransferKernel) -> None:
        self._kernel, self._buffers = kernel, tuple(dict.fromkeys([*kernel.inputs, *kernel.outputs]))
        sizes = [size for x in (*kernel.sent, *kernel.received) for size in (x.start, x.length)]
        sizes += [size for x in kernel.terms if not isinstance(x, str) for size in x]
        self.symbols = [x for x in leaves_of(*sizes) if isinstance(x, Symbol)]

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        def message(piece: Piece) -> Message:
            start, nbytes = (
                evaluate(x, sizes) * byte_size(piece.tensor.dtype) for x in (piece.start, piece.length)
            )
            return Message(self._buffers.index(piece.tensor), start, nbytes, piece.peer)

        kernel = self._kernel
        terms = " ".join(
            x if isinstance(x, str) else str([evaluate(y, sizes) for y in x]) for x in kernel.terms
        )
        sent, received = (tuple(map(message, x)) for x in (kernel.sent, kernel.received))
        transfer = Transfer(kernel.kind, kernel.inputs[0].dtype, sent, received, terms)
        code = Code(kernel.kind, "")
        return [
            KernelCall(code, kernel.kind, terms, (0, 0, 0), 0, 0, self._buffers, (), (), {}, None, transfer)
        ]

    def candidates(self, sizes: Sizes) -> list[Choice]:
        return []
