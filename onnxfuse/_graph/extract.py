"""Cut some nodes out of a model, as a model of their own."""

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxfuse._graph.copying import Copier
from onnxfuse._graph.edges import nested_graphs, reads
from onnxfuse._graph.io.encode import to_proto
from onnxfuse._graph.tensors import shared


def extract(
    model: ir.Model,
    nodes: Iterable[ir.Node],
    inputs: Mapping[ir.Value, ir.TypeProtocol],
    outputs: Sequence[ir.Value],
    constants: Mapping[ir.Value, ir.TensorProtocol],
) -> onnx.ModelProto:
    """A runnable model of `nodes`, which are in one graph and in an order that can run.

    Whatever they read from outside must be in `inputs` or, failing that, in `constants`. No shape is
    recorded, so the result runs on every shape that the nodes do.
    """
    nodes = list(nodes)
    values = {value: ir.Value(name=value.name, type=type_) for value, type_ in inputs.items()}
    values |= {value: ir.Value(name=value.name) for node in nodes for value in node.outputs}
    initializers = []
    for value in [*(value for node in nodes for value in reads(node)), *outputs]:
        if value not in values:
            values[value] = ir.Value(name=value.name, const_value=shared(constants[value]))
            initializers.append(values[value])

    copier = Copier(values)
    graph = ir.Graph(
        [values[value] for value in inputs],
        [values[value] for value in outputs],
        nodes=[copier.node(node) for node in nodes],
        initializers=initializers,
        opset_imports=dict(model.opset_imports),
        name=model.graph.name,
    )
    functions = called_functions(graph, model)
    return to_proto(ir.Model(graph, ir_version=max(model.ir_version, 4), functions=functions))


def called_functions(graph: ir.Graph, model: ir.Model) -> list[ir.Function]:
    called = set()
    pending = [graph]
    while pending:
        for node in (node for inner in nested_graphs(pending.pop()) for node in inner):
            identifier = node.op_identifier()
            if identifier in model.functions and identifier not in called:
                called.add(identifier)
                pending.append(model.functions[identifier].graph)
    return [function for identifier, function in model.functions.items() if identifier in called]
