"""A run's partitions, each with what it takes to run it again: for timing and for tuning."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._plan.partition import Fallback, Partition
from onnxfuse._plan.program import Program
from onnxfuse._runtime.executable import Binding
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.partition_cache import Visit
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
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self.replays: dict[int, Replay] = {}  # the first of each partition
        self.fallback_seconds: dict[tuple[ir.Node, ...], float] = {}

    def partition_ran(self, visit: Visit, inputs: Sequence[Any]) -> None:
        self.replays.setdefault(id(visit.partition), Replay(self._interpreter, *visit, inputs))

    def fallback_ran(self, fallback: Fallback, seconds: float) -> None:
        nodes = tuple(fallback.reasons)
        self.fallback_seconds[nodes] = self.fallback_seconds.get(nodes, 0) + seconds

    def graph_ran(self, program: Program, values: Mapping[ir.Value, Any]) -> None:
        pass


@contextlib.contextmanager
def replays_of(
    session: InferenceSession, feeds: Mapping[str, Any], bodies: bool = False
) -> Iterator[list[Replay]]:
    """Runs `session` once, and yields its partitions while its device is active.

    With `bodies`, those of its Ifs and Loops are among them, each as on its first trip.
    """
    with _collected(session, feeds) as collector:
        replays = collector.replays.values()
        yield [x for x in replays if bodies or x.partition.trace.context.graph is session._graph]


def fallback_seconds(session: InferenceSession, feeds: Mapping[str, Any]) -> dict[tuple[ir.Node, ...], float]:
    """Of each fallback subgraph, by its nodes, in one run."""
    with _collected(session, feeds) as collector:
        return collector.fallback_seconds


@contextlib.contextmanager
def _collected(session: InferenceSession, feeds: Mapping[str, Any]) -> Iterator[_Collector]:
    engine = session._engine
    with session._turn, engine.interpreter.device.active():
        engine.watcher = collector = _Collector(engine.interpreter)
        try:
            session._run(feeds, to_host=True)
        finally:
            engine.watcher = None
        yield collector
