"""Finds the KV caches that a run can update in the caller's memory."""

from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._ops.registry import find_op


class Cache(NamedTuple):
    past: ir.Value
    present: ir.Value


def updatable_caches(graph: ir.Graph) -> list[Cache]:
    """Those that go from an input to an output through one node, with no other to read the old elements."""
    found = []
    for node in dict.fromkeys(filter(None, (x.producer() for x in graph.outputs))):
        for output, slot in op.caches if (op := find_op(node)) else ():
            past = node.inputs[slot] if slot < len(node.inputs) else None
            if past and past.is_graph_input() and output < len(node.outputs) and _readers(past) == 1:
                found.append(Cache(past, node.outputs[output]))
    return [x for x in found if x.present.is_graph_output() and not x.past.is_graph_output()]


def _readers(value: ir.Value) -> int:
    return sum(not ((op := find_op(node)) and slot in op.shape_inputs) for node, slot in value.uses())
