"""A run's kernels and transfers, as two lanes of text."""

from collections.abc import Iterator, Sequence

from onnxfuse._distributed.mpi_streams import Event

KEY = "# a GEMM, + another kernel, - a transfer under way, ! the rank waits for it"
_WIDTH = 88


def duration(events: Sequence[Event]) -> float:
    return max(x.end for x in events) - min(x.start for x in events)


def timeline_lines(name: str, events: Sequence[Event], seconds: float) -> Iterator[str]:
    """A full lane is `seconds` long. A wait is drawn last, and never shorter than one character."""
    origin = min(x.start for x in events)
    lanes = {"kernels": [" "] * _WIDTH, "transfers": [" "] * _WIDTH}
    for event in sorted(events, key=lambda x: x.kind == "wait"):
        first, last = (
            min(int((x - origin) / seconds * _WIDTH), _WIDTH - 1) for x in (event.start, event.end)
        )
        mark = {"transfer": "-", "wait": "!"}.get(event.kind, "#" if "gemm" in event.name else "+")
        lanes["kernels" if event.kind == "kernels" else "transfers"][first : last + 1] = mark * (
            last + 1 - first
        )
    waited = sum(x.end - x.start for x in events if x.kind == "wait")
    yield f"{name}: {1e3 * duration(events):.1f} ms, of which {1e3 * waited:.1f} waiting"
    yield from (f"  {lane:9} |{''.join(marks)}|" for lane, marks in lanes.items())
