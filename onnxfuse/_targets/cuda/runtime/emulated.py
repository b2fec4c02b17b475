"""The emulator as a device, with its sanitizer on."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse._codegen.launch import Boxes
from onnxfuse._emulator import Counters, Machine, Pointer, TensorMap
from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import Command, Located, Span
from onnxfuse._targets.cuda.arch import DEFAULT_ARCH, arch_named
from onnxfuse._toolchain import CompiledKernel, nvrtc_version


@dataclass(eq=False)
class _Memory:
    address: int


class EmulatedDevice:
    def __init__(self, arch: str = DEFAULT_ARCH) -> None:
        nvrtc_version()  # names the missing extra now, not at the first run
        self.target = arch_named(arch)
        self.machine = Machine(arch)
        self.counters = Counters()  # of all launches so far
        self._unused: list[int] = []

    def active(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def allocate(self, nbytes: int) -> _Memory:
        # Freed here and not by the collector itself, which may run in the middle of another call.
        while self._unused:
            self.machine.free(self._unused.pop())
        memory = _Memory(self.machine.allocate(nbytes))
        weakref.finalize(memory, self._unused.append, memory.address)
        return memory

    def adopt(self, tensor: Any) -> Any:
        raise InputError("a tensor on a GPU needs the cuda device; give the emulator a NumPy array")

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        for address, array in arrays:
            self.machine.write(address, array)

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        return [
            self.machine.read(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
            for address, dtype, shape in arrays
        ]

    def read_into(self, address: int, array: np.ndarray) -> None:
        (array[...],) = self.read([(address, array.dtype, array.shape)], to_host=True)

    def synchronize(self) -> None:
        """Launches finish before they return."""

    def load(self, name: str, compiled: CompiledKernel, shared_bytes: int) -> Any:
        return self.machine.load(compiled.ptx, name)

    def batch(self, commands: Sequence[Command], plan: LaunchPlan) -> "_Batch":
        return _Batch(self, commands, plan)


def launch_arguments(command: Command, plan: LaunchPlan) -> list[Pointer | TensorMap | np.generic]:
    call, pointers = plan.calls[command.call], [pointer_to(x, plan) for x in command.buffers]
    return [*pointers, *(_tensor_map(x, pointers[x.buffer]) for x in call.boxes), *call.numbers]


def pointer_to(span: Span, plan: LaunchPlan) -> Pointer:
    """To the tensor's own bytes, and not to the room that it has for growing."""
    return Pointer(
        span.address, span.nbytes if span.measure is None else plan.nbytes[span.measure], span.writable
    )


def _tensor_map(boxes: Boxes, whole: Pointer) -> TensorMap:
    tensor = Pointer(whole.address + boxes.start, whole.nbytes - boxes.start, writable=False)
    swizzle_bytes = boxes.box[0] * boxes.element_bytes
    return TensorMap(
        tensor,
        boxes.element_bytes,
        boxes.extents,
        boxes.strides,
        boxes.box,
        swizzle_bytes,
        boxes.rounds_to_tf32,
    )


@dataclass
class _Batch:
    device: EmulatedDevice
    commands: Sequence[Command]
    plan: LaunchPlan

    def run(self) -> None:
        machine = self.device.machine
        for command in self.commands:
            for claimed in (pointer_to(x, self.plan) for x in command.claims):
                machine.forget(claimed.address, claimed.nbytes)
            call, arguments = self.plan.calls[command.call], launch_arguments(command, self.plan)
            self.device.counters += machine.launch(
                command.kernel, call.grid, (call.threads,), arguments, call.shared_bytes
            )
