"""What has got worse since a saved report."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from onnxfuse._report.naming import op_list
from onnxfuse._report.render.lines import Line, Prose, indented
from onnxfuse._report.render.wording import counted
from onnxfuse._report.schema import FusedOp, Report
from onnxfuse._support.kinds import KINDS

_MOST_LOSSES_SHOWN = 8


@dataclass(frozen=True)
class Difference:
    label: str
    before: int
    after: int
    is_worse: bool


@dataclass(frozen=True)
class Loss:
    id: str
    nodes: str
    fate: str


@dataclass(frozen=True)
class Regression:
    baseline: str
    differences: list[Difference]
    losses: list[Loss]

    @property
    def passed(self) -> bool:
        return not self.losses and not any(x.is_worse for x in self.differences)


def compare_reports(report: Report, baseline: Report, name: str) -> Regression:
    from onnxfuse._lowering.cost import REFERENCE  # here, since --help must not load NumPy

    now, then = report["summary"], baseline["summary"]
    # A node that leaves ONNX Runtime brings a launch, and traffic too if none could be counted for it there.
    gained = max(then["fallback_nodes"] - now["fallback_nodes"], 0)
    left = {x["node"] for x in report["fallbacks"]}
    is_uncounted = any(x.get("bytes") == 0 and x["node"] not in left for x in baseline["fallbacks"])
    # A newly folded norm trades its launch for a little traffic.
    folds, earlier_folds = (sum("is_folded" in op for op in x["fused_ops"]) for x in (report, baseline))
    for_folds = max(folds - earlier_folds, 0) * REFERENCE.launch_ns * REFERENCE.memory_bytes_per_ns
    totals = {
        "launches": (then["kernels_after"], now["kernels_after"], gained),
        "bytes moved": (
            then["bytes_after"],
            now["bytes_after"],
            math.inf if gained and is_uncounted else for_folds,
        ),
        "fallback nodes": (then["fallback_nodes"], now["fallback_nodes"], 0),
    }
    differences = [
        Difference(label, old, new, new > old + room) for label, (old, new, room) in totals.items()
    ]
    # Fewer fused ops in fewer launches have been merged, but nothing ever takes in an attention.
    has_merged = now["kernels_after"] < then["kernels_after"] + gained
    for kind in sorted({*then["fusions"], *now["fusions"]}, key=lambda x: (x not in KINDS, x)):
        before, after = then["fusions"].get(kind, 0), now["fusions"].get(kind, 0)
        is_lost = after < before and (kind == "attention" or not has_merged)
        differences.append(Difference(f"{kind} fusions", before, after, is_lost))
    return Regression(name, [x for x in differences if x.before != x.after], list(_losses(report, baseline)))


def _losses(report: Report, baseline: Report) -> Iterator[Loss]:
    """Fused ops whose nodes are still there by name, but no longer together on our kernels."""
    # A node that several fused ops recompute may move among them at no cost.
    copies = Counter(x["name"] for op in baseline["fused_ops"] for x in op["nodes"])
    owners: dict[str, set[str]] = {x["node"]: set() for x in report["fallbacks"]}
    left = set(owners)
    for op in report["fused_ops"]:
        for name in _names(op) - left:
            owners.setdefault(name, set()).add(op["id"])
    reasons = {x["node"]: x["reason"] for x in report["refusals"]} | {
        x["node"]: x["reason"] for x in report["fallbacks"]
    }
    for op in (x for x in baseline["fused_ops"] if x["kernels"]):
        own = [x["name"] for x in op["nodes"] if copies[x["name"]] == 1 and x["name"] in owners]
        if own and not set.intersection(*(owners[x] for x in own)):
            pieces = counted(len(set.union(*(owners[x] for x in own))), "fused op")
            fate = "now run by ONNX Runtime" if left.intersection(own) else f"now in {pieces}"
            reason = next((f": {reasons[x]}" for x in own if x in reasons), "")
            yield Loss(op["id"], op_list(op), fate + reason)


def _names(op: FusedOp) -> set[str]:
    return {x["name"] for x in op["nodes"]}


def regression_lines(regression: Regression) -> Iterator[Line]:
    verdict = ("PASS", "bold green") if regression.passed else ("FAIL", "bold red")
    yield [verdict, (f" against the baseline {regression.baseline}", "")]
    if not regression.differences and not regression.losses:
        yield "  Launches, traffic and fusions are the same."
    width = max((len(x.label) for x in regression.differences), default=0)
    for x in regression.differences:
        text = f"  {x.label:<{width}}  {x.before:,} -> {x.after:,} ({x.after - x.before:+,})"
        yield [(text + "  WORSE" * x.is_worse, "red" * x.is_worse)]
    for loss in regression.losses[:_MOST_LOSSES_SHOWN]:
        yield Prose([("  Lost ", "red")], f"{loss.id} ({loss.nodes}), {loss.fate}")
    if (rest := len(regression.losses) - _MOST_LOSSES_SHOWN) > 0:
        yield indented(2, f"And {rest:,} more.")
