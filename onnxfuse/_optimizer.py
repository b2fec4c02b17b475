"""`onnxfuse.optimize`."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxfuse._fusion.format.file_format import default_precision
from onnxfuse._fusion.selection import Selection
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.ranks import state_count
from onnxfuse._optimize.calibration_record import calibrated_tolerance, forget_calibration
from onnxfuse._optimize.describe import describe_fused, name_of
from onnxfuse._optimize.pipeline import Options, plan_fusion
from onnxfuse._optimize.platform import platform_for
from onnxfuse._optimize.result import OptimizeResult
from onnxfuse._support.errors import InputError
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.kinds import WINDOWS
from onnxfuse._support.precision import AUTO, checked_precision


def optimize(
    model: Any,
    precision: str | None = None,
    *,
    device: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    fallback: str | Iterable[str] = (),
    patterns: Mapping[str, Any] | Iterable[Any] = (),
    inline: bool = False,
    windows: str | None = None,
    ranks: int | None = None,
    data: str | os.PathLike[str] | None = None,
    min_cosine: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> OptimizeResult:
    """Fuse `model`: a path, a ModelProto, an `ir.Model` or a graphsurgeon Graph. It is left unchanged.

    `precision` is the default that sessions will use: "fp32", unless this or a fused `model` says otherwise.
    `device` is the one that the report counts for, and does not change the model. It is as for a session, but
    need not be present. The default is an sm_80 GPU if the CUDA extra is installed, and else "cpu".
    `shapes` gives input shapes to plan and count for; symbolic dimensions stay symbolic either way.
    Fusions whose kind is not in `only`, or whose kind or id is in `skip`, stay single-op kernels. Those in
    `fallback` go to ONNX Runtime, as do those that a fused `model` left to it, unless `fallback` has "none".
    What the graphsurgeon `patterns` match is fused even if that does not pay.
    `inline` writes a file without local functions.

    The precision "auto" gives each region the fastest format that keeps the outputs within `min_cosine`, or
    `rtol` and `atol`, on the real inputs in the folder `data`. It runs the model on `device`, which is then a
    GPU if there is one and else "cpu", and the result is for that device. `progress` is told of each step.

    In one rank's file of a tensor-parallel model, `windows` says when a collective overlaps its GEMMs:
    "auto" where that pays, "always" or "never". `ranks` is their count, if the file does not state it.
    """
    if windows not in (None, *WINDOWS):
        raise InputError(f"unknown windows {windows!r}: choose one of {', '.join(WINDOWS)}")
    if precision != AUTO and any(x is not None for x in (data, min_cosine, rtol, atol)):
        raise InputError("data and a tolerance are for the precision auto")
    if precision not in (None, AUTO):
        checked_precision(precision)
    only, skip, fallback = ((x,) if isinstance(x, str) else tuple(x) for x in (only, skip, fallback))
    options = Options(Selection(only, skip, fallback), _named(patterns), inline, windows)
    stated = {name: [operator.index(size) for size in shape] for name, shape in (shapes or {}).items()}
    platform = platform_for(device or (AUTO if precision == AUTO else None))
    source_file = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
    with collector_paused():
        loaded = load_model(model)
    name, measured = name_of(model, loaded), None
    if ranks is not None:
        state_count(loaded, ranks)
    if precision == AUTO:
        # Only now, since it brings in the runtime.
        from onnxfuse._calibration.calibrate import calibrate
        from onnxfuse._calibration.goal import Goal

        goal = Goal(min_cosine, rtol, atol)
        fusion, measured = calibrate(loaded, name, data, goal, platform, stated, options, progress)
    else:
        if precision is not None:
            if calibrated_tolerance(loaded):
                raise InputError(f"{name} has been calibrated: give its original another precision")
            forget_calibration(loaded)
        with collector_paused():
            fusion = plan_fusion(loaded, precision, stated, options)
    with collector_paused():
        fused = fusion.model
        report = describe_fused(fused, name, platform, default_precision(fused), fusion=fusion).report
        fusion.write()
    if measured:
        report["calibration"]["measured_speed_up"] = measured
    return OptimizeResult(fused, report, source_file)


def _named(patterns: Any) -> dict[str, Any]:
    if isinstance(patterns, Mapping):
        return {str(name): pattern for name, pattern in patterns.items()}
    listed = patterns if isinstance(patterns, Iterable) else [patterns]
    return {f"pattern {number}": pattern for number, pattern in enumerate(listed, 1)}
