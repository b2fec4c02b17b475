"""What the page shows, worked out here so that its script only lays it out."""

from typing import Any

from onnxfuse._report import digest, misses
from onnxfuse._report.advice import NO_ADVICE, advice
from onnxfuse._report.commands import Commands
from onnxfuse._report.comparison import Comparison
from onnxfuse._report.formats import calibration_facts, region_rows
from onnxfuse._report.naming import op_list, title
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.wording import duration, percent
from onnxfuse._report.repeats import repeated_layers
from onnxfuse._targets.registry import gpu_rooflines


def page_data(profile: Profile, commands: Commands, comparison: Comparison | None) -> dict[str, Any]:
    """The first of its `views` is `profile`'s. The others are estimates for other GPUs."""
    report, is_for_cpu = profile.report, digest.is_for_cpu(profile.report)
    gpus = [] if is_for_cpu else gpu_rooflines()
    others = (Profile(report, x) for x in gpus if profile.is_measured or x.name != profile.roofline.name)
    return {
        "report": report,
        "names": [[title(x), op_list(x)] for x in report["fused_ops"]],
        "changes": [x._asdict() for x in digest.changes(report)],
        "facts": list(digest.facts(report).items()),
        "calibrationFacts": list(calibration_facts(report).items()),
        "caveats": digest.caveats(report),
        "leftOps": digest.left_ops(report),
        "language": "C" if is_for_cpu else "CUDA",
        "repeats": repeated_layers(report),
        "views": [_view(x, commands) for x in (profile, *others)],
        "bench": commands.bench(),
        "noAdvice": NO_ADVICE,
        "comparison": comparison
        and comparison._asdict() | {"rows": [x._asdict() | {"cells": x.cells} for x in comparison.rows]},
    }


def _view(profile: Profile, commands: Commands) -> dict[str, Any]:
    report = profile.report
    places = {id(op): place for place, op in enumerate(report["fused_ops"])}

    def cost(nanoseconds: float) -> dict[str, Any]:
        share = profile.share(nanoseconds)
        return {"time": duration(nanoseconds), "share": share, "percent": percent(share)}

    def miss(x: misses.Miss) -> dict[str, Any]:
        return x._asdict() | {"cure": x.cure._asdict()} | cost(x.nanoseconds)

    return {
        "name": "Measured" if profile.is_measured else profile.roofline.name,
        "isMeasured": profile.is_measured,
        "time": duration(profile.call_nanoseconds),
        "basis": profile.basis,
        "ops": [
            [duration(x), float(f"{profile.share(x):.3g}")] for x in map(profile.of, report["fused_ops"])
        ],
        "layers": [
            {"ops": [places[id(op)] for op in x.ops], "efficiency": x.efficiency, "roofline": x.roofline_text}
            | cost(x.nanoseconds)
            for x in profile.layers
        ],
        "others": [{"name": name} | cost(x) for name, x in profile.other_costs().items()],
        "leftCost": cost(profile.left_nanoseconds),
        "advice": [x._asdict() | {"gain": x.gain} for x in advice(profile, commands)],
        "left": list(map(miss, misses.left(profile, commands))),
        "refused": list(map(miss, misses.refused(profile, commands))),
        "regions": [
            [x.node, x.format, percent(x.error_share), percent(x.time_share), x.reason]
            for x in region_rows(profile)
        ],
    }
