"""One execution of a plan: its addresses, its workspace and its results."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxfuse._ir.problems import explain_status
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._plan_ir.plan import ALIGNMENT
from onnxfuse._runtime.executable import Binding, Placement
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
        device, binding, workspace = self.device, self.binding, self._workspace
        interface = binding.interface
        self._inputs = arrays = [inputs[x] for x in interface.inputs]
        if in_place:
            self._outputs, output_addresses = device.new_outputs(binding.owned_outputs, self._to_host)
            given = device.bind_inputs(arrays) + output_addresses
        else:
            self._outputs, given = [None] * len(interface.outputs), [None] * len(interface.buffers)
        if given.count(None) < len(given):
            device.follow_caller()
        placement = binding.placement
        if (
            placement
            and placement.given == given
            and placement.workspace == workspace.address
            and placement.workspace_bytes <= workspace.nbytes
        ):
            workspace.prepare(placement.workspace_bytes)
        else:
            placement = binding.placement = _place(binding, given, workspace)
        self.placement, self.addresses = placement, placement.addresses
        if placement.staged_inputs:
            device.write([(address, arrays[place]) for address, place in placement.staged_inputs])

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
        """Waits for the launches. Every result is a new array, but for an input that was updated in place."""
        device, binding, placement = self.device, self.binding, self.placement
        wanted = placement.copied_from
        if binding.linked.checks_data:
            located = placement.workspace + STATUS_OFFSET, WORD, (1,)
            if self._to_host:  # one wait serves both
                *copies, status = device.read([*wanted, located], to_host=True)
            else:
                copies = device.read(wanted, to_host=False) if wanted else []
                (status,) = device.read([located], to_host=True)
            if problems := status.item():
                raise InputError(explain_status(problems))
        elif wanted:
            copies = device.read(wanted, self._to_host)
        else:
            copies = []
            device.synchronize()
        results: list[Any] = [None] * len(binding.outputs)
        for number, array in zip(binding.interface.outputs, self._outputs, strict=True):
            results[number] = array
        for number, place in binding.interface.updates.items():
            results[number] = self._inputs[place]
        for number, array in zip(placement.copied_outputs, copies, strict=True):
            results[number] = array
        for number, array in binding.host_outputs.items():
            results[number] = array.copy()
        self._workspace.is_clean = True
        return results


def _place(binding: Binding, given: list[int | None], workspace: Workspace) -> Placement:
    """Prepares `workspace`, with room at its end for each buffer that is given no address."""
    interface, end, offsets = binding.interface, binding.workspace_bytes, {}
    for place, buffer in enumerate(interface.buffers) if None in given else ():
        if given[place] is None:
            offsets[place], end = end, end + round_up(binding.nbytes[buffer], ALIGNMENT)
    workspace.prepare(end)
    bound, inputs, staged_inputs, updates = given.copy(), len(interface.inputs), [], interface.updates
    copied = [x for x in interface.repeats if x[0] not in updates or given[updates[x[0]]] is None]
    for place, offset in offsets.items():
        bound[place] = address = workspace.address + offset
        if place < inputs:
            staged_inputs.append((address, place))
        else:
            copied.append((interface.outputs[place - inputs], interface.buffers[place]))
    addresses = binding.linked.in_workspace * workspace.address
    addresses += binding.offsets
    addresses[interface.buffer_array] = bound
    located = [(int(addresses[buffer]), *binding.outputs[number]) for number, buffer in copied]
    return Placement(given, workspace.address, end, addresses, staged_inputs, [x for x, _ in copied], located)
