"""The devices that run launch plans. Of the runtime, only this thin layer differs between them."""

from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._target_api.device import Device
from onnxfuse._targets.cpu.runtime.device import CpuDevice
from onnxfuse._targets.cuda.arch import DEFAULT_ARCH
from onnxfuse._targets.cuda.runtime.device import CudaDevice, require_gpu
from onnxfuse._targets.cuda.runtime.emulated import EmulatedDevice

DEVICES = ("auto", "cuda", "emulator", "cpu")


def cuda_available() -> bool:
    try:
        require_gpu()
    except UnavailableError:
        return False
    return True


def resolve_device(name: str) -> str:
    if name not in DEVICES:
        raise InputError(f"unknown device {name!r}: choose one of {', '.join(DEVICES)}")
    return name if name != "auto" else "cuda" if cuda_available() else "cpu"


def open_device(name: str, arch: str | None = None, threads: int | None = None) -> Device:
    if name == "cpu":
        return CpuDevice(threads)
    return CudaDevice(arch) if name == "cuda" else EmulatedDevice(arch or DEFAULT_ARCH)
