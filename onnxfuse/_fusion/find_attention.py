"""Find what might be attention. Whether it is, the lowering decides."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._ops.registry import Kind, op_of

_FARTHEST = 32  # nodes between a GEMM and the exponential


def attention_candidates(flow: Dataflow) -> Iterator[tuple[ir.Node, ir.Node, ir.Node]]:
    """(GEMM, exponential, GEMM), nearest first, for each softmax, whole or decomposed."""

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

    for node in flow.owned:
        if flow.is_opaque(node):
            continue
        if node.op_type == "Softmax" or (
            node.op_type == "Exp" and any(op_of(x).kind == Kind.REDUCTION for x in consumers(node))
        ):
            ends = nearest_gemms(node, producers), nearest_gemms(node, consumers)
            yield from ((first, node, second) for first, second in itertools.product(*ends))
