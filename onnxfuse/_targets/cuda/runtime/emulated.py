"""The emulator as a device, with its sanitizer on."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfuse._emulator import Counters, Im2col, Machine, Pointer, TensorMap
from onnxfuse._plan_ir import launches
from onnxfuse._plan_ir.launches import KernelSource, Launch
from onnxfuse._target_api.device import Addresses, ArraySpec, Command, Located
from onnxfuse._target_api.host_device import HostDevice
from onnxfuse._targets.cuda.arch import DEFAULT_ARCH, Family, arch_named, switched_off
from onnxfuse._targets.cuda.runtime.commands import scalar_arguments
from onnxfuse._targets.cuda.target import CudaTarget
from onnxfuse._toolchain import CompiledKernel, nvrtc_version


@dataclass(eq=False)
class _Memory:
    address: int


class EmulatedDevice(HostDevice):
    runs_concurrently = shares_host_memory = False

    def __init__(self, arch: str = DEFAULT_ARCH) -> None:
        nvrtc_version()  # names the missing extra now, not at the first run
        self.target = CudaTarget(replace(arch_named(arch), distrusted=switched_off()))
        self.machine = Machine(arch)
        self.counters = Counters()  # of all launches so far
        self._unused: list[int] = []

    def allocate(self, nbytes: int) -> _Memory:
        # Freed here and not by the collector itself, which may run in the middle of another call.
        while self._unused:
            self.machine.free(self._unused.pop())
        memory = _Memory(self.machine.allocate(nbytes))
        weakref.finalize(memory, self._unused.append, memory.address)
        return memory

    def bind_inputs(self, arrays: list[Any]) -> list[int | None]:
        return [None] * len(arrays)

    def new_outputs(self, specs: Sequence[ArraySpec], to_host: bool) -> tuple[list[Any], list[int | None]]:
        return [None] * len(specs), [None] * len(specs)

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        for address, array in arrays:
            self.machine.write(address, array)

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        return [
            self.machine.read(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
            for address, dtype, shape in arrays
        ]

    def load(self, kernel: KernelSource, compiled: CompiledKernel, shared_bytes: int) -> Any:
        return self.machine.load(compiled.ptx, kernel.name)

    def command_list(self, commands: Sequence[Command]) -> "EmulatedCommands":
        return EmulatedCommands(self, commands)


@dataclass(frozen=True)
class EmulatedCommands:
    device: EmulatedDevice
    commands: Sequence[Command]
    launches: Sequence[Launch[int]] = ()
    nbytes: Sequence[int] = ()

    def bind(self, launches: Sequence[Launch[int]], nbytes: Sequence[int]) -> "EmulatedCommands":
        return replace(self, launches=launches, nbytes=nbytes)

    def run(self, addresses: Addresses) -> None:
        for command in self.commands:
            self.forget_defined(command, addresses)
            self.launch(command, addresses)

    def forget_defined(self, command: Command, addresses: Addresses) -> None:
        """So that the sanitizer catches a read of what an earlier buffer left in the same memory."""
        for buffer in command.defines:
            self.device.machine.forget(int(addresses[buffer]), self.nbytes[buffer])

    def launch(self, command: Command, addresses: Addresses) -> None:
        launch, arguments = self.launches[command.launch], self.arguments(command, addresses)
        self.device.counters += self.device.machine.launch(
            command.kernel,
            launch.grid,
            (launch.threads,),
            arguments,
            launch.shared_bytes,
            # Even a first launch, since the same kernel may follow another in some other model.
            dependent=self.device.target.arch.allows(Family.DEPENDENT_LAUNCH),
        )

    def pointers(self, command: Command, addresses: Addresses) -> list[Pointer]:
        return [
            Pointer(int(addresses[x]), self.nbytes[x], x in command.writes, x in command.weights)
            for x in command.buffers
        ]

    def arguments(self, command: Command, addresses: Addresses) -> list[Pointer | TensorMap | np.generic]:
        launch, pointers = self.launches[command.launch], self.pointers(command, addresses)
        tensor_maps = (_tensor_map(x, pointers[x.buffer]) for x in launch.tensor_maps)
        return [*pointers, *tensor_maps, *scalar_arguments(launch)]


def _tensor_map(layout: launches.TensorMap[int], whole: Pointer) -> TensorMap:
    tensor = replace(whole, address=whole.address + layout.start, nbytes=whole.nbytes - layout.start)
    width = layout.element_bytes
    return TensorMap(
        tensor,
        width,
        layout.extents,
        layout.strides,
        layout.box,
        layout.box[0] * width,
        layout.rounds_to_tf32,
        layout.im2col and Im2col(*layout.im2col),
    )
