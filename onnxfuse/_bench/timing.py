"""Time on the GPU itself, between events, and time on the host's clock."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxfuse._bench.interleaving import interleaved_rounds, median_seconds
from onnxfuse._plan_ir.launches import text_at
from onnxfuse._runtime.debug.replay import Replay, replays_of
from onnxfuse._runtime.run import Run
from onnxfuse._runtime.session import InferenceSession

_WARM_UPS, _REPEATS, _ROUNDS = 3, 10, 15


@dataclass
class KernelTime:
    """For each of `launches` that are alike."""

    name: str
    extents: list[int]
    schedule: str
    launches: int
    microseconds: float


def kernel_times(session: InferenceSession, feeds: Mapping[str, Any]) -> list[KernelTime]:
    """Each on its real inputs, with a warm cache. Repeating it in one graph hides the graph's own cost."""
    found: list[KernelTime] = []
    with replays_of(session, feeds) as replays:
        for x in replays:
            x.interpreter.run(x.binding, x.inputs, to_host=True, launch=partial(_time_each, x, found))
    return found


def _time_each(replay: Replay, found: list[KernelTime], run: Run) -> None:
    partition, binding = replay.partition, replay.binding
    untimed = Counter(command.launch for command in binding.linked.commands)
    for command in binding.linked.commands:
        run.only([command]).run(run.addresses)
        if count := untimed.pop(command.launch, 0):
            launch, repeated = binding.launches[command.launch], run.only([command] * _REPEATS)
            place = partition.specializers[partition.plan.steps[command.step].dispatch].place(binding.sizes)
            timed = KernelTime(
                name=launch.name,
                extents=list(place.extents),
                schedule=text_at(launch.schedule, binding.sizes),
                launches=count,
                microseconds=run.device.microseconds(partial(repeated.run, run.addresses)) / _REPEATS,
            )
            found.append(timed)


def interleaved_microseconds(runs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each of `runs`, its median time in each round. They take turns, so that all meet the same noise."""
    for run in list(runs) * _WARM_UPS:
        run()
    turns = {n: partial(median_seconds, run, seconds / _ROUNDS / len(runs)) for n, run in enumerate(runs)}
    rounds = list(itertools.islice(interleaved_rounds(turns), _ROUNDS))
    return [[1e6 * x[n] for x in rounds] for n in turns]
