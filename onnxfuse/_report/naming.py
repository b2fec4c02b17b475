"""Naming a fused op by the source node that its user knows."""

import re
from collections.abc import Sequence

from onnxfuse._report.schema import FusedOp

# The op types that say most of a fused op, in that order. An attention is known by its Softmax.
_TELLING = tuple(
    map(
        re.compile,
        (
            r"Attention|^Softmax$",
            r"MatMul|Gemm|Conv|Einsum|LSTM|GRU|RNN",
            r"Norm|Softmax|Pool|Resize|Scatter|TopK|CumSum",
            r"Reduce|Arg|Gather|Rotary",
        ),
    )
)


def main_node(nodes: Sequence[tuple[str, str]]) -> str:
    """`nodes` are names and op types. If none stands out it is the last, which gives the result."""
    telling = (name for pattern in _TELLING for name, op_type in nodes if pattern.search(op_type))
    return next(telling, nodes[-1][0] if nodes else "")


def title(op: FusedOp) -> str:
    working = [x for x in op["nodes"] if not x.get("is_free")] or op["nodes"]
    return main_node([(x["name"], x["op_type"]) for x in working]) or op["id"]
