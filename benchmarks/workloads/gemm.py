"""Products with more in their kernel than a pointwise epilogue, with less, or with other types."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.workloads import convolutional
from benchmarks.workloads.graph import Graph
from benchmarks.workloads.kernels import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Convolution,
    Feeds,
    Tensors,
    convolve,
    declare,
)


@dataclass(frozen=True)
class _Product:
    rows: int
    columns: int
    depth: int

    def times_weight(self, graph: Graph, name: str) -> str:
        return graph.op(
            "MatMul", "x", graph.weight(name, graph.normal((self.depth, self.columns), self.depth**-0.5))
        )


class PlainProduct(_Product):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.rows, self.depth)))
        graph.output("y", self.times_weight(graph, "weight"), (self.rows, self.columns))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"] @ tensors["weight"]]


class PlainConvolution(Convolution):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.batch, self.size, self.size, self.inputs)))
        x, size = graph.op("Transpose", "x", perm=TO_CHANNELS_FIRST), -(-self.size // self.stride)
        y = convolutional.convolution(
            graph, "layer", x, (self.inputs, self.outputs), self.kernel, self.stride, bias=False
        )
        graph.output(
            "y", graph.op("Transpose", y, perm=TO_CHANNELS_LAST), (self.batch, size, size, self.outputs)
        )
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        y = convolve(torch, tensors, "layer", tensors["x"].permute(TO_CHANNELS_FIRST), self.stride)
        return [y.permute(TO_CHANNELS_LAST)]


class Gated(_Product):
    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.rows, self.depth)))
        gate, up = (self.times_weight(graph, name) for name in ("gate", "up"))
        active = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        graph.output("y", graph.op("Mul", active, up), (self.rows, self.columns))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [torch.nn.functional.silu(tensors["x"] @ tensors["gate"]) * (tensors["x"] @ tensors["up"])]


class HeadNorm(_Product):
    """A product, and an RMS norm over each 64 of its columns."""

    def build(self, graph: Graph) -> Feeds:
        feeds = declare(graph, x=graph.normal((self.rows, self.depth)))
        shape = (self.rows, self.columns // 64, 64)
        heads = graph.op("Reshape", self.times_weight(graph, "weight"), shape)
        mean = graph.op("ReduceMean", graph.op("Mul", heads, heads), axes=[2])
        graph.output("y", graph.op("Div", heads, graph.op("Sqrt", mean)), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        heads = (tensors["x"] @ tensors["weight"]).unflatten(1, (-1, 64))
        return [torch.nn.functional.rms_norm(heads, (64,), eps=0)]


class Int8Product(_Product):
    def build(self, graph: Graph) -> Feeds:
        x, weight = (
            graph.random.integers(-127, 128, shape, np.int8)
            for shape in ((self.rows, self.depth), (self.depth, self.columns))
        )
        feeds = declare(graph, x=x)
        operands = (
            graph.op("DequantizeLinear", name, 2.0**-7) for name in ("x", graph.weight("weight", weight))
        )
        graph.output("y", graph.op("MatMul", *operands), (self.rows, self.columns))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [torch._int_mm(tensors["x"], tensors["weight"]) * 2.0**-14]


class Int4Product(_Product):
    GROUP = 128

    def build(self, graph: Graph) -> Feeds:
        graph.opset, feeds = 21, declare(graph, x=graph.normal((self.rows, self.depth)))
        codes = graph.random.integers(-8, 8, (self.depth, self.columns), np.int8).astype(ml_dtypes.int4)
        scales = graph.normal((self.depth // self.GROUP, self.columns), 0.1 * self.depth**-0.5)
        operands = graph.weight("codes", codes), graph.weight("scales", scales)
        weight = graph.op("DequantizeLinear", *operands, axis=0, block_size=self.GROUP)
        graph.output("y", graph.op("MatMul", "x", weight), (self.rows, self.columns))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"] @ (tensors["codes"] * tensors["scales"].repeat_interleave(self.GROUP, 0))]


class Int8Convolution(Convolution):
    def build(self, graph: Graph) -> Feeds:
        x, weight = (
            graph.random.integers(-127, 128, shape, np.int8)
            for shape in (
                (self.batch, self.size, self.size, self.inputs),
                (self.outputs, self.inputs, self.kernel, self.kernel),
            )
        )
        feeds, size = declare(graph, x=x), -(-self.size // self.stride)
        codes = graph.op("Transpose", "x", perm=TO_CHANNELS_FIRST), graph.weight("layer.weight", weight)
        operands = [graph.op("DequantizeLinear", name, 2.0**-7) for name in codes]
        y = graph.op("Conv", *operands, pads=[self.kernel // 2] * 4, strides=[self.stride] * 2)
        graph.output(
            "y", graph.op("Transpose", y, perm=TO_CHANNELS_LAST), (self.batch, size, size, self.outputs)
        )
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        x, weight = tensors["x"].permute(TO_CHANNELS_FIRST).float(), tensors["layer.weight"].float()
        y = torch.nn.functional.conv2d(x, weight, None, self.stride, self.kernel // 2)
        return [y.permute(TO_CHANNELS_LAST) * 2.0**-14]


@dataclass(frozen=True)
class NormedConvolution:
    """A 3x3 convolution and an instance norm, between channels-last tensors."""

    batch: int
    size: int
    channels: int

    def build(self, graph: Graph) -> Feeds:
        shape, channels = (self.batch, self.size, self.size, self.channels), self.channels
        feeds = declare(graph, x=graph.normal(shape))
        x = graph.op("Transpose", "x", perm=TO_CHANNELS_FIRST)
        y = convolutional.convolution(graph, "layer", x, (channels, channels), 3, 1, 1)
        affine = (graph.weight(name, graph.normal((channels,))) for name in ("gain", "shift"))
        y = graph.op("InstanceNormalization", y, *affine)
        graph.output("y", graph.op("Transpose", y, perm=TO_CHANNELS_LAST), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        y = convolve(torch, tensors, "layer", tensors["x"].permute(TO_CHANNELS_FIRST))
        y = torch.nn.functional.group_norm(y, self.channels, tensors["gain"], tensors["shift"])
        return [y.permute(TO_CHANNELS_LAST)]


@dataclass(frozen=True)
class Decoding:
    """One token against a cache, with four query heads to each key head."""

    key_heads: int
    length: int
    head_size: int

    def build(self, graph: Graph) -> Feeds:
        cache, shape = (
            (1, self.key_heads, self.length, self.head_size),
            (1, 4 * self.key_heads, 1, self.head_size),
        )
        feeds = declare(graph, query=graph.normal(shape), key=graph.normal(cache), value=graph.normal(cache))
        copies = (
            graph.op("Expand", graph.op("Unsqueeze", x, [2]), [1, 1, 4, 1, 1]) for x in ("key", "value")
        )
        key, value = (graph.op("Reshape", x, [1, -1, *cache[2:]]) for x in copies)
        scores = graph.op("MatMul", "query", graph.op("Transpose", key, perm=[0, 1, 3, 2]))
        weights = graph.op("Softmax", graph.op("Mul", scores, self.head_size**-0.5), axis=-1)
        graph.output("y", graph.op("MatMul", weights, value), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        operands = tensors["query"], tensors["key"], tensors["value"]
        return [torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)]
