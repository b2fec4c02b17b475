"""The steps of `--precision auto`, in order, and the record of what they found."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._calibration.analysis import Analysis, OnStep
from onnxfuse._calibration.formats import Format
from onnxfuse._calibration.frontier import Choice, Option, frontier
from onnxfuse._calibration.goal import Goal
from onnxfuse._calibration.regions import Region
from onnxfuse._calibration.samples import Samples
from onnxfuse._calibration.search import Search
from onnxfuse._fusion.format.file_format import is_fused, mark, read_record
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.opsets import with_opset
from onnxfuse._graph.passes.simplify import normalize, simplify
from onnxfuse._graph.ranks import collectives_in
from onnxfuse._graph.tracing.example_shapes import Shapes
from onnxfuse._optimize.calibration_record import write_calibration
from onnxfuse._optimize.pipeline import Fusion, Options, fuse, plan_fusion
from onnxfuse._optimize.platform import Platform
from onnxfuse._report import schema
from onnxfuse._report.formats import LEAST_SPEED_UP
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.background import BACKGROUND
from onnxfuse._support.errors import InputError
from onnxfuse._support.kinds import KINDS
from onnxfuse._targets.registry import require_device

_MOST_POINTS = 40


class Calibrated(NamedTuple):
    fusion: Fusion
    measured_speed_up: float | None


def calibrate(
    original: ir.Model,
    name: str,
    data: str | os.PathLike[str] | None,
    goal: Goal,
    platform: Platform,
    shapes: Shapes,
    options: Options,
    on_step: OnStep,
) -> Calibrated:
    """Without `shapes`, the time is estimated for those of a typical data set."""
    if data is None:
        raise InputError("the precision auto needs data: generated inputs say nothing of real ones' ranges")
    if is_fused(original) or collectives_in(original):
        raise InputError(f"the precision auto takes the original model, and {name} is fused or one rank's")
    if options.patterns or not {*options.selection.skip, *options.selection.fallback} <= set(KINDS):
        raise InputError(
            "quantizing changes what is fused, so the precision auto takes no patterns and no ids"
        )
    for device in dict.fromkeys([platform.device, "cpu"]):
        require_device(device)
    on_step("running the original")
    samples = Samples(copy_model(original), name, Path(data))
    shapes = shapes or samples.typical_shapes()
    record = schema.Calibration(
        tolerance=goal.stated,
        device=platform.device,
        calibration_sets=len(samples.calibration),
        held_out_sets=samples.held_out_count,
        speed_up=1,
        regions=[],
        frontier=[],
        trials=[],
    )
    on_step("finding its regions")
    fusion, unreported = (
        plan_fusion(copy_model(original), "fp32", shapes, options),
        replace(options, is_reported=False),
    )
    with BACKGROUND.declining():
        narrowed, measured = _narrow(original, samples, goal, platform, shapes, unreported, record, on_step)
    if narrowed:
        on_step("fusing the result")
        before, fusion = read_record(fusion.model), plan_fusion(narrowed, "fp32", shapes, unreported)
        own = read_record(narrowed)
        mark(narrowed, "fp32", replace(before, refusals=own.refusals, refusal_bytes=own.refusal_bytes))
    write_calibration(fusion.model, record)
    return Calibrated(fusion, measured)


def _narrow(
    original: ir.Model,
    samples: Samples,
    goal: Goal,
    platform: Platform,
    shapes: Shapes,
    options: Options,
    record: schema.Calibration,
    on_step: OnStep,
) -> tuple[ir.Model | None, float | None]:
    """The narrowed model, if there is to be one, and its measured speed-up. Findings go into `record`."""

    def open_session(model: ir.Model) -> InferenceSession:
        fuse(model := copy_model(model), "fp32", shapes, options)
        return InferenceSession(model, platform.device)

    def unchanged(reason: str) -> tuple[None, None]:
        record["reason"] = reason
        return None, None

    normalize(original)
    simplify(original)
    if (model := with_opset(original, Format.INT8.opset)) is None:
        return unchanged(f"its opset is under {Format.INT8.opset}, and ONNX's converter cannot raise it")
    analysis = Analysis(model, platform, shapes, options)
    search = Search(analysis, samples, goal, open_session, on_step)
    record["regions"] = _regions(analysis.regions, {}, Choice({}))
    if not analysis.regions:
        return unchanged("no GEMM, convolution or attention of it has work for our kernels at these shapes")
    if all(x.reason for x in analysis.regions):
        return unchanged(_why_no_region(analysis))
    if (error := search.float32_error()) > 1:
        return unchanged(
            f"even in float32 {_missing(error)}: the tolerance is too tight, or outputs are random"
        )
    by_region = analysis.options(samples, goal, on_step)
    choices = [x for x in frontier(by_region) if analysis.speed_up(x) >= LEAST_SPEED_UP]
    proof = search.fastest(choices)
    record["regions"] = _regions(analysis.regions, by_region, Choice({}))
    shown = [*choices[: -1 : len(choices) // _MOST_POINTS + 1], *choices[-1:]]
    record["frontier"] = [_point(analysis.speed_up(x), math.sqrt(x.squared_error)) for x in shown]
    record["trials"] = [_point(analysis.speed_up(x), error) for x, error in search.trials]
    if proof is None:
        return unchanged(_why_none(search, analysis))
    measured = None if platform.device == "emulator" else search.measured_speed_up(proof.choice)
    if measured and measured.high < 1:
        return unchanged(f"the narrow formats that meet the tolerance were timed slower on {platform.device}")
    record["regions"] = _regions(analysis.regions, by_region, proof.choice)
    record["speed_up"] = _figure(analysis.speed_up(proof.choice))
    record["error"], record["cosine"] = _figure(proof.error), math.floor(proof.cosine * 1e6) / 1e6
    return analysis.narrowed(proof.choice), _figure(measured.median) if measured else None


def _why_no_region(analysis: Analysis) -> str:
    costliest = max(analysis.regions, key=lambda x: x.row["nanoseconds"])
    return f"no region can be narrowed. At the costliest, {costliest.nodes[0]}, {costliest.reason}"


def _why_none(search: Search, analysis: Analysis) -> str:
    if all(x.reason for x in analysis.regions):
        return _why_no_region(analysis)
    if search.failed_proofs:
        missing = _missing(search.failed_proofs[-1].error)
        return f"what passed on the calibration sets failed on the held-out ones, where {missing}"
    if not search.trials:
        return f"no narrow format would make it {LEAST_SPEED_UP} times as fast"
    choice, error = min(search.trials, key=lambda x: x.choice.saving)
    return (
        "no narrow format meets the tolerance with room for new inputs. With the gentlest choice that was "
        f"run, estimated {analysis.speed_up(choice):.2f} times as fast, {_missing(error)}"
    )


def _missing(error: float) -> str:
    if math.isinf(error):
        return "an output's shape, an integer or a NaN differs"
    return f"the error is {error:.3g} times the tolerance"


def _regions(
    regions: Sequence[Region], options: Mapping[Region, Sequence[Option]], choice: Choice
) -> list[schema.Region]:
    rows, total = [], choice.squared_error or 1
    for region in regions:
        own = choice.options.get(region, Option(Format.FLOAT32, 0, 0))
        rows.append(
            row := schema.Region(
                nodes=region.nodes, format=own.format, error_share=_figure(own.squared_error / total)
            )
        )
        faster = [x for x in options.get(region, ()) if x.saving > own.saving]
        if region.reason:
            row["reason"] = region.reason
        elif faster:
            nearest = min(faster, key=lambda x: x.squared_error)
            error = math.sqrt(nearest.squared_error)
            used = f"use {error:.0%} of" if error < 10 else "err by over ten times"
            row["reason"] = f"{nearest.format} here alone would {used} the tolerance"
    return rows


def _point(speed_up: float, error: float) -> schema.Point:
    return schema.Point(speed_up=_figure(speed_up), error=_figure(min(error, 1e6)))


def _figure(x: float) -> float:
    return float(f"{x:.4g}")
