"""What every rendering of a report shows first: its figures before and after."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from onnxfuse._report.formats import calibration_facts
from onnxfuse._report.render.wording import counted, quantity, shapes_text
from onnxfuse._report.schema import Report

_MOST_OPS_LISTED = 12


class Change(NamedTuple):
    label: str
    before: str
    after: str
    gain: str


def changes(report: Report) -> list[Change]:
    summary = report["summary"]
    launches, traffic = (
        (summary["kernels_before"], summary["kernels_after"]),
        (summary["bytes_before"], summary["bytes_after"]),
    )
    rows = [
        Change("Launches", f"{launches[0]:,}", f"{launches[1]:,}", _gain(*launches, "fewer")),
        Change(
            "Memory traffic", quantity(traffic[0], "B"), quantity(traffic[1], "B"), _gain(*traffic, "less")
        ),
    ]
    if "peak_bytes_before" in summary and "peak_bytes_after" in summary:
        peak = summary["peak_bytes_before"], summary["peak_bytes_after"]
        rows.append(
            Change("Peak activations", quantity(peak[0], "B"), quantity(peak[1], "B"), _gain(*peak, "less"))
        )
    return rows


def _gain(before: int, after: int, word: str) -> str:
    low, high = sorted([before, after])
    return f"{high / low:,.1f}x {word if after < before else 'more'}" if low and high / low >= 1.05 else ""


def facts(report: Report) -> dict[str, str]:
    summary, assumed = report["summary"], report["assumptions"]
    threads = (
        counted(assumed["hardware"]["cores"], "thread")
        if "hardware" in assumed and is_for_cpu(report)
        else ""
    )
    return {
        "Fallbacks": _fallbacks(report),
        "Fusions": _tally(summary["fusions"]),
        "Refused": _tally(Counter(refusal["kind"] for refusal in report["refusals"])),
        "Simplified": _tally(report["simplifications"]),
        "Arithmetic": quantity(summary["flops"], "FLOP"),
        "Shapes assumed": shapes_text(assumed["shapes"]),
        "Target": ", ".join(
            filter(None, [assumed.get("device"), assumed["arch"], threads, assumed["precision"]])
        ),
        **calibration_facts(report),
    }


def is_for_cpu(report: Report) -> bool:
    return report["assumptions"].get("device") == "cpu"


def left_ops(report: Report, untaken: bool = False) -> str:
    fallbacks = (x for x in report["fallbacks"] if x.get("is_untaken", False) == untaken)
    return _tally(Counter(x["op_type"] for x in fallbacks), _MOST_OPS_LISTED)


def _fallbacks(report: Report) -> str:
    count = report["summary"]["fallback_nodes"]
    text = f"{counted(count, 'node')} left to ONNX Runtime: {left_ops(report)}" if count else "none"
    has_others = any(x.get("is_untaken") for x in report["fallbacks"])
    return f"{text}; in other branches {left_ops(report, untaken=True)}" if has_others else text


def caveats(report: Report) -> list[str]:
    lines = []
    if not report["fused_ops"]:
        rest = (
            "each node has a kernel of its own"
            if report["summary"]["kernels_after"]
            else "this model has no generated kernel"
        )
        lines.append(f"Nothing was fused: {rest}.")
    elif all(len(op["nodes"]) <= 1 for op in report["fused_ops"]):
        lines.append("No two nodes were fused: each generated kernel does the work of one.")
    if not report["assumptions"]["exact"]:
        lines.append("Some shapes or branches depend on the data or do not fit, so the counts are estimates.")
    return lines


def _tally(counts: Mapping[str, int], at_most: int | None = None) -> str:
    ranked = sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))
    listed = [f"{count:,} {name}" for name, count in ranked[:at_most] if count]
    rest = sum(counts.values()) - sum(count for _, count in ranked[:at_most])
    return ", ".join(listed + [f"and {rest:,} more"] * (rest > 0)) or "none"
