"""A GPU's streams, with transfers through NCCL."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from onnx_ir import DataType

from onnxfuse._distributed.streamed_commands import located
from onnxfuse._distributed.world import World
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._plan_ir.launches import Launch, Transfer
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._support.errors import OnnxfuseError, UnavailableError
from onnxfuse._target_api.device import Addresses, BoundCommands, Command
from onnxfuse._targets.cuda.first_use.verdicts import checked_gpu
from onnxfuse._targets.cuda.runtime.device import CudaDevice, require_gpu

_SUMMED_TYPES = {
    DataType.FLOAT: "NCCL_FLOAT32",
    DataType.DOUBLE: "NCCL_FLOAT64",
    DataType.INT32: "NCCL_INT32",
    DataType.INT64: "NCCL_INT64",
}


class NcclStreams:
    """Runs of kernels become CUDA graphs. Transfers do not, as all ranks would have to capture alike."""

    def __init__(self, device: CudaDevice, world: World) -> None:
        self.world, self._cuda, self._device = world, device.cupy.cuda, device
        with warnings.catch_warnings(action="ignore"):
            from cupy.cuda import nccl
        if not nccl.available:
            raise UnavailableError("collectives on a GPU need NCCL: pip install nvidia-nccl-cu13 (or -cu12)")
        self._nccl = nccl
        world.agree(["NCCL"])
        with device.active(), world.exchanging():
            self._communicator = _communicator(nccl, world, device.id)
            # NCCL's kernels must get their few multiprocessors before a waiting product takes them all.
            urgent = self._cuda.Stream(non_blocking=True, priority=-1)
            self._streams = device.stream, self._cuda.Stream(non_blocking=True), urgent

    def kernels(
        self, commands: Sequence[Command], launches: Sequence[Launch[int]], nbytes: Sequence[int]
    ) -> BoundCommands:
        return self._device.command_list(commands, self._streams[commands[0].stream]).bind(launches, nbytes)

    def transfer(
        self, command: Command, transfer: Transfer[int], nbytes: Sequence[int], addresses: Addresses
    ) -> None:
        sent, received = (located(x, command, addresses) for x in (transfer.sent, transfer.received))
        if transfer.pattern == "all_to_all":
            size, chunk = self.world.ranks.size, sent[0][1] // self.world.ranks.size
            sent, received = (
                [(x[0][0] + rank * chunk, chunk, rank) for rank in range(size)] for x in (sent, received)
            )
        self._checked(self._queue, transfer, sent, received, self._streams[command.stream].ptr)

    def mark(self, stream: Stream) -> Any:
        event = self._cuda.Event(disable_timing=True)
        event.record(self._streams[stream])
        return event

    def wait(self, stream: Stream, mark: Any) -> None:
        self._streams[stream].wait_event(mark)

    def finish(self) -> None:
        def is_done() -> bool:
            self._communicator.check_async_error()
            return self._streams[Stream.MAIN].done

        self._checked(self.world.wait, is_done, "finish a transfer")

    def _queue(
        self,
        transfer: Transfer[int],
        sent: Sequence[tuple[int, ...]],
        received: Sequence[tuple[int, ...]],
        stream: int,
    ) -> None:
        nccl, communicator = self._nccl, self._communicator
        (source, source_bytes, _), (target, target_bytes, _) = sent[0], received[0]
        if transfer.pattern == "all_gather":
            communicator.allGather(source, target, source_bytes, nccl.NCCL_UINT8, stream)
        elif transfer.pattern in ("all_reduce", "reduce_scatter"):
            start = communicator.allReduce if transfer.pattern == "all_reduce" else communicator.reduceScatter
            count, dtype = (
                target_bytes // byte_size(transfer.dtype),
                getattr(nccl, _SUMMED_TYPES[transfer.dtype]),
            )
            start(source, target, count, dtype, nccl.NCCL_SUM, stream)
        else:
            nccl.groupStart()
            for start, messages in ((communicator.send, sent), (communicator.recv, received)):
                for address, nbytes, peer in messages:
                    start(address, nbytes, nccl.NCCL_UINT8, peer, stream)
            nccl.groupEnd()

    def _checked(self, call: Any, *arguments: Any) -> None:
        try:
            call(*arguments)
        except BaseException as error:
            self._communicator.abort()  # or its kernels would wait on the GPU for ever
            if isinstance(error, self._nccl.NcclError):
                raise OnnxfuseError(f"NCCL failed: {error}") from error
            raise


def open_cuda_rank(arch: str | None, world: World, checker: str | None) -> tuple[CudaDevice, NcclStreams]:
    cuda = require_gpu().cuda
    # A caller that has chosen a GPU keeps it. To go back to GPU 0 would open a context there.
    number = cuda.runtime.getDevice() or world.place_on_host % cuda.runtime.getDeviceCount()
    gpu = checked_gpu(arch, checker, number)
    # Ranks use the same families, so that what all of them compute has the same bits on each.
    world.agree(["a checked GPU"])
    with world.exchanging():
        distrusted = gpu.distrusted.union(*world.communicator.allgather(gpu.distrusted))
    cuda.Device(number).use()
    return (device := CudaDevice(replace(gpu, distrusted=distrusted))), NcclStreams(device, world)


@cache
def _communicator(nccl: Any, world: World, gpu: int) -> Any:
    """One for all of a process's sessions."""
    own, size = world.ranks
    try:
        return nccl.NcclCommunicator(
            size, world.communicator.bcast(None if own else nccl.get_unique_id()), own
        )
    except nccl.NcclError as error:
        raise UnavailableError(f"NCCL cannot start, which needs a GPU for each rank: {error}") from error
