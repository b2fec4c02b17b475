"""Find races between streams: launches that touch the same bytes with no wait between them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxfuse._emulator.errors import SanitizerError

Clock = dict[int, int]  # a vector clock: how many launches of each stream are known to have finished


class Access(NamedTuple):
    address: int
    nbytes: int
    only: NDArray[np.bool_] | None = None  # a mask of the bytes touched, if not all are

    def overlaps(self, other: "Access") -> bool:
        start, end = (
            max(self.address, other.address),
            min(self.address + self.nbytes, other.address + other.nbytes),
        )
        masks = [x.only[start - x.address : end - x.address] for x in (self, other) if x.only is not None]
        return start < end and (not masks or bool(np.logical_and.reduce(masks).any()))


class _Launch(NamedTuple):
    name: str
    reads: Sequence[Access]
    writes: Sequence[Access]
    is_transfer: bool


class StreamOrder:
    def __init__(self) -> None:
        self._launches: dict[int, list[_Launch]] = defaultdict(list)
        self._clocks: dict[int, Clock] = defaultdict(dict)

    def mark(self, stream: int) -> Clock:
        return {**self._clocks[stream], stream: len(self._launches[stream])}

    def wait(self, stream: int, mark: Clock) -> None:
        clock = self._clocks[stream]
        clock.update((other, max(count, clock.get(other, 0))) for other, count in mark.items())

    def check(self, name: str, stream: int, reads: Sequence[Access], writes: Sequence[Access]) -> None:
        for other, launches in self._launches.items():
            for earlier in launches[self._clocks[stream].get(other, 0) :] if other != stream else ():
                for verb, ours, their_verb, theirs in (
                    ("reads", reads, "writing", earlier.writes),
                    ("writes", writes, "writing", earlier.writes),
                    ("writes", writes, "reading", earlier.reads),
                ):
                    if shared := next((x for x in ours if any(map(x.overlaps, theirs))), None):
                        raise SanitizerError(
                            "unfinished-transfer" if earlier.is_transfer else "stream-race",
                            f"{name} {verb} the buffer at {shared.address:#x}, "
                            f"which {earlier.name} may still be {their_verb} on another stream",
                        )

    def add(
        self,
        name: str,
        stream: int,
        reads: Sequence[Access],
        writes: Sequence[Access],
        is_transfer: bool = False,
    ) -> None:
        self.check(name, stream, reads, writes)
        self._launches[stream].append(_Launch(name, reads, writes, is_transfer))
