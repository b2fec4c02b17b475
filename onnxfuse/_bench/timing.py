"""Time on the GPU itself, between events, and time on the host's clock."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxfuse._bench.interleaving import interleaved_rounds, median_seconds
from onnxfuse._plan_ir.launches import text_at
from onnxfuse._report.naming import main_node
from onnxfuse._runtime.debug.replay import Replay, fallback_seconds, replays_of
from onnxfuse._runtime.run import Run
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._target_api.device import ProfiledCommands

_WARM_UPS, _REPEATS, _ROUNDS = 3, 10, 15


@dataclass
class KernelTime:
    """For each of `launches` that are alike."""

    name: str
    extents: list[int]
    schedule: str
    launches: int
    microseconds: float
    fused_ops: list[str]  # the id of each launch that is a fused op's
    node: str  # the one that does most of the first launch's work


@dataclass
class FallbackTime:
    """Of one subgraph in ONNX Runtime, over a whole run."""

    nodes: list[str]
    microseconds: float


def fallback_times(session: InferenceSession, feeds: Mapping[str, Any]) -> list[FallbackTime]:
    rounds = [
        fallback_seconds(session, feeds) for _ in range(_WARM_UPS if session.stats.fallback_nodes else 0)
    ]
    return [
        FallbackTime([x.name or "" for x in nodes], 1e6 * statistics.median(x.get(nodes, 0) for x in rounds))
        for nodes in (rounds[0] if rounds else ())
    ]


def kernel_times(session: InferenceSession, feeds: Mapping[str, Any]) -> list[KernelTime]:
    found: list[KernelTime] = []
    with replays_of(session, feeds, bodies=True) as replays:
        for x in replays:
            x.interpreter.run(x.binding, x.inputs, to_host=True, launch=partial(_time_each, x, found))
    return found


def _time_each(replay: Replay, found: list[KernelTime], run: Run) -> None:
    partition, binding = replay.partition, replay.binding
    alike: dict[int, list[tuple[int, float]]] = {}
    for command, microseconds in zip(binding.linked.commands, _command_times(run), strict=True):
        alike.setdefault(command.launch, []).append((command.step, microseconds))
    for number, own in alike.items():
        launch, steps = binding.launches[number], [partition.graph.steps[step] for step, _ in own]
        place = partition.specializers[partition.plan.steps[own[0][0]].dispatch].place(binding.sizes)
        timed = KernelTime(
            name=launch.name,
            extents=list(place.extents),
            schedule=text_at(launch.schedule, binding.sizes),
            launches=len(own),
            microseconds=statistics.fmean(x for _, x in own),
            fused_ops=[x.fused_op.id for x in steps if x.fused_op],
            node=main_node([(x.name or "", x.op_type) for x in steps[0].nodes]),
        )
        found.append(timed)


def _command_times(run: Run) -> list[float]:
    """Within whole runs where the device can, so that the caches hold what they would.

    Else each launch is repeated on its real inputs in one graph, which hides the graph's own cost.
    """
    commands, bound = run.binding.linked.commands, run.binding.commands
    if isinstance(bound, ProfiledCommands):
        rounds = [bound.microseconds_of_each(run.addresses) for _ in range(_REPEATS)]
        return [float(statistics.median(x)) for x in zip(*rounds, strict=True)]
    times: dict[int, float] = {}
    for command in commands:
        run.only([command]).run(run.addresses)
        if command.launch not in times:
            repeated = partial(run.only([command] * _REPEATS).run, run.addresses)
            times[command.launch] = run.device.microseconds(repeated) / _REPEATS
    return [times[x.launch] for x in commands]


def interleaved_microseconds(runs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each of `runs`, its median time in each round. They take turns, so that all meet the same noise."""
    for run in list(runs) * _WARM_UPS:
        run()
    turns = {n: partial(median_seconds, run, seconds / _ROUNDS / len(runs)) for n, run in enumerate(runs)}
    rounds = list(itertools.islice(interleaved_rounds(turns), _ROUNDS))
    return [[1e6 * x[n] for x in rounds] for n in turns]
