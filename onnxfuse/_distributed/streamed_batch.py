"""A plan that has transfers: stretches of kernels and single transfers, each on its stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from onnxfuse._distributed.world import World
from onnxfuse._lowering.collectives.ring import Stream
from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._target_api.device import Batch, Command


class Streams(Protocol):
    """What a device must do besides, to be a rank."""

    world: World

    def kernels(self, commands: Sequence[Command], plan: LaunchPlan, stream: Stream) -> Batch: ...

    def transfer(self, command: Command, plan: LaunchPlan, stream: Stream) -> Batch:
        """Its `run` only starts it."""

    def mark(self, stream: Stream) -> Any:
        """Stands for all that is on the stream so far."""

    def wait(self, stream: Stream, mark: Any) -> None:
        """Nothing later on `stream` starts before `mark` is reached."""

    def finish(self) -> None:
        """Returns when the main stream, which has waited for the others, has run dry."""


class _Stretch(NamedTuple):
    batch: Batch
    stream: Stream
    waits: tuple[int, ...]
    last: int  # of its launches


class StreamedBatch:
    def __init__(self, streams: Streams, commands: Sequence[Command], plan: LaunchPlan) -> None:
        launches = plan.arrangement.launches
        transfers = [plan.calls[x.call].transfer for x in launches]
        self._streams, self._awaited = streams, {number for x in launches for number in x.waits}
        self._terms = [x.terms for x in transfers if x]
        self._others = sorted({x.stream for x in launches} - {Stream.MAIN})
        starts = [
            number
            for number, x in enumerate(launches)
            if not number
            or x.waits
            or x.stream != launches[number - 1].stream
            or number - 1 in self._awaited
            or any(transfers[number - 1 : number + 1])
        ]
        self._stretches = []
        for start, end in zip(starts, [*starts[1:], len(launches)], strict=True):
            stream = launches[start].stream
            batch = (
                streams.transfer(commands[start], plan, stream)
                if transfers[start]
                else streams.kernels(commands[start:end], plan, stream)
            )
            self._stretches.append(_Stretch(batch, stream, launches[start].waits, end - 1))

    def run(self) -> None:
        streams, marks = self._streams, dict[int, Any]()
        streams.world.agree(self._terms)
        with streams.world.exchanging():
            # Inputs are copied in, and outputs out, on the main stream.
            for stream in self._others:
                streams.wait(stream, streams.mark(Stream.MAIN))
            for batch, stream, waits, last in self._stretches:
                for number in waits:
                    streams.wait(stream, marks[number])
                batch.run()
                if last in self._awaited:
                    marks[last] = streams.mark(stream)
            for stream in self._others:
                streams.wait(Stream.MAIN, streams.mark(stream))
            streams.finish()
