"""Lower a region to kernels. Its anchors decide which kind."""

from collections.abc import Callable, Sequence

from onnxfuse._ir.recurrence import Recurrence
from onnxfuse._ir.tensor import (
    Accumulation,
    Map,
    Ranking,
    Reduction,
    Scan,
    ScatterIndex,
    Tensor,
    Update,
    View,
    Window,
)
from onnxfuse._lowering.accumulation import lower_accumulation
from onnxfuse._lowering.attention.lower import lower_attention
from onnxfuse._lowering.attention.relative import lower_relative_attention
from onnxfuse._lowering.gemm.lower import lower_gemms
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.pointwise import lower_pointwise, lower_window
from onnxfuse._lowering.ranking import lower_ranking
from onnxfuse._lowering.recurrence import lower_recurrence
from onnxfuse._lowering.reduce import lower_reductions
from onnxfuse._lowering.region import NotOneKernelError, Region
from onnxfuse._lowering.scan import lower_scan
from onnxfuse._lowering.scatter_index import lower_scatter_index

Boundary = Callable[[Tensor], bool]


def lower(outputs: Sequence[Tensor], boundary: Boundary) -> Kernel:
    """One kernel that stores `outputs`, reading what `boundary` marks. Raises NotOneKernelError."""
    region = Region(outputs, boundary)
    match region.anchors:
        case []:
            return lower_pointwise(region)
        case [Window() as window]:
            return lower_window(region, window)
        case [Scan() as scan]:
            return lower_scan(region, scan)
        case [ScatterIndex() as index_map]:
            return lower_scatter_index(region, index_map)
        case [Accumulation() as accumulation]:
            return lower_accumulation(region, accumulation)
        case [Ranking() as ranking]:
            return lower_ranking(region, ranking)
    if updates := [x for x in region.anchors if isinstance(x, Update)]:
        if updates != region.anchors or len(region.following(updates)) > len(updates):
            raise NotOneKernelError("an update in place is stored before anything reads it")
        return lower_pointwise(region)
    if recurrences := [x for x in region.anchors if isinstance(x, Recurrence)]:
        return lower_recurrence(region, recurrences)
    gemms, reductions = region.contractions, [x for x in region.anchors if isinstance(x, Reduction)]
    if len(gemms) + len(reductions) < len(region.anchors):
        if any(isinstance(x, Ranking) for x in region.anchors):
            raise NotOneKernelError("a TopK shares its kernel only with pointwise work")
        raise NotOneKernelError("a window, a scan or a scatter shares its kernel only with pointwise work")
    if not gemms:
        return lower_reductions(region, reductions)
    if reductions and len(gemms) == 2 and gemms[1] in region.following(gemms[:1]):
        return lower_attention(region, *gemms)
    return lower_gemms(region, gemms, reductions)


def lower_in_steps(outputs: Sequence[Tensor], boundary: Boundary) -> list[Kernel]:
    """One kernel or, where an op has fusion barriers, one up to each. Raises NotOneKernelError."""
    try:
        return [lower(outputs, boundary)]
    except NotOneKernelError as problem:
        region = Region(outputs, boundary)
        if kernels := lower_relative_attention(region):
            return kernels
        first = problem.barrier or _up_to_first_barriers(region)
        rest = [x for x in outputs if x not in first]
        if not first or not rest:
            raise
    later = lower_in_steps(rest, lambda x: x in first or boundary(x))
    needed = {*outputs, *(x for kernel in later for x in kernel.inputs)}
    stored = [x for x in first if x in needed]
    return [lower(stored, boundary), *later] if stored else later


def _up_to_first_barriers(region: Region) -> list[Tensor]:
    """The earliest fusion barriers, and the outputs that are views of one or depend on none."""
    marked = [x for x in region.tensors if _is_barrier(x)]
    later = region.following(marked)
    barriers: list[Tensor] = [x for x in marked if later.isdisjoint(x.operands)]
    early = [x for x in region.outputs if x not in barriers and (x not in later or _is_view_of(x, barriers))]
    is_all = {*barriers, *early}.issuperset(region.outputs)
    return barriers if is_all or not barriers else barriers + early


def _is_barrier(tensor: Tensor) -> bool:
    return isinstance(tensor, Update) or (isinstance(tensor, Map) and tensor.is_fusion_barrier)


def _is_view_of(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    while tensor not in others and isinstance(tensor, Map) and tensor.view != View.NONE:
        (tensor,) = tensor.operands
    return tensor in others


def lower_apart(outputs: Sequence[Tensor], boundary: Boundary) -> list[Kernel]:
    """Several kernels for one node, split at its fusion barriers. This cannot fail."""
    stored: set[Tensor] = set()
    kernels = []

    def is_stored(tensor: Tensor) -> bool:
        return tensor in stored or boundary(tensor)

    for piece in Region(outputs, boundary).tensors:
        if piece in outputs or _is_barrier(piece):
            try:
                kernels.append(lower([piece], is_stored))
            except NotOneKernelError:
                for tensor in _smallest_steps(Region([piece], is_stored)):
                    kernels.append(lower([tensor], is_stored))
                    stored.add(tensor)
            stored.add(piece)
    return kernels


def _smallest_steps(region: Region) -> list[Tensor]:
    """Each anchor, each computed GEMM operand and each output: the last resort."""
    operands = {region.behind_views(x) for gemm in region.contractions for x in gemm.operands}
    return [x for x in region.tensors if x in region.outputs or x in region.anchors or x in operands]


def reshaped_from(tensor: Tensor, boundary: Boundary) -> Tensor | None:
    """The tensor in memory that holds `tensor`'s elements in the same order, if there is one."""
    while isinstance(tensor, Map) and not boundary(tensor):
        if tensor.view != View.RESHAPE:
            return None
        (tensor,) = tensor.operands
    return tensor if boundary(tensor) else None
