"""Runs execution plans. It is the same for every device."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxfuse._codegen.weights import Weight
from onnxfuse._distributed.streamed_commands import StreamedCommands, Streams
from onnxfuse._ir.problems import explain_status
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._plan_ir.plan import ALIGNMENT, ExecutionPlan
from onnxfuse._runtime.executable import Backend, Binding, Executable, Specialize
from onnxfuse._runtime.loader import Loader
from onnxfuse._runtime.workspace import STATUS_OFFSET, WORD, Workspace, WorkspacePool
from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import ProcessLock
from onnxfuse._target_api.device import BoundCommands, Command, CommandList, Device


class Run:
    """One execution of a binding. It owns a workspace and the arrays that it will return."""

    def __init__(self, device: Device, binding: Binding, workspace: Workspace, to_host: bool) -> None:
        self.device, self.binding, self._workspace, self._to_host = device, binding, workspace, to_host

    def bind(self, inputs: Sequence[Any], in_place: bool) -> None:
        """Kernels use the caller's arrays where they lie. Any other is staged in the workspace."""
        device, binding, interface = self.device, self.binding, self.binding.interface
        self._inputs = arrays = [inputs[x] for x in interface.inputs]
        specs = [binding.outputs[x] for x in interface.outputs]
        bound = device.bind_inputs(arrays) if in_place else [None] * len(arrays)
        self._outputs = device.new_outputs(specs, self._to_host) if in_place else [None] * len(specs)
        bound += [x and x[1] for x in self._outputs]

        staged, end = {}, binding.workspace_bytes
        for place in (
            [place for place, address in enumerate(bound) if address is None] if None in bound else ()
        ):
            staged[place], end = end, end + round_up(binding.nbytes[interface.buffers[place]], ALIGNMENT)
        self._workspace.prepare(end)
        base = self._workspace.address
        if len(staged) < len(bound):
            device.follow_caller()
        if staged:
            for place, offset in staged.items():
                bound[place] = base + offset
            device.write([(base + offset, arrays[x]) for x, offset in staged.items() if x < len(arrays)])
        self.addresses = binding.linked.in_workspace * base
        self.addresses += binding.offsets
        self.addresses[interface.buffer_array] = bound

    def step_by_step(self) -> Iterator[int]:
        """Launches each step by itself, and then yields its number. The plan must have no transfer."""
        for step, commands in itertools.groupby(self.binding.linked.commands, lambda x: x.step):
            self.only(list(commands)).run(self.addresses)
            yield step

    def only(self, commands: Sequence[Command]) -> BoundCommands:
        return self.device.command_list(commands).bind(self.binding.launches, self.binding.nbytes)

    def read(self, buffer: int) -> np.ndarray:
        """The elements of one of the plan's buffers, as they lie there now."""
        dtype = self.binding.interface.plan.buffers[buffer].dtype.numpy()
        located = int(self.addresses[buffer]), dtype, (self.binding.nbytes[buffer] // dtype.itemsize,)
        return self.device.read([located], to_host=True)[0]

    def results(self) -> list[Any]:
        """Waits for the launches. Every result is a new array."""
        binding, interface = self.binding, self.binding.interface
        results: list[Any] = [None] * len(binding.outputs)
        copied = list(interface.copied)
        buffers = interface.buffers[len(interface.inputs) :]
        for number, buffer, made in zip(interface.outputs, buffers, self._outputs, strict=True):
            if made:
                results[number] = made[0]
            else:
                copied.append((number, buffer))
        if binding.linked.checks_data:
            ((status,),) = self.device.read([(self._workspace.address + STATUS_OFFSET, WORD, (1,))], True)
            if status:
                raise InputError(explain_status(int(status)))
        located = [(int(self.addresses[buffer]), *binding.outputs[number]) for number, buffer in copied]
        for (number, _), array in zip(copied, self.device.read(located, self._to_host), strict=True):
            results[number] = array
        for number, array in binding.host_outputs.items():
            results[number] = array.copy()
        self._workspace.is_clean = True
        return results


class Interpreter:
    """Holds what runs share. `streams` makes it one rank of a tensor-parallel model."""

    def __init__(self, device: Device, streams: Streams | None = None) -> None:
        self.device, self.streams = device, streams
        self.loader, self.workspaces, self.build_lock = Loader(device), WorkspacePool(device), ProcessLock()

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

    def run(
        self,
        binding: Binding,
        inputs: Sequence[Any],
        to_host: bool,
        launch: Callable[[Run], None] | None = None,
    ) -> list[Any]:
        """The plan's outputs. `launch` takes over the launching, in order to watch it or to time it."""
        workspace = self.workspaces.take()
        run = Run(self.device, binding, workspace, to_host)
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
