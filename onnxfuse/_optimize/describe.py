"""The report of a fused model. Its figures come from the launch plan that a session would run."""

import itertools
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import onnx_ir as ir

from onnxfuse._codegen.cuda.target import DEFAULT_ARCH, target_for
from onnxfuse._codegen.launch import GpuGenerator, Sizes
from onnxfuse._collector import collector_paused
from onnxfuse._errors import InputError
from onnxfuse._fusion.file_format import (
    FusedOp,
    always_windows,
    default_precision,
    expand_fused_ops,
    is_fused,
    read_record,
)
from onnxfuse._graph.assume import Shapes, assumed_trace, default_context, input_shapes
from onnxfuse._graph.assume_bodies import AssumedTrace
from onnxfuse._graph.load import load_model
from onnxfuse._graph.trace import Trace
from onnxfuse._ops.tensor import Known
from onnxfuse._optimize.outline import other_nodes, vertices
from onnxfuse._optimize.pipeline import fuse
from onnxfuse._optimize.unfused_work import is_free, node_traffic
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import Fact
from onnxfuse._plan.stage import Setting, Stage
from onnxfuse._precision import checked_precision
from onnxfuse._report import schema
from onnxfuse._report.baseline import Regression, compare_reports
from onnxfuse._report.storage import read_report
from onnxfuse._symbolic.expression import evaluate


@dataclass
class Description:
    report: schema.Report
    kernels: dict[str, str]  # CUDA source by kernel name


@collector_paused()
def describe(
    source: Any, arch: str = DEFAULT_ARCH, precision: str | None = None, shapes: Shapes | None = None
) -> Description:
    """For a plain model this is a dry run. A fused one has its own shapes, unless others are given."""
    model = load_model(source)
    if not is_fused(model):
        fuse(model, None, shapes or {})
    return describe_fused(
        model, name_of(source, model), arch, checked_precision(precision or default_precision(model)), shapes
    )


def compare_with_baseline(source: Any, path: Path) -> Regression:
    """On the baseline's own assumptions, but for a precision that the model itself states."""
    baseline, model = read_report(path), load_model(source)
    assumed = baseline["assumptions"]
    try:
        precision = default_precision(model) if is_fused(model) else assumed["precision"]
        report = describe(model, assumed["arch"], precision, assumed["shapes"]).report
    except InputError as error:
        raise InputError(f"the baseline {path} does not fit the model: {error}") from error
    return compare_reports(report, baseline, str(path))


def name_of(source: Any, model: ir.Model) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else model.graph.name or "model"


def describe_fused(
    model: ir.Model, name: str, arch: str, precision: str, shapes: Shapes | None = None
) -> Description:
    """Expands `model`'s fused ops in place."""
    record, fused_ops = read_record(model), expand_fused_ops(model)
    context = default_context(model)
    assumed = assumed_trace(model, context, shapes or record.shapes)
    setting = Setting(target_for(arch), precision, windows="always" if always_windows(model) else "auto")
    tally = _Tally({fused_op: _row(fused_op) for fused_op in fused_ops})
    tally.add_graph(Program(model, fused_ops, context, setting), assumed, runs=1)
    rows, costs = tally.rows, itertools.chain(record.refusal_bytes, itertools.repeat(0))

    report = schema.Report(
        format_version=schema.FORMAT_VERSION,
        model=name,
        assumptions=schema.Assumptions(
            shapes=input_shapes(assumed.trace), arch=arch, precision=precision, exact=assumed.exact
        ),
        summary=schema.Summary(
            kernels_before=record.kernels_before,
            kernels_after=tally.launches,
            fallback_nodes=len(tally.fallbacks),
            bytes_before=record.bytes_before,
            bytes_after=tally.moved,
            peak_bytes_before=record.peak_bytes_before,
            peak_bytes_after=tally.peak,
            flops=tally.flops,
            fusions=dict(sorted(Counter(row["kind"] for row in rows.values()).items())),
        ),
        simplifications=record.simplifications,
        fused_ops=list(rows.values()),
        refusals=[
            schema.Refusal(kind=kind, node=node, reason=reason, bytes=nbytes)
            for (kind, node, reason), nbytes in zip(record.refusals, costs, strict=False)
        ],
        fallbacks=tally.fallbacks,
        other_nodes={
            **{f"Removed before fusion ({step}).": names for step, names in record.removed.items()},
            **other_nodes(assumed, fused_ops, tally.left),
        },
        graph=vertices(assumed, fused_ops, tally.left),
    )
    if not record.peak_bytes_before:
        del report["summary"]["peak_bytes_before"]
    return Description(report, tally.kernels)


def _row(fused_op: FusedOp) -> schema.FusedOp:
    return schema.FusedOp(
        id=fused_op.id,
        kind=fused_op.function.rpartition("_")[0],
        function=fused_op.function,
        nodes=[],
        kernels=[],
        schedule="left to ONNX Runtime" if fused_op.fallback else "",
        bytes=0,
        bytes_before=0,
        flops=0,
    )


def _add_nodes(row: schema.FusedOp, fused_op: FusedOp, trace: Trace) -> None:
    for node in (x for x in fused_op.nodes if x.op_type != "Constant"):
        row["nodes"].append(source := schema.SourceNode(name=node.name or "", op_type=node.op_type))
        if is_free(trace, node):
            source["is_free"] = True
        else:
            row["bytes_before"] += node_traffic(trace, node)


@dataclass
class _Tally:
    """A row has the figures of one run of its fused op; the totals count each as often as it runs."""

    rows: dict[FusedOp, schema.FusedOp]
    kernels: dict[str, str] = field(default_factory=dict)
    fallbacks: list[schema.Fallback] = field(default_factory=list)
    launches: int = 0
    moved: int = 0
    flops: int = 0
    peak: int = 0
    left: set[ir.Node] = field(default_factory=set)  # to ONNX Runtime

    def add_graph(self, program: Program, assumed: AssumedTrace, runs: int) -> None:
        position, facts = 0, partial(_fact, assumed.trace)
        for fused_op, row in self.rows.items():
            if fused_op.nodes and fused_op.nodes[0].graph is program.context.graph:
                _add_nodes(row, fused_op, assumed.trace)
        while position < len(program.context.nodes):
            if flow := program.control_flow_at(position):
                path = assumed.paths[flow.node]
                for body in flow.bodies:
                    inner_runs = runs * path.runs if body is path.body else 0
                    self.add_graph(program.inside(body), assumed.bodies[body], inner_runs)
                position += 1
                continue
            stage = program.stage(position, facts)
            sizes = stage.signature.bind(facts)
            assert sizes is not None
            self._add_stage(stage, sizes, runs)
            for node, reason in stage.island.reasons.items() if stage.island else ():
                moved = node_traffic(assumed.trace, node)
                self.fallbacks.append(
                    schema.Fallback(node=node.name or "", op_type=node.op_type, reason=reason, bytes=moved)
                )
                self.moved += runs * moved
                self.left.add(node)
            position = stage.end

    def _add_stage(self, stage: Stage, sizes: Sizes, runs: int) -> None:
        self.peak = max(self.peak, stage.plan(sizes).arrangement.arena_bytes)
        for fused_op in stage.stored_in_place:
            self.rows[fused_op]["schedule"] = "no launch: its producers store in place"
        for fused_op, words in stage.rings.items():
            self.rows[fused_op]["schedule"] = words
        for step in stage.steps:
            calls = step.twins.calls(sizes)
            moved, flops = stage.traffic(step, sizes), evaluate(step.kernel.product_flops, sizes)
            self.launches += runs * len(calls)
            self.moved += runs * moved
            self.flops += runs * flops
            self.kernels.update((call.code.name, call.code.source) for call in calls if not call.transfer)
            if step.fused_op:
                row = self.rows[step.fused_op]
                row["kernels"] += [call.code.name for call in calls]
                if step.fused_op not in stage.rings:
                    row["schedule"] = "; ".join(filter(None, [row["schedule"], calls[0].schedule]))
                row["bytes"] += moved
                row["flops"] += flops
                if flops:
                    row["arithmetic"] = schema.ARITHMETIC[cast(GpuGenerator, step.twins.generator).math]


def _fact(trace: Trace, value: ir.Value) -> Fact | None:
    tensor, sample = trace.find(value), trace.assume.sample
    if tensor is None:
        return None
    shape = tuple(map(sample, tensor.shape))
    if isinstance(tensor, Known) and tensor.dtype.is_integer():
        return Fact(tensor.dtype, shape, lambda: list(map(sample, tensor.values)))
    return Fact(tensor.dtype, shape)
