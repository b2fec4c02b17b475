"""Chains of any number of nodes, to measure how `optimize` scales."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

_LAYER = ("MatMul", "Add", "Relu", "Residual", "Softmax")
_POINTWISE = ("Relu", "Neg", "Tanh", "Abs", "Sigmoid", "Add", "Mul")


def layer_ops(nodes: int) -> list[str]:
    return [_LAYER[number % len(_LAYER)] for number in range(nodes)]


def pointwise_ops(nodes: int, generator: random.Random) -> list[str]:
    return [generator.choice(_POINTWISE) for _ in range(nodes)]


def write_long_chain(path: Path, op_types: Sequence[str]) -> None:
    """Its weights are small and all differ, so that none is merged with another."""
    model = _chain(op_types, width=16)
    for number, x in enumerate(model.graph.initializer):
        x.CopyFrom(numpy_helper.from_array(np.full(x.dims, number, np.float32), x.name))
    onnx.save(model, path)


def write_heavy_chain(path: Path, layers: int, width: int, is_folded: bool) -> None:
    """Its weights are external, and written row by row. With `is_folded`, a Neg reads each matrix."""
    model = _chain(layer_ops(len(_LAYER) * layers), width)
    for node in [x for x in model.graph.node if x.op_type == "MatMul" and is_folded]:
        model.graph.node.append(helper.make_node("Neg", [node.input[1]], [f"{node.input[1]}_"]))
        node.input[1] += "_"
    with path.with_name("weights").open("wb") as file:
        for x in model.graph.initializer:
            offset, row = file.tell(), np.random.default_rng(0).random(width, np.float32).tobytes()
            file.writelines([row] * (width if len(x.dims) == 2 else 1))
            x.data_location = x.EXTERNAL
            for key, value in {
                "location": "weights",
                "offset": offset,
                "length": file.tell() - offset,
            }.items():
                x.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def _chain(op_types: Sequence[str], width: int) -> onnx.ModelProto:
    """Its initializers have no data yet."""
    nodes, weights = [], []
    for number, op_type in enumerate(op_types):
        inputs = [f"t{number}", *[f"t{number - 3}"] * (op_type == "Residual")]
        if op_type in ("MatMul", "Add", "Mul"):
            inputs.append(name := f"w{number}")
            weights.append(
                onnx.TensorProto(name=name, data_type=1, dims=[width] * (1 + (op_type == "MatMul")))
            )
        nodes.append(helper.make_node(op_type.replace("Residual", "Add"), inputs, [f"t{number + 1}"]))
    ends = ([helper.make_tensor_value_info(f"t{n}", 1, ["N", width])] for n in (0, len(nodes)))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
