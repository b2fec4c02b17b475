"""Find what might be attention. Whether it is, the lowering decides."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._ops.registry import Kind, op_of

_FARTHEST = 32  # nodes between a GEMM and the exponential


class Candidate(NamedTuple):
    """With whatever lies between them."""

    exponential: ir.Node
    others: list[ir.Node]  # GEMMs, and for relative positions their padded tables and their sum
    has_tables: bool = False


def attention_candidates(flow: Dataflow) -> Iterator[Candidate]:
    """Nearest first, for each softmax, whole or decomposed."""

    @functools.cache
    def producers(node: ir.Node) -> list[ir.Node]:
        return traced(x for value in flow.sources(node) if (x := value.producer()) and flow.is_owned(x))

    @functools.cache
    def consumers(node: ir.Node) -> list[ir.Node]:
        return traced(reader for value in node.outputs for reader in flow.readers[value])

    def traced(nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return [x for x in nodes if not flow.is_opaque(x)]

    def nearest_gemms(start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> list[ir.Node]:
        seen, gemms = [start], list[ir.Node]()
        for node in seen:
            for other in neighbours(node):
                if other not in seen and other not in gemms:
                    if op_of(other).kind == Kind.ANCHOR:
                        gemms.append(other)
                    elif len(seen) < _FARTHEST:
                        seen.append(other)
            if len(gemms) >= 2:
                break
        return gemms[:2]

    def tables(gemms: Iterable[ir.Node]) -> list[ir.Node]:
        return [x for gemm in gemms for x in producers(gemm) if x.op_type == "Pad" and not producers(x)]

    for node in flow.owned:
        if flow.is_opaque(node):
            continue
        if node.op_type == "Softmax" or (
            node.op_type == "Exp" and any(op_of(x).kind == Kind.REDUCTION for x in consumers(node))
        ):
            before, after = nearest_gemms(node, producers), nearest_gemms(node, consumers)
            yield from (Candidate(node, list(pair)) for pair in itertools.product(before, after))
            if len(after) == 2 and tables(after):
                sums = [x for x in consumers(after[0]) if x in consumers(after[1])]
                for firsts in (before, *([x] for x in before)):
                    yield Candidate(node, [*firsts, *after, *tables(firsts + after), *sums], has_tables=True)
