"""Lower a scatter's index map, which gives the last update that writes each element."""

from onnx_ir import DataType

from onnxfuse._ir.scalar import cast, position
from onnxfuse._ir.tensor import ScatterIndex
from onnxfuse._lowering.kernel_ir.kernels import Kernel, ScatterIndexKernel, Store
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of
from onnxfuse._symbolic.indexing import loop_index


def lower_scatter_index(region: Region, index_map: ScatterIndex) -> Kernel:
    if list(region.outputs) != [index_map]:
        raise NotOneKernelError(
            "a scatter must know all of its indices before it writes any", barrier=[index_map]
        )
    (indices,) = index_map.operands
    row, column = index = loop_index("i", indices.shape)
    destination = region.at.lookup(region.at(indices, index), index_map.shape[1])
    store = Store(index_map, (row, destination), cast(position(column), DataType.INT32))
    return ScatterIndexKernel(kind="pointwise", stores=(store,), axes=axes_of(index))
