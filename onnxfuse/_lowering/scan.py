"""Lower a scan along rows, with its pointwise prologue and epilogue."""

from onnxfuse._ir.scalar import read
from onnxfuse._ir.tensor import Scan
from onnxfuse._lowering.kernel_ir.kernels import Kernel, ReduceOp, ScanKernel
from onnxfuse._lowering.region import Region, axes_of
from onnxfuse._ops.compose import replaced
from onnxfuse._symbolic.indexing import loop_index


def lower_scan(region: Region, scan: Scan) -> Kernel:
    index = loop_index("i", scan.shape)
    op = ReduceOp(read(scan, index), scan.combine, region.at(scan.operands[0], index))
    rows, columns = axes_of(replaced(index, scan.axis)), axes_of((index[scan.axis],))
    return ScanKernel(
        kind="reduce", stores=region.epilogue(op.result), rows=rows, columns=columns, reductions=(op,)
    )
