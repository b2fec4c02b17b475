"""The report for a pull request: the figures in sight, and the long tables folded away."""

import re
from collections.abc import Iterable, Iterator, Sequence

from onnxfuse._report import digest, misses
from onnxfuse._report.advice import NO_ADVICE, advice
from onnxfuse._report.baseline import Regression
from onnxfuse._report.commands import Commands
from onnxfuse._report.comparison import Comparison
from onnxfuse._report.formats import region_rows
from onnxfuse._report.naming import op_list
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.wording import counted, duration, percent, printable

# GitHub takes 65,536 characters in a comment.
_MOST_ROWS, _MOST_SECTION_CHARACTERS, _LONGEST_TEXT = 40, 9_000, 400
_ROWS_IN_SIGHT = 8
_MARKUP = re.compile(r"[&<>\[\]\\`*~|$!#@\"]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def report_markdown(profile: Profile, commands: Commands, regression: Regression | None = None) -> str:
    report = profile.report
    lines = [f"### onnxfuse: {_code(report['model'])}", "", f"**Time:** {_text(profile.text)}", ""]
    lines += _table(
        ["", "Before", "After", ""],
        "<>><",
        ([x.label, x.before, f"**{x.after}**", x.gain] for x in digest.changes(report)),
    )
    lines += ["", "**What would save most time**", ""]
    lines += [
        f"1. {x.gain.capitalize()}: {_text(x.words)}<br/>{_code(x.command)}"
        for x in advice(profile, commands)
    ] or [NO_ADVICE]
    lines += ["", *(f"- **{label}:** {_text(x)}" for label, x in digest.facts(report).items())]
    lines += (line for x in digest.caveats(report) for line in ("", f"> {x}"))
    lines += _regression(regression) if regression else []
    layers = [
        [
            duration(x.nanoseconds),
            _text(percent(x.share)),
            f"{len(x.ops):,}",
            _code(x.title),
            _code(x.ops[0]["id"]),
            _text(op_list(x.ops[0])),
            _text(x.roofline_text),
            _text(x.ops[0]["schedule"]),
        ]
        for x in profile.layers
    ]
    headings = ["Time", "Share", "Count", "Node", "First id", "Nodes", "Roofline", "Schedule"]
    lines += _section(counted(len(report["fused_ops"]), "fused op"), headings, ">>><<<<<", layers)
    regions = [
        [
            _code(x.node),
            _text(x.format),
            _text(percent(x.error_share)),
            _text(percent(x.time_share)),
            _text(x.reason),
        ]
        for x in region_rows(profile)
    ]
    headings = ["At", "Format", "Error", "Time", "Why not faster"]
    lines += _section(f"The formats of {counted(len(regions), 'region')}", headings, "<<>><", regions)
    for title, found in (
        (f"{counted(len(report['fallbacks']), 'node')} in ONNX Runtime", misses.left(profile, commands)),
        (f"{counted(len(report['refusals']), 'fusion')} refused", misses.refused(profile, commands)),
    ):
        rows = [
            [
                _text(x.cost),
                f"{len(x.nodes):,}",
                _text(x.subject),
                _code(x.nodes[0]),
                _text(x.reason),
                _cure(x.cure),
            ]
            for x in found
        ]
        lines += _section(title, ["Cost", "Count", "What", "At", "Why", "Cure"], ">><<<<", rows)
    return "\n".join([*lines, ""])


def comparison_markdown(model: str, comparison: Comparison, regression: Regression | None = None) -> str:
    lines = [f"### onnxfuse: {_code(model)} against {_code(comparison.name)}", ""]
    lines += _table(["", "Before", "After", "Change"], "<>>>", comparison.totals)
    lines += ["", f"Times are {_text(comparison.basis)}. Unchanged: {counted(comparison.unchanged, 'op')}."]
    lines += (line for x in comparison.caveats for line in ("", f"> {_text(x)}"))
    lines += _regression(regression) if regression else []
    headings, sides = ["Node", "Count", "Before", "After", "Change", "What changed"], "<>>>><"
    rows = [
        [_code(x.title), f"{x.repeats:,}", *x.cells, _text(x.changes or "only its time")]
        for x in comparison.rows
    ]
    lines += ["", *_table(headings, sides, rows[:_ROWS_IN_SIGHT])] * bool(rows)
    rest = rows[_ROWS_IN_SIGHT:]
    return "\n".join([*lines, *_section(counted(len(rest), "smaller change"), headings, sides, rest), ""])


def _cure(cure: misses.Cure) -> str:
    return _text(cure.words) + f"<br/>{_code(cure.command)}" * bool(cure.command)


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
