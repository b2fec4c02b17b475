"""The plans of a model's partitions as one text, with the fallbacks and the bodies between them."""

import json
from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from onnxfuse._plan.partition import Partition
from onnxfuse._plan_ir.printer import plan_text


def plan_lines(main: ir.Graph, partitions: Sequence[Partition], fallbacks: Container[ir.Node]) -> list[str]:
    headings, lines, current = dict(_headings(main)), list[str](), main
    for partition in partitions:
        if own := list(_lines(partition, fallbacks)):
            if (graph := partition.trace.context.graph) is not current:
                lines.append(headings[current := graph])
            lines += (x if graph is main else f"  {x}" for x in own)
    return lines or ["nothing is launched: no output needs a kernel"]


def _headings(main: ir.Graph) -> Iterator[tuple[ir.Graph, str]]:
    yield main, "in the main graph:"
    for node in main.all_nodes():
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                yield attribute.as_graph(), f"in the {name} of {_named(node)}:"


def _lines(partition: Partition, fallbacks: Container[ir.Node]) -> Iterator[str]:
    if partition.plan.steps or partition.plan.outputs:
        yield from plan_text(partition.complete_plan()).split("\n")
    for node in partition.fallback.reasons if partition.fallback else ():
        yield (
            f"ONNX Runtime runs {_named(node)}"
            if node in fallbacks
            else f"{_named(node)} is planned when a run gives its sizes"
        )


def _named(node: ir.Node) -> str:
    return f"{node.op_type} {json.dumps(node.name or '')}"
