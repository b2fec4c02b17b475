"""The runs of equal layers in a report's graph, of which the page draws one each."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from onnxfuse._report.naming import op_list
from onnxfuse._report.schema import Report

_LONGEST_LAYER, _FEWEST_STEPS_SAVED = 64, 3


class Repeat(NamedTuple):
    start: int
    length: int  # of one layer
    times: int


def repeated_layers(report: Report) -> list[list[list[int]]]:
    """For each run, its layers, each as places in the graph."""
    ops, graph = {x["id"]: x for x in report["fused_ops"]}, report.get("graph", [])
    op_types = {x["node"]: x["op_type"] for x in report["fallbacks"]}
    places = [place for place, x in enumerate(graph) if x["kind"] not in ("input", "output")]

    def likeness(name: str, kind: str) -> Hashable:
        op = ops.get(name)
        return kind, (op["flops"] or op_list(op)) if op else op_types.get(name, name)

    return [
        [places[first : first + x.length] for first in range(x.start, x.start + x.times * x.length, x.length)]
        for x in find_repeats([likeness(graph[x]["name"], graph[x]["kind"]) for x in places])
    ]


def find_repeats(items: Sequence[Hashable]) -> list[Repeat]:
    """Tandem repeats that do not overlap. Those that save most are taken first, with the shortest period."""
    candidates = []
    for length in range(1, _LONGEST_LAYER + 1):
        start = 0
        for is_equal, run in itertools.groupby(a == b for a, b in zip(items, items[length:], strict=False)):
            count = sum(1 for _ in run)
            if is_equal and count // length * length >= _FEWEST_STEPS_SAVED:
                # It ends where the run does, since a first layer is the likeliest to differ.
                candidates.append(Repeat(start + count % length, length, count // length + 1))
            start += count
    chosen, is_taken = [], bytearray(len(items))
    for x in sorted(candidates, key=lambda x: (-(x.times - 1) * x.length, x.length)):
        if is_taken.find(1, x.start, end := x.start + x.times * x.length) < 0:
            is_taken[x.start : end] = b"\1" * (end - x.start)
            chosen.append(x)
    return sorted(chosen)
