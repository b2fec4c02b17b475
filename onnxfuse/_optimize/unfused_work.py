"""What a graph costs at one kernel for each node, with shape arithmetic and reshapes free."""

import itertools
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._lowering.lower import reshaped_from
from onnxfuse._ops.registry import Kind, find_op
from onnxfuse._optimize.unplanned import unplanned_nodes


class UnfusedWork(NamedTuple):
    kernels: int
    moved: int
    peak: int  # bytes of activations


def unfused_work(example: ExampleTrace) -> UnfusedWork:
    trace = example.trace
    free = {node for node in trace.context.nodes if node not in example.paths and is_free(trace, node)}
    free |= {node for node, launches in unplanned_nodes(trace).items() if not launches}
    working = [node for node in trace.context.nodes if node not in example.paths and node not in free]
    kernels, moved, peak = (
        len(working),
        sum(node_traffic(trace, x) for x in working),
        _peak_bytes(trace, free),
    )
    for path in example.paths.values():
        inner = unfused_work(example.bodies[path.body])
        kernels, moved = kernels + path.runs * inner.kernels, moved + path.runs * inner.moved
        peak = max(peak, inner.peak)
    return UnfusedWork(kernels, moved, peak)


def is_free(trace: Trace, node: ir.Node) -> bool:
    """Whether `node` needs no kernel, being only a reshape or shape arithmetic."""
    outputs, is_input = (trace[value] for value in trace.data_outputs(node)), trace.made_outside([node])
    return node not in trace.unsupported and all(reshaped_from(x, is_input) for x in outputs)


def node_traffic(trace: Trace, node: ir.Node) -> int:
    """The bytes that `node` moves as a kernel of its own."""
    written, read = (
        sum(map(trace.nbytes, trace.data_outputs(node))),
        map(trace.nbytes, trace.data_inputs(node)),
    )
    if (op := find_op(node)) and op.kind == Kind.VIEW:
        return written + sum(min(count, written) for count in read)  # a Gather does not read its whole table
    return written + sum(read)


def _peak_bytes(trace: Trace, free: set[ir.Node]) -> int:
    """Peak activation memory if each result is freed after its last reader. Inputs and outputs stay."""
    context, end = trace.context, len(trace.context.nodes)
    inputs = [value for value in context.graph.inputs if value not in context.constants]
    owner = {value: value for value in inputs}
    first, last = dict.fromkeys(inputs, 0), dict.fromkeys(inputs, end)
    for place, node in enumerate(context.nodes):
        used = [owner[x] for x in (trace.data_inputs(node) if node in free else reads(node)) if x in owner]
        last.update((x, max(last[x], place)) for x in used)
        for value in trace.data_outputs(node):
            if node not in free:
                owner[value], first[value], last[value] = value, place, place
            elif used:
                owner[value] = used[0]
    last.update((owner[x], end) for x in context.graph.outputs if x in owner)
    changes = [0] * (end + 2)
    for value, place in first.items():
        changes[place] += trace.nbytes(value)
        changes[last[value] + 1] -= trace.nbytes(value)
    return max(itertools.accumulate(changes))
