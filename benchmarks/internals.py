"""The benchmarks' access to the inside of a session. No other module reads a session's private members."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads.graph import Feeds
from onnxfuse import InferenceSession
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._distributed.mpi_streams import Event
from onnxfuse._emulator import Machine, Pointer
from onnxfuse._plan.partition import Partition
from onnxfuse._plan.specializer import Specializer
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._plan_ir.launches import Launch, text_at
from onnxfuse._plan_ir.plan import BufferKind
from onnxfuse._runtime.debug.replay import replays_of
from onnxfuse._runtime.run import Run


@dataclass
class PlannedKernel:
    """A kernel of a plan at concrete sizes. `count` of the plan's steps launch it."""

    specializer: Specializer
    partition: Partition
    sizes: Sizes
    count: int

    @property
    def title(self) -> str:
        place = self.specializer.place(self.sizes)
        return f"{self.specializer.generator.kernel.kind} {'x'.join(map(str, place.extents))}"

    @property
    def estimated_seconds(self) -> float:
        return self.specializer.generator.estimated_seconds(self.sizes)

    @property
    def floor_seconds(self) -> float:
        return self.specializer.generator.floor_seconds(self.sizes)

    @property
    def candidates(self) -> list[Schedule[Any]]:
        """The legal schedules, the default first. Only GEMM and attention have any."""
        return self.specializer.generator.candidates(self.sizes)

    @property
    def default_config(self) -> Any:
        """None for a kernel that has no config, such as a pointwise one."""
        return getattr(self.specializer.generator.select(SizeGuards(self.sizes)), "config", None)

    def launches(self, schedule: Schedule[Any] | None = None) -> list[Launch[int]]:
        if schedule is None:
            return self.specializer.variant_at(self.sizes).at(self.sizes).launches
        return self.specializer.forced(self.sizes, schedule).variants[0].at(self.sizes).launches

    def describe(self, launch: Launch[int]) -> str:
        return text_at(launch.schedule, self.sizes)


def planned_kernels(session: InferenceSession, feeds: Feeds) -> list[PlannedKernel]:
    """Those of a model that is one partition. Nothing is compiled or run."""
    partition, sizes = session._engine.first_partition(session._inputs.checked(feeds))
    return [
        PlannedKernel(
            specializer=partition.specializers[number], partition=partition, sizes=sizes, count=count
        )
        for number, count in Counter(step.dispatch for step in partition.plan.steps).items()
    ]


def run_with_schedule(
    session: InferenceSession,
    feeds: Feeds,
    kernel: PlannedKernel,
    schedule: Schedule[Any] | None,
    launch: Callable[[Run], None] | None = None,
) -> list[np.ndarray]:
    """Runs `kernel`'s plan on a workspace of NaNs. `launch` takes over once the inputs are in place."""
    interpreter, partition = session._engine.interpreter, kernel.partition
    plan = partition.plan_at(kernel.sizes, {kernel.specializer: schedule} if schedule else None)
    with interpreter.device.active():
        binding = interpreter.load(plan, partition.weights).at(kernel.sizes)
        for workspace in interpreter.workspaces.idle:
            workspace.poison()
        return interpreter.run(binding, [feeds[x.name] for x in plan.inputs], to_host=True, launch=launch)


def emulator_arguments(run: Run) -> tuple[list[Any], Pointer]:
    """The arguments of a run's only launch, and its only output, which is filled with NaNs."""
    (command,), (output,) = run.binding.linked.commands, run.binding.interface.plan.outputs
    arguments = run.only([command]).arguments(command, run.addresses)
    result = arguments[command.buffers.index(output.buffer)]
    run.device.machine.fill(result.address, result.nbytes, 0xFF)
    return arguments, result


def with_other_weights(run: Run, places: Sequence[int]) -> Callable[[], None]:
    """Starts a run's only launch once for each address in `places`, where it then reads all its weights."""
    (command,), buffers = run.binding.linked.commands, run.binding.interface.plan.buffers
    weights = {number for number, x in enumerate(buffers) if x.kind is BufferKind.WEIGHT}
    addresses = np.concatenate([run.addresses, np.array(places, np.uint64)])
    commands = run.only(
        [
            command._replace(buffers=tuple(place if x in weights else x for x in command.buffers))
            for place in range(len(run.addresses), len(addresses))
        ]
    )
    return lambda: commands.run(addresses)


def replay_microseconds(session: InferenceSession, feeds: Feeds) -> float:
    """The device's time for all the launches of a model that is one partition, without copies."""
    with replays_of(session, feeds) as (replay,):
        return replay.microseconds()


def timeline_of_a_run(session: InferenceSession, feeds: Feeds) -> list[Event]:
    """The kernels, transfers and waits of this rank, under MPI."""
    session._engine.interpreter.streams.timeline = events = []
    session.run(None, feeds)
    return events


def emulator_of(session: InferenceSession) -> Machine:
    return session._device.machine


def arithmetic_of(session: InferenceSession) -> str:
    """The precision that it really computes in: `cpu` has only fp32."""
    return session._arithmetic
