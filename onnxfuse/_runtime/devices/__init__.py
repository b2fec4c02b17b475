"""The devices that run launch plans. Of the runtime, only this thin layer differs between them."""

from onnxfuse._codegen.cuda.target import DEFAULT_ARCH
from onnxfuse._errors import InputError, UnavailableError
from onnxfuse._runtime.devices.cpu import CpuDevice
from onnxfuse._runtime.devices.cuda import CudaDevice, require_gpu
from onnxfuse._runtime.devices.emulated import EmulatedDevice
from onnxfuse._runtime.devices.interface import Device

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
