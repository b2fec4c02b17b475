"""Streams for a device whose kernels take turns. Only transfers, through MPI, run beside them."""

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
    """For a timeline. A "transfer" lasts until it is seen to be done, and a "wait" is its end."""

    kind: str
    name: str
    start: float
    end: float


@dataclass
class _Flight:
    requests: list[Any]
    on_arrival: Callable[[], None]
    name: str
    start: float


class MpiStreams:
    def __init__(self, device: Device, world: World) -> None:
        self.world, self._device = world, device
        self.timeline: list[Event] | None = None  # if set, runs add to it
        self._flight: _Flight | None = None  # a stream's transfers take turns, so there is only one

    def kernels(
        self, commands: Sequence[Command], launches: Sequence[Launch[int]], nbytes: Sequence[int]
    ) -> BoundCommands:
        bound = self._device.command_list(commands).bind(launches, nbytes)
        name = " ".join(launches[x.launch].kind for x in commands)

        def run(addresses: Addresses) -> None:
            start = time.perf_counter()
            bound.run(addresses)
            self._note("kernels", name, start)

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
        return self._flight if stream == Stream.TRANSFERS else None

    def wait(self, stream: Stream, mark: Any) -> None:
        if mark is self._flight:
            self._land()

    def finish(self) -> None:
        self._land()

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if flight:
            start = time.perf_counter()
            self.world.wait(partial(self.world.mpi.Request.Testall, flight.requests), "finish a transfer")
            flight.on_arrival()
            self._note("wait", flight.name, start)
            self._note("transfer", flight.name, flight.start)

    def _start(
        self,
        transfer: Transfer[int],
        sent: Sequence[np.ndarray],
        received: Sequence[np.ndarray],
        stream: Stream,
        on_arrival: Callable[[], None] = lambda: None,
    ) -> None:
        self._land()
        start, requests = time.perf_counter(), self._requests(transfer, sent, received)
        self._flight = _Flight(requests, on_arrival, transfer.pattern, start)
        if stream != Stream.TRANSFERS:
            self._land()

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
        # Messages between two ranks meet in the order that they are posted, so they need no tags.
        return [
            *(
                communicator.Irecv(array, x.peer)
                for array, x in zip(received, transfer.received, strict=True)
            ),
            *(communicator.Isend(array, x.peer) for array, x in zip(sent, transfer.sent, strict=True)),
        ]

    def _note(self, kind: str, name: str, start: float) -> None:
        if self.timeline is not None:
            self.timeline.append(Event(kind, name, start, time.perf_counter()))
