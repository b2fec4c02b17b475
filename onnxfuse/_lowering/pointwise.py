"""Lower pointwise regions and sliding windows, whose output elements are independent."""

from onnxfuse._ir.scalar import read
from onnxfuse._ir.tensor import Update, Window
from onnxfuse._lowering.kernel_ir.kernels import Axes, BundleKernel, Kernel, MapKernel, ReduceOp, Store
from onnxfuse._lowering.region import Region, axes_of, place_of
from onnxfuse._symbolic.indexing import loop_index


def lower_pointwise(region: Region) -> Kernel:
    """Outputs whose elements map one to one share a loop nest. The others still share the launch."""
    pending = [x for x in region.outputs if not isinstance(x, Update)]
    domains: list[Axes] = []
    stores = []
    while pending:
        index = loop_index("i", pending[-1].shape)
        places = region.matching({pending[-1]: index})
        for output in list(pending):
            if (place := place_of(output, places)) is not None:
                stores.append(Store(output, place, region.at(output, place), len(domains)))
                pending.remove(output)
        domains.append(axes_of(index))
    for update in (x for x in region.outputs if isinstance(x, Update)):
        index = loop_index("i", update.changes)
        stores.append(Store(update, *update.change(region.at, index), len(domains)))
        domains.append(axes_of(index))
    if len(domains) == 1:
        return MapKernel(kind="pointwise", stores=tuple(stores), axes=domains[0])
    return BundleKernel(kind="pointwise", stores=tuple(stores), domains=tuple(domains))


def lower_window(region: Region, window: Window) -> Kernel:
    index, taps = loop_index("i", window.shape), loop_index("t", window.taps)
    op = ReduceOp(read(window, index), window.combine, window.term(region.at, index, taps))
    return MapKernel(
        kind=window.name,
        stores=region.epilogue(op.result),
        axes=axes_of(index),
        taps=axes_of(taps),
        reduction=op,
    )
