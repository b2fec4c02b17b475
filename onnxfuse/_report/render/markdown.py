"""The report for a pull request: the figures in sight, and the long tables folded away."""

import re
from collections.abc import Iterable, Iterator, Sequence

from onnxfuse._report import digest
from onnxfuse._report.baseline import Regression
from onnxfuse._report.formats import region_rows
from onnxfuse._report.render.wording import counted, percent, printable, quantity
from onnxfuse._report.schema import Report

# GitHub takes 65,536 characters in a comment.
_MOST_ROWS, _MOST_SECTION_CHARACTERS, _LONGEST_TEXT = 40, 10_000, 400
_MARKUP = re.compile(r"[&<>\[\]\\`*~|$!#@\"]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def report_markdown(report: Report, regression: Regression | None = None) -> str:
    lines = [f"### onnxfuse: {_code(report['model'])}", ""]
    lines += _table(
        ["", "Before", "After", ""],
        "<>><",
        ([x.label, x.before, f"**{x.after}**", x.gain] for x in digest.changes(report)),
    )
    lines += ["", *(f"- **{label}:** {_text(x)}" for label, x in digest.facts(report).items())]
    lines += (line for x in digest.caveats(report) for line in ("", f"> {x}"))
    lines += _regression(regression) if regression else []
    layers = [
        [
            str(count),
            _code(op["id"]),
            _text(digest.op_list(op)),
            quantity(op["bytes"], "B"),
            f"{share:.0%}",
            _text(op["schedule"]),
        ]
        for op, count, share in digest.layers(report)
    ]
    headings = ["Count", "First id", "Nodes", "Traffic each", "Share", "Schedule"]
    lines += _section(counted(len(report["fused_ops"]), "fused op"), headings, "><<>><", layers)
    regions = [
        [_code(x.node), _text(x.format), percent(x.error_share), percent(x.time_share), _text(x.reason)]
        for x in region_rows(report)
    ]
    headings = ["At", "Format", "Error", "Time", "Why not faster"]
    lines += _section(f"The formats of {counted(len(regions), 'region')}", headings, "<<>><", regions)
    for title, heading, misses in (
        (
            f"{counted(len(report['refusals']), 'fusion')} refused",
            "Traffic lost",
            digest.near_misses(report["refusals"]),
        ),
        (
            f"{counted(len(report['fallbacks']), 'node')} in ONNX Runtime",
            "Traffic",
            digest.left_nodes(report["fallbacks"]),
        ),
    ):
        rows = [[x.cost, str(x.repeats), _text(x.subject), _code(x.node), _text(x.reason)] for x in misses]
        lines += _section(title, [heading, "Count", "What", "At", "Why"], ">><<<", rows)
    return "\n".join([*lines, ""])


def _regression(regression: Regression) -> Iterator[str]:
    yield from [
        "",
        f"**{'No worse' if regression.passed else 'Worse'} than the baseline** {_code(regression.baseline)}.",
    ]
    rows = [
        [_text(x.label), f"{x.before:,}", f"{x.after:,}", "**worse**" * x.is_worse]
        for x in regression.differences
    ]
    yield from ["", *_table(["", "Baseline", "Now", ""], "<>><", rows)] if rows else []
    losses = [[_code(x.id), _text(x.nodes), _text(x.fate)] for x in regression.losses]
    yield from _section(f"{counted(len(losses), 'fusion')} lost", ["Id", "Nodes", "Fate"], "<<<", losses)


def _section(title: str, headings: Sequence[str], sides: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    shown = rows[:_MOST_ROWS]
    while sum(len(cell) + 3 for row in shown for cell in row) > _MOST_SECTION_CHARACTERS:
        shown = shown[:-1]
    if rows:
        yield from ["", f"<details><summary>{title}</summary>", "", *_table(headings, sides, shown)]
        yield from ["", f"And {counted(len(rows) - len(shown), 'smaller row')}."] * (len(shown) < len(rows))
        yield from ["", "</details>"]


def _table(headings: Sequence[str], sides: str, rows: Iterable[Sequence[str]]) -> Iterator[str]:
    rule = ["---:" if side == ">" else "---" for side in sides]
    return (f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _escaped(text: str) -> str:
    text = printable(text)
    short = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", short)


def _code(text: str) -> str:
    return f"<code>{_escaped(text)}</code>"


def _text(text: str) -> str:
    """GitHub finds mentions and issue numbers even in escaped text, but not in code."""
    return _code(text) if "@" in text or "#" in text else _escaped(text)
