"""A graph under construction, with seeded weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

Feeds = dict[str, np.ndarray]
Shape = Sequence[int | str]
# A value's name, or a constant: Python floats take the graph's float type and integers are int64.
Operand = str | ArrayLike


class Graph:
    """Values are known by name. `weights` holds every named initializer."""

    def __init__(self, name: str, opset: int = 17, float_type: DTypeLike = np.float32, seed: int = 0) -> None:
        self.name = name
        self.opset = opset
        self.float_type = np.dtype(float_type)
        self.random = np.random.default_rng(seed)
        self.weights: dict[str, np.ndarray] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def normal(self, shape: Sequence[int], deviation: float = 1.0, mean: float = 0.0) -> np.ndarray:
        """Random values of the graph's float type."""
        values = self.random.standard_normal(shape, np.float32)
        values *= deviation
        values += mean
        return values.astype(self.float_type, copy=False)

    def int8(self, shape: Sequence[int]) -> np.ndarray:
        return self.random.integers(-127, 128, shape, np.int8)

    def fed(self, **feeds: np.ndarray) -> Feeds:
        """Declare an input with the name, shape and type of each of `feeds`."""
        for name, values in feeds.items():
            self.input(name, values.shape, values.dtype)
        return feeds

    def input(self, name: str, shape: Shape, dtype: DTypeLike | None = None) -> str:
        self._inputs.append(self._describe(name, shape, dtype))
        return name

    def output(self, name: str, value: str, shape: Shape) -> str:
        """Rename `value` to `name`, and make it a graph output."""
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [name if old == value else old for old in names]
        self._outputs.append(self._describe(name, shape, None))
        return name

    def weight(self, name: str, values: np.ndarray) -> str:
        self.weights[name] = values
        return name

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        name = f"{op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def dimension(self, value: str, axis: int) -> str:
        """The size of one axis as a scalar, spelled as TorchScript exports `value.shape[axis]`."""
        return self.op("Gather", self.op("Shape", value), axis, axis=0)

    def shape_tensor(self, *sizes: int | str) -> str:
        """A shape from numbers and from scalars that `dimension` gave."""
        parts = [self.op("Unsqueeze", size, [0]) if isinstance(size, str) else [size] for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def model(self) -> onnx.ModelProto:
        domains = sorted({x.domain for x in self._nodes} - {""})
        model = helper.make_model(
            helper.make_graph(self._nodes, self.name, self._inputs, self._outputs),
            opset_imports=[
                helper.make_opsetid("", self.opset),
                *(helper.make_opsetid(x, 1) for x in domains),
            ],
            ir_version=9 if self.opset < 21 else 10,
        )
        for name, values in self.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(values, name))
        return model

    def _constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(self.float_type if array.dtype.kind == "f" else np.int64)
        return self.op("Constant", value=numpy_helper.from_array(array))

    def _describe(self, name: str, shape: Shape, dtype: DTypeLike | None) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(self.float_type if dtype is None else np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, list(shape))
