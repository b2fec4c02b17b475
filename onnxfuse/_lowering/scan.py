"""A running sum or product along rows, with the pointwise work on both sides."""

from onnxfuse._ir.scalar import read
from onnxfuse._ir.tensor import Scan
from onnxfuse._lowering.kernel_ir.kernels import Kernel, ReduceOp, ScanKernel
from onnxfuse._lowering.region import Region, axes_of
from onnxfuse._ops.compose import replaced
from onnxfuse._symbolic.indexing import loop_index


def lower_scan(region: Region, scan: Scan) -> Kernel:
    index = loop_index("i", scan.shape)
    fold = ReduceOp(read(scan, index), scan.combine, region.at(scan.operands[0], index))
    rows, columns = axes_of(replaced(index, scan.axis)), axes_of((index[scan.axis],))
    return ScanKernel("reduce", region.epilogue(fold.result), rows, columns, (fold,))
