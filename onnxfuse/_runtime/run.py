"""One execution of a plan: its addresses, its workspace and its results."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxfuse._ir.problems import explain_status
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._plan_ir.plan import ALIGNMENT
from onnxfuse._runtime.executable import Binding
from onnxfuse._runtime.workspace import STATUS_OFFSET, WORD, Workspace
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import BoundCommands, Command, CommandList, Device


class Run:
    def __init__(
        self,
        device: Device,
        command_list: Callable[[Sequence[Command]], CommandList],
        binding: Binding,
        workspace: Workspace,
        to_host: bool,
    ) -> None:
        self.device, self._command_list, self.binding = device, command_list, binding
        self._workspace, self._to_host = workspace, to_host

    def bind(self, inputs: Sequence[Any], in_place: bool) -> None:
        """Fills `addresses`. Kernels use the caller's arrays where they lie, if they can and may."""
        device, binding, interface = self.device, self.binding, self.binding.interface
        self._inputs = arrays = [inputs[x] for x in interface.inputs]
        if in_place:
            self._outputs, output_addresses = device.new_outputs(binding.owned_outputs, self._to_host)
            bound = device.bind_inputs(arrays) + output_addresses
        else:
            self._outputs, bound = [None] * len(interface.outputs), [None] * len(interface.buffers)
        if (unbound := bound.count(None)) < len(bound):
            device.follow_caller()
        if unbound:
            self._stage(bound)
        else:
            self._workspace.prepare(binding.workspace_bytes)
        self.addresses = binding.linked.in_workspace * self._workspace.address
        self.addresses += binding.offsets
        self.addresses[interface.buffer_array] = bound

    def _stage(self, bound: list[int | None]) -> None:
        """Gives each buffer that has no address one at the end of the workspace, and copies inputs there."""
        binding, offsets, end = self.binding, {}, self.binding.workspace_bytes
        for place, buffer in enumerate(binding.interface.buffers):
            if bound[place] is None:
                offsets[place], end = end, end + round_up(binding.nbytes[buffer], ALIGNMENT)
        self._workspace.prepare(end)
        copies = []
        for place, offset in offsets.items():
            bound[place] = address = self._workspace.address + offset
            if place < len(self._inputs):
                copies.append((address, self._inputs[place]))
        self.device.write(copies)

    def step_by_step(self) -> Iterator[int]:
        """Launches each step by itself, and then yields its number."""
        for step, commands in itertools.groupby(self.binding.linked.commands, lambda x: x.step):
            self.only(list(commands)).run(self.addresses)
            yield step

    def only(self, commands: Sequence[Command]) -> BoundCommands:
        """Some of the binding's commands, to be run with nothing else under way."""
        alone = [x._replace(waits=()) for x in commands]
        return self._command_list(alone).bind(self.binding.launches, self.binding.nbytes)

    def read(self, buffer: int) -> np.ndarray:
        """The elements of one of the plan's buffers, as they lie there now."""
        dtype = self.binding.interface.plan.buffers[buffer].dtype.numpy()
        located = int(self.addresses[buffer]), dtype, (self.binding.nbytes[buffer] // dtype.itemsize,)
        return self.device.read([located], to_host=True)[0]

    def results(self) -> list[Any]:
        """Waits for the launches. Every result is a new array."""
        device, binding = self.device, self.binding
        if binding.linked.checks_data:
            ((status,),) = device.read([(self._workspace.address + STATUS_OFFSET, WORD, (1,))], to_host=True)
            if status:
                raise InputError(explain_status(int(status)))
        results: list[Any] = [None] * len(binding.outputs)
        for number, array in zip(binding.interface.outputs, self._outputs, strict=True):
            results[number] = array
        for number, array in binding.host_outputs.items():
            results[number] = array.copy()
        # Those that were staged, and those that repeat an input, a weight or another output.
        missing = [x for x in binding.interface.stored if results[x[0]] is None]
        located = [(int(self.addresses[buffer]), *binding.outputs[number]) for number, buffer in missing]
        if missing:
            for (number, _), array in zip(missing, device.read(located, self._to_host), strict=True):
                results[number] = array
        else:
            device.synchronize()
        self._workspace.is_clean = True
        return results
