"""Finish the checks that a region's kernels leave undone, as they do for a row that is sliced away."""

import contextlib
from collections.abc import Iterable, Sequence

from onnxfuse._lowering.kernels import Kernel
from onnxfuse._lowering.lower import Boundary, lower, lower_apart
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.tensor import Contraction, Map, Reduction, Scan, Tensor


def with_checks(kernels: Sequence[Kernel], checks: Sequence[Tensor], boundary: Boundary) -> list[Kernel]:
    """Kernels that also compute every element of `checks`, in the last one's launch where that can be."""
    stored = [x for kernel in kernels for x in kernel.outputs]
    done = _computed_whole(stored, boundary) if checks else set()
    if not (undone := [x for x in checks if x not in done]):
        return list(kernels)
    for earlier, shared in ((kernels[:-1], kernels[-1:]), (kernels, ())):
        outputs = [*undone, *(x for kernel in shared for x in kernel.outputs)]
        with contextlib.suppress(NotOneKernelError):
            return [*earlier, lower(outputs, _after(earlier, boundary))]
    return [*kernels, *lower_apart(undone, _after(kernels, boundary))]


def _after(kernels: Sequence[Kernel], boundary: Boundary) -> Boundary:
    stored = {x for kernel in kernels for x in kernel.outputs}
    return lambda x: x in stored or boundary(x)


def _computed_whole(stored: Iterable[Tensor], boundary: Boundary) -> set[Tensor]:
    found, pending = set(), list(stored)
    while pending:
        if (tensor := pending.pop()) not in found and not boundary(tensor):
            found.add(tensor)
            pending += _read_whole(tensor)
    return found


def _read_whole(tensor: Tensor) -> Sequence[Tensor]:
    """The operands that `tensor` is known to need every element of."""
    match tensor:
        case Map():
            return [*tensor.read_whole, *(x.operand for x in (*tensor.links, *tensor.pieces))]
        case Reduction() | Scan() | Contraction(name="gemm"):
            return tensor.operands
    return ()
