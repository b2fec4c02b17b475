"""Count a model's work by going through its stages as a session does, with shapes in place of tensors."""

from dataclasses import dataclass, field
from functools import partial
from typing import cast

import onnx_ir as ir

from onnxfuse._codegen.launch import GpuGenerator, Sizes
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.tracing.example_bodies import AssumedTrace
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import ShapeTensor
from onnxfuse._optimize.unfused_work import is_free, node_traffic
from onnxfuse._optimize.unplanned import unplanned_nodes
from onnxfuse._plan.partition import CompileOptions, Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import TensorSpec
from onnxfuse._report import schema
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.cuda.arch import GpuArch


@dataclass
class Tally:
    """A row has the figures of one run of its fused op; the totals count each as often as it runs."""

    setting: CompileOptions
    rows: dict[FusedOp, schema.FusedOp]
    kernels: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[ir.Node, schema.Fallback] = field(default_factory=dict)
    launched: dict[ir.Node, int] = field(default_factory=dict)  # outside fused ops, with how often each runs
    launches: int = 0
    launches_left: int = 0  # that the fallbacks would be, at one for each node
    moved: int = 0
    flops: int = 0
    peak: int = 0

    def add_graph(self, program: Program, assumed: AssumedTrace, runs: int) -> None:
        position, facts = 0, partial(_fact, assumed.trace)
        unplanned = unplanned_nodes(assumed.trace)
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
                if node not in unplanned:
                    self._add_fallback(assumed.trace, node, reason, runs)
                elif unplanned[node]:
                    self.launched[node] = runs
                    self.launches += runs
                    self.moved += runs * node_traffic(assumed.trace, node)
            position = stage.end

    def _add_fallback(self, trace: Trace, node: ir.Node, reason: str, runs: int) -> None:
        moved = node_traffic(trace, node)
        self.fallbacks[node] = schema.Fallback(
            node=node.name or "", op_type=node.op_type, reason=reason, bytes=moved
        )
        if not runs:
            self.fallbacks[node]["is_untaken"] = True
        self.launches_left += runs * (not is_free(trace, node))
        self.moved += runs * moved

    def _add_stage(self, stage: Partition, sizes: Sizes, runs: int) -> None:
        self.peak = max(self.peak, stage.plan(sizes).arrangement.arena_bytes)
        for fused_op in stage.stored_in_place:
            self.rows[fused_op]["schedule"] = "no launch: its producers store in place"
        for fused_op, words in stage.rings.items():
            self.rows[fused_op]["schedule"] = words
        for step in stage.steps:
            calls = step.twins.calls(sizes)
            moved, flops = stage.traffic(step, sizes), evaluate(step.kernel.gemm_flops, sizes)
            self.launches += runs * len(calls)
            self.moved += runs * moved
            self.flops += runs * flops
            self.kernels.update((call.code.name, call.code.source) for call in calls if not call.transfer)
            if not step.fused_op:
                self.launched.update(dict.fromkeys(step.nodes, runs))
                continue
            row, is_gpu = self.rows[step.fused_op], isinstance(self.setting.target, GpuArch)
            row["kernels"] += [call.code.name for call in calls]
            if step.fused_op not in stage.rings:
                schedule = ", ".join(filter(None, [calls[0].schedule, step.precision.reason * is_gpu]))
                row["schedule"] = "; ".join(filter(None, [row["schedule"], schedule]))
            row["bytes"] += moved
            row["flops"] += flops
            if flops and is_gpu:
                row["arithmetic"] = str(cast(GpuGenerator, step.twins.generator).math_at(sizes))


def empty_row(fused_op: FusedOp) -> schema.FusedOp:
    return schema.FusedOp(
        id=fused_op.id,
        kind=fused_op.function.rpartition("_")[0],
        function=fused_op.function,
        nodes=[],
        kernels=[],
        schedule="",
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


def _fact(trace: Trace, value: ir.Value) -> TensorSpec | None:
    tensor, sample = trace.find(value), trace.shape_env.hint
    if tensor is None:
        return None
    shape = tuple(map(sample, tensor.shape))
    if isinstance(tensor, ShapeTensor) and tensor.dtype.is_integer():
        return TensorSpec(tensor.dtype, shape, lambda: list(map(sample, tensor.values)))
    return TensorSpec(tensor.dtype, shape)
