"""Collectives as steps of a plan: a transfer between ranks, with kernels that arrange what it moves."""

from collections.abc import Sequence

from onnxfuse._ir.tensor import CollectiveResult, ShapeTensor, Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel, TransferRange, TransferSignature
from onnxfuse._lowering.lower import Boundary, lower, reshaped_from
from onnxfuse._lowering.region import Region
from onnxfuse._ops.compose import reshape


def signature_of(tensor: Tensor) -> TransferSignature:
    return tensor.dtype.name.lower(), tensor.shape


def in_memory(tensor: Tensor, boundary: Boundary, kernels: list[Kernel]) -> Tensor:
    """A stored tensor with these elements in this order. If there is none, a copy is added to `kernels`."""
    found = reshaped_from(tensor, boundary)
    if found is None or isinstance(found, ShapeTensor):
        found = reshape(tensor, tensor.shape)
        kernels.append(lower([found], boundary))
    return found


def lower_blocking(
    outputs: Sequence[Tensor], boundary: Boundary, signature: TransferSignature
) -> list[Kernel]:
    """The steps of one collective node, each of which waits for the one before."""
    kernels: list[Kernel] = []
    stored: set[Tensor] = set()

    def is_stored(tensor: Tensor) -> bool:
        return tensor in stored or boundary(tensor)

    for result in (x for x in Region(outputs, boundary).tensors if isinstance(x, CollectiveResult)):
        source = in_memory(result.operands[0], is_stored, kernels)
        target = next((x for x in outputs if reshaped_from(x, [result].__contains__)), result)
        kernels.append(
            TransferKernel(
                kind=result.pattern,
                stores=(),
                sent=(TransferRange.whole(source),),
                received=(TransferRange.whole(target),),
                signature=signature,
            )
        )
        stored.add(target)
    return kernels + [lower([x], is_stored) for x in outputs if x not in stored]
