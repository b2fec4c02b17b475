"""Who wrote last to each place of a scatter."""

from onnx_ir import DataType

from onnxfuse._ir.scalar import cast, position
from onnxfuse._ir.tensor import ScatterIndex
from onnxfuse._lowering.kernel_ir.kernels import Kernel, ScatterIndexKernel, Store
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of
from onnxfuse._symbolic.indexing import loop_index


def lower_inversion(region: Region, inversion: ScatterIndex) -> Kernel:
    if list(region.outputs) != [inversion]:
        raise NotOneKernelError("a scatter must know all of its places before it writes any", cut=[inversion])
    (places,) = inversion.operands
    row, column = index = loop_index("i", places.shape)
    place = region.at.lookup(region.at(places, index), inversion.shape[1])
    store = Store(inversion, (row, place), cast(position(column), DataType.INT32))
    return ScatterIndexKernel("pointwise", (store,), axes_of(index))
