"""Inserting nodes into a copy of the simplified model."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.names import node_names, value_names


class Editor:
    """New nodes go before the one that `at` last gave, and are named after it."""

    def __init__(self, model: ir.Model) -> None:
        self.model = copy_model(model)
        self.model.ir_version = max(model.ir_version, 4)  # before that, each initializer is an input
        graph = self.model.graph
        self._nodes = {x.name: x for x in graph}
        self._node_names, self._value_names = node_names(graph), value_names(graph)

    def at(self, name: str) -> ir.Node:
        self._place = self._nodes[name]
        return self._place

    def name(self, role: str) -> str:
        return self._value_names.fresh(f"{self._place.name}/{role}")

    def constant(self, content: Any, role: str = "constant") -> ir.Value:
        """A Python number becomes a float32."""
        tensor = ir.tensor(np.asarray(content, None if hasattr(content, "dtype") else np.float32))
        value = ir.Value(name=self.name(role), type=ir.TensorType(tensor.dtype), const_value=tensor)
        value.shape = ir.Shape(tensor.shape.numpy())
        self.model.graph.register_initializer(value)
        return value

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Node:
        """One that is not yet in the graph. An input that is no value becomes a constant."""
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(
            op_type, values, attributes, name=self._node_names.fresh(f"{self._place.name}/{op_type}")
        )
        node.outputs[0].name = self.name(f"{op_type}_output")
        return node

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        self._place.prepend(node := self.node(op_type, *inputs, **attributes))
        return node.outputs[0]


def along_channels(vector: np.ndarray, spatial_rank: int) -> np.ndarray:
    """In float32, and shaped to broadcast against a product's input or result."""
    return vector.astype(np.float32).reshape(-1, *[1] * spatial_rank)
