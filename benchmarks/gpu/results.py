"""What was measured, and the table that shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfuse._bench.timing import KernelTime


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


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's largest error over its largest expected value. NaN counts as infinite."""
    errors = []
    for ours, reference in zip(outputs, expected, strict=True):
        if ours.shape != reference.shape:
            raise ValueError(f"an output has shape {ours.shape}, not {reference.shape}")
        errors.append(np.abs(ours.astype(np.float64) - reference).max() / np.abs(reference).max())
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def table(results: Sequence[Result], timed: bool) -> str:
    rows = [
        ["case", "", "error", "launches", "ours us", "torch us", "ours/torch", "compiled us", "ours/compiled"]
    ]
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
        rows.append([result.name, "FAIL" if result.problems else "ok", *cells])
    rows = [row if timed else row[:4] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    failures = [f"{result.name}: {problem[:200]}" for result in results for problem in result.problems]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    passed = sum(not result.problems for result in results)
    return "\n".join([*failures, *lines, f"{passed} of {len(results)} passed"])
