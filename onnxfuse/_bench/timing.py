"""Time on the GPU itself, between events, and time on the host's clock."""

import itertools
import statistics
import time
import timeit
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._target_api.device import Command, Device
from onnxfuse._targets.cuda.runtime.device import CudaDevice

_WARM_UPS, _REPLAYS, _REPEATS = 3, 30, 10
_ROUNDS = 15


def replay_microseconds(device: Device, commands: Sequence[Command], plan: LaunchPlan) -> float:
    """The median time of the commands as one plan: on a GPU, a CUDA graph with the queue kept full."""
    batch = device.batch(commands, plan)
    if not isinstance(device, CudaDevice):
        return 1e6 * statistics.median(timeit.repeat(batch.run, number=1, repeat=_WARM_UPS))
    cuda = device.cupy.cuda
    for _ in range(_WARM_UPS):
        batch.run()
    events = [(cuda.Event(), cuda.Event()) for _ in range(_REPLAYS)]
    for start, end in events:
        start.record(device.stream)
        batch.run()
        end.record(device.stream)
    device.synchronize()
    return 1000 * statistics.median(cuda.get_elapsed_time(start, end) for start, end in events)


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
    found = []
    with session._after_a_run(feeds) as (executor, visits):
        for stage, sizes, _, values in visits:
            prepared = executor.prepare(stage, sizes)
            plan, commands = prepared.plan, prepared.placed.commands
            untimed = Counter(command.call for command in commands)
            executor.start(prepared, values)
            for launch, command in zip(plan.arrangement.launches, commands, strict=True):
                executor.device.batch([command], plan).run()
                if count := untimed.pop(command.call, 0):
                    call, place = plan.calls[command.call], stage.steps[launch.step].twins.place(sizes)
                    microseconds = replay_microseconds(executor.device, [command] * _REPEATS, plan) / _REPEATS
                    found.append(
                        KernelTime(call.code.name, list(place.extents), call.schedule, count, microseconds)
                    )
            executor.device.synchronize()
    return found


def interleaved_microseconds(runs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each of `runs`, its median time in each round. They take turns, so that all meet the same noise."""
    for run in list(runs) * _WARM_UPS:
        run()
    medians: list[list[float]] = [[] for _ in runs]
    for number in range(_ROUNDS):
        for place in (x % len(runs) for x in range(number, number + len(runs))):
            marks = [time.perf_counter()]
            while len(marks) < 2 or marks[-1] - marks[0] < seconds / _ROUNDS / len(runs):
                runs[place]()
                marks.append(time.perf_counter())
            medians[place].append(1e6 * statistics.median(b - a for a, b in itertools.pairwise(marks)))
    return medians
