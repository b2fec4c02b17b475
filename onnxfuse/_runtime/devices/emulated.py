"""The emulator as a device, with its sanitizer on."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse._codegen.cuda.target import DEFAULT_ARCH, target_for
from onnxfuse._emulator import Counters, Machine, Pointer
from onnxfuse._errors import InputError
from onnxfuse._runtime.devices.interface import Command, Span
from onnxfuse._toolchain import CompiledKernel, nvrtc_version


@dataclass(eq=False)
class _Memory:
    address: int


class EmulatedDevice:
    def __init__(self, arch: str = DEFAULT_ARCH) -> None:
        nvrtc_version()  # names the missing extra now, not at the first run
        self.target = target_for(arch)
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

    def write(self, address: int, array: Any) -> None:
        self.machine.write(address, array)

    def read(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], to_host: bool) -> np.ndarray:
        return self.machine.read(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def synchronize(self) -> None:
        """Launches finish before they return."""

    def load(self, name: str, compiled: CompiledKernel, shared_bytes: int) -> Any:
        return self.machine.load(compiled.ptx, name)

    def batch(self, commands: Sequence[Command]) -> "_Batch":
        return _Batch(self, commands)


@dataclass
class _Batch:
    device: EmulatedDevice
    commands: Sequence[Command]

    def run(self) -> None:
        machine = self.device.machine
        for command in self.commands:
            for span in command.claims:
                machine.forget(span.address, span.nbytes)
            arguments = [Pointer(*x) if isinstance(x, Span) else x for x in command.arguments]
            block = (command.threads, 1, 1)
            self.device.counters += machine.launch(
                command.kernel, command.grid, block, arguments, command.shared_bytes
            )
