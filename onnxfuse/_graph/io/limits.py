"""Limits far above real models, checked on the message before any work is done."""

import graphlib
from collections.abc import Iterator, Sequence

import onnx

from onnxfuse._support.errors import InputError

MOST_NODES = 1_000_000  # with every function expanded
# Protobuf's parsers, ONNX Runtime's included, stop a little later.
MOST_NESTING = 24
MOST_CALL_DEPTH = 100


def require_within_limits(model: onnx.ModelProto) -> None:
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    bodies = {key: list(_nodes(x.node)) for key, x in functions.items()}
    callees = {key: {_key(node) for node, _ in body} & functions.keys() for key, body in bodies.items()}
    # Of each function once it is expanded: its nodes, its nesting and the depth of its calls.
    measures: dict[tuple[str, str, str], tuple[int, int, int]] = {}

    def measure(body: Iterator[tuple[onnx.NodeProto, int]]) -> tuple[int, int, int]:
        count = nesting = calls = 0
        for node, depth in body:
            inner = measures.get(_key(node), (1, 0, 0))
            count, nesting, calls = (
                count + max(inner[0], 1),
                max(nesting, depth + inner[1]),
                max(calls, inner[2]),
            )
        return min(count, MOST_NODES + 1), nesting, calls + 1

    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            measures[key] = measure(iter(bodies[key]))
    except graphlib.CycleError as error:
        raise InputError(f"function {error.args[1][0][1]!r} calls itself") from error
    count, nesting, calls = (
        (len(model.graph.node), 0, 0)
        if len(model.graph.node) > MOST_NODES
        else measure(_nodes(model.graph.node))
    )
    if count > MOST_NODES:
        expanded = " once its functions are expanded" * bool(functions)
        raise InputError(f"it has more than {MOST_NODES:,} nodes{expanded}, which is the limit")
    if nesting > MOST_NESTING:
        raise too_deep()
    if calls - 1 > MOST_CALL_DEPTH:
        raise InputError(
            f"its functions call each other more than {MOST_CALL_DEPTH} deep, which is the limit"
        )


def too_deep() -> InputError:
    return InputError(f"its graphs are nested more than {MOST_NESTING} deep, which is the limit")


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _nodes(nodes: Sequence[onnx.NodeProto], depth: int = 0) -> Iterator[tuple[onnx.NodeProto, int]]:
    if depth > MOST_NESTING:
        raise too_deep()
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs:
                yield from _nodes(body.node, depth + 1)
