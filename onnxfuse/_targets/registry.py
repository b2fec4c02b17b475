"""From the device names that users give to targets and devices."""

import logging

from onnxfuse._distributed.streamed_commands import Streams
from onnxfuse._distributed.world import World
from onnxfuse._support.errors import ExhaustedError, InputError, OnnxfuseError, UnavailableError
from onnxfuse._target_api.device import Device
from onnxfuse._target_api.roofline import Roofline
from onnxfuse._target_api.target import Machine, Target
from onnxfuse._targets.cpu.roofline import cpu_roofline
from onnxfuse._targets.cpu.runtime.device import CpuDevice, open_cpu_rank
from onnxfuse._targets.cpu.target import CpuTarget
from onnxfuse._targets.cuda.arch import DEFAULT_ARCH, GPUS, arch_named, switched_off
from onnxfuse._targets.cuda.cost_model import roofline_of
from onnxfuse._targets.cuda.first_use.comparison import Planner, serve
from onnxfuse._targets.cuda.first_use.verdicts import checked_gpu
from onnxfuse._targets.cuda.runtime.device import CudaDevice, local_gpu, require_gpu
from onnxfuse._targets.cuda.runtime.emulated import EmulatedDevice
from onnxfuse._targets.cuda.runtime.emulated_streams import EmulatedStreams
from onnxfuse._targets.cuda.runtime.nccl_streams import open_cuda_rank
from onnxfuse._targets.cuda.target import CudaTarget
from onnxfuse._toolchain import CompileError, find_c_compiler, nvrtc_version

DEVICES = ("auto", "cuda", "emulator", "cpu")


def cuda_available() -> bool:
    try:
        require_gpu()
    except UnavailableError:
        return False
    return True


def is_available(name: str) -> bool:
    """Whether a session can be opened on the device of that name."""
    if name != "emulator":
        return name == "cpu" or (name == "cuda" and cuda_available())
    try:
        return bool(nvrtc_version() and find_c_compiler())
    except OnnxfuseError:
        return False


def check_settings() -> None:
    """Raises for an environment variable that a device would refuse."""
    switched_off()


def resolve_device(name: str) -> str:
    if name not in DEVICES:
        raise InputError(f"unknown device {name!r}: choose one of {', '.join(DEVICES)}")
    return name if name != "auto" else "cuda" if cuda_available() else "cpu"


def default_report_device() -> str:
    return "cuda" if _has_nvrtc() else "cpu"


def default_verify_device() -> str:
    return "cuda" if cuda_available() else "emulator" if _has_nvrtc() else "cpu"


def open_device(
    name: str,
    arch: str | None = None,
    threads: int | None = None,
    checker: str | None = None,
    gpu: int | None = None,
) -> Device:
    """`checker` names a module that calls `serve_check`. Without one, a GPU runs only proven kernels.

    `gpu` is the number of the GPU, if it is not the current one.
    """
    if name == "cpu":
        return CpuDevice(threads)
    if name == "cuda":
        return CudaDevice(checked_gpu(arch, checker, gpu), gpu)
    return EmulatedDevice(arch or DEFAULT_ARCH)


def require_device(name: str, arch: str | None = None) -> Target:
    """Raises what opening it would. A GPU gets no context, which could shut its first-use check out."""
    return CudaTarget(local_gpu(arch)) if name == "cuda" else open_device(name, arch).target


def open_session_device(
    name: str, arch: str | None, threads: int | None, checker: str, gpu: int | None = None
) -> Device | None:
    """None for a CPU without a compiler, where ONNX Runtime can stand in for the whole device."""
    try:
        return open_device(name, arch, threads, checker, gpu)
    except (UnavailableError, CompileError) as error:
        if name != "cpu" or isinstance(error, ExhaustedError):
            raise
        logging.getLogger("onnxfuse").warning(
            "ONNX Runtime runs the whole model, since the cpu device has no kernels: %s", error
        )
        return None


def open_rank(
    name: str, arch: str | None, threads: int | None, world: World, checker: str
) -> tuple[Device, Streams]:
    """A rank's share of its machine, and the streams that suit its device."""
    world.agree([f"the {name} device"])
    if name == "cpu":
        return open_cpu_rank(threads, world)
    if name == "cuda":
        return open_cuda_rank(arch, world, checker)
    return (device := EmulatedDevice(arch or DEFAULT_ARCH)), EmulatedStreams(device, world)


def serve_check(request: str, planner: Planner) -> None:
    """Runs a GPU's first-use check in this process, which was started for that with `request`."""
    serve(request, planner)


def gpu_target(arch: str = DEFAULT_ARCH) -> Target:
    """The GPU that stands for an architecture."""
    return CudaTarget(arch_named(arch))


def target_of_gpu(name: str) -> Target:
    if found := next((x for x in GPUS.values() if x.name.casefold() == name.casefold()), None):
        return CudaTarget(found)
    raise InputError(f"--gpu {name} is not one of {', '.join(GPUS)}")


def gpu_rooflines() -> list[Roofline]:
    return list(map(roofline_of, GPUS.values()))


def target_roofline(target: Target) -> Roofline:
    if isinstance(target, CudaTarget):
        return roofline_of(target.arch)
    assert isinstance(target, CpuTarget)
    return cpu_roofline(target.arch)


def prefers_small_pairs(target: Target) -> bool:
    """Whether an int8 GEMM is faster if no two neighbouring weights sum to over 128."""
    return isinstance(target, CpuTarget) and target.arch.sums_bytes_in_16_bits


def multiplies_fp8(target: Target) -> bool:
    return isinstance(target, CudaTarget) and target.arch.has_fp8


def local_target(name: str, may_look_for_a_gpu: bool = True) -> Target:
    """What the device of that name would run here. It takes neither a GPU nor a compiler."""
    if name == "cpu":
        return CpuTarget.of_host()
    return (
        CudaTarget(local_gpu())
        if name == "cuda" and may_look_for_a_gpu and cuda_available()
        else gpu_target()
    )


def recorded_target(name: str, machine: Machine) -> Target | None:
    """The target that gave `machine`, or None if none could have."""
    return (CpuTarget if name == "cpu" else CudaTarget).of_machine(machine)


def _has_nvrtc() -> bool:
    try:
        nvrtc_version()
    except UnavailableError:
        return False
    return True
