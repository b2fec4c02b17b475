"""Count a model's work by going through its partitions as a session does, with shapes in place of tensors."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._lowering.cost import instructions_beside_products
from onnxfuse._optimize.unfused_work import is_free, node_traffic
from onnxfuse._optimize.unplanned import unplanned_nodes
from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import TensorSpec, example_spec
from onnxfuse._plan_ir.host_expr import Evaluator, Sizes
from onnxfuse._plan_ir.launches import Variant, text_at
from onnxfuse._plan_ir.plan import BufferKind, ExecutionPlan
from onnxfuse._report import schema
from onnxfuse._symbolic.expression import evaluate


@dataclass
class Tally:
    """A row has the figures of one run of its fused op; the totals count each as often as it runs."""

    rows: dict[FusedOp, schema.FusedOp]
    kernels: dict[str, str] = field(default_factory=dict)
    partitions: list[Partition] = field(default_factory=list)  # a body's stand where its If or Loop does
    fallbacks: dict[ir.Node, schema.Fallback] = field(default_factory=dict)
    launched: dict[ir.Node, int] = field(default_factory=dict)  # outside fused ops, with how often each runs
    overcome: set[tuple[str, str | None]] = field(default_factory=set)  # refusals, by kind and node
    launches: int = 0
    launches_left: int = 0  # that the fallbacks would be, at one for each node
    moved: int = 0
    flops: int = 0
    peak: int = 0

    def add_graph(self, program: Program, example: ExampleTrace, runs: int) -> None:
        position, counts = 0, dict[ir.Value, TensorSpec]()

        def specs(value: ir.Value) -> TensorSpec | None:
            return counts.get(value) or example_spec(example.trace, value)

        unplanned, whole = unplanned_nodes(example.trace), program.single_partition(example.trace)
        for fused_op, row in self.rows.items():
            if fused_op.nodes and fused_op.nodes[0].graph is program.context.graph:
                _add_nodes(row, fused_op, example.trace)
                if runs != 1:
                    row["runs"] = runs
        while position < len(program.context.nodes):
            if flow := program.control_flow_at(position):
                path = example.paths[flow.node]
                for body in flow.bodies:
                    inner_runs = runs * path.runs if body is path.body else 0
                    self.add_graph(program.inside(body), example.bodies[body], inner_runs)
                position += 1
                continue
            partition = whole or program.partition(position, specs)
            self._add_partition(partition, runs)
            first = len(self.fallbacks)
            for node, reason in partition.fallback.reasons.items() if partition.fallback else ():
                if node not in unplanned:
                    self._add_fallback(example.trace, node, reason, runs)
                    if len(self.fallbacks) > first + 1:
                        self.fallbacks[node]["shares_call"] = True
                elif unplanned[node]:
                    self.launched[node] = runs
                    self.launches += runs
                    self.moved += runs * node_traffic(example.trace, node)
            position = partition.end
            for node in partition.trace.awaited.keys() & program.counts.keys():
                counts[program.counts[node]] = _example_count(example.trace, node)

    def _add_fallback(self, trace: Trace, node: ir.Node, reason: str, runs: int) -> None:
        moved = node_traffic(trace, node)
        self.fallbacks[node] = schema.Fallback(
            node=node.name or "", op_type=node.op_type, reason=reason, bytes=moved
        )
        if not runs:
            self.fallbacks[node]["is_untaken"] = True
        self.launches_left += runs * (not is_free(trace, node))
        self.moved += runs * moved

    def _add_partition(self, partition: Partition, runs: int) -> None:
        graph, sizes = partition.graph, partition.trace.shape_env.hints
        variants = [x.variant_at(sizes) for x in partition.specializers]
        schedules = [text_at(x.launches[0].schedule, sizes) for x in variants]
        self.partitions.append(partition)
        self.peak = max(self.peak, _peak_bytes(partition.plan, variants, sizes))
        self.kernels.update((x.name, x.kernel.source) for one in variants for x in one.launches if x.kernel)
        for fused_op in graph.stored_in_place:
            self.rows[fused_op]["schedule"] = "no launch: its producers store in place"
        for norm, consumer in graph.folded_norms.items():
            self.rows[norm]["schedule"] = "no launch: it is folded into the GEMMs before and after it"
            self.rows[norm]["is_folded"] = True
            self.overcome.update(("gemm + reduce", x.name) for x in norm.nodes)
            self.overcome.update(("reduce + gemm", x.name) for x in consumer.nodes)
        for fused_op, words in graph.rings.items():
            self.rows[fused_op]["schedule"] = words
        for step, dispatch in zip(graph.steps, (x.dispatch for x in partition.plan.steps), strict=True):
            variant = variants[dispatch]
            moved, flops = partition.traffic(step, sizes), evaluate(step.kernel.gemm_flops, sizes)
            self.launches += runs * len(variant.launches)
            self.moved += runs * moved
            self.flops += runs * flops
            if not step.fused_op:
                self.launched.update(dict.fromkeys(step.nodes, runs))
                continue
            row = self.rows[step.fused_op]
            row["kernels"] += [x.name for x in variant.launches]
            if step.fused_op not in graph.rings:
                schedule = ", ".join(filter(None, [schedules[dispatch], step.precision_reason]))
                row["schedule"] = "; ".join(filter(None, [row["schedule"], schedule]))
            row["bytes"] += moved
            row["flops"] += flops
            if flops and variant.arithmetic:
                row["arithmetic"] = variant.arithmetic
            row["instructions"] = row.get("instructions", 0) + instructions_beside_products(
                step.kernel, lambda x: evaluate(x, sizes)
            )


def _example_count(trace: Trace, node: ir.Node) -> TensorSpec:
    result = trace.find(node.outputs[0])
    return TensorSpec(
        ir.DataType.INT32, (), lambda: [trace.shape_env.hint(result.shape[-1]) if result else 1]
    )


def _peak_bytes(plan: ExecutionPlan, variants: list[Variant], sizes: Sizes) -> int:
    """All of a run's memory but its weights."""
    interface = sum(x.nbytes for x in plan.buffers if x.kind in (BufferKind.INPUT, BufferKind.OUTPUT))
    scratch = (sum(nbytes for _, nbytes in x.scratch) for x in variants)
    fixed, *scratch_bytes = Evaluator([interface + plan.temporary_bytes, *scratch])(sizes)
    return fixed + max(scratch_bytes, default=0)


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
