"""Native kernels under AddressSanitizer. Each buffer is allocated by itself, so that its ends are guarded."""

import ctypes
import os
import shlex
import subprocess
from dataclasses import replace

from onnxfuse._target_api.host_memory import HostMemory
from onnxfuse._targets.cpu.runtime.device import CpuDevice
from onnxfuse._toolchain import find_c_compiler

IS_ON = "-fsanitize=address" in os.environ.get("CC", "")
_plain_batch = CpuDevice.batch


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


class GuardedBatch:
    def __init__(self, device, commands, plan):
        self.device, self.commands, self.plan = device, commands, plan

    def run(self):
        for command in self.commands:
            self.launch(command)

    def launch(self, command):
        device, plan = self.device, self.plan
        sizes = {
            x.address: x.nbytes if x.measure is None else plan.nbytes[x.measure] for x in command.buffers
        }
        copies = {address: _allocated(nbytes) for address, nbytes in sizes.items()}
        for address, copy in copies.items():
            ctypes.memmove(copy, address, sizes[address])
        spans = tuple(x._replace(address=copies[x.address]) for x in command.buffers)
        batch = _plain_batch(device, [replace(command, buffers=spans)], plan)
        nbytes = plan.calls[command.call].shared_bytes
        batch._scratch_bytes = device._scratch_bytes = nbytes + (
            -nbytes % 64 if device.target.threads > 1 else 0
        )
        device._scratch = HostMemory(
            scratch := _allocated(device._scratch_bytes * device.target.threads), None
        )
        batch.run()
        for x in command.buffers:
            if x.writable:
                ctypes.memmove(x.address, copies[x.address], sizes[x.address])
        for address in (scratch, *copies.values()):
            ctypes.CDLL(None).free(ctypes.c_void_p(address))


def _allocated(nbytes):
    """Full of NaN, so that a use of what nothing wrote shows."""
    address = ctypes.c_void_p()
    assert (
        ctypes.CDLL(None).posix_memalign(ctypes.byref(address), ctypes.c_size_t(64), ctypes.c_size_t(nbytes))
        == 0
    )
    return ctypes.memset(address, 0xFF, nbytes)
