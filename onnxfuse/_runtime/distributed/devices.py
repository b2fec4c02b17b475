"""A rank's share of its machine, and the streams that suit its device."""

from onnxfuse._runtime.devices import cores, open_device
from onnxfuse._runtime.devices.cuda import CudaDevice, require_gpu
from onnxfuse._runtime.devices.emulated import EmulatedDevice
from onnxfuse._runtime.devices.interface import Device
from onnxfuse._runtime.distributed.emulated_streams import EmulatedStreams
from onnxfuse._runtime.distributed.mpi_streams import MpiStreams
from onnxfuse._runtime.distributed.nccl_streams import NcclStreams
from onnxfuse._runtime.distributed.streamed_batch import Streams
from onnxfuse._runtime.distributed.world import World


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
