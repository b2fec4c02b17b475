"""Who wrote last to each place of a scatter."""

from dataclasses import dataclass

from onnx_ir import DataType

from onnxfuse._ir.scalar import cast, position
from onnxfuse._ir.tensor import ScatterIndex
from onnxfuse._lowering.kernel_ir.kernels import Kernel, MapKernel, Store, Work
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of
from onnxfuse._symbolic.indexing import loop_index


@dataclass(frozen=True)
class ScatterIndexKernel(MapKernel):
    """Its one store goes to a looked-up place. The largest value stays, and -1 where nothing is stored."""

    @property
    def work(self) -> list[Work]:
        (store,) = self.stores
        return [Work(self.axes, (store.value, *map(position, store.index)))]


def lower_inversion(region: Region, inversion: ScatterIndex) -> Kernel:
    if list(region.outputs) != [inversion]:
        raise NotOneKernelError("a scatter must know all of its places before it writes any", cut=[inversion])
    (places,) = inversion.operands
    row, column = index = loop_index("i", places.shape)
    place = region.at.lookup(region.at(places, index), inversion.shape[1])
    store = Store(inversion, (row, place), cast(position(column), DataType.INT32))
    return ScatterIndexKernel("pointwise", (store,), axes_of(index))
