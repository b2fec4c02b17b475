"""The precision of each kernel: its fused op's, or float32 where rounding would do harm or gain nothing."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse._ir.dtypes import FLOAT8S
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, extent_of
from onnxfuse._plan.kernel_graph import KernelGraph, PassContext
from onnxfuse._plan.passes.positions import is_anchor
from onnxfuse._support.precision import PLAIN_FP32
from onnxfuse._target_api.target import precision_on

_ROUNDED_TYPES = (ir.DataType.FLOAT, *FLOAT8S)  # all others are multiplied alike at every precision
_MMA_K = 8  # of one tf32 instruction
_SMALL_N = 4  # as a point or a box has. Such a GEMM is bound by loading A.


def assign_precisions(graph: KernelGraph, context: PassContext) -> KernelGraph:
    options, steps = context.options, []
    for step in graph.steps:
        kernel, reason = step.kernel, ""
        precision = precision_on(
            options.target, (step.fused_op and step.fused_op.precision) or options.precision
        )
        may_round = precision != precision_on(options.target, PLAIN_FP32)
        if may_round and isinstance(kernel, GemmKernel | AttentionKernel) and kernel.dtype in _ROUNDED_TYPES:
            precision, reason = _exception(kernel, step.nodes, precision, context) or (precision, "")
        if precision != kernel.precision or reason:
            step = replace(step, kernel=replace(kernel, precision=precision), precision_reason=reason)
        steps.append(step)
    return replace(graph, steps=steps)


def _exception(
    kernel: GemmKernel | AttentionKernel, nodes: Sequence[ir.Node], precision: str, context: PassContext
) -> tuple[str, str] | None:
    """A more exact precision than the one asked for, and the reason. `nodes` are the fused op's."""
    anchors, positions, shape_env = (
        list(filter(is_anchor, nodes)),
        context.positions(),
        context.trace.shape_env,
    )
    exact = precision_on(context.options.target, PLAIN_FP32)
    unit = "tensor cores" if exact == PLAIN_FP32 else precision
    if not positions.direct.isdisjoint(anchors):
        return exact, "as it makes an angle, a coordinate or an index"
    if any(node.op_type in ("DFT", "STFT") for node in anchors):
        return exact, "as rounding would drown a spectrum's weak bins"
    if isinstance(kernel, GemmKernel) and kernel.dtype == ir.DataType.FLOAT:

        def is_at_most(axes: Axes, limit: int) -> bool:
            # A guard costs a second plan, which only keeping a GEMM from being rounded is worth.
            extent = extent_of(axes)
            return (isinstance(extent, int) or precision != "fp32") and shape_env.at_least(limit, extent)

        if is_at_most(kernel.k, _MMA_K):
            return exact, f"as its K is too small for {unit}"
        # A convolution loads each input again for each tap, and then has the arithmetic to wait for.
        is_read_once = kernel.kind == "gemm" or all(axis.extent == 1 for axis in kernel.k[:-1])
        if is_read_once and is_at_most(kernel.n, _SMALL_N):
            return exact, f"as its N is too small for {unit}"
    if precision != "fp32" and not positions.nodes.isdisjoint(anchors):
        return "fp32", "as an angle, a coordinate or an index depends on it"
    return None
