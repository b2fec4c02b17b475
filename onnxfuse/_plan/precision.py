"""The precision of each kernel: the session's, or float32 where rounding would do harm or gain nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._lowering.kernels import AttentionKernel, Kernel, extent_of
from onnxfuse._lowering.product_kernel import ProductKernel
from onnxfuse._ops.dtypes import FLOAT8S
from onnxfuse._plan.positions import Positions, is_anchor
from onnxfuse._precision import PLAIN_FP32

_ROUNDED_TYPES = (ir.DataType.FLOAT, *FLOAT8S)  # all others are multiplied alike at every precision
_TENSOR_CORE_DEPTH = 8  # of one tf32 instruction


class KernelPrecision(NamedTuple):
    name: str
    reason: str = ""  # for the report, if it is not the session's


def kernel_precision(
    kernel: Kernel, nodes: Sequence[ir.Node], positions: Positions, precision: str
) -> KernelPrecision:
    """`nodes` are those of the kernel's fused op."""
    if not isinstance(kernel, ProductKernel | AttentionKernel) or kernel.dtype not in _ROUNDED_TYPES:
        return KernelPrecision(precision)
    anchors = list(filter(is_anchor, nodes))
    if not positions.direct.isdisjoint(anchors):
        return KernelPrecision(PLAIN_FP32, "as it makes an angle, a coordinate or an index")
    if isinstance(kernel, ProductKernel) and _is_shallow(kernel):
        return KernelPrecision(PLAIN_FP32, "as its sums are too short for tensor cores")
    if precision != "fp32" and not positions.nodes.isdisjoint(anchors):
        return KernelPrecision("fp32", "as an angle, a coordinate or an index depends on it")
    return KernelPrecision(precision)


def _is_shallow(kernel: ProductKernel) -> bool:
    depth = extent_of(kernel.depth)
    return kernel.dtype == ir.DataType.FLOAT and isinstance(depth, int) and depth <= _TENSOR_CORE_DEPTH
