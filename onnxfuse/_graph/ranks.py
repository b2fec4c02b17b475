"""What a rank's file says of its place in a tensor-parallel model."""

import re

import onnx_ir as ir

from onnxfuse._graph.edges import nested_graphs
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._ops.registry import Ranks
from onnxfuse._support.errors import InputError

RANK_KEY, COUNT_KEY = "onnxfuse.rank", "onnxfuse.ranks"
SET_KEY = "onnxfuse.shard_set"  # any text that the files of one model share
MOST_RANKS = 1024
_ASSUMED_COUNT = 2


def collectives_in(model: ir.Model) -> list[ir.Node]:
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    return [node for root in roots for graph in nested_graphs(root) for node in graph if is_collective(node)]


def stated_rank(model: ir.Model) -> int | None:
    return _number(model, RANK_KEY)


def stated_count(model: ir.Model) -> int | None:
    """The rank count in the metadata or in a collective's `group_size`, which an AllReduce lacks."""
    sizes = (node.attributes.get("group_size") for node in collectives_in(model))
    counts = [x.value for x in sizes if x is not None and not x.is_ref()]
    counts += [] if (count := _number(model, COUNT_KEY)) is None else [count]
    for count in counts:
        if not isinstance(count, int) or not 1 <= count <= MOST_RANKS:
            raise InputError(f"a count of ranks must be a whole number from 1 to {MOST_RANKS:,}")
        if count != counts[0]:
            raise InputError(f"the model is for {counts[0]} ranks in one place and for {count} in another")
    return counts[0] if counts else None


def state_count(model: ir.Model, count: int) -> None:
    if not isinstance(count, int) or not 1 <= count <= MOST_RANKS:
        raise InputError(f"ranks must be a whole number from 1 to {MOST_RANKS:,}, not {count!r}")
    if not collectives_in(model):
        raise InputError("a count of ranks is given, but the model has no collectives")
    if (stated := stated_count(model)) not in (None, count):
        raise InputError(f"the model is for {stated} ranks, not {count}")
    model.metadata_props[COUNT_KEY] = str(count)


def ranks_of(model: ir.Model) -> Ranks:
    """The model's rank and rank count. Unless its file says otherwise, it is rank 0 of 2."""
    if not collectives_in(model):
        return Ranks()
    ranks = Ranks(stated_rank(model) or 0, stated_count(model) or _ASSUMED_COUNT)
    if ranks.own >= ranks.size:
        raise InputError(f"the model is for rank {ranks.own}, but of only {ranks.size} ranks")
    return ranks


def _number(model: ir.Model, key: str) -> int | None:
    text = model.metadata_props.get(key)
    if text is not None and not re.fullmatch("[0-9]{1,9}", str(text)):
        raise InputError(f"the model's {key} metadata is not a whole number")
    return None if text is None else int(text)
