"""Describe a graph's nodes, one after another, as primitive tensors with symbolic shapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from onnxfuse._graph.control_flow import WHAT_IS_DRIVEN, ControlFlow, If, control_flow
from onnxfuse._graph.edges import reads
from onnxfuse._graph.ranks import ranks_of
from onnxfuse._graph.rewrite import is_used
from onnxfuse._graph.schemas import fits_types, is_op
from onnxfuse._graph.tracing.shape_values import host_value
from onnxfuse._ir.dtypes import SUPPORTED
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._ops.compose import reshape
from onnxfuse._ops.registry import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    OPS,
    Call,
    DependsOnDataError,
    Op,
    Ranks,
    UnsupportedError,
    find_op,
)
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Shape
from onnxfuse._symbolic.shape_env import ShapeEnv

# Each input is a kernel parameter, and those may total 4 KiB.
MOST_INPUTS = 256
_MOST_FED_SIZES = 16  # the pads of a tensor of rank 8


@dataclass(frozen=True)
class Context:
    """What is fixed about one of a model's graphs, whatever the model is fed."""

    opset: int
    constants: Mapping[ir.Value, ir.TensorProtocol]
    graph: ir.Graph
    shape_deciders: frozenset[ir.Value]  # values whose elements may decide some shape
    control_flow: Mapping[ir.Node, ControlFlow]
    ranks: Ranks
    in_place: frozenset[ir.Value] = frozenset()  # caches whose outputs lie in their inputs' memory

    @cached_property
    def nodes(self) -> list[ir.Node]:
        """The graph's nodes, without those that are folded on load."""
        return _unfolded(self.graph, self.constants)

    def inside(self, body: ir.Graph) -> "Context":
        return replace(self, graph=body)


def context_of(model: ir.Model, constants: Mapping[ir.Value, ir.TensorProtocol]) -> Context:
    """The context of the main graph."""
    flows = control_flow(model)
    deciders: set[ir.Value] = set()

    def pass_back(sources: Iterable[ir.Value], results: Iterable[ir.Value]) -> None:
        deciders.update(source for source, x in zip(sources, results, strict=False) if x in deciders)

    def visit(graph: ir.Graph) -> None:
        for node in reversed(_unfolded(graph, constants)):
            if isinstance(flow := flows.get(node), If):
                for branch in flow.bodies:
                    pass_back(branch.outputs, node.outputs)
                    visit(branch)
            elif flow:
                visit(flow.body)
                pass_back(flow.initial, flow.body.inputs[2:])
            elif op := find_op(node):
                decides = not deciders.isdisjoint(node.outputs)
                for slot, value in enumerate(node.inputs):
                    if value and (slot in op.host_inputs or (decides and slot not in op.shape_inputs)):
                        deciders.add(value)

    visit(model.graph)
    return Context(
        model.opset_imports.get("", 0), constants, model.graph, frozenset(deciders), flows, ranks_of(model)
    )


def _unfolded(graph: ir.Graph, constants: Mapping[ir.Value, ir.TensorProtocol]) -> list[ir.Node]:
    return [node for node in graph if constants.keys().isdisjoint(node.outputs)]


def is_size_list(dtype: ir.DataType, shape: Sequence[Dim]) -> bool:
    """Whether a session reads such a tensor on the host before it plans, if the tensor decides a shape."""
    length = sum(shape)
    return dtype.is_integer() and len(shape) <= 1 and isinstance(length, int) and length <= _MOST_FED_SIZES


def op_for(node: ir.Node, opset: int) -> Op:
    op = find_op(node)
    if op is None:
        raise UnsupportedError(_why_no_entry(node))
    if opset < OLDEST_OPSET:
        raise UnsupportedError(f"kernels need opset {OLDEST_OPSET} or later")
    if opset > NEWEST_OPSET and (
        opset > onnx.defs.onnx_opset_version()
        or (not node.domain and onnx.defs.get_schema(node.op_type, opset).since_version > NEWEST_OPSET)
    ):
        raise UnsupportedError(f"its definition is newer than opset {NEWEST_OPSET}")
    return op


def _why_no_entry(node: ir.Node) -> str:
    if is_op(node, "If", "Loop"):
        return WHAT_IS_DRIVEN
    if not node.domain:
        return "there is no kernel for this op"
    entries = [name.rpartition("::") for name in OPS]
    if known := sorted(op_type for domain, _, op_type in entries if domain == node.domain):
        return f"there is no kernel for this op; in its domain there are kernels for {', '.join(known)}"
    domains = sorted({domain or "ai.onnx" for domain, _, _ in entries})
    return f"there is no kernel for this op; kernels take the ops of {', '.join(domains)}"


class Trace:
    """The tensor of each value that has been traced so far.

    `outside` describes the values that no traced node makes, or gives None if one is not a usable tensor.
    """

    def __init__(
        self, context: Context, shape_env: ShapeEnv, outside: Callable[[ir.Value], Tensor | None]
    ) -> None:
        self.context, self.shape_env = context, shape_env
        self.unsupported: dict[ir.Node, str] = {}
        self.awaited: dict[ir.Node, Tensor] = {}  # what the host would have to read, for some of those
        self.counts: dict[ir.Node, Dim] = {}  # of counted ops, where an earlier partition found them
        self.checks: dict[ir.Node, list[Tensor]] = {}
        self.values: dict[Tensor, ir.Value] = {}
        self._tensors: dict[ir.Value, Tensor | None] = {}
        self._outside = outside
        self._data_outputs: dict[ir.Node, tuple[ir.Value, ...]] = {}
        self._data_inputs: dict[ir.Node, tuple[ir.Value, ...]] = {}
        self._nbytes: dict[tuple[ir.DataType, Shape], int] = {}

    def __getitem__(self, value: ir.Value) -> Tensor:
        tensor = self.find(value)
        assert tensor is not None, value.name
        return tensor

    def find(self, value: ir.Value) -> Tensor | None:
        if value not in self._tensors:
            data = self.context.constants.get(value)
            found = (
                self._outside(value)
                if data is None
                else Placeholder(data.dtype, tuple(data.shape.numpy()), data)
            )
            self.define(value, found)
        return self._tensors[value]

    def define(self, value: ir.Value, tensor: Tensor | None) -> None:
        if tensor is not None:
            if tensor.size == 0:
                tensor = ShapeTensor(tensor.dtype, tensor.shape, ())
            self.values[tensor] = value
        self._tensors[value] = tensor

    def add(self, node: ir.Node) -> bool:
        """Describe `node`'s outputs, or record why there is no kernel for it and return False."""
        try:
            tensors = self._describe(node)
        except UnsupportedError as problem:
            self.unsupported[node] = str(problem)
            if isinstance(problem, DependsOnDataError):
                self.awaited[node] = problem.sizes
            return False
        for value, tensor in zip(node.outputs, tensors, strict=False):
            self.define(value, tensor)
        return True

    def add_copy(self, copy: ir.Node, node: ir.Node) -> None:
        """Describe a copy of a traced node. They share their tensors, so `values` has the original's."""
        self.checks[copy] = self.checks[node]
        self._tensors.update(zip(copy.outputs, map(self._tensors.get, node.outputs), strict=True))

    def move_to(self, context: Context) -> None:
        """Follow the graph after its nodes were reordered, or were given copies to read from."""
        self.context = context
        self._data_inputs.clear()

    def is_stale(self) -> bool:
        """Whether the host computed a float for a shape, in a node whose copy now serves no shape."""
        return any(
            isinstance(tensor, ShapeTensor)
            and value not in self.context.shape_deciders
            and any(isinstance(x, Scalar) for x in tensor.values)
            for value, tensor in self._tensors.items()
        )

    def made_outside(self, nodes: Iterable[ir.Node]) -> Callable[[Tensor], bool]:
        """A test for the tensors that `nodes` read from memory."""
        made = {self._tensors.get(value) for node in nodes for value in node.outputs}
        return lambda x: x in self.values and x not in made

    def nbytes(self, value: ir.Value) -> int:
        """The value's size at the hints, or 0 if it is unknown."""
        if (tensor := self.find(value)) is None or tensor.dtype == ir.DataType.STRING:
            return 0
        if (kind := (tensor.dtype, tensor.shape)) not in self._nbytes:
            self._nbytes[kind] = self.shape_env.hint(tensor.size) * tensor.dtype.bitwidth // 8
        return self._nbytes[kind]

    def data_inputs(self, node: ir.Node) -> tuple[ir.Value, ...]:
        """The values whose elements `node` needs from memory."""
        if node not in self._data_inputs:
            values: Iterable[ir.Value | None]
            if node in self.unsupported:
                values = reads(node)
            else:
                ignored = op_for(node, self.context.opset).shape_inputs
                values = (value for slot, value in enumerate(node.inputs) if slot not in ignored)
            self._data_inputs[node] = tuple(
                {x: None for x in values if x and not isinstance(self.find(x), ShapeTensor)}
            )
        return self._data_inputs[node]

    def data_outputs(self, node: ir.Node) -> tuple[ir.Value, ...]:
        """The outputs of a traced node that the host does not know. Shape arithmetic has none."""
        if (found := self._data_outputs.get(node)) is None:
            found = tuple(x for x in node.outputs if not isinstance(self._tensors.get(x), ShapeTensor | None))
            self._data_outputs[node] = found
        return found

    def _describe(self, node: ir.Node) -> list[Tensor]:
        op = op_for(node, self.context.opset)
        if len(node.inputs) > MOST_INPUTS:
            raise UnsupportedError(f"it has more than {MOST_INPUTS} inputs")
        inputs = [self._operand(value) if value else None for value in node.inputs]
        if not node.domain and not fits_types(
            node.op_type, self.context.opset, tuple([x and x.dtype for x in inputs])
        ):
            raise UnsupportedError("the standard does not give it inputs of these types")
        context, count = self.context, self.counts.get(node)
        call = Call(node, inputs, context.opset, self.shape_env, context.ranks, count, context.in_place)
        described = op.describe(call)
        tensors = [described] if isinstance(described, Tensor) else list(described)
        if call.unread_attributes:
            raise UnsupportedError(f"no kernel takes its attribute {min(call.unread_attributes)}")
        if any(map(is_used, node.outputs[len(tensors) :])):
            raise UnsupportedError("no kernel writes its optional outputs")

        operands = [x for slot, x in enumerate(inputs) if x is not None and slot not in op.shape_inputs]
        if all(
            isinstance(x, ShapeTensor) or (isinstance(x, Placeholder) and x.data is not None)
            for x in operands
        ):
            decides = not self.context.shape_deciders.isdisjoint(node.outputs)
            tensors = [
                x if isinstance(x, ShapeTensor) else host_value(x, self.shape_env, decides) or x
                for x in tensors
            ]
        self.checks[node] = call.checks
        # Each value needs a tensor of its own.
        return [reshape(x, x.shape) if x in self.values else x for x in tensors]

    def _operand(self, value: ir.Value) -> Tensor:
        tensor = self.find(value)
        if tensor is None:
            raise UnsupportedError("an input is not a tensor of known rank")
        if tensor.dtype not in SUPPORTED:
            accepted = ", ".join(sorted(dtype.name.lower() for dtype in SUPPORTED))
            raise UnsupportedError(f"no kernel reads {tensor.dtype.name.lower()}; kernels take {accepted}")
        return tensor
