"""The report for a terminal. Repeated layers are folded into one row; the JSON lists each."""

from collections.abc import Iterator, Sequence

from onnxfuse._report import digest
from onnxfuse._report.formats import RegionRow, region_rows
from onnxfuse._report.render.lines import Line, Prose, indented
from onnxfuse._report.render.wording import percent, printable, quantity
from onnxfuse._report.schema import Report

_LABEL_WIDTH, _BAR_WIDTH = 18, 12
_KIND_STYLES = {
    "attention": "magenta",
    "conv": "green",
    "gemm": "bright_blue",
    "pool": "cyan",
    "pointwise": "cyan",
}


def summary_lines(report: Report) -> Iterator[Line]:
    """What `optimize` prints."""
    yield [(report["model"], "bold")]
    changes = digest.changes(report)
    arrows = [f"{x.before} -> {x.after}" for x in changes]
    for change, arrow in zip(changes, arrows, strict=True):
        gap, color = (
            " " * (max(map(len, arrows)) - len(arrow) + 3),
            "yellow" if "more" in change.gain else "green",
        )
        gain = [(gap + change.gain, color)] if change.gain else []
        yield [(f"  {change.label:<{_LABEL_WIDTH}}{change.before} -> ", ""), (change.after, "bold"), *gain]
    yield from (
        Prose([(f"  {label:<{_LABEL_WIDTH}}", "")], x, is_list=True)
        for label, x in digest.facts(report).items()
    )
    yield from (indented(0, x, "yellow") for x in digest.caveats(report))


def report_lines(report: Report) -> Iterator[Line]:
    yield from summary_lines(report)
    sections = {
        "Fused ops, by their share of the traffic": _layer_lines(digest.layers(report)),
        "Regions, by their share of the error or the time": _region_lines(region_rows(report)),
        "Not fused, by the traffic that it costs": miss_lines(digest.near_misses(report["refusals"])),
        "Run by ONNX Runtime, by its traffic": miss_lines(digest.left_nodes(report["fallbacks"])),
    }
    for title, lines in sections.items():
        if section := list(lines):
            yield from ["", [(title, "bold")], *section]


def _layer_lines(layers: Sequence[digest.Layers]) -> Iterator[Line]:
    rows = [["Count", "First id", "Traffic each", "Work each", "Share"]]
    for op, repeats, share in layers:
        work = quantity(op["flops"], "FLOP") if op["flops"] else "-"
        rows.append([str(repeats), printable(op["id"]), quantity(op["bytes"], "B"), work, f"{share:.0%}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *cells = (
        [f"  {x:{side}{width}}" for x, side, width in zip(row, "><>>>", widths, strict=True)] for row in rows
    )
    yield from [[("".join(heading), "dim")]] * bool(layers)
    for (count, name, *figures), (op, _, share) in zip(cells, layers, strict=True):
        style = _KIND_STYLES.get(op["kind"], "yellow")
        bar = "#" * round(_BAR_WIDTH * share / (layers[0].share or 1))
        yield [(count, ""), (name, f"bold {style}"), ("".join(figures), ""), (bar and f" {bar}", style)]
        details = (digest.op_list(op), ""), (op["schedule"], "dim")
        yield from (indented(len(count) + 4, text, shade) for text, shade in details if text)


def _region_lines(regions: Sequence[RegionRow]) -> Iterator[Line]:
    width = max((len(x.format) for x in regions), default=0)
    yield from [[(f"  Error   Time  {'Format':<{width}}  At", "dim")]] * bool(regions)
    for x in regions:
        yield f"  {percent(x.error_share):>5}  {percent(x.time_share):>5}  {x.format:<{width}}  {x.node}"
        yield from [indented(width + 20, x.reason, "dim")] * bool(x.reason)


def miss_lines(misses: Sequence[digest.Miss]) -> Iterator[Line]:
    width = max((len(x.cost) for x in misses), default=0)
    for x in misses:
        others = f" (and {x.repeats - 1:,} more like it)" if x.repeats > 1 else ""
        lead = f"  {x.cost:>{width}}  " if width else "  "
        yield Prose([(lead, "bold")], f"{x.subject} at {x.node}: {x.reason}{others}")
