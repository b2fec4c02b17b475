"""How a tensor is sharded among the ranks, and how a rank runs a node on shards."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._symbolic.expression import Dim


class ShardSpec(NamedTuple):
    """`axis` consists of `sections`, `repeats` times over. Each rank holds an equal slice of every section.

    A merged QKV has three sections, and an axis of batch times heads repeats once for each of the batch.
    The sequence axis has `padded_length` and no sections: it is padded with zeros from that length up to a
    multiple of the number of ranks.
    """

    axis: int
    sections: tuple[int, ...] = ()
    repeats: Dim = 1
    padded_length: "Dim | None" = None

    @property
    def is_padded(self) -> bool:
        return self.padded_length is not None

    @property
    def is_contiguous(self) -> bool:
        """Whether a shard is one slice of the axis, so that an AllGather restores the tensor."""
        return self.repeats == 1 and len(self.sections) <= 1

    def on(self, axis: int) -> "ShardSpec":
        return self._replace(axis=axis)


class Strategy(NamedTuple):
    """The sharding of a node's operands and results. None, or a slot that is not listed, means replicated."""

    operands: Sequence[ShardSpec | None]
    results: Sequence[ShardSpec | None]
    # Sizes to divide by the number of ranks: entries of the second operand, and attributes.
    divided_entries: Sequence[int] = ()
    divided_attributes: Sequence[str] = ()
    heads: int = 0  # if the node is an attention or one of its GEMMs
    broadcast: Sequence[int] = ()  # operands whose sharded axis may have size 1 at run time

    def operand(self, slot: int) -> ShardSpec | None:
        return self.operands[slot] if slot < len(self.operands) else None


def required_input(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None, "only an optional input can be left out"
    return value
