"""Naming a fused op by the source nodes that its user knows, and folding those that are alike."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from onnxfuse._report.schema import FusedOp

_Item = TypeVar("_Item")
_MOST_OPS_LISTED = 12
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


def op_list(op: FusedOp) -> str:
    working = [x for x in op["nodes"] if not x.get("is_free")] or op["nodes"]
    runs = [(name, len(list(run))) for name, run in itertools.groupby(x["op_type"] for x in working)]
    listed = [op_type if count == 1 else f"{op_type} x{count}" for op_type, count in runs[:_MOST_OPS_LISTED]]
    if rest := sum(count for _, count in runs[_MOST_OPS_LISTED:]):
        listed.append(f"and {rest} more")
    return ", ".join(listed)


def folded(items: Iterable[_Item], likeness: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(likeness(item), []).append(item)
    return list(groups.values())
