"""A command list with transfers: split into runs of kernels and single transfers, each on its stream."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from onnxfuse._distributed.world import World
from onnxfuse._plan_ir.launches import Launch, Message, Transfer
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._target_api.device import Addresses, BoundCommands, Command


class Streams(Protocol):
    """What a device must also provide to be a rank."""

    world: World

    def kernels(
        self, commands: Sequence[Command], launches: Sequence[Launch[int]], nbytes: Sequence[int]
    ) -> BoundCommands:
        """Bind kernel commands that are all on one stream."""

    def transfer(
        self, command: Command, transfer: Transfer[int], nbytes: Sequence[int], addresses: Addresses
    ) -> None:
        """Start a transfer, without waiting for it."""

    def mark(self, stream: Stream) -> Any:
        """Record an event after the work that is on `stream` so far."""

    def wait(self, stream: Stream, mark: Any) -> None:
        """Nothing later on `stream` starts before `mark` is reached."""

    def finish(self) -> None:
        """Synchronize with the main stream, which has waited for the others."""


class Deferred(NamedTuple):
    run: Callable[[Addresses], None]


def describe(transfer: Transfer[int]) -> str:
    return "".join(map(str, transfer.description))


def located(
    messages: Sequence[Message[int]], command: Command, addresses: Addresses
) -> list[tuple[int, int, int]]:
    """The address, the length and the peer of each message."""
    return [(int(addresses[command.buffers[x.buffer]]) + x.start, x.nbytes, x.peer) for x in messages]


class StreamedCommands:
    def __init__(self, streams: Streams, commands: Sequence[Command]) -> None:
        self._streams, self._commands = streams, commands
        self._awaited = {number for x in commands for number in x.waits}
        self._others = sorted({x.stream for x in commands} - {Stream.MAIN})
        starts = [
            number
            for number, x in enumerate(commands)
            if not number
            or x.waits
            or x.stream != commands[number - 1].stream
            or number - 1 in self._awaited
            or None in (commands[number - 1].kernel, x.kernel)
        ]
        self._segments = list(itertools.pairwise([*starts, len(commands)]))

    def bind(self, launches: Sequence[Launch[int]], nbytes: Sequence[int]) -> Deferred:
        def starter(commands: Sequence[Command]) -> Callable[[Addresses], None]:
            if transfer := launches[commands[0].launch].transfer:
                return partial(self._streams.transfer, commands[0], transfer, nbytes)
            return self._streams.kernels(commands, launches, nbytes).run

        starters = [starter(self._commands[start:end]) for start, end in self._segments]
        signatures = [describe(transfer) for x in self._commands if (transfer := launches[x.launch].transfer)]
        return Deferred(partial(self._run, starters, signatures))

    def _run(
        self, starters: Sequence[Callable[[Addresses], None]], signatures: list[str], addresses: Addresses
    ) -> None:
        streams, marks = self._streams, dict[int, Any]()
        streams.world.agree(signatures)
        with streams.world.exchanging():
            # Inputs are copied in, and outputs out, on the main stream.
            for stream in self._others:
                streams.wait(stream, streams.mark(Stream.MAIN))
            for (first, end), start in zip(self._segments, starters, strict=True):
                stream = self._commands[first].stream
                for number in self._commands[first].waits:
                    streams.wait(stream, marks[number])
                start(addresses)
                if end - 1 in self._awaited:
                    marks[end - 1] = streams.mark(stream)
            for stream in self._others:
                streams.wait(Stream.MAIN, streams.mark(stream))
            streams.finish()
