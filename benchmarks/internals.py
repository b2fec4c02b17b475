"""The benchmarks' access to the inside of a session. No other module reads a session's private members."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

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
from onnxfuse._runtime import session as session_module
from onnxfuse._runtime.debug.replay import replays_of
from onnxfuse._runtime.ort_fallback import FallbackRunner
from onnxfuse._runtime.run import Run
from onnxfuse._targets.cuda.arch import Family, GpuArch, arch_of_device
from onnxfuse._targets.registry import open_session_device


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


def session_without(
    families: Iterable[Family],
    model: Any,
    device: str,
    precision: str,
    arch: str | None,
    multiprocessors: int | None = None,
) -> InferenceSession:
    """As if `families` had failed their first-use check, and the GPU had that many SMs."""

    def open_device(*arguments: Any) -> Any:
        opened = open_session_device(*arguments)
        gpu = opened.target.arch
        distrusted = gpu.distrusted.union(families)
        if multiprocessors:
            gpu = arch_of_device(gpu.name, gpu.arch, multiprocessors, gpu.shared_bytes)
        opened.target = replace(opened.target, arch=replace(gpu, distrusted=distrusted))
        return opened

    with mock.patch.object(session_module, "open_session_device", open_device):
        return InferenceSession(model, device, precision, arch=arch)


def checked_gpu(arch: str | None) -> GpuArch:
    """The GPU as a session sees it after the first-use check."""
    return open_session_device("cuda", arch, None, session_module._CHECKER).target.arch


def gpu_of(session: InferenceSession) -> GpuArch:
    return session._device.target.arch


def replay_timer(session: InferenceSession, feeds: Feeds) -> Callable[[], float]:
    """Times the launches of a model that is one partition, without copies. The next run invalidates it."""
    runs = []

    def launch(run: Run) -> None:
        run.binding.commands.run(run.addresses)
        runs.append(run)

    with replays_of(session, feeds) as (replay,):
        replay.interpreter.run(replay.binding, replay.inputs, to_host=True, launch=launch)
    return lambda: device_microseconds(session, lambda: replay.binding.commands.run(runs[0].addresses))


def device_microseconds(session: InferenceSession, launch: Callable[[], None]) -> float:
    """The median time of what `launch` puts on the session's stream."""
    with session._device.active():
        return session._device.microseconds(launch)


def share_in_fallbacks(run: Callable[[], object]) -> float:
    """Of the time that `run` takes."""
    spent, untimed = [], FallbackRunner.run

    def timed(*arguments: Any) -> Any:
        began, result = time.perf_counter(), untimed(*arguments)
        spent.append(time.perf_counter() - began)
        return result

    with mock.patch.object(FallbackRunner, "run", timed):
        start = time.perf_counter()
        run()
        return sum(spent) / (time.perf_counter() - start)


def stream_of(session: InferenceSession) -> int:
    return session._device.stream.ptr


def launched_sources(session: InferenceSession) -> set[str]:
    """Those of the last run's kernels."""
    return {x.kernel.source for visit in session._last_visits for x in visit.binding.launches}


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
