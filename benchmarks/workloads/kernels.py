"""Each computation twice: as an ONNX graph, and as a PyTorch user would write it.

`eager` is handed the torch module, so that nothing here needs PyTorch to be installed.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from benchmarks.workloads import convolutional, language
from benchmarks.workloads.graph import Graph

Feeds = dict[str, np.ndarray]
# The feeds and the weights by name, as torch tensors.
Tensors = dict[str, Any]

TO_CHANNELS_FIRST = [0, 3, 1, 2]
TO_CHANNELS_LAST = [0, 2, 3, 1]


class Workload(Protocol):
    def build(self, graph: Graph) -> Feeds: ...

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]: ...


def declare(graph: Graph, **feeds: np.ndarray) -> Feeds:
    for name, values in feeds.items():
        graph.input(name, values.shape, values.dtype)
    return feeds


def padding_mask(batch: int, length: int) -> np.ndarray:
    mask = np.ones((batch, length), np.int64)
    mask[0::2, -(length // 5) :] = 0
    mask[1::2, : length // 3] = 0
    return mask


@dataclass(frozen=True)
class Matmul:
    """A product, a bias and GELU."""

    rows: int
    columns: int
    depth: int
    is_weight_fed: bool = False

    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.rows, self.depth)))
        weight = graph.normal((self.depth, self.columns), self.depth**-0.5)
        if self.is_weight_fed:
            feeds |= declare(graph, **{"linear.weight": weight})
        else:
            graph.weight("linear.weight", weight)
        bias = graph.weight("linear.bias", graph.normal((self.columns,)))
        summed = graph.op("Add", graph.op("MatMul", "x", "linear.weight"), bias)
        graph.output("y", language.gelu(graph, summed), (self.rows, self.columns))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [torch.nn.functional.gelu(linear(torch, tensors, "linear", tensors["x"]))]


@dataclass(frozen=True)
class Convolution:
    """A convolution, a bias and Relu, between channels-last tensors as inside a network."""

    batch: int
    size: int
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1

    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.batch, self.size, self.size, self.inputs)))
        x = graph.op("Transpose", "x", perm=TO_CHANNELS_FIRST)
        channels = (self.inputs, self.outputs)
        y = convolutional.convolution(graph, "layer", x, channels, self.kernel, self.stride, self.groups)
        y = graph.op("Transpose", graph.op("Relu", y), perm=TO_CHANNELS_LAST)
        size = -(-self.size // self.stride)
        graph.output("y", y, (self.batch, size, size, self.outputs))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        x = tensors["x"].permute(TO_CHANNELS_FIRST)
        y = convolve(torch, tensors, "layer", x, self.stride, self.groups)
        return [y.relu_().permute(TO_CHANNELS_LAST)]


@dataclass(frozen=True)
class Pooling:
    """A padded 3x3 window with stride 2, between channels-last tensors."""

    op_type: str
    batch: int
    size: int
    channels: int

    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.batch, self.size, self.size, self.channels)))
        x = graph.op("Transpose", "x", perm=TO_CHANNELS_FIRST)
        y = graph.op(self.op_type, x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
        size = -(-self.size // 2)
        graph.output(
            "y", graph.op("Transpose", y, perm=TO_CHANNELS_LAST), (self.batch, size, size, self.channels)
        )
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        x = tensors["x"].permute(TO_CHANNELS_FIRST)
        if self.op_type == "MaxPool":
            y = torch.nn.functional.max_pool2d(x, 3, 2, 1)
        else:
            y = torch.nn.functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        return [y.permute(TO_CHANNELS_LAST)]


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    length: int
    head_size: int
    is_masked: bool = False
    is_causal: bool = False

    def build(self, graph: Graph) -> Feeds:
        shape = (self.batch, self.heads, self.length, self.head_size)
        feeds = declare(graph, query=graph.normal(shape), key=graph.normal(shape), value=graph.normal(shape))
        scores = graph.op("MatMul", "query", graph.op("Transpose", "key", perm=[0, 1, 3, 2]))
        scores = graph.op("Mul", scores, self.head_size**-0.5)
        if self.is_masked:
            bias = (padding_mask(self.batch, self.length) - 1)[:, None, None] * 1e4
            feeds |= declare(graph, mask=bias.astype(graph.float_type))
            scores = graph.op("Add", scores, "mask")
        if self.is_causal:
            hidden = graph.op("Expand", -np.inf, [self.length, self.length])
            scores = graph.op("Add", scores, graph.op("Trilu", hidden, 1))
        graph.output("y", graph.op("MatMul", graph.op("Softmax", scores, axis=-1), "value"), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        operands = tensors["query"], tensors["key"], tensors["value"]
        masking = {"attn_mask": tensors.get("mask"), "is_causal": self.is_causal}
        return [torch.nn.functional.scaled_dot_product_attention(*operands, **masking)]


@dataclass(frozen=True)
class _Rows:
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns


class ResidualLayerNorm(_Rows):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal(self.shape), residual=graph.normal(self.shape, mean=1))
        summed = graph.op("Add", "x", "residual")
        graph.output("y", language.layer_norm(graph, "norm", summed, self.columns), self.shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [layer_norm(torch, tensors, "norm", tensors["x"] + tensors["residual"])]


class Softmax(_Rows):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal(self.shape))
        graph.output("y", graph.op("Softmax", "x", axis=-1), self.shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"].softmax(-1)]


class RowSum(_Rows):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal(self.shape))
        graph.output("y", graph.op("ReduceSum", "x", [1], keepdims=0), (self.rows,))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"].sum(1)]


class PointwiseChain(_Rows):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal(self.shape), gate=graph.normal(self.shape))
        shifted = graph.op("Add", "x", graph.weight("shift", graph.normal((self.columns,))))
        y = graph.op("Mul", graph.op("Tanh", shifted), graph.op("Sigmoid", "gate"))
        graph.output("y", y, self.shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [(tensors["x"] + tensors["shift"]).tanh() * tensors["gate"].sigmoid()]


class Transpose(_Rows):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal(self.shape))
        graph.output("y", graph.op("Transpose", "x", perm=[1, 0]), (self.columns, self.rows))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"].t().contiguous()]


def linear(torch: Any, tensors: Tensors, name: str, x: Any) -> Any:
    return torch.nn.functional.linear(x, tensors[f"{name}.weight"].t(), tensors.get(f"{name}.bias"))


def convolve(torch: Any, tensors: Tensors, name: str, x: Any, stride: int = 1, groups: int = 1) -> Any:
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
    return torch.nn.functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, groups=groups)


def layer_norm(torch: Any, tensors: Tensors, name: str, x: Any) -> Any:
    weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, language.NORM_EPSILON)
