"""Which steps wait for which, in a plan that has several streams."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from onnxfuse._plan_ir.plan import Stream


class Use(NamedTuple):
    stream: Stream
    ring: Hashable  # None outside a ring
    reads: Collection[Hashable]
    writes: Collection[Hashable]


def waits_of(steps: Iterable[Use]) -> Iterator[tuple[int, ...]]:
    """For each step, the places of those on other streams that must finish first.

    All streams meet where a ring starts and where it ends. Inside one, no two buffers share memory and no
    byte is written twice, so a step waits only for those that write what it reads.
    """
    latest: dict[Stream, int] = {}
    at_the_edge: dict[Stream, int] = {}
    writers: dict[Hashable, dict[Stream, int]] = defaultdict(dict)
    awaited: dict[tuple[Stream, Stream], int] = {}
    ring: Hashable = None
    for number, use in enumerate(steps):
        if use.ring != ring:
            ring, at_the_edge = use.ring, dict(latest)
            writers.clear()
        waits = {}
        for needs in (at_the_edge, *(writers[x] for x in use.reads)):
            for stream, other in needs.items():
                if stream != use.stream and other > awaited.get((use.stream, stream), -1):
                    waits[stream] = awaited[use.stream, stream] = other
        yield tuple(sorted(waits.values()))
        latest[use.stream] = number
        for buffer in use.writes:
            writers[buffer][use.stream] = number
