"""Where a run's time goes: measured if the report has measurements, and else estimated."""

from collections.abc import Hashable
from typing import NamedTuple

from onnxfuse._report import estimate
from onnxfuse._report.naming import folded, op_list, title
from onnxfuse._report.render.wording import counted, duration, percent
from onnxfuse._report.schema import Fallback, FusedOp, Report
from onnxfuse._target_api.roofline import Roofline


class Layers(NamedTuple):
    """Fused ops that differ only in their layer."""

    ops: list[FusedOp]
    nanoseconds: float  # of them all
    share: float
    limit: str  # what the roofline allows least of: memory, or a kind of arithmetic
    efficiency: float  # the roofline's time over theirs

    @property
    def title(self) -> str:
        return title(self.ops[0])

    @property
    def roofline_text(self) -> str:
        return f"{percent(self.efficiency)} of the {self.limit} peak" if self.nanoseconds else ""


class Profile:
    """Its times are for a whole run of the model, so a Loop's body counts once for each trip."""

    def __init__(self, report: Report, roofline: Roofline | None = None) -> None:
        """With a `roofline` it estimates, even if there are measurements."""
        self.report, self._measurement = report, None if roofline else report.get("measurement")
        self.roofline = roofline or estimate.roofline_for(report["assumptions"])
        self.is_measured = self._measurement is not None
        self.left_nanoseconds = sum(map(self.of_fallback, report["fallbacks"]))
        self.other_nanoseconds = self._other_nanoseconds()
        self.nanoseconds = (
            sum(map(self.of, report["fused_ops"])) + self.left_nanoseconds + self.other_nanoseconds
        )
        self.layers = sorted(
            map(self._layers, folded(report["fused_ops"], likeness)), key=lambda x: -x.nanoseconds
        )

    def of(self, op: FusedOp) -> float:
        once = (
            op.get("measured_nanoseconds", 0)
            if self.is_measured
            else estimate.estimated_nanoseconds(op, self.roofline)
        )
        return once * op.get("runs", 1)

    def of_fallback(self, node: Fallback) -> float:
        if self.is_measured:
            return node.get("measured_nanoseconds", 0)
        return 0 if node.get("is_untaken") else estimate.fallback_nanoseconds(node, self.roofline)

    def share(self, nanoseconds: float) -> float:
        return min(nanoseconds / max(self.call_nanoseconds, 1), 1)

    def other_costs(self) -> dict[str, float]:
        """The time that is neither a fused op's nor a fallback's, by its description."""
        alone = next((x["name"] for x in self.report.get("graph", ()) if x["kind"] == "kernel"), None)
        costs = {
            "Kernels outside fused ops" + (f", such as {alone}" if alone else ""): self.other_nanoseconds,
            "The host, between kernels": self.call_nanoseconds - self.nanoseconds,
        }
        return {name: x for name, x in costs.items() if x > 0}

    @property
    def call_nanoseconds(self) -> float:
        """With the host's work too, where that was measured."""
        return max(self._measurement["nanoseconds"] if self._measurement else 0, self.nanoseconds)

    @property
    def basis(self) -> str:
        assumed, verb = self.report["assumptions"], "measured on" if self.is_measured else "estimated for"
        if assumed.get("device") == "cpu" and "hardware" in assumed:
            return f"{verb} {counted(assumed['hardware']['cores'], 'thread')} with {assumed['arch']}"
        return f"{verb} the {self.roofline.name}"

    @property
    def text(self) -> str:
        return f"{duration(self.call_nanoseconds)}, {self.basis}"

    def _other_nanoseconds(self) -> float:
        if self._measurement:
            return self._measurement["other_nanoseconds"]
        report, summary = self.report, self.report["summary"]
        launches = summary["kernels_after"] - sum(
            len(x["kernels"]) * x.get("runs", 1) for x in report["fused_ops"]
        )
        moved = sum(x["bytes"] * x.get("runs", 1) for x in report["fused_ops"])
        moved += sum(x.get("bytes", 0) for x in report["fallbacks"] if not x.get("is_untaken"))
        rest = max(summary["bytes_after"] - moved, 0)
        return estimate.round_trip_nanoseconds(launches, rest, self.roofline) if launches > 0 else 0

    def _layers(self, ops: list[FusedOp]) -> Layers:
        roofline, op, nanoseconds = self.roofline, ops[0], sum(map(self.of, ops))
        arithmetic = roofline.own(op.get("arithmetic", "float"))
        least, limit = max(
            (roofline.multiplying(op["flops"], arithmetic), arithmetic),
            (op["bytes"] / roofline.bytes, "memory"),
        )
        # A cache can beat the memory's peak.
        efficiency = min(least * sum(x.get("runs", 1) for x in ops) / nanoseconds, 1) if nanoseconds else 0
        return Layers(ops, nanoseconds, self.share(nanoseconds), limit, efficiency)


def likeness(op: FusedOp) -> Hashable:
    return op["kind"], op_list(op), op["schedule"], op["bytes"], op["flops"], op.get("runs", 1)
