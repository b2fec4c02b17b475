"""A case is a workload at one arithmetic. Nothing is built until a benchmark asks for its instance."""

import abc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx import numpy_helper

from benchmarks.workloads.graph import Feeds, Graph

Tensors = dict[str, Any]  # the feeds and the weights by name, as torch tensors


@dataclass
class Instance:
    model: onnx.ModelProto | ir.Model | Path
    feeds: Feeds
    weights: Feeds = field(default_factory=dict)  # for a peer that does not read the model

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: x.shape for name, x in self.feeds.items()}


class Workload(abc.ABC):
    is_whole_model: ClassVar[bool] = False

    @abc.abstractmethod
    def instance(self, float_type: DTypeLike) -> Instance: ...


class GraphWorkload(Workload):
    """One computation twice: as an ONNX graph, and as a PyTorch user would write it."""

    @abc.abstractmethod
    def build(self, graph: Graph) -> Feeds: ...

    @abc.abstractmethod
    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        """It is handed the torch module, so that building a graph does not need PyTorch."""

    def instance(self, float_type: DTypeLike) -> Instance:
        graph = Graph("case", float_type=float_type)
        feeds = self.build(graph)
        return Instance(model=graph.model(), feeds=feeds, weights=graph.weights)


@dataclass(frozen=True)
class StoredModel(Workload):
    """A model.onnx with its golden data, in ONNX's test layout."""

    folder: Path
    is_whole_model = True

    def instance(self, float_type: DTypeLike) -> Instance:
        inputs = map(onnx.load_tensor, self.folder.glob("test_data_set_0/input_*.pb"))
        return Instance(
            model=self.folder / "model.onnx", feeds={x.name: numpy_helper.to_array(x) for x in inputs}
        )

    def first_output(self) -> np.ndarray:
        return numpy_helper.to_array(onnx.load_tensor(self.folder / "test_data_set_0" / "output_0.pb"))


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    # "fp16" is a float16 model. The others are precisions of a float32 one, as is "fp16-precision".
    arithmetic: str = "fp32"

    @property
    def float_type(self) -> np.dtype:
        return np.dtype(np.float16 if self.arithmetic == "fp16" else np.float32)

    @property
    def precision(self) -> str:
        return "tf32" if self.arithmetic == "fp16" else self.arithmetic.removesuffix("-precision")

    @property
    def tolerance(self) -> float:
        """The largest error allowed, as a fraction of the largest expected value."""
        if self.arithmetic == "fp32":
            return 1e-4 if self.workload.is_whole_model else 2e-5
        # bfloat16 has three bits fewer than float16 and tf32.
        return (1e-2 if self.workload.is_whole_model else 3e-3) * (8 if self.precision == "bf16" else 1)

    def instance(self) -> Instance:
        return self.workload.instance(self.float_type)
