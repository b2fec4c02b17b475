"""The precision of each kernel: the session's, or float32 where rounding would do harm or gain nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._ir.dtypes import FLOAT8S
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, Kernel, extent_of
from onnxfuse._plan.passes.positions import Positions, is_anchor
from onnxfuse._support.precision import PLAIN_FP32
from onnxfuse._symbolic.shape_env import ShapeEnv

_ROUNDED_TYPES = (ir.DataType.FLOAT, *FLOAT8S)  # all others are multiplied alike at every precision
_TENSOR_CORE_DEPTH = 8  # of one tf32 instruction
_FEW_COLUMNS = 4  # as a point or a box has. Such a product waits for its left operand.


class KernelPrecision(NamedTuple):
    name: str
    reason: str = ""  # for the report, if it is not the session's


def kernel_precision(
    kernel: Kernel, nodes: Sequence[ir.Node], positions: Positions, precision: str, shape_env: ShapeEnv
) -> KernelPrecision:
    """`nodes` are those of the kernel's fused op."""
    is_rounded = isinstance(kernel, GemmKernel | AttentionKernel) and kernel.dtype in _ROUNDED_TYPES
    if not is_rounded or precision == PLAIN_FP32:
        return KernelPrecision(precision)
    anchors = list(filter(is_anchor, nodes))
    if not positions.direct.isdisjoint(anchors):
        return KernelPrecision(PLAIN_FP32, "as it makes an angle, a coordinate or an index")
    if isinstance(kernel, GemmKernel) and kernel.dtype == ir.DataType.FLOAT:

        def is_at_most(axes: Axes, limit: int) -> bool:
            # A guard costs a second plan, which only keeping a product from being rounded is worth.
            extent = extent_of(axes)
            return (isinstance(extent, int) or precision != "fp32") and shape_env.at_least(limit, extent)

        if is_at_most(kernel.k, _TENSOR_CORE_DEPTH):
            return KernelPrecision(PLAIN_FP32, "as its sums are too short for tensor cores")
        # A convolution loads each input again for each tap, and then has the arithmetic to wait for.
        is_read_once = kernel.kind == "gemm" or all(axis.extent == 1 for axis in kernel.k[:-1])
        if is_read_once and is_at_most(kernel.n, _FEW_COLUMNS):
            return KernelPrecision(PLAIN_FP32, "as its columns are too few for tensor cores")
    if precision != "fp32" and not positions.nodes.isdisjoint(anchors):
        return KernelPrecision("fp32", "as an angle, a coordinate or an index depends on it")
    return KernelPrecision(precision)
