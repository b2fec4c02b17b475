"""How near the float32 values that a run holds in float16 come to the limit of that type."""

import math
from dataclasses import dataclass

import numpy as np

from onnxfuse._plan.partition import Partition
from onnxfuse._plan.passes.mixed_precision import downcast_inputs
from onnxfuse._runtime.run import Run

FLOAT16_LIMIT = float(np.finfo(np.float16).max)


@dataclass
class Headroom:
    largest: float = 0
    name: str | None = None  # of the tensor that holds it

    def measure(self, partition: Partition, run: Run) -> None:
        """Launches `run` a step at a time, since a buffer's memory is reused after its last reader."""
        graph = partition.graph
        for step in run.step_by_step():
            for tensor in downcast_inputs(graph, graph.steps[step].kernel):
                if (owner := graph.owner(tensor)) not in graph.weights:
                    value = partition.trace.values.get(partition.graph.cut_from.get(tensor, tensor))
                    name = (value and value.name) or "a tensor inside a node"
                    self._include(name, run.read(partition.buffers[owner]))

    def _include(self, name: str, values: np.ndarray) -> None:
        """NaN is left out: it has no size, and an overflow shows as infinity first."""
        largest = float(np.fmax.reduce(np.abs(values), axis=None, initial=0))
        if self.name is None or largest > self.largest:
            self.largest, self.name = largest, name

    @property
    def factor(self) -> float:
        return FLOAT16_LIMIT / self.largest if self.largest else math.inf
