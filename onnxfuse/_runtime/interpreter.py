"""Runs execution plans. It is the same for every device."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxfuse._codegen.weights import Weight
from onnxfuse._distributed.streamed_commands import StreamedCommands, Streams
from onnxfuse._plan.partition import Partition
from onnxfuse._plan_ir.plan import ExecutionPlan
from onnxfuse._runtime.executable import Backend, Binding, Executable, Specialize
from onnxfuse._runtime.loader import Loader
from onnxfuse._runtime.precompile import plan_and_precompile, precompile
from onnxfuse._runtime.run import Run
from onnxfuse._runtime.workspace import Workspace, WorkspacePool
from onnxfuse._support.background import BACKGROUND
from onnxfuse._support.locks import ProcessLock
from onnxfuse._target_api.device import Command, CommandList, Device

_MOST_NEW = 64


class Interpreter:
    """Holds what runs share. `streams` makes it one rank of a tensor-parallel model."""

    def __init__(self, device: Device, streams: Streams | None = None) -> None:
        self.device, self.streams = device, streams
        self.loader, self.workspaces, self.build_lock = Loader(device), WorkspacePool(device), ProcessLock()
        self.new_partitions: deque[Partition] = deque(maxlen=_MOST_NEW)  # since `look_ahead`

        def command_list(commands: Sequence[Command]) -> CommandList:
            if streams and any(x.kernel is None for x in commands):
                return StreamedCommands(streams, commands)
            return device.command_list(commands)

        self._backend = Backend(self.loader, command_list, self.build_lock)

    def load(
        self, plan: ExecutionPlan, weights: Mapping[int, Weight], specialize: Specialize | None = None
    ) -> Executable:
        """`weights` has the contents of the plan's weight buffers."""
        return Executable(plan, weights, self._backend, specialize)

    def look_ahead(self) -> None:
        """Starts to compile in the background what the new plans need at other sizes."""
        partitions, self.new_partitions = self.new_partitions, deque(maxlen=_MOST_NEW)
        for partition in (x for x in partitions.copy() if x.plan.symbols):
            steps = precompile(partition, self.device.target, list(self.loader.kernels), self.build_lock)
            BACKGROUND.add(self, steps)

    def plan_ahead(self, plan: Callable[[], Partition]) -> None:
        """Starts to compile in the background what a plan needs that no run has asked for."""
        loaded = list(self.loader.kernels)
        BACKGROUND.add(self, plan_and_precompile(plan, self.device.target, loaded, self.build_lock))

    def new_run(self, binding: Binding, workspace: Workspace, to_host: bool) -> Run:
        return Run(self.device, self._backend.command_list, binding, workspace, to_host)

    def run(
        self,
        binding: Binding,
        inputs: Sequence[Any],
        to_host: bool,
        launch: Callable[[Run], None] | None = None,
    ) -> list[Any]:
        """The plan's outputs. `launch` takes over the launching, in order to watch it or to time it."""
        workspace = self.workspaces.take()
        run = self.new_run(binding, workspace, to_host)
        try:
            # A transfer may outlive a run that fails, so a rank uses only memory that it keeps.
            run.bind(inputs, in_place=self.streams is None)
            if launch:
                launch(run)
            else:
                binding.commands.run(run.addresses)
            return run.results()
        except BaseException:
            if self.streams is None:
                with contextlib.suppress(Exception):
                    self.device.synchronize()  # kernels may still be writing arrays that are about to go
            raise
        finally:
            self.workspaces.idle.append(workspace)
