"""Lower a scatter that combines its updates, with pointwise prologues."""

from onnxfuse._ir.tensor import Accumulation
from onnxfuse._lowering.kernel_ir.kernels import AccumulationKernel, Kernel, Store
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of
from onnxfuse._symbolic.indexing import dense_strides, element_count, loop_index, offset_of


def lower_accumulation(region: Region, result: Accumulation) -> Kernel:
    if list(region.outputs) != [result]:
        raise NotOneKernelError("a scatter's elements are final only after its last update", barrier=[result])
    (x, updates, _), first, end = result.operands, result.writers.start, result.writers.stop
    own, index = loop_index("i", result.shape), loop_index("u", updates.shape)
    target = result.target(region.at, index)
    extents = result.shape[first : first + len(target)]
    return AccumulationKernel(
        kind="pointwise",
        stores=(Store(result, own, region.at(x, own)),),
        axes=axes_of(own),
        before=axes_of(index[:first]),
        writers=axes_of(index[first:end]),
        after=axes_of(index[end:]),
        update=Store(result, (*index[:first], *target, *index[end:]), region.at(updates, index)),
        combine=result.combine,
        slot=offset_of(target, dense_strides(extents)),
        slots=element_count(extents),
    )
