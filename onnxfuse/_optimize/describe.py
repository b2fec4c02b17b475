"""The report of a fused model. Its figures come from the execution plans that a session would run."""

import itertools
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import (
    Record,
    always_windows,
    default_precision,
    expand_fused_ops,
    is_fused,
    read_record,
)
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.example_shapes import Shapes, default_context, example_trace, input_shapes
from onnxfuse._graph.tracing.probe import Prober
from onnxfuse._optimize.calibration_record import read_calibration
from onnxfuse._optimize.pipeline import Fusion, Options, fuse, plan_fusion
from onnxfuse._optimize.plan_listing import plan_lines
from onnxfuse._optimize.platform import Platform, gpu_platform, platform_of
from onnxfuse._optimize.report_graph import other_nodes, vertices
from onnxfuse._optimize.tally import Tally, empty_row
from onnxfuse._optimize.unfused_work import UnfusedWork, unfused_work
from onnxfuse._plan.options import CompileOptions
from onnxfuse._plan.program import Program
from onnxfuse._report import schema
from onnxfuse._report.baseline import Regression, compare_reports
from onnxfuse._report.estimate import estimated_nanoseconds
from onnxfuse._report.storage import read_report
from onnxfuse._support.errors import InputError
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.precision import checked_precision
from onnxfuse._target_api.target import precision_on
from onnxfuse._targets.registry import DEFAULT_ARCH, target_roofline


@dataclass
class Description:
    report: schema.Report
    kernels: dict[str, str]  # source by kernel name
    plan_lines: Callable[[], list[str]]
    is_of_a_plain_model: bool = False


@collector_paused()
def describe(
    source: Any,
    platform: Platform | str = DEFAULT_ARCH,
    precision: str | None = None,
    shapes: Shapes | None = None,
) -> Description:
    """Count a model's report. For a plain model, this is a dry run of `optimize`.

    A fused model is counted at its own shapes, unless others are given.
    `platform` may be just the name of a GPU architecture.
    """
    model = load_model(source)
    fusion = None if is_fused(model) else plan_fusion(model, None, shapes or {})
    return describe_fused(
        model,
        name_of(source, model),
        gpu_platform(platform) if isinstance(platform, str) else platform,
        checked_precision(precision or default_precision(model)),
        shapes,
        fusion,
    )


@collector_paused()
def describe_as_run(source: Path, platform: Platform, precision: str | None, shapes: Shapes) -> Description:
    """As a session would run it at `shapes`. A session fuses a plain model without knowing those."""
    if is_plain := not is_fused(model := load_model(source)):
        fuse(model, None, {}, Options())
    described = describe_fused(model, source.name, platform, precision or default_precision(model), shapes)
    return replace(described, is_of_a_plain_model=is_plain)


def compare_with_baseline(source: Any, path: Path) -> Regression:
    """Count on the baseline's assumptions, except for a precision that the model itself states."""
    baseline, model = read_report(path), load_model(source)
    assumed = baseline["assumptions"]
    try:
        precision = default_precision(model) if is_fused(model) else assumed["precision"]
        report = describe(model, platform_of(assumed), precision, assumed["shapes"]).report
    except InputError as error:
        raise InputError(f"the baseline {path} does not fit the model: {error}") from error
    return compare_reports(report, baseline, str(path))


def name_of(source: Any, model: ir.Model) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else model.graph.name or "model"


def describe_fused(
    model: ir.Model,
    name: str,
    platform: Platform,
    precision: str,
    shapes: Shapes | None = None,
    fusion: Fusion | None = None,
) -> Description:
    """Count the report on `fusion` if there is one. Otherwise `model`'s fused ops are expanded in place."""
    record, fused_ops = read_record(model), fusion.fused_ops if fusion else expand_fused_ops(model)
    shapes = shapes or record.shapes
    example, before = _example(model, record, shapes, fusion.example if fusion else None)
    growth = 1.0
    if not fusion and shapes != record.shapes:
        # The record is of the shapes that it was fused for, and the original is not here to count again.
        then, now = unfused_work(_example(model, record, record.shapes, None)[0]), unfused_work(example)
        growth, peak = now.moved / max(then.moved, 1), before.peak * now.peak // max(then.peak, 1)
        before = before._replace(moved=round(before.moved * growth), peak=peak)
    context = example.trace.context
    options = CompileOptions(
        platform.target, precision_on(platform.target, precision), always_overlaps=always_windows(model)
    )
    tally = Tally({fused_op: empty_row(fused_op) for fused_op in fused_ops})
    # A session's own example trace has neither stated shapes nor probed ones.
    is_as_in_a_session = not shapes and not any(x.needs_probe for x in example.nested())
    program = Program(model, fused_ops, context, options, (lambda: example) if is_as_in_a_session else None)
    tally.add_graph(program, example, runs=1)
    roofline = target_roofline(platform.target)
    for fused_op, row in tally.rows.items():
        row["nanoseconds"] = round(estimated_nanoseconds(row, roofline))
        if not row["kernels"] and not row["schedule"]:
            is_left = not tally.fallbacks.keys().isdisjoint(fused_op.nodes)
            row["schedule"] = "left to ONNX Runtime" if is_left else "no launch: no kernel reads its elements"
    rows, costs = tally.rows, itertools.chain(record.refusal_bytes, itertools.repeat(0))

    report = schema.Report(
        format_version=schema.FORMAT_VERSION,
        model=name,
        assumptions=platform.assumptions(input_shapes(example.trace), options.precision, example.exact),
        summary=schema.Summary(
            kernels_before=max(before.kernels - tally.launches_left, 0),
            kernels_after=tally.launches,
            fallback_nodes=sum("is_untaken" not in x for x in tally.fallbacks.values()),
            bytes_before=before.moved,
            bytes_after=tally.moved,
            peak_bytes_before=before.peak,
            peak_bytes_after=tally.peak,
            flops=tally.flops,
            fusions=dict(sorted(Counter(row["kind"] for row in rows.values()).items())),
        ),
        simplifications=record.simplifications,
        fused_ops=list(rows.values()),
        refusals=[
            schema.Refusal(kind=kind, node=node, reason=reason, bytes=round(nbytes * growth))
            for (kind, node, reason), nbytes in zip(record.refusals, costs, strict=False)
            if (kind, node) not in tally.overcome
        ],
        fallbacks=list(tally.fallbacks.values()),
        other_nodes={
            **{f"Removed before fusion ({step}).": names for step, names in record.removed.items()},
            **other_nodes(example, tally),
        },
        graph=vertices(example, tally),
    )
    if calibration := read_calibration(model):
        report["calibration"] = calibration
    if not record.peak_bytes_before:
        del report["summary"]["peak_bytes_before"]
    lines = partial(plan_lines, model.graph, tally.partitions, tally.fallbacks)
    return Description(report, tally.kernels, lines, is_of_a_plain_model=fusion is not None)


def _example(
    model: ir.Model, record: Record, shapes: Shapes, planned: ExampleTrace | None
) -> tuple[ExampleTrace, UnfusedWork]:
    """The trace to count on, and the original model's work. The planner's trace serves if it is complete."""
    before = UnfusedWork(record.kernels_before, record.bytes_before, record.peak_bytes_before)
    if planned and not any(x.needs_probe or x.trace.is_stale() for x in planned.nested()):
        return planned, before
    context, prober = planned.trace.context if planned else default_context(model), Prober(model)
    example = example_trace(model, context, shapes, prober.outputs)
    if prober.has_answered:
        # The record was made without the prober's answers.
        known, blind = unfused_work(example), unfused_work(planned or example_trace(model, context, shapes))
        before = UnfusedWork(*(max(x + y - z, 0) for x, y, z in zip(before, known, blind, strict=True)))
    return example, before
