"""Replays small runs on the cpu device, as a GPU replays a CUDA graph.

Most of such a run's time would go to finding its plans and placing their buffers. A recording owns all its
memory, so no address changes. Each value that the host looked at is a guard: a replay that finds another one
is abandoned, and has then changed nothing that a caller can see.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._runtime.executable import Binding
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.partition_cache import Visit
from onnxfuse._runtime.run import Run
from onnxfuse._runtime.workspace import STATUS_OFFSET, WORD, Workspace
from onnxfuse._support.caches import LruCache
from onnxfuse._target_api.host_memory import allocate_alone, array_at

_MOST_COPIED_BYTES = 2**17  # of inputs and results, whose copying must cost less than a replay saves
_MOST_WORKSPACE_BYTES = 2**20
_MOST_SHAPES = 8
_REPLAYS_TO_REPAY = 16


class Recording:
    def __init__(self, feeds: Mapping[ir.Value, np.ndarray]) -> None:
        self.feeds = {value: x.copy() for value, x in feeds.items()}
        self.results: list[Any] = []
        self.visits: list[Visit] = []
        self.launches = self.replays = 0
        self._steps: list[Callable[[], object]] = []  # a true result abandons the replay
        self._runs: list[Run] = []  # which own the memory
        self._copied_bytes, self._workspace_bytes = sum(x.nbytes for x in feeds.values()), 0

    def reserve(self, binding: Binding) -> bool:
        """Counts the memory that it would take, and says whether the recording is still small."""
        self._copied_bytes += sum(
            binding.nbytes[x.buffer] for x in binding.interface.plan.outputs if x.buffer is not None
        )
        self._workspace_bytes += binding.workspace_bytes
        return self._copied_bytes <= _MOST_COPIED_BYTES and self._workspace_bytes <= _MOST_WORKSPACE_BYTES

    def guard(self, array: np.ndarray) -> None:
        expected = array.tobytes()
        self._steps.append(lambda: array.tobytes() != expected)

    def run(self, interpreter: Interpreter, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        for array, planned in zip(inputs, binding.interface.plan.inputs, strict=True):
            if planned.elements is not None:
                self.guard(array)
        workspace = Workspace(interpreter.device, allocate_alone)
        self._runs.append(run := interpreter.new_run(binding, workspace, to_host=True))
        run.bind(inputs, in_place=True)
        self._steps.append(launch := partial(binding.commands.run, run.addresses))
        launch()
        results, placement = run.results(), run.placement
        if binding.linked.checks_data:
            self.guard(array_at(placement.workspace + STATUS_OFFSET, WORD, (1,)))
        for number, located in zip(placement.copied_outputs, placement.copied_from, strict=True):
            self._steps.append(partial(np.copyto, results[number], array_at(*located)))
        return results

    def replay(self, feeds: Mapping[ir.Value, np.ndarray]) -> bool:
        for value, own in self.feeds.items():
            own[...] = feeds[value]
        for step in self._steps:
            if step():
                return False
        self.replays += 1
        return True


@dataclass
class History:
    """Of the runs with one set of input shapes."""

    ordinary_runs: int = 0
    idle: list[Recording] = field(default_factory=list)

    def try_replay(self, feeds: Mapping[ir.Value, np.ndarray]) -> Recording | None:
        try:
            recording = self.idle.pop()
        except IndexError:
            return None
        if recording.replay(feeds):
            return recording
        if recording.replays >= _REPLAYS_TO_REPAY:
            self.ordinary_runs = 0
        return None

    def start_recording(self, feeds: Mapping[ir.Value, np.ndarray]) -> Recording | None:
        """At the 2nd, 4th, 8th... run, so that a model whose guards seldom hold loses little."""
        self.ordinary_runs = runs = self.ordinary_runs + 1
        return Recording(feeds) if runs > 1 and runs.bit_count() == 1 else None

    def give_back(self, recording: Recording) -> list[Any]:
        """Returns copies of its results, since another thread may replay it from now on."""
        results = list(map(copy.copy, recording.results))
        self.idle.append(recording)
        return results


class Histories:
    def __init__(self) -> None:
        self._by_shapes: LruCache[Hashable, History] = LruCache(_MOST_SHAPES)

    def of(self, graph: Hashable, feeds: Mapping[ir.Value, Any]) -> History | None:
        """None unless the feeds are small arrays."""
        key, nbytes = [graph], 0
        for x in feeds.values():
            if type(x) is not np.ndarray or (nbytes := nbytes + x.nbytes) > _MOST_COPIED_BYTES:
                return None
            key += x.dtype, x.shape
        if (history := self._by_shapes.get(shapes := tuple(key))) is None:
            history = self._by_shapes[shapes] = History()
        return history
