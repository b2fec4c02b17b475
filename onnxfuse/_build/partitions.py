"""Cuts a model into the partitions that a library runs. All other nodes stay ONNX Runtime's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._build.c_expressions import overflows
from onnxfuse._build.c_plan import has_c_types
from onnxfuse._build.coverage import Coverage, cover, specs_in
from onnxfuse._build.samples import hints_of
from onnxfuse._graph.edges import reads
from onnxfuse._graph.tensors import size_of
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program

_MOST_AXES = 31  # below custom_ops.c's limit
# Nodes that are kept need their own copy of the weights, so only small ones are kept just in case.
_MOST_SPARE_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class BuiltPartition:
    graph: ir.Graph
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    list_count: int  # the first inputs, whose elements the host reads
    outputs: Sequence[ir.Value]
    plans: Sequence[Sequence[Partition]]  # of each target
    keeps_nodes: bool  # for the sizes that no plan covers


@dataclass(frozen=True)
class Cut:
    partitions: list[BuiltPartition]
    fallbacks: dict[ir.Node, str]  # with the reasons


def cut(programs: Sequence[Program], examples: Sequence[ExampleTrace], branches_freely: bool) -> Cut:
    """`programs` has one for each target. The first of the `examples` decides where partitions end."""
    fallbacks: dict[ir.Node, str] = {}

    def visit(programs: Sequence[Program], examples: Sequence[ExampleTrace]) -> Iterator[BuiltPartition]:
        program, position = programs[0], 0
        nodes = program.context.nodes
        while position < len(nodes):
            if flow := program.control_flow_at(position):
                for body in flow.bodies:
                    yield from visit([x.inside(body) for x in programs], [x.bodies[body] for x in examples])
                position += 1
                continue
            first = program.partition(position, specs_in(examples[0].trace))
            fallbacks.update(reasons := first.fallback.reasons if first.fallback else {})
            own = range(position, first.end - len(reasons))
            position = first.end
            # ONNX Runtime does shape arithmetic alone as quickly, and keeps its results on the host.
            is_whole = len(own) == len(nodes) and program.context.graph is program.model.graph
            if not first.plan.outputs or not (first.plan.steps or is_whole):
                continue
            if reason := _reason_to_leave(first):
                fallbacks.update(dict.fromkeys(nodes[own.start : own.stop], reason))
                continue
            coverages = [cover(x, own, examples) for x in programs]
            yield _built(program, own, coverages, branches_freely)

    return Cut(list(visit(programs, examples)), fallbacks)


def _reason_to_leave(partition: Partition) -> str | None:
    tensors = [x for x in partition.inputs.values() if x is not None]
    tensors += partition.graph.results.values()
    if any(x.dtype.bitwidth < 8 for x in tensors if x.dtype != ir.DataType.STRING):
        return "a 4-bit tensor enters or leaves its partition, and ONNX Runtime packs those"
    if not has_c_types(partition.plan):
        return "its partition computes a 16-bit or 8-bit float from sizes"
    sizes = [x.value for x in partition.plan.guards] + [x for y in partition.plan.outputs for x in y.elements]
    if overflows(sizes, hints_of(partition)):
        return "its partition's size arithmetic needs more than 64 bits"
    if any(x.rank > _MOST_AXES for x in tensors):
        return f"a tensor with over {_MOST_AXES} axes enters or leaves its partition"
    return None


def _built(
    program: Program, own: range, coverages: Sequence[Coverage], branches_freely: bool
) -> BuiltPartition:
    context, plans = program.context, [x.plans for x in coverages]
    nodes = context.nodes[own.start : own.stop]
    described = [pair for x in plans for one in x for pair in zip(one.inputs, one.plan.inputs, strict=True)]
    lists = dict.fromkeys(value for value, x in described if x.elements is not None)
    constants = {context.constants[x] for node in nodes for x in reads(node) if x in context.constants}
    is_small = sum(map(size_of, constants)) <= _MOST_SPARE_BYTES
    may_branch = branches_freely or bool(context.control_flow)
    return BuiltPartition(
        graph=context.graph,
        nodes=nodes,
        inputs=list(lists | dict.fromkeys(value for value, _ in described)),
        list_count=len(lists),
        outputs=list(plans[0][0].graph.results),
        plans=plans,
        keeps_nodes=any(
            x.has_gaps or (may_branch and (x.is_guessed or (is_small and x.has_refused))) for x in coverages
        ),
    )
