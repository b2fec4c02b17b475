"""Device time of plans that have just run."""

import statistics
from collections.abc import Sequence

from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._runtime.devices.cuda import CudaDevice
from onnxfuse._runtime.devices.interface import Command

_WARM_UPS, _REPLAYS, _REPEATS = 3, 30, 10


def replay_microseconds(
    device: CudaDevice, commands: Sequence[Command], plan: LaunchPlan, replays: int = _REPLAYS
) -> float:
    """The median time of the commands as one CUDA graph, between events, with the queue kept full."""
    cuda, batch = device.cupy.cuda, device.batch(commands, plan)
    for _ in range(_WARM_UPS):
        batch.run()
    events = [(cuda.Event(), cuda.Event()) for _ in range(replays)]
    for start, end in events:
        start.record(device.stream)
        batch.run()
        end.record(device.stream)
    device.synchronize()
    return 1000 * statistics.median(cuda.get_elapsed_time(start, end) for start, end in events)


def launch_microseconds(device: CudaDevice, command: Command, plan: LaunchPlan) -> float:
    """One launch's time with a warm cache. Repeating it in the graph hides the graph's own cost."""
    return replay_microseconds(device, [command] * _REPEATS, plan) / _REPEATS
