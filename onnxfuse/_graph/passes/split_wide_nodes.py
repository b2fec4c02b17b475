"""Split a node that has very many inputs, such as the Concat of a tabular model's features.

A kernel takes only so many parameters. And each element of a Concat chooses among all of its pieces, so
the time to plan, compile and run a wide one grows with the square of its inputs.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfuse._graph.names import node_names, value_names
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import MOST_INPUTS

_MOST_PIECES, _PIECES_OF_A_PART = 64, 16


def split_wide_nodes(model: ir.Model, graph: ir.Graph) -> int:
    wide = list(filter(_is_wide, graph))
    if not wide:
        return 0
    values, nodes = value_names(model.graph), node_names(model.graph)

    def part(whole: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        result = ir.Value(name=values.fresh(f"{whole.outputs[0].name}/part"))
        name, attributes = nodes.fresh(f"{whole.name}/part"), whole.attributes.values()
        whole.prepend(ir.Node("", whole.op_type, inputs, list(attributes), outputs=[result], name=name))
        return result

    for node in wide:
        inputs = list(node.inputs)
        if node.op_type == "Concat":
            while len(inputs) > _PIECES_OF_A_PART:
                starts = range(0, len(inputs), _PIECES_OF_A_PART)
                inputs = [part(node, inputs[x : x + _PIECES_OF_A_PART]) for x in starts]
        # A chain, which keeps the order of a sum.
        while len(inputs) > MOST_INPUTS:
            inputs[:MOST_INPUTS] = [part(node, inputs[:MOST_INPUTS])]
        node.resize_inputs(len(inputs))
        for slot, value in enumerate(inputs):
            node.replace_input_with(slot, value)
    return len(wide)


def _is_wide(node: ir.Node) -> bool:
    if is_op(node, "Concat"):
        return len(node.inputs) > _MOST_PIECES
    return len(node.inputs) > MOST_INPUTS and is_op(node, "Sum", "Max", "Min")
