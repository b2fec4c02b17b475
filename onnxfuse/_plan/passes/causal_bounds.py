"""Let attention kernels stop before the keys that a causal mask hides."""

from dataclasses import replace

from onnxfuse._lowering.attention.causal import with_causal_bound
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel
from onnxfuse._plan.kernel_graph import KernelGraph, PassContext


def bound_causal_attention(graph: KernelGraph, context: PassContext) -> KernelGraph:
    steps = [
        replace(x, kernel=with_causal_bound(x.kernel)) if isinstance(x.kernel, AttentionKernel) else x
        for x in graph.steps
    ]
    return replace(graph, steps=steps)
