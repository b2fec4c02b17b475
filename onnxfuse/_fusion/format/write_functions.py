"""Write fused ops as calls of model-local functions. `expand_fused_ops` is the inverse."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import (
    FALLBACK_KEY,
    OPSET_VERSION,
    PRECISION_KEY,
    SKIPPED_KEY,
    SOURCE_NODES_KEY,
    FusedOp,
    hand_over,
    inline_fused_ops,
)
from onnxfuse._fusion.outline import Region
from onnxfuse._graph.control_flow import driven_graphs
from onnxfuse._graph.copying import Copier
from onnxfuse._graph.passes.remove_dead_code import remove_unused_initializers
from onnxfuse._graph.schemas import FUSED_DOMAIN, is_op, schema_of
from onnxfuse._graph.tensors import constant_of

_FIRST_IR_VERSION_WITH_FUNCTIONS = 8


@dataclass(frozen=True)
class FunctionCall:
    """The call that is to replace a fused op's nodes."""

    fused_op: FusedOp
    function: ir.Function
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    is_loadable: bool  # whether ONNX Runtime can load these nodes inside a function


class FunctionTable:
    """Builds one function for all regions of the same structure, such as those of a model's layers."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._functions: dict[Hashable, ir.Function] = {}

    def function_for(self, region: Region) -> ir.Function:
        """The function holds no name from the model. Its own name is the region's kind and a digest."""
        numbers = {value: number for number, value in enumerate(region.inputs)}
        nodes = [
            (
                node.op_identifier(),
                tuple([x and numbers.setdefault(x, len(numbers)) for x in (*node.inputs, *node.outputs)]),
                tuple([bool(x.name) for x in node.outputs]),
                *[ir.serde.serialize_attribute(x).SerializeToString() for x in node.attributes.values()],
            )
            for node in region.body
        ]
        embedded = {
            value: tensor
            for value in list(numbers)[len(region.inputs) :]
            if (tensor := constant_of(value)) is not None
        }
        constants = [(numbers[x], y.dtype, y.shape.numpy(), y.tobytes()) for x, y in embedded.items()]
        key = (region.kind, tuple(nodes), tuple(constants), tuple([numbers[x] for x in region.outputs]))
        if key not in self._functions:
            self._functions[key] = self._build(region, numbers, embedded)
        return self._functions[key]

    def _build(
        self, region: Region, numbers: Mapping[ir.Value, int], embedded: Mapping[ir.Value, ir.TensorProtocol]
    ) -> ir.Function:
        values = {
            value: ir.Value(name=value.name and f"{'x' if number < len(region.inputs) else 't'}{number}")
            for value, number in numbers.items()
        }
        nodes = [
            ir.Node(
                "", "Constant", [], [ir.AttrTensor("value", ir.Tensor(x.numpy()))], outputs=[values[value]]
            )
            for value, x in embedded.items()
        ]
        nodes += map(Copier(values).node, region.body)
        for number, node in enumerate(nodes):
            node.name, node.doc_string = f"n{number}", None
            node.metadata_props.clear()
            is_norm = is_op(node, "LayerNormalization", "SimplifiedLayerNormalization")
            if is_norm and not schema_of(node, self._opsets):
                # ONNX Runtime's own definitions of these crash in a function that omits a default.
                for name, default in (("axis", -1), ("stash_type", 1)):
                    node.attributes.setdefault(name, ir.AttrInt64(name, default))
        body = ir.Graph(
            [values[x] for x in region.inputs],
            [values[x] for x in region.outputs],
            nodes=nodes,
            opset_imports={domain: self._opsets[domain] for domain in sorted({x.domain for x in nodes})},
        )
        function = ir.Function(FUSED_DOMAIN, "", graph=body, attributes=[])
        digest = hashlib.sha256(ir.serde.serialize_function(function).SerializeToString()).hexdigest()
        function.name = f"{region.kind}_{digest[:16]}"
        return function


def write_functions(model: ir.Model, calls: Sequence[FunctionCall]) -> None:
    """Replace each fused op's nodes with its call. Other nodes stay as they are."""
    # All calls are made first, so that they are among the uses that `hand_over` redirects.
    nodes = list(map(_call_node, calls))
    replaced: dict[ir.Graph, list[ir.Node]] = {graph: [] for graph in driven_graphs(model)}
    for call, node in zip(calls, nodes, strict=True):
        last = call.fused_op.nodes[-1]
        assert isinstance(last.graph, ir.Graph)
        last.append(node)
        hand_over(call.outputs, node.outputs)
        replaced[last.graph] += call.fused_op.nodes
    for graph, bodies in replaced.items():
        graph.remove(bodies, safe=True)
    for graph in replaced:
        remove_unused_initializers(model, graph)
    # Bodies that ONNX Runtime would not load stay in the graph, where labels keep them fused ops.
    if unloadable := {x.function.identifier(): x.function for x in calls if not x.is_loadable}:
        model.functions.update(unloadable)
        inline_fused_ops(model)
    model.functions.update({x.function.identifier(): x.function for x in calls if x.is_loadable})
    if calls:
        model.opset_imports[FUSED_DOMAIN] = OPSET_VERSION
        model.ir_version = max(model.ir_version, _FIRST_IR_VERSION_WITH_FUNCTIONS)


def _call_node(call: FunctionCall) -> ir.Node:
    fused_op = call.fused_op
    node = ir.Node(
        FUSED_DOMAIN, fused_op.function, call.inputs, num_outputs=len(call.outputs), name=fused_op.id
    )
    # The function starts with its embedded constants, which have no source node.
    sources = [""] * (len(call.function) - len(fused_op.nodes)) + [x.name or "" for x in fused_op.nodes]
    node.metadata_props[SOURCE_NODES_KEY] = json.dumps(sources, separators=(",", ":"))
    if fused_op.fallback:
        node.metadata_props[FALLBACK_KEY] = fused_op.fallback
    if fused_op.precision:
        node.metadata_props[PRECISION_KEY] = fused_op.precision
    if fused_op.is_skipped:
        node.metadata_props[SKIPPED_KEY] = "1"
    return node
