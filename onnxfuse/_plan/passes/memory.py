"""Buffers share one allocation, but never while both are needed."""

import bisect
from collections.abc import Hashable, Mapping, Sequence

_ALIGNMENT = 256


def lay_out_arena(
    sizes: Mapping[Hashable, int],
    uses: Sequence[Sequence[Hashable]],
    first: Sequence[Hashable],
    kept: Sequence[Hashable],
) -> tuple[dict[Hashable, int], int]:
    """An offset for each buffer, from its first use (or the start) to its last (or the end), by first fit."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    last_use.update(dict.fromkeys([*first, *kept], len(uses)))
    offsets: dict[Hashable, int] = {}
    taken: list[tuple[int, int]] = []
    top = 0
    for step, buffers in enumerate([first, *uses], -1):
        for buffer in buffers:
            if buffer not in offsets:
                start, size = 0, sizes[buffer] + -sizes[buffer] % _ALIGNMENT
                for begin, end in taken:
                    if begin - start >= size:
                        break
                    start = end if end > start else start
                offsets[buffer] = start
                bisect.insort(taken, (start, start + size))
                top = max(top, start + sizes[buffer])
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == step:
                start = offsets[buffer]
                taken.remove((start, start + sizes[buffer] + -sizes[buffer] % _ALIGNMENT))
    return offsets, top
