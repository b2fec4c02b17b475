"""Check that a report has the fusions that a user requires."""

from collections.abc import Mapping

from onnxfuse._report.commands import Commands
from onnxfuse._report.misses import refused
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import Line
from onnxfuse._report.render.text import miss_lines
from onnxfuse._report.schema import FusedOp, Report
from onnxfuse._support.kinds import is_of_kind


def unmet_requirements(report: Report, requirements: Mapping[str, int], commands: Commands) -> list[Line]:
    """Lines that say what is lacking, and why. A fused op that ONNX Runtime runs does not count."""
    lines: list[Line] = []
    for kind, count in requirements.items():
        found = sum(is_of_kind(op["kind"], kind) and _has_kernels(op) for op in report["fused_ops"])
        if found < count:
            lines.append(f"Required {count:,} {kind}, but {found:,} fused.")
            refusals = (x for x in report["refusals"] if is_of_kind(x["kind"], kind))
            lines += miss_lines(refused(Profile(report), commands, refusals))
    return lines


def _has_kernels(op: FusedOp) -> bool:
    return bool(op["kernels"]) or op.get("is_folded", False)
