"""Streams for a device that runs its kernels serially. Only MPI transfers overlap them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxfuse._distributed.streamed_commands import Deferred, located
from onnxfuse._distributed.world import World
from onnxfuse._plan_ir.launches import Launch, Transfer
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._target_api.device import Addresses, BoundCommands, Command, Device
from onnxfuse._target_api.host_memory import array_at

BYTE = np.dtype(np.uint8)


class Event(NamedTuple):
    """A timeline entry. A "transfer" lasts until it is seen to be done, and ends with a "wait"."""

    kind: str
    name: str
    start: float
    end: float


@dataclass
class _PendingTransfer:
    requests: list[Any]
    on_arrival: Callable[[], None]
    name: str
    start: float


class MpiStreams:
    def __init__(self, device: Device, world: World) -> None:
        self.world, self._device = world, device
        self.timeline: list[Event] | None = None  # if set, runs add to it
        self._pending: _PendingTransfer | None = None  # transfers are serial, so there is at most one

    def kernels(
        self, commands: Sequence[Command], launches: Sequence[Launch[int]], nbytes: Sequence[int]
    ) -> BoundCommands:
        bound = self._device.command_list(commands).bind(launches, nbytes)
        name = " ".join(launches[x.launch].kind for x in commands)

        def run(addresses: Addresses) -> None:
            start = time.perf_counter()
            bound.run(addresses)
            self._record("kernels", name, start)

        return Deferred(run)

    def transfer(
        self, command: Command, transfer: Transfer[int], nbytes: Sequence[int], addresses: Addresses
    ) -> None:
        sent, received = (
            [array_at(address, BYTE, (length,)) for address, length, _ in located(x, command, addresses)]
            for x in (transfer.sent, transfer.received)
        )
        self._start(transfer, sent, received, command.stream)

    def mark(self, stream: Stream) -> Any:
        return self._pending if stream == Stream.TRANSFERS else None

    def wait(self, stream: Stream, mark: Any) -> None:
        if mark is self._pending:
            self._complete_transfer()

    def finish(self) -> None:
        self._complete_transfer()

    def _complete_transfer(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            start = time.perf_counter()
            self.world.wait(partial(self.world.mpi.Request.Testall, pending.requests), "finish a transfer")
            pending.on_arrival()
            self._record("wait", pending.name, start)
            self._record("transfer", pending.name, pending.start)

    def _start(
        self,
        transfer: Transfer[int],
        sent: Sequence[np.ndarray],
        received: Sequence[np.ndarray],
        stream: Stream,
        on_arrival: Callable[[], None] = lambda: None,
    ) -> None:
        self._complete_transfer()
        start, requests = time.perf_counter(), self._requests(transfer, sent, received)
        self._pending = _PendingTransfer(requests, on_arrival, transfer.pattern, start)
        if stream != Stream.TRANSFERS:
            self._complete_transfer()

    def _requests(
        self, transfer: Transfer[int], sent: Sequence[np.ndarray], received: Sequence[np.ndarray]
    ) -> list[Any]:
        communicator = self.world.communicator
        match transfer.pattern:
            case "all_gather":
                return [communicator.Iallgather(sent[0], received[0])]
            case "all_to_all":
                return [communicator.Ialltoall(sent[0], received[0])]
            case "all_reduce" | "reduce_scatter" as pattern:
                start = (
                    communicator.Iallreduce if pattern == "all_reduce" else communicator.Ireduce_scatter_block
                )
                return [start(*(x[0].view(transfer.dtype.numpy()) for x in (sent, received)))]
        # Messages between two ranks match in the order that they are posted, so they need no tags.
        return [
            *(
                communicator.Irecv(array, x.peer)
                for array, x in zip(received, transfer.received, strict=True)
            ),
            *(communicator.Isend(array, x.peer) for array, x in zip(sent, transfer.sent, strict=True)),
        ]

    def _record(self, kind: str, name: str, start: float) -> None:
        if self.timeline is not None:
            self.timeline.append(Event(kind, name, start, time.perf_counter()))
