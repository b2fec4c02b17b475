"""The report for a terminal. Repeated layers are folded into one row; the JSON lists each."""

from collections.abc import Iterator, Sequence

from onnxfuse._report import digest, misses
from onnxfuse._report.advice import NO_ADVICE, advice
from onnxfuse._report.commands import Commands
from onnxfuse._report.comparison import Comparison
from onnxfuse._report.formats import RegionRow, region_rows
from onnxfuse._report.naming import op_list
from onnxfuse._report.profile import Layers, Profile
from onnxfuse._report.render.lines import Line, Prose, indented
from onnxfuse._report.render.wording import aligned, counted, duration, percent, quantity

_LABEL_WIDTH, _BAR_WIDTH, _COSTLIEST_SHOWN = 18, 10, 3
_KIND_STYLES = {
    "attention": "magenta",
    "conv": "green",
    "gemm": "bright_blue",
    "pool": "cyan",
    "pointwise": "cyan",
}


def summary_lines(profile: Profile) -> Iterator[Line]:
    """What `optimize` prints."""
    yield from _figure_lines(profile)
    yield from _fact_lines(digest.facts(profile.report))
    yield from (indented(0, x, "yellow") for x in digest.caveats(profile.report))


def report_lines(profile: Profile, commands: Commands) -> Iterator[Line]:
    """Its first screen has the time, the costliest ops and the advice."""
    report, facts = profile.report, digest.facts(profile.report)
    first = {label: facts.pop(label) for label in ("Fallbacks", "Shapes assumed")}
    yield from _figure_lines(profile)
    yield from _fact_lines(first)
    yield from (indented(0, x, "yellow") for x in digest.caveats(report))
    yield from advice_lines(profile, commands)
    basis = "measured" if profile.is_measured else "estimated"
    sections = {
        f"Fused ops, by their {basis} time": _layer_lines(profile.layers),
        f"Run by ONNX Runtime, by its {basis} time": miss_lines(misses.left(profile, commands)),
        "Regions, by their share of the error or the time": _region_lines(region_rows(profile)),
        "Not fused, by the estimated time that it costs": miss_lines(misses.refused(profile, commands)),
        "Summary": _fact_lines(facts),
    }
    for title, lines in sections.items():
        if section := list(lines):
            yield from ["", [(title, "bold")], *section]
    if not profile.is_measured:
        yield from ("", [(f"To measure these times: {commands.bench()}", "dim")])


def _figure_lines(profile: Profile) -> Iterator[Line]:
    yield [(profile.report["model"], "bold")]
    yield [
        (f"  {'Time':<{_LABEL_WIDTH}}", ""),
        (duration(profile.call_nanoseconds), "bold"),
        (f", {profile.basis}", ""),
    ]
    changes = digest.changes(profile.report)
    arrows = [f"{x.before} -> {x.after}" for x in changes]
    for change, arrow in zip(changes, arrows, strict=True):
        gap, color = (
            " " * (max(map(len, arrows)) - len(arrow) + 3),
            "yellow" if "more" in change.gain else "green",
        )
        gain = [(gap + change.gain, color)] if change.gain else []
        yield [(f"  {change.label:<{_LABEL_WIDTH}}{change.before} -> ", ""), (change.after, "bold"), *gain]
    costs = [
        (x.nanoseconds, x.title + f" and {len(x.ops) - 1:,} like it" * (len(x.ops) > 1))
        for x in profile.layers
    ]
    costs += [(x, name) for name, x in profile.other_costs().items()]
    costs.append((profile.left_nanoseconds, "The nodes in ONNX Runtime"))
    costs = sorted((x for x in costs if x[0]), key=lambda x: -x[0])
    for place, (time, name) in enumerate(costs[:_COSTLIEST_SHOWN]):
        label = "" if place else "Costliest"
        yield Prose([(f"  {label:<{_LABEL_WIDTH}}{percent(profile.share(time)):>4}  ", "")], name)


def _fact_lines(facts: dict[str, str]) -> Iterator[Line]:
    return (Prose([(f"  {label:<{_LABEL_WIDTH}}", "")], x, is_list=True) for label, x in facts.items())


def advice_lines(profile: Profile, commands: Commands) -> Iterator[Line]:
    found = advice(profile, commands)
    yield from ("", [("What would save most time", "bold")])
    width = max((len(x.gain) for x in found), default=0)
    for x in found:
        yield Prose([(f"  {x.gain:>{width}}  ", "green")], x.words)
        yield [(" " * (width + 4), ""), (x.command, "cyan")]
    yield from [indented(2, NO_ADVICE)] * (not found)


def _layer_lines(layers: Sequence[Layers]) -> Iterator[Line]:
    rows = [["Rank", "Time", "Share", "Count"]]
    rows += (
        [str(rank), duration(x.nanoseconds), percent(x.share), f"{len(x.ops):,}"]
        for rank, x in enumerate(layers, 1)
    )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *figures = (
        "".join(f"  {x:>{width}}" for x, width in zip(row, widths, strict=True)) for row in rows
    )
    yield from [[(f"{heading}  {'':<{_BAR_WIDTH}}  Node", "dim")]] * bool(layers)
    for line, x in zip(figures, layers, strict=True):
        op, bar = x.ops[0], "#" * round(_BAR_WIDTH * x.share / (layers[0].share or 1))
        style = _KIND_STYLES.get(op["kind"], "yellow")
        yield [(f"{line}  ", ""), (f"{bar:<{_BAR_WIDTH}}  ", style), (x.title, f"bold {style}")]
        work = [quantity(op["flops"], "FLOP")] * bool(op["flops"])
        each = " and ".join([quantity(op["bytes"], "B"), *work]) + " each" * (len(x.ops) > 1)
        yield indented(8, f"{op['id']}: {op_list(op)}")
        yield indented(8, "; ".join(filter(None, [x.roofline_text, each, op["schedule"]])), "dim")


def _region_lines(regions: Sequence[RegionRow]) -> Iterator[Line]:
    width = max((len(x.format) for x in regions), default=0)
    yield from [[(f"  Error   Time  {'Format':<{width}}  At", "dim")]] * bool(regions)
    for x in regions:
        yield f"  {percent(x.error_share):>5}  {percent(x.time_share):>5}  {x.format:<{width}}  {x.node}"
        yield from [indented(width + 20, x.reason, "dim")] * bool(x.reason)


def miss_lines(found: Sequence[misses.Miss]) -> Iterator[Line]:
    """A cure follows the last of the neighbours that share it."""
    width = max((len(x.cost) for x in found), default=0)
    for place, x in enumerate(found):
        others = f" (and {len(x.nodes) - 1:,} more like it)" if len(x.nodes) > 1 else ""
        yield Prose([(f"  {x.cost:>{width}}  ", "bold")], f"{x.subject} at {x.nodes[0]}: {x.reason}{others}")
        if [y.cure for y in found[place + 1 : place + 2]] != [x.cure]:
            is_shared = place > 0 and found[place - 1].cure == x.cure
            words = (
                f"For each of these, {x.cure.words[0].lower()}{x.cure.words[1:]}"
                if is_shared
                else x.cure.words
            )
            yield indented(width + 4, words, "green" if x.cure.is_needed else "dim")
            yield from [[(" " * (width + 4), ""), (x.cure.command, "cyan")]] * bool(x.cure.command)


def comparison_lines(model: str, comparison: Comparison) -> Iterator[Line]:
    yield [(f"{model} against {comparison.name}", "bold")]
    yield from (f"  {x}" for x in aligned([["", "Before", "After", ""], *comparison.totals]))
    yield indented(2, f"Times are {comparison.basis}.", "dim")
    yield from (indented(2, x, "yellow") for x in comparison.caveats)
    rows = [["", *x.cells, f"{x.repeats:,}", ""] for x in comparison.rows]
    heading, *figures = aligned([["", "Before", "After", "Change", "Count", "Node"], *rows])
    yield from ("", [(heading, "dim")]) if rows else ()
    for line, x in zip(figures, comparison.rows, strict=True):
        yield [(f"{line}  ", "red" if x.after > x.before else "green"), (x.title, "bold")]
        yield indented(8, x.changes or "only its time has changed")
    yield from ["", f"Unchanged: {counted(comparison.unchanged, 'op')}."]
