"""GEMMs: plain, with each kind of epilogue, and quantized."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.workloads import language
from benchmarks.workloads.case import GraphWorkload, Tensors
from benchmarks.workloads.graph import Feeds, Graph
from benchmarks.workloads.torch_layers import linear


@dataclass(frozen=True)
class _Gemm(GraphWorkload):
    m: int
    n: int
    k: int

    def times_weight(self, graph: Graph, name: str) -> str:
        return graph.op("MatMul", "x", graph.weight(name, graph.normal((self.k, self.n), self.k**-0.5)))


class PlainGemm(_Gemm):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal((self.m, self.k)))
        graph.output("y", self.times_weight(graph, "weight"), (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"] @ tensors["weight"]]


@dataclass(frozen=True)
class GeluGemm(_Gemm):
    """A GEMM, a bias and GELU."""

    is_weight_fed: bool = False

    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal((self.m, self.k)))
        weight = graph.normal((self.k, self.n), self.k**-0.5)
        if self.is_weight_fed:
            feeds |= graph.fed(**{"linear.weight": weight})
        else:
            graph.weight("linear.weight", weight)
        bias = graph.weight("linear.bias", graph.normal((self.n,)))
        summed = graph.op("Add", graph.op("MatMul", "x", "linear.weight"), bias)
        graph.output("y", language.gelu(graph, summed), (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [torch.nn.functional.gelu(linear(torch, tensors, "linear", tensors["x"]))]


class GatedGemm(_Gemm):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal((self.m, self.k)))
        gate, up = (self.times_weight(graph, name) for name in ("gate", "up"))
        active = graph.op("Mul", gate, graph.op("Sigmoid", gate))
        graph.output("y", graph.op("Mul", active, up), (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [torch.nn.functional.silu(tensors["x"] @ tensors["gate"]) * (tensors["x"] @ tensors["up"])]


class HeadNormGemm(_Gemm):
    """A GEMM, and an RMS norm over each 64 of its columns."""

    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal((self.m, self.k)))
        shape = (self.m, self.n // 64, 64)
        heads = graph.op("Reshape", self.times_weight(graph, "weight"), shape)
        mean = graph.op("ReduceMean", graph.op("Mul", heads, heads), axes=[2])
        graph.output("y", graph.op("Div", heads, graph.op("Sqrt", mean)), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        heads = (tensors["x"] @ tensors["weight"]).unflatten(1, (-1, 64))
        return [torch.nn.functional.rms_norm(heads, (64,), eps=0)]


class Int8Gemm(_Gemm):
    def build(self, graph: Graph) -> Feeds:
        x, weight = graph.int8((self.m, self.k)), graph.int8((self.k, self.n))
        feeds = graph.fed(x=x)
        operands = (
            graph.op("DequantizeLinear", name, 2.0**-7) for name in ("x", graph.weight("weight", weight))
        )
        graph.output("y", graph.op("MatMul", *operands), (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [torch._int_mm(tensors["x"], tensors["weight"]) * 2.0**-14]


class Fp8Gemm(_Gemm):
    def build(self, graph: Graph) -> Feeds:
        x, weight = (
            graph.normal(shape).astype(ml_dtypes.float8_e4m3fn)
            for shape in ((self.m, self.k), (self.k, self.n))
        )
        graph.opset, feeds = 21, graph.fed(x=x)
        operands = (graph.op("DequantizeLinear", name, 0.5) for name in ("x", graph.weight("weight", weight)))
        graph.output("y", graph.op("MatMul", *operands), (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        scale = torch.full((), 0.5, device=tensors["x"].device)
        return [torch._scaled_mm(tensors["x"], tensors["weight"], scale, scale, out_dtype=torch.float32)]


class Int8ActivationsGemm(_Gemm):
    """MatMulNBits at `accuracy_level=4`. Its input is already rounded, so that every runtime must agree."""

    BLOCK = 32

    def build(self, graph: Graph) -> Feeds:
        x = graph.int8((self.m, self.k))
        x[:, :: self.BLOCK] = 127
        feeds, blocks = graph.fed(x=(x / 64).astype(graph.float_type)), self.k // self.BLOCK
        codes = graph.weight("codes", graph.int8((self.n, blocks, self.BLOCK // 2)).view(np.uint8))
        scales = graph.weight("scales", graph.normal((self.n, blocks), 0.1 * self.k**-0.5))
        attributes = {"K": self.k, "N": self.n, "bits": 4, "block_size": self.BLOCK, "accuracy_level": 4}
        y = graph.op("MatMulNBits", "x", codes, scales, domain="com.microsoft", **attributes)
        graph.output("y", y, (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        codes = torch.stack([tensors["codes"] & 15, tensors["codes"] >> 4], -1).flatten(2)
        weight = (codes.to(tensors["x"].dtype) - 8) * tensors["scales"][..., None]
        return [tensors["x"] @ weight.flatten(1).T]


class Int4Gemm(_Gemm):
    GROUP = 128

    def build(self, graph: Graph) -> Feeds:
        graph.opset, feeds = 21, graph.fed(x=graph.normal((self.m, self.k)))
        quantized = graph.random.integers(-8, 8, (self.k, self.n), np.int8).astype(ml_dtypes.int4)
        scales = graph.normal((self.k // self.GROUP, self.n), 0.1 * self.k**-0.5)
        operands = graph.weight("quantized", quantized), graph.weight("scales", scales)
        weight = graph.op("DequantizeLinear", *operands, axis=0, block_size=self.GROUP)
        graph.output("y", graph.op("MatMul", "x", weight), (self.m, self.n))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"] @ (tensors["quantized"] * tensors["scales"].repeat_interleave(self.GROUP, 0))]
