"""Make sure that run-time checks cover every element, even one that a region's kernels slice away."""

import contextlib
from collections.abc import Iterable, Sequence, Set

from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._ir.tensor import Contraction, Map, Ranking, Reader, Reduction, Scan, Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.lower import Boundary, lower, lower_apart
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._symbolic.expression import Lookup
from onnxfuse._symbolic.indexing import loop_index


def with_checks(kernels: Sequence[Kernel], checks: Sequence[Tensor], boundary: Boundary) -> list[Kernel]:
    """`kernels`, extended to compute every element of `checks`, within the last launch if possible."""
    stored = [x for kernel in kernels for x in kernel.outputs]
    done = _computed_whole(stored, boundary, set(checks)) if checks else set()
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


def _computed_whole(stored: Iterable[Tensor], boundary: Boundary, checks: Set[Tensor]) -> set[Tensor]:
    found, pending = set(), list(stored)
    while pending:
        if (tensor := pending.pop()) not in found and not boundary(tensor):
            found.add(tensor)
            pending += (x for x in _read_whole(tensor) if x not in checks or _looks_up(tensor, x, boundary))
    return found


def _looks_up(reader: Tensor, check: Tensor, boundary: Boundary) -> bool:
    """Whether `reader` still indexes by `check`. A gather from a broadcast table drops its index."""
    if not isinstance(reader, Map):
        return True
    at = Reader(boundary)
    element = reader.element(at, loop_index("i", reader.shape))
    own = [scalar for (tensor, _, _), scalar in at.elements.items() if tensor is check]
    return _lookups_in(own) <= _lookups_in([element])


def _lookups_in(scalars: Iterable[Scalar]) -> set[Lookup]:
    return {lookup for x in walk(scalars) for lookup in x.lookups}


def _read_whole(tensor: Tensor) -> Sequence[Tensor]:
    """The operands that `tensor` is known to need every element of."""
    match tensor:
        case Map():
            return [*tensor.read_whole, *(x.operand for x in (*tensor.links, *tensor.pieces))]
        case Reduction() | Scan() | Ranking() | Contraction(name="gemm"):
            return tensor.operands
    return ()
