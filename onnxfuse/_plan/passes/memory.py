"""Give temporaries offsets in one workspace, as expressions that are valid at every size.

First fit at the hinted sizes decides only which buffer lies above which. Each then starts where the highest
of those below it ends, so buffers that are live together never overlap, whatever their sizes.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from onnxfuse._plan_ir.host_expr import HostExpr, host, maximum
from onnxfuse._plan_ir.plan import ALIGNMENT
from onnxfuse._symbolic.bounds import undominated
from onnxfuse._symbolic.expression import Dim

_Buffer = TypeVar("_Buffer", bound=Hashable)


def plan_memory(
    nbytes: Mapping[_Buffer, Dim], uses: Sequence[Sequence[_Buffer]], hint: Callable[[Dim], int]
) -> tuple[dict[_Buffer, HostExpr], HostExpr]:
    """The offsets and the total. A buffer lives from the first to the last step of `uses` that has it."""
    padded = {x: (x + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT for x in set(nbytes.values())}
    hints = {x: max(hint(size), 1) for x, size in padded.items()}
    starts, below = _first_fit({buffer: hints[x] for buffer, x in nbytes.items()}, uses)
    offsets: dict[_Buffer, HostExpr] = {}
    ends: dict[_Buffer, _Position] = {}
    for buffer in sorted(starts, key=starts.__getitem__):
        start = _highest([ends[x] for x in below[buffer]])
        offsets[buffer] = start.expr
        ends[buffer] = _Position(start.base, start.extra + padded[nbytes[buffer]])
    covered = {x for lower in below.values() for x in lower}
    return offsets, _highest([end for buffer, end in ends.items() if buffer not in covered]).expr


class _Position(NamedTuple):
    """`base + extra`. What stays a polynomial can be compared, which keeps the expressions short."""

    base: HostExpr
    extra: Dim

    @property
    def expr(self) -> HostExpr:
        return self.base + host(self.extra)


def _highest(positions: Sequence[_Position]) -> _Position:
    by_base: dict[HostExpr, dict[Dim, None]] = defaultdict(dict)
    for base, extra in positions or [_Position(0, 0)]:
        by_base[base][extra] = None
    tops = [_Position(base, x) for base, extras in by_base.items() for x in undominated(tuple(extras))]
    return tops[0] if len(tops) == 1 else _Position(maximum(*(x.expr for x in tops)), 0)


def _first_fit(
    sizes: Mapping[_Buffer, int], uses: Sequence[Sequence[_Buffer]]
) -> tuple[dict[_Buffer, int], dict[_Buffer, list[_Buffer]]]:
    """Each buffer's offset, and the buffers that lie directly below it at some step."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    starts: dict[_Buffer, int] = {}
    below: dict[_Buffer, list[_Buffer]] = defaultdict(list)
    live: list[_Buffer] = []  # from the bottom up
    for step, buffers in enumerate(uses):
        for buffer in (x for x in buffers if x not in starts):
            place = start = 0
            while place < len(live) and starts[live[place]] - start < sizes[buffer]:
                start, place = starts[live[place]] + sizes[live[place]], place + 1
            if place:
                below[buffer].append(live[place - 1])
            if place < len(live):
                below[live[place]].append(buffer)
            starts[buffer] = start
            live.insert(place, buffer)
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == step:
                del live[bisect.bisect_left(live, starts[buffer], key=starts.__getitem__)]
    return starts, below
