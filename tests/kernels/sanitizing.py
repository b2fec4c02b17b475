"""Native kernels under AddressSanitizer. Each buffer is allocated by itself, so that its ends are guarded."""

import ctypes
import os
import shlex
import subprocess
from dataclasses import dataclass, replace

from onnxfuse._target_api.host_memory import HostMemory
from onnxfuse._targets.cpu.runtime.device import CpuCommands
from onnxfuse._toolchain import find_c_compiler

IS_ON = "-fsanitize=address" in os.environ.get("CC", "")


def environment():
    """For a process with the sanitizer, or None if the compiler has none."""
    compiler = find_c_compiler()
    found = subprocess.run(
        [*compiler, "-print-file-name=libasan.so"], capture_output=True, text=True, check=False
    )
    if not os.path.isabs(library := found.stdout.strip()):  # noqa: PTH117
        return None
    return os.environ | {
        "CC": shlex.join([*compiler, "-fsanitize=address"]),
        # C++ exceptions in ONNX's libraries need their runtime to be there when the sanitizer starts.
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }


@dataclass
class GuardedCommands:
    device: object
    commands: list
    launches: list = ()
    nbytes: list = ()

    def bind(self, launches, nbytes):
        return replace(self, launches=launches, nbytes=nbytes)

    def run(self, addresses):
        for command in self.commands:
            self.launch(command, addresses)

    def launch(self, command, addresses):
        device, guarded = self.device, addresses.copy()
        for x in set(command.buffers):
            guarded[x] = ctypes.memmove(_allocated(self.nbytes[x]), int(addresses[x]), self.nbytes[x])
        threads, nbytes = device.target.arch.threads, self.launches[command.launch].shared_bytes
        nbytes += -nbytes % 64 if threads > 1 else 0
        bound = CpuCommands(device, [command]).bind(self.launches, self.nbytes)
        bound._scratch_bytes = nbytes
        device._idle.append(pool := device._take_pool())
        pool.scratch, pool.scratch_bytes = HostMemory(scratch := _allocated(nbytes * threads), None), nbytes
        bound.run(guarded)
        for x in command.writes:
            ctypes.memmove(int(addresses[x]), int(guarded[x]), self.nbytes[x])
        for address in (scratch, *(int(guarded[x]) for x in set(command.buffers))):
            ctypes.CDLL(None).free(ctypes.c_void_p(address))


def _allocated(nbytes):
    """Full of NaN, so that a use of what nothing wrote shows."""
    address = ctypes.c_void_p()
    assert (
        ctypes.CDLL(None).posix_memalign(ctypes.byref(address), ctypes.c_size_t(64), ctypes.c_size_t(nbytes))
        == 0
    )
    return ctypes.memset(address, 0xFF, nbytes)
