"""What was measured, and the text that shows it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnxfuse._bench.interleaving import Spread
from onnxfuse._bench.timing import KernelTime
from onnxfuse._report.render.wording import aligned

LACK_OF_TIME = "for lack of time"


@dataclass
class Result:
    name: str
    problems: list[str] = field(default_factory=list)
    skipped: str = ""  # why, if it was not run to its end
    note: str = ""
    error: float | None = None
    error_without: float | None = None  # with the family under test switched off
    launches: int | None = None
    microseconds: dict[str, float] = field(default_factory=dict)  # of each contender
    peer: str = ""  # the fastest of the others
    speed: Spread | None = None  # the peer's time over ours
    bound: float | None = None  # the least speed
    profile: list[KernelTime] = field(default_factory=list)

    @property
    def is_slow(self) -> bool:
        return self.speed is not None and self.bound is not None and not self.speed.median >= self.bound

    @property
    def verdict(self) -> str:
        return "FAIL" if self.problems else "SLOW" if self.is_slow else "skipped" if self.skipped else "ok"


def report(parts: Mapping[str, Sequence[Result]]) -> str:
    """A table for each part, and then all that needs attention."""
    tables = ["\n".join(_table(name, results)) for name, results in parts.items()]
    return "\n\n".join([*tables, "\n".join(_summary([x for results in parts.values() for x in results]))])


def _table(title: str, results: Sequence[Result]) -> list[str]:
    """Without the columns that are empty."""
    rows = [[title, "error", "error without", "launches", "ours us", "peer", "peer us", "speed", "bound", ""]]
    for x in results:
        figures = [
            (x.error, ".1e"),
            (x.error_without, ".1e"),
            (x.launches, "d"),
            (x.microseconds.get("ours"), ".1f"),
            (x.peer, ""),
            (x.microseconds.get(x.peer), ".1f"),
            (x.speed, ".2f"),
            (x.bound, "g"),
        ]
        cells = ["" if value is None else format(value, style) for value, style in figures]
        rows.append([x.name, *cells, f"{x.verdict} {x.note}"])
    columns = [x for x in zip(*rows, strict=True) if any(x[1:])]
    return aligned(list(zip(*columns, strict=True)))


def _summary(results: Sequence[Result]) -> Iterator[str]:
    for reason in dict.fromkeys(x.skipped for x in results if x.skipped):
        names = (x.name + " (its timing)" * (x.error is not None) for x in results if x.skipped == reason)
        yield f"skipped {reason}: {', '.join(names)}"
    for x in results:
        yield from (f"FAIL {x.name}: {problem[:200]}" for problem in x.problems)
        if x.is_slow:
            yield f"SLOW {x.name}: {x.speed:.2f} times the speed of {x.peer}, under {x.bound:g}"
    yield f"{sum(x.verdict == 'ok' for x in results)} of {len(results)} passed"
