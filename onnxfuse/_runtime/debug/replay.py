"""A run's partitions, each with what it takes to run it again: for timing and for tuning."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program
from onnxfuse._runtime.engine import Visit
from onnxfuse._runtime.executable import Binding
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.run import Run
from onnxfuse._runtime.session import InferenceSession


class Replay(NamedTuple):
    interpreter: Interpreter
    partition: Partition
    binding: Binding
    inputs: Sequence[Any]

    def microseconds(self) -> float:
        """The device's time for the launches alone, with no copy in or out."""
        found = []

        def time(run: Run) -> None:
            found.append(run.device.microseconds(lambda: self.binding.commands.run(run.addresses)))

        self.interpreter.run(self.binding, self.inputs, to_host=True, launch=time)
        return found[0]


class _Collector:
    def __init__(self, interpreter: Interpreter, graph: ir.Graph) -> None:
        self._interpreter, self._graph = interpreter, graph
        self.replays: list[Replay] = []

    def partition_ran(self, visit: Visit, inputs: Sequence[Any]) -> None:
        if visit.partition.trace.context.graph is self._graph:
            self.replays.append(Replay(self._interpreter, *visit, inputs))

    def graph_ran(self, program: Program, values: Mapping[ir.Value, Any]) -> None:
        pass


@contextlib.contextmanager
def replays_of(session: InferenceSession, feeds: Mapping[str, Any]) -> Iterator[list[Replay]]:
    """Runs `session` once, and yields the partitions of its main graph while its device is active."""
    engine = session._engine
    with session._turn, engine.interpreter.device.active():
        engine.watcher = collector = _Collector(engine.interpreter, session._graph)
        try:
            session._run(feeds, to_host=True)
        finally:
            engine.watcher = None
        yield collector.replays
