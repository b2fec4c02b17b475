"""The process of a device's first-use check. It gives the check the planner and the runtime."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxfuse._graph.io.load import load_model
from onnxfuse._optimize.pipeline import fuse
from onnxfuse._runtime.engine import Engine
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.values import on_host
from onnxfuse._target_api.device import Device
from onnxfuse._targets.registry import serve_check


class PlannedModel:
    """A model that is one partition, with float inputs of fixed sizes and one output."""

    def __init__(
        self, proto: onnx.ModelProto, precision: str, device: Device, settings: Mapping[str, int | str]
    ) -> None:
        fuse(model := load_model(proto), None, {})
        self._interpreter, self._inputs = Interpreter(device), list(model.graph.inputs)
        self._outputs: list[Any] = []
        engine = Engine(model, self._interpreter, precision, None, None)
        self._partition, self._sizes = engine.first_partition(self._feeds(0))
        forced = {}
        for specializer in self._partition.specializers if settings else ():
            candidates = specializer.generator.candidates(self._sizes)
            if schedule := next((x for x in candidates if settings.items() <= x.settings().items()), None):
                forced[specializer] = schedule
        self._plan = self._partition.plan_at(self._sizes, forced)
        launches = (
            x for dispatch in self._plan.dispatches for one in dispatch.variants for x in one.launches
        )
        self.sources: Sequence[str] = [x.kernel.source for x in launches if x.kernel]

    def load(self) -> None:
        with self._interpreter.device.active():
            self._binding = self._interpreter.load(self._plan, self._partition.weights).at(self._sizes)

    def run(self, seed: int) -> np.ndarray:
        inputs = list(map(self._feeds(seed).get, self._partition.inputs))
        with self._interpreter.device.active():
            # They are kept, so that each run's output lies elsewhere.
            self._outputs += self._interpreter.run(self._binding, inputs, to_host=False)
            return np.asarray(on_host(self._outputs[-1]))

    def _feeds(self, seed: int) -> dict[Any, np.ndarray]:
        random = np.random.default_rng(seed)
        return {x: random.standard_normal(x.shape.numpy(), np.float32) for x in self._inputs if x.shape}


def main() -> None:
    serve_check(sys.argv[1], PlannedModel)


if __name__ == "__main__":
    main()
