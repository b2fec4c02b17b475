"""Copies of graphs that share their weights' memory and nothing else.

onnx-ir's own clones need sorted nodes and share tensor objects, which it renames when it writes them.
"""

import copy
from collections.abc import Mapping

import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.tensors import shared


class Copier:
    """Copies nodes in any order.

    `values` says what stands for a value in the copy; any other value is copied on first sight.
    With `call`, references to a function's attributes are replaced by what that node passes, or else
    by `defaults`.
    """

    def __init__(
        self,
        values: Mapping[ir.Value, ir.Value | None] | None = None,
        *,
        call: ir.Node | None = None,
        defaults: Mapping[str, ir.Attr] | None = None,
    ) -> None:
        self._values = dict(values or {})
        self._call = call
        self._defaults = defaults or {}

    def operand(self, value: ir.Value | None) -> ir.Value | None:
        if value is None:
            return None
        if value not in self._values:
            tensor = value.const_value
            self._values[value] = ir.Value(const_value=None if tensor is None else shared(tensor))
            describe_like(self.value(value), value)
        return self._values[value]

    def value(self, value: ir.Value) -> ir.Value:
        copied = self.operand(value)
        assert copied is not None, "only a node's inputs can be left out"
        return copied

    def node(self, node: ir.Node) -> ir.Node:
        attributes = [self._attribute(attribute) for attribute in node.attributes.values()]
        return ir.Node(
            node.domain,
            node.op_type,
            [self.operand(value) for value in node.inputs],
            [attribute for attribute in attributes if attribute is not None],
            overload=node.overload,
            outputs=[self.value(value) for value in node.outputs],
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )

    def graph(self, graph: ir.Graph) -> ir.Graph:
        return ir.Graph(
            [self.value(value) for value in graph.inputs],
            [self.value(value) for value in graph.outputs],
            nodes=[self.node(node) for node in graph],
            initializers=[self.value(value) for value in graph.initializers.values()],
            doc_string=graph.doc_string,
            opset_imports=dict(graph.opset_imports),
            name=graph.name,
            metadata_props=dict(graph.metadata_props),
        )

    def function(self, function: ir.Function) -> ir.Function:
        attributes = [self._renamed(default, default.name) for default in function.attributes.values()]
        body = self.graph(function.graph)
        return ir.Function(
            function.domain, function.name, function.overload, graph=body, attributes=attributes
        )

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        reference = attribute.ref_attr_name
        if reference is None:
            return self._renamed(attribute, attribute.name)
        if self._call is None:
            return attribute
        argument = self._call.attributes.get(reference, self._defaults.get(reference))
        if argument is None or argument.value is None:
            return None
        # A graph passed as an argument captures the caller's values, not the function's.
        return Copier({value: value for value in reads(self._call)})._renamed(argument, attribute.name)

    def _renamed(self, attribute: ir.Attr, name: str) -> ir.Attr:
        content = attribute.value
        match attribute.type:
            case ir.AttributeType.GRAPH:
                content = self.graph(content)
            case ir.AttributeType.GRAPHS:
                content = [self.graph(graph) for graph in content]
            case ir.AttributeType.TENSOR:
                content = shared(content)
            case ir.AttributeType.TENSORS:
                content = [shared(tensor) for tensor in content]
        return ir.Attr(name, attribute.type, content, doc_string=attribute.doc_string)


def describe_like(value: ir.Value, example: ir.Value) -> None:
    """Give `value` all that a file records about `example`, its name included."""
    value.name = example.name
    value.type = copy.copy(example.type)
    # A file cannot hold a shape without a type.
    value.shape = None if example.shape is None or example.type is None else example.shape.copy()
    value.doc_string = example.doc_string
    value.metadata_props.update(example.metadata_props)


def copy_model(model: ir.Model) -> ir.Model:
    copied = ir.Model(
        Copier().graph(model.graph),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=[Copier().function(function) for function in model.functions.values()],
        metadata_props=dict(model.metadata_props),
    )
    copied.meta.update(model.meta)
    return copied
