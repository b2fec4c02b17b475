"""The device that a user names, as hardware to count on. That takes neither a GPU nor a compiler."""

from onnxfuse._optimize.platform import Platform, gpu_platform
from onnxfuse._support.errors import UnavailableError
from onnxfuse._targets import cuda_available, open_device, resolve_device
from onnxfuse._targets.cpu.arch import arch_with
from onnxfuse._targets.cpu.runtime import cores
from onnxfuse._targets.cuda.arch import DEFAULT_ARCH
from onnxfuse._toolchain import nvrtc_version, predefined_macros


def platform_for(device: str | None) -> Platform:
    """A GPU is looked for only if it is named, since CUDA is slow to start and does not survive a fork."""
    if device is None:
        return gpu_platform(DEFAULT_ARCH) if _has_cuda_extra() else platform_for("cpu")
    device = resolve_device(device)
    if device == "cpu":
        return Platform(device, arch_with(_macros(), cores.cache_bytes(), cores.thread_count(None)))
    if device == "cuda" and cuda_available():
        return Platform(device, open_device(device).target)
    return gpu_platform(DEFAULT_ARCH, device)


def device_to_verify_on() -> str:
    return "cuda" if cuda_available() else "emulator" if _has_cuda_extra() else "cpu"


def _has_cuda_extra() -> bool:
    try:
        nvrtc_version()
    except UnavailableError:
        return False
    return True


def _macros() -> set[str]:
    try:
        return predefined_macros()
    except UnavailableError:
        return set()
