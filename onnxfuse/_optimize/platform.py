"""What a report's figures are counted on, and how the report keeps that, to count on it again anywhere."""

from typing import NamedTuple

from onnxfuse._report import schema
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.target import Machine, Target
from onnxfuse._targets.registry import (
    default_report_device,
    gpu_target,
    local_target,
    recorded_target,
    resolve_device,
)

_CORES, _MEMORY_BYTES = range(1, 2**16), range(2**16, 2**32)


class Platform(NamedTuple):
    device: str
    target: Target

    def assumptions(self, shapes: dict[str, list[int]], precision: str, exact: bool) -> schema.Assumptions:
        arch, name, cores, memory = self.target.machine
        hardware = schema.Hardware(name=name, cores=cores, memory=memory)
        return schema.Assumptions(
            shapes=shapes, device=self.device, arch=arch, hardware=hardware, precision=precision, exact=exact
        )


def platform_for(device: str | None) -> Platform:
    """A GPU is looked for only if it is named, since CUDA is slow to start and does not survive a fork."""
    name = default_report_device() if device is None else resolve_device(device)
    return Platform(name, local_target(name, may_look_for_a_gpu=device is not None))


def gpu_platform(arch: str, device: str = "cuda") -> Platform:
    """The GPU that stands for an architecture."""
    return Platform(device, gpu_target(arch))


def platform_of(assumed: schema.Assumptions) -> Platform:
    device, arch = assumed.get("device", "cuda"), assumed["arch"]
    if "hardware" not in assumed:
        return gpu_platform(arch, device)
    hardware = assumed["hardware"]
    machine = Machine(arch, hardware["name"], hardware["cores"], hardware["memory"])
    is_plausible = machine.cores in _CORES and machine.memory in _MEMORY_BYTES
    if not is_plausible or (target := recorded_target(device, machine)) is None:
        raise InputError(
            f"the report's hardware, {machine.name} with {arch}, is not one that kernels are made for"
        )
    return Platform(device, target)
