"""Norms, softmax, reductions, pointwise chains and transposes of a matrix."""

from dataclasses import dataclass
from typing import Any

from benchmarks.workloads import language
from benchmarks.workloads.case import GraphWorkload, Tensors
from benchmarks.workloads.graph import Feeds, Graph
from benchmarks.workloads.torch_layers import layer_norm


@dataclass(frozen=True)
class _Matrix(GraphWorkload):
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns


class ResidualLayerNorm(_Matrix):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal(self.shape), residual=graph.normal(self.shape, mean=1))
        summed = graph.op("Add", "x", "residual")
        graph.output("y", language.layer_norm(graph, "norm", summed, self.columns), self.shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [layer_norm(torch, tensors, "norm", tensors["x"] + tensors["residual"])]


class Softmax(_Matrix):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal(self.shape))
        graph.output("y", graph.op("Softmax", "x", axis=-1), self.shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"].softmax(-1)]


class RowSum(_Matrix):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal(self.shape))
        graph.output("y", graph.op("ReduceSum", "x", [1], keepdims=0), (self.rows,))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"].sum(1)]


class PointwiseChain(_Matrix):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal(self.shape), gate=graph.normal(self.shape))
        shifted = graph.op("Add", "x", graph.weight("shift", graph.normal((self.columns,))))
        y = graph.op("Mul", graph.op("Tanh", shifted), graph.op("Sigmoid", "gate"))
        graph.output("y", y, self.shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [(tensors["x"] + tensors["shift"]).tanh() * tensors["gate"].sigmoid()]


class Transpose(_Matrix):
    def build(self, graph: Graph) -> Feeds:
        feeds = graph.fed(x=graph.normal(self.shape))
        graph.output("y", graph.op("Transpose", "x", perm=[1, 0]), (self.columns, self.rows))
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        return [tensors["x"].t().contiguous()]
