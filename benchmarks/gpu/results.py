"""What was measured, and the table that shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxfuse._bench.timing import KernelTime
from onnxfuse._report.render.wording import aligned


@dataclass
class Result:
    name: str
    problems: list[str] = field(default_factory=list)
    error: float | None = None
    launches: int | None = None
    microseconds: float | None = None
    torch_microseconds: float | None = None
    compiled_microseconds: float | None = None  # with torch.compile
    profile: list[KernelTime] = field(default_factory=list)


def table(results: Sequence[Result], timed: bool) -> str:
    timings = ["ours us", "torch us", "ours/torch", "compiled us", "ours/compiled"]
    rows = [["case", "error", "launches", *timings, ""]]
    for result in results:
        ours, torch, compiled = result.microseconds, result.torch_microseconds, result.compiled_microseconds
        figures = [
            (result.error, ".1e"),
            (result.launches, "d"),
            (ours, ".1f"),
            (torch, ".1f"),
            (ours / torch if ours and torch else None, ".2f"),
            (compiled, ".1f"),
            (ours / compiled if ours and compiled else None, ".2f"),
        ]
        cells = ["-" if value is None else format(value, style) for value, style in figures]
        rows.append([result.name, *cells, "FAIL" if result.problems else "ok"])
    lines = aligned([row if timed else [*row[:3], row[-1]] for row in rows])
    failures = [f"{result.name}: {problem[:200]}" for result in results for problem in result.problems]
    passed = sum(not result.problems for result in results)
    return "\n".join([*failures, *lines, f"{passed} of {len(results)} passed"])
