"""What a report's figures are counted on, and how the report keeps that, to count on it again anywhere."""

import re
from typing import NamedTuple

from onnxfuse._report import schema
from onnxfuse._support.errors import InputError
from onnxfuse._targets.cpu.arch import CpuArch, arch_with
from onnxfuse._targets.cuda.arch import arch_named, arch_of_device
from onnxfuse._targets.generate import Hardware

_AVX512 = ["__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"]
# For each kind of processor that kernels differ on, the compiler's macros that tell it.
_PROCESSORS = {
    "AVX-512": _AVX512,
    "AMD AVX-512": [*_AVX512, "__SSE4A__"],
    "AVX2": ["__AVX2__", "__FMA__"],
    "NEON": ["__aarch64__"],
    "other": [],
}
_CORES, _MEMORY_BYTES = range(1, 2**16), range(2**16, 2**32)


class Platform(NamedTuple):
    device: str
    hardware: Hardware

    def assumptions(self, shapes: dict[str, list[int]], precision: str, exact: bool) -> schema.Assumptions:
        if isinstance(x := self.hardware, CpuArch):
            kinds = (
                k for k, macros in _PROCESSORS.items() if arch_with(macros, x.cache_bytes, x.threads) == x
            )
            arch, hardware = x.name, schema.Hardware(name=next(kinds), cores=x.threads, memory=x.cache_bytes)
        else:
            arch, hardware = (
                x.arch,
                schema.Hardware(name=x.name, cores=x.multiprocessors, memory=x.shared_bytes),
            )
        return schema.Assumptions(
            shapes=shapes, device=self.device, arch=arch, hardware=hardware, precision=precision, exact=exact
        )


def gpu_platform(arch: str, device: str = "cuda") -> Platform:
    """The GPU that stands for an architecture."""
    return Platform(device, arch_named(arch))


def platform_of(assumed: schema.Assumptions) -> Platform:
    device, arch = assumed.get("device", "cuda"), assumed["arch"]
    if "hardware" not in assumed:
        return gpu_platform(arch, device)
    hardware = assumed["hardware"]
    name, cores, memory = hardware["name"], hardware["cores"], hardware["memory"]
    if cores in _CORES and memory in _MEMORY_BYTES:
        if device == "cpu" and name in _PROCESSORS:
            return Platform(device, arch_with(_PROCESSORS[name], memory, cores))
        if device != "cpu" and re.fullmatch(r"sm_(7[5-9]|[89][0-9]|[1-9][0-9]{2})a?", arch):
            return Platform(device, arch_of_device(name, arch, cores, memory))
    raise InputError(f"the report's hardware, {name} with {arch}, is not one that kernels are made for")
