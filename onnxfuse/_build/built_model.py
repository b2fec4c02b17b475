"""Rewrites a model so that each partition is one custom op of its library."""

import json
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse._build.partitions import BuiltPartition
from onnxfuse._fusion.format.file_format import hand_over
from onnxfuse._graph.copying import Copier
from onnxfuse._graph.edges import defined_values, nested_graphs, reads, root_graphs
from onnxfuse._graph.extract import called_functions
from onnxfuse._graph.io.built import BUILD_KEY
from onnxfuse._graph.names import make_names_unique, value_names
from onnxfuse._graph.passes.remove_dead_code import remove_dead_nodes, remove_unused_initializers
from onnxfuse._graph.rewrite import remove_nodes
from onnxfuse._graph.schemas import schema_of
from onnxfuse._graph.tensors import all_tensors, size_of
from onnxfuse._optimize.calibration_record import CALIBRATION_KEY

DOMAIN_PREFIX = "onnxfuse.build."
# What ONNX Runtime 1.17 reads. A model says no more than it needs, so that old releases load it.
_OLD_IR_VERSION, _OLD_OPSET, _LAST_OLD_TYPE = 9, 17, ir.DataType.FLOAT8E5M2FNUZ
_LEAST_PACKED_BYTES = 2**14
_RESHAPABLE = {ir.DataType[x] for x in ("FLOAT", "DOUBLE", "FLOAT16", "INT8", "UINT8")}


def op_type_of(number: int) -> str:
    """ONNX Runtime shows it when the library is missing or is another model's, so it says what to do."""
    return f"RegisterTheLibraryThatWasBuiltWithThisModel_{number}"


def test_op_type_of(number: int) -> str:
    return f"{op_type_of(number)}_accepts"


def rewrite(
    model: ir.Model,
    partitions: Sequence[BuiltPartition],
    domain: str,
    packed: ir.TensorProtocol,
    description: dict[str, Any],
) -> None:
    """`packed` has the bytes of all the library's weights."""
    main = model.graph
    weights = ir.Value(name=value_names(main).fresh("onnxfuse_weights"), const_value=packed)
    # They come first, so that the C API finds them at the start of the data file.
    others = list(main.initializers.values())
    main.initializers.clear()
    for value in (weights, *others):
        main.register_initializer(value)
    # Backwards, since a partition's inputs are the values that the earlier ones are about to give up.
    for number, partition in reversed(list(enumerate(partitions))):
        _replace(partition, number, domain, weights)
    for graph in reversed(list(nested_graphs(main))):
        remove_dead_nodes(model, graph)
        remove_unused_initializers(model, graph)
    make_names_unique(main)
    model.opset_imports[domain] = 1
    _declare_only_what_is_used(model)
    for key in [x for x in model.metadata_props if x.startswith("onnxfuse.") and x != CALIBRATION_KEY]:
        del model.metadata_props[key]
    model.metadata_props[BUILD_KEY] = json.dumps(description, separators=(",", ":"))


def _replace(partition: BuiltPartition, number: int, domain: str, weights: ir.Value) -> None:
    def node(op_type: str, count: int, name: str) -> ir.Node:
        return ir.Node(domain, op_type, [*partition.inputs, weights], num_outputs=count, name=name)

    count, name = len(partition.outputs), f"onnxfuse_partition_{number}"
    new = [call := node(op_type_of(number), count, name)]
    if partition.keeps_nodes:
        test = node(test_op_type_of(number), 1, f"{name}_accepts")
        test.outputs[0].name, test.outputs[0].type = test.name, ir.TensorType(ir.DataType.BOOL)
        made = {x for one in partition.nodes for x in one.outputs}
        outer = {x: x for one in partition.nodes for x in reads(one) if x not in made}
        views = {x: _as_variable(x, test.outputs[0]) for x in outer if _is_packable(x)}
        copier = Copier(outer | {x: nodes[-1].outputs[0] for x, nodes in views.items()})
        originals = [*(x for nodes in views.values() for x in nodes), *map(copier.node, partition.nodes)]
        branches = {
            "then_branch": ([call], list(call.outputs)),
            "else_branch": (originals, list(map(copier.value, partition.outputs))),
        }
        graphs = []
        for key, (nodes, outputs) in branches.items():
            _describe(outputs, partition)
            for output, old in zip(outputs, partition.outputs, strict=True):
                output.name, output.shape = f"{old.name}/{key}", None
            graphs.append(ir.AttrGraph(key, ir.Graph([], outputs, nodes=nodes, name=f"{name}/{key}")))
        new = [test, ir.Node("", "If", test.outputs, graphs, num_outputs=count, name=f"{name}_if")]
    partition.graph.insert_after(partition.nodes[-1], new)
    hand_over(partition.outputs, new[-1].outputs)
    _describe(new[-1].outputs, partition)
    remove_nodes(partition.graph, partition.nodes)


def _is_packable(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype in _RESHAPABLE and size_of(tensor) >= _LEAST_PACKED_BYTES


def _as_variable(weight: ir.Value, flag: ir.Value) -> list[ir.Node]:
    """Nodes whose last gives `weight` unchanged, in a way that ONNX Runtime cannot fold.

    It would pack a constant on load, though the branch may never run. This way the pages stay on disk.
    """
    assert weight.const_value is not None
    shape = ir.node("Constant", [], {"value": ir.tensor(weight.const_value.shape.numpy(), ir.DataType.INT64)})
    chosen = ir.node("Where", [flag, shape.outputs[0], shape.outputs[0]])
    nodes = [shape, chosen, ir.node("Reshape", [weight, chosen.outputs[0]])]
    for node in nodes:
        node.name = node.outputs[0].name = f"{weight.name}/{node.op_type}"
    return nodes


def _describe(outputs: Sequence[ir.Value], partition: BuiltPartition) -> None:
    """ONNX Runtime cannot infer a custom op's types."""
    results = partition.plans[0][0].graph.results
    for value, old in zip(outputs, partition.outputs, strict=True):
        value.type = ir.TensorType(results[old].dtype)


def _declare_only_what_is_used(model: ir.Model) -> None:
    called = called_functions(model.graph, model)
    model.functions.clear()
    model.functions.update((x.identifier(), x) for x in called)
    graphs = [x for root in root_graphs(model) for x in nested_graphs(root)]
    nodes = [x for graph in graphs for x in graph]
    for domain in model.opset_imports.keys() - {"", *(x.domain for x in nodes)}:
        del model.opset_imports[domain]
    schemas = [schema_of(x, model.opset_imports) for x in nodes if not x.domain]
    opset = model.opset_imports.get("", _OLD_OPSET)
    if called or None in schemas or opset > onnx.defs.onnx_opset_version():
        return
    model.opset_imports[""] = min(opset, max([_OLD_OPSET, *(x.since_version for x in schemas if x)]))
    types = [x.dtype for x in all_tensors(model)]
    types += [
        x.type.dtype for graph in graphs for x in defined_values(graph) if isinstance(x.type, ir.TensorType)
    ]
    if model.opset_imports[""] <= 20 and max(types, default=0) <= _LAST_OLD_TYPE:
        model.ir_version = min(model.ir_version, _OLD_IR_VERSION)
    model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
