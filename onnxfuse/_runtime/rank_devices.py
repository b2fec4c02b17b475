"""A rank's share of its machine, and the streams that suit its device."""

from onnxfuse._distributed.mpi_streams import MpiStreams
from onnxfuse._distributed.streamed_batch import Streams
from onnxfuse._distributed.world import World
from onnxfuse._target_api.device import Device
from onnxfuse._targets import open_device
from onnxfuse._targets.cpu.runtime import cores
from onnxfuse._targets.cuda.runtime.device import CudaDevice, require_gpu
from onnxfuse._targets.cuda.runtime.emulated import EmulatedDevice
from onnxfuse._targets.cuda.runtime.emulated_streams import EmulatedStreams
from onnxfuse._targets.cuda.runtime.nccl_streams import NcclStreams


def open_for_rank(name: str, arch: str | None, threads: int | None, world: World) -> tuple[Device, Streams]:
    world.agree([f"the {name} device"])
    if name == "cuda":
        cuda = require_gpu().cuda
        # A caller that has chosen a GPU keeps it. To go back to GPU 0 would open a context there.
        cuda.Device(cuda.runtime.getDevice() or world.place_on_host % cuda.runtime.getDeviceCount()).use()
        gpu = CudaDevice(arch)
        return gpu, NcclStreams(gpu, world)
    device = open_device(name, arch, threads or max(cores.thread_count(None) // world.sharing_cores, 1))
    streams = (
        EmulatedStreams(device, world) if isinstance(device, EmulatedDevice) else MpiStreams(device, world)
    )
    return device, streams
