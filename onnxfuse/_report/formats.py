"""What every rendering of a report shows of `--precision auto`."""

from collections import Counter
from typing import NamedTuple

from onnxfuse._report.profile import Profile
from onnxfuse._report.render.wording import counted, tolerance_text
from onnxfuse._report.schema import Report, Tolerance

LEAST_SPEED_UP = 1.05  # that is worth any error


class RegionRow(NamedTuple):
    node: str  # its first product
    format: str
    error_share: float
    time_share: float  # of the fused op that holds it
    reason: str


def calibration_facts(report: Report) -> dict[str, str]:
    if not (calibration := report.get("calibration")):
        return {}
    goal = f"{tolerance_text(calibration['tolerance'])} on {calibration['device']}"
    if "reason" in calibration:
        return {"Precision": f"float32 stays, since {calibration['reason']}", "Tolerance": goal}
    formats = Counter(x["format"] for x in calibration["regions"])
    measured = f"{x:.2f}x measured, " if (x := calibration.get("measured_speed_up")) else ""
    return {
        "Precision": ", ".join(f"{count:,} in {name}" for name, count in formats.most_common()),
        "Over float32": f"{measured}{calibration['speed_up']:.2f}x estimated",
        "Tolerance": f"{goal}, calibrated on {counted(calibration['calibration_sets'], 'data set')}",
        "Proved": f"on {calibration['held_out_sets']:,} others, with {calibration.get('error', 0):.0%} of "
        f"the tolerance used at most and a cosine of at least {calibration.get('cosine', 0):.6f}",
    }


def with_twice_the_error(tolerance: Tolerance) -> Tolerance:
    looser = Tolerance()
    if "min_cosine" in tolerance:  # one less a cosine grows with the error's square
        looser["min_cosine"] = max(
            round(1 - 4 * (1 - tolerance["min_cosine"]), 12), tolerance["min_cosine"] / 2
        )
    if "rtol" in tolerance:
        looser["rtol"] = 2 * tolerance["rtol"]
    if "atol" in tolerance:
        looser["atol"] = 2 * tolerance["atol"]
    return looser


def region_rows(profile: Profile) -> list[RegionRow]:
    """Those that matter most to the error or the time come first."""
    if "calibration" not in (report := profile.report):
        return []
    times = {x["name"]: profile.of(op) for op in report["fused_ops"] for x in op["nodes"]}
    rows = (
        RegionRow(node, x["format"], x["error_share"], profile.share(times.get(node, 0)), x.get("reason", ""))
        for x in report["calibration"]["regions"]
        for node in x["nodes"][:1]
    )
    return sorted(rows, key=lambda x: -max(x.error_share, x.time_share))
