"""Convolutions and pooling, between channels-last tensors as inside a network."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import vision
from benchmarks.workloads.case import GraphWorkload, Tensors
from benchmarks.workloads.graph import Feeds, Graph
from benchmarks.workloads.torch_layers import convolve

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


@dataclass(frozen=True)
class Convolution(GraphWorkload):
    """A convolution, a bias and Relu. A subclass puts another layer between the two transposes."""

    batch: int
    size: int
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1

    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=self.image(graph, (self.batch, self.size, self.size, self.inputs)))
        y, size = self.layer(graph, graph.op("Transpose", "x", perm=_TO_NCHW)), -(-self.size // self.stride)
        graph.output("y", graph.op("Transpose", y, perm=_TO_NHWC), (self.batch, size, size, self.outputs))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [self.eager_layer(torch, tensors, tensors["x"].permute(_TO_NCHW)).permute(_TO_NHWC)]

    def image(self, graph: Graph, shape: tuple[int, ...]) -> np.ndarray:
        return graph.normal(shape)

    def layer(self, graph: Graph, x: str) -> str:
        return graph.op("Relu", self.convolution(graph, x))

    def eager_layer(self, torch: Any, tensors: Tensors, x: Any) -> Any:
        return convolve(torch, tensors, "layer", x, self.stride, self.groups).relu_()

    def convolution(self, graph: Graph, x: str, bias: bool = True) -> str:
        channels = (self.inputs, self.outputs)
        return vision.convolution(
            graph, "layer", x, channels, self.kernel, self.stride, self.groups, bias=bias
        )


class PlainConvolution(Convolution):
    """No epilogue, so that PyTorch runs one cuDNN kernel."""

    def layer(self, graph: Graph, x: str) -> str:
        return self.convolution(graph, x, bias=False)

    def eager_layer(self, torch: Any, tensors: Tensors, x: Any) -> Any:
        return convolve(torch, tensors, "layer", x, self.stride, self.groups)


class InstanceNormConvolution(Convolution):
    def layer(self, graph: Graph, x: str) -> str:
        y = self.convolution(graph, x)
        affine = (graph.weight(name, graph.normal((self.outputs,))) for name in ("gain", "shift"))
        return graph.op("InstanceNormalization", y, *affine)

    def eager_layer(self, torch: Any, tensors: Tensors, x: Any) -> Any:
        y = convolve(torch, tensors, "layer", x, self.stride, self.groups)
        return torch.nn.functional.group_norm(y, self.outputs, tensors["gain"], tensors["shift"])


class Int8Convolution(Convolution):
    def image(self, graph: Graph, shape: tuple[int, ...]) -> np.ndarray:
        return graph.int8(shape)

    def layer(self, graph: Graph, x: str) -> str:
        weight = graph.weight(
            "layer.weight", graph.int8((self.outputs, self.inputs, self.kernel, self.kernel))
        )
        operands = [graph.op("DequantizeLinear", name, 2.0**-7) for name in (x, weight)]
        return graph.op("Conv", *operands, pads=[self.kernel // 2] * 4, strides=[self.stride] * 2)

    def eager_layer(self, torch: Any, tensors: Tensors, x: Any) -> Any:
        weight = tensors["layer.weight"].float()
        return torch.nn.functional.conv2d(x.float(), weight, None, self.stride, self.kernel // 2) * 2.0**-14


class MaxPooling(Convolution):
    def layer(self, graph: Graph, x: str) -> str:
        return vision.pool(graph, "MaxPool", x, self.kernel, self.stride)

    def eager_layer(self, torch: Any, tensors: Tensors, x: Any) -> Any:
        return torch.nn.functional.max_pool2d(x, self.kernel, self.stride, self.kernel // 2)


class AveragePooling(Convolution):
    def layer(self, graph: Graph, x: str) -> str:
        return vision.pool(graph, "AveragePool", x, self.kernel, self.stride)

    def eager_layer(self, torch: Any, tensors: Tensors, x: Any) -> Any:
        return torch.nn.functional.avg_pool2d(
            x, self.kernel, self.stride, self.kernel // 2, count_include_pad=False
        )
