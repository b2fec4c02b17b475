"""The op table, and what an entry is given when it describes a node."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx_ir as ir

from onnxfuse._ir.real_sizes import decided
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.shape_env import ShapeEnv

OLDEST_OPSET, NEWEST_OPSET = 7, 29  # that the entries were written against
_FLAGS = {
    *("allowzero", "antialias", "ceil_mode", "channels_last", "count_include_pad", "detect_negative"),
    *("detect_positive", "do_rotary", "exclude_outside", "exclusive", "fmod", "interleaved", "is_causal"),
    *("keepdims", "noop_with_empty_axes", "reverse", "saturate", "select_last_index", "spatial"),
    *("training_mode", "transA", "transB", "unidirectional", "upper"),
    *("align_corners", "input_forget", "inverse", "largest", "linear_before_reset", "onesided", "sorted"),
}


class UnsupportedError(Exception):
    """This node has no description, so it runs in ONNX Runtime. The message says why."""


class DependsOnDataError(UnsupportedError):
    """The node has a description once the host has read `sizes`."""

    def __init__(self, sizes: Tensor) -> None:
        super().__init__("its output shape depends on data")
        self.sizes = sizes


class Kind(enum.Enum):
    POINTWISE = "pointwise"
    VIEW = "view"
    REDUCTION = "reduction"
    ANCHOR = "anchor"
    COLLECTIVE = "collective"


class Ranks(NamedTuple):
    """A process's place among those that run a tensor-parallel model."""

    own: int = 0
    size: int = 1


_ALONE = Ranks()


class Call:
    """One node, with its operands as tensors."""

    def __init__(
        self,
        node: ir.Node,
        inputs: Sequence[Tensor | None],
        opset: int,
        shape_env: ShapeEnv,
        ranks: Ranks = _ALONE,
        count: Dim | None = None,
        in_place: Container[ir.Value] = (),
    ) -> None:
        self.node, self.opset, self.shape_env, self.ranks = node, opset, shape_env, ranks
        self.count = count  # of a counted op's results, once an earlier partition has found it
        self._inputs, self._in_place = inputs, in_place
        self.unread_attributes = set(node.attributes)
        self.checks: list[Tensor] = []  # computed in full, even where only part of a result is

    def __getitem__(self, slot: int) -> Tensor:
        tensor = self.optional(slot)
        if tensor is None:
            raise UnsupportedError(f"input {slot} is missing")
        return tensor

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self._inputs if tensor is not None]

    def with_inputs(self, *inputs: Tensor | None) -> Call:
        """The same node on other operands, so that one entry can be written in terms of another."""
        other = copy.copy(self)
        other._inputs = inputs
        return other

    def standard(self, op_type: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """The first output of a standard op, as its newest opset defines it."""
        inner = Call(ir.node(op_type, [], attributes), inputs, NEWEST_OPSET, self.shape_env)
        described = OPS[op_type].describe(inner)
        self.checks += inner.checks
        return described if isinstance(described, Tensor) else described[0]

    def is_in_place(self, output: int) -> bool:
        """Whether the caller gave this output the memory of the cache that it updates."""
        return output < len(self.node.outputs) and self.node.outputs[output] in self._in_place

    def has_output(self, output: int) -> bool:
        value = self.node.outputs[output] if output < len(self.node.outputs) else None
        return value is not None and bool(value.name)

    def optional(self, slot: int) -> Tensor | None:
        return self._inputs[slot] if slot < len(self._inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread_attributes.discard(name)
        attribute = self.node.attributes.get(name)
        if attribute is None:
            return default
        if name in _FLAGS and attribute.value not in (0, 1):
            raise UnsupportedError(f"runtimes disagree on a {name} that is neither 0 nor 1")
        return attribute.value

    def sizes(self, slot: int, attribute: str = "") -> list[Dim] | None:
        """The integers in an input, or in the attribute that held them in older opsets."""
        if (listed := self.attribute(attribute)) is not None:
            return list(listed)
        tensor = self.optional(slot)
        if tensor is None:
            return None
        if (values := known_integers(tensor)) is None:
            raise DependsOnDataError(tensor)
        return values

    def integers(self, slot: int, attribute: str = "") -> list[int] | None:
        sizes = self.sizes(slot, attribute)
        return None if sizes is None else [self.shape_env.fixed(size) for size in sizes]

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise UnsupportedError(problem)

    def require_equal(self, a: Sequence[Dim], b: Sequence[Dim]) -> None:
        fits = len(a) == len(b) and all(map(self.shape_env.match, a, b))
        self.require(fits, "its input shapes do not fit together")

    def axis(self, axis: int, rank: int) -> int:
        self.require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        found = [self.axis(axis, rank) for axis in axes]
        self.require(len(set(found)) == len(found), "it repeats an axis")
        return found


def known_reals(tensor: Tensor, shape_env: ShapeEnv) -> list[float] | None:
    if isinstance(tensor, ShapeTensor) and tensor.dtype.is_floating_point():
        return [float(decided(shape_env, x) if isinstance(x, Scalar) else x) for x in tensor.values]
    if isinstance(tensor, Placeholder) and tensor.data is not None:
        return list(map(float, tensor.data.numpy().ravel()))
    return None


def known_integers(tensor: Tensor) -> list[Dim] | None:
    if not tensor.dtype.is_integer():
        return None
    if tensor.size == 0:
        return []
    if isinstance(tensor, ShapeTensor):
        return list(tensor.values)
    if isinstance(tensor, Placeholder) and tensor.data is not None:
        return tensor.data.numpy().ravel().tolist()
    return None


Describe: TypeAlias = Callable[[Call], Tensor | Sequence[Tensor]]
_Entry = TypeVar("_Entry", bound=Describe)


@dataclass(frozen=True)
class Op:
    kind: Kind
    describe: Describe
    cheap: bool  # costs about one instruction per element
    host_inputs: tuple[int, ...]  # inputs whose values decide the output's shape or indexing
    shape_inputs: tuple[int, ...]  # inputs of which only the shape or type matters
    caches: tuple[tuple[int, int], ...]  # outputs that can be updated in place, each with its input
    is_counted: bool  # a kernel must count its results before they have a shape
    # ONNX Runtime infers wrong types, or none, for a few of its own ops. It forgives that only outside a
    # function. This is told the types of a node's outputs.
    fits_a_function: Callable[[Sequence[ir.DataType]], bool]


OPS: dict[str, Op] = {}  # by op type, or by "domain::type" outside the standard


def op(
    names: str,
    kind: Kind,
    *,
    cheap: bool = False,
    host_inputs: tuple[int, ...] = (),
    shape_inputs: tuple[int, ...] = (),
    caches: tuple[tuple[int, int], ...] = (),
    is_counted: bool = False,
    fits_a_function: Callable[[Sequence[ir.DataType]], bool] = lambda types: True,
) -> Callable[[_Entry], _Entry]:
    def register(describe: _Entry) -> _Entry:
        entry = Op(kind, describe, cheap, host_inputs, shape_inputs, caches, is_counted, fits_a_function)
        OPS.update(dict.fromkeys(names.split(), entry))
        return describe

    return register


def find_op(node: ir.Node) -> Op | None:
    domain, op_type = node.domain, node.op_type
    return None if "::" in op_type else OPS.get(f"{domain}::{op_type}" if domain else op_type)


def op_of(node: ir.Node) -> Op:
    """The entry of a node that is known to have one."""
    op = find_op(node)
    assert op is not None, node.op_type
    return op
