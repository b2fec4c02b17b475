"""Tells which branches a model takes in ONNX Runtime, so that inputs can be sought for the others."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import subgraphs
from onnxfuse._graph.names import value_names
from onnxfuse._graph.schemas import is_op


def branches_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The branches of the Ifs that are outside any Loop."""
    for branch in (x for node in graph if is_op(node, "If") for x in subgraphs(node)):
        yield branch
        yield from branches_in(branch)


def counting_branches(model: ir.Model) -> ir.Model:
    """A copy with one more output, the last, which has an element for each branch: 1 if it was taken."""
    model = copy_model(model)
    branches, names = list(branches_in(model.graph)), value_names(model.graph)

    def named(value: ir.Value) -> ir.Value:
        value.name, value.type = names.fresh("taken"), ir.TensorType(ir.DataType.FLOAT)
        return value

    for graph in (model.graph, *branches):
        own = ir.node(
            "Constant", [], {"value": ir.tensor(np.array([x is graph for x in branches], np.float32))}
        )
        terms = [named(own.outputs[0])]
        for node in (x for x in graph if is_op(x, "If")):
            node.resize_outputs(len(node.outputs) + 1)
            terms.append(named(node.outputs[-1]))
        total = ir.node("Sum", terms)
        own.name, total.name = own.outputs[0].name, named(total.outputs[0]).name
        graph.extend([own, total])
        graph.outputs.append(total.outputs[0])
    return model
