"""A collective node, with the dequantization before it that a ring may move to the receiving side."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.dtypes import BYTES, FLOAT8S, FLOATS
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._lowering.collectives.transfers import signature_of
from onnxfuse._lowering.kernel_ir.transfer import TransferSignature
from onnxfuse._ops.registry import Call, Kind, op_of

_LONGEST_DEQUANTIZATION = 4  # nodes, as in Cast, Sub, Mul, Cast
_DEQUANTIZING = ("DequantizeLinear", "Cast", "Sub", "Mul")
_VALUES_PER_SCALE = 16  # at least, or else the scales would eat the gain


@dataclass(frozen=True)
class Collective:
    trace: Trace
    node: ir.Node
    front: Sequence[ir.Node] = ()  # as `dequantization` finds them

    @property
    def operand(self) -> Tensor:
        return self.trace[self._carried(())[0]]

    @property
    def result(self) -> Tensor:
        return self.trace[self.node.outputs[0]]

    @property
    def axis(self) -> int:
        return self.node.attributes["axis"].as_int() % self.operand.rank

    @property
    def call(self) -> Call:
        context = self.trace.context
        return Call(self.node, [], context.opset, self.trace.shape_env, context.ranks)

    @property
    def signature(self) -> TransferSignature:
        operands = (x for value in self._carried(()) for x in signature_of(self.trace[value]))
        has_axis = self.node.op_type in ("AllGather", "ReduceScatter")
        return self.node.op_type, "of", *operands, *([f"on axis {self.axis}"] if has_axis else [])

    @property
    def front_signature(self) -> TransferSignature:
        """A rank dequantizes the others' values with its own nodes, so all must have the same."""
        numbers = {
            x: n for n, x in enumerate([*self._carried(self.front), *(x.outputs[0] for x in self.front)])
        }
        words = []
        for node in self.front:
            operands = [f"#{numbers[x]}" if x else "" for x in node.inputs]
            attributes = [f"{name}={x.value}" for name, x in sorted(node.attributes.items())]
            words.append(f"after {node.op_type}({', '.join(operands + attributes)})")
        return tuple(words)

    @property
    def carried(self) -> list[Tensor]:
        """What is sent: the operand, or else its quantized values and then their scales and zero points.

        Those are sent even if they are constants, since each rank has its own.
        """
        return [self.trace[x] for x in self._carried(self.front)]

    def operand_from(self, carried: Sequence[Tensor]) -> Tensor:
        """Another rank's operand."""
        trace = Trace(self.trace.context, self.trace.shape_env, lambda _: None)
        for value, tensor in zip(self._carried(self.front), carried, strict=True):
            trace.define(value, tensor)
        is_described = all(map(trace.add, self.front))
        assert is_described, trace.unsupported
        return trace[self._carried(())[0]]

    def _carried(self, front: Sequence[ir.Node]) -> list[ir.Value]:
        values = [x for node in front or [self.node] for x in node.inputs if x and x.producer() not in front]
        whole = self.trace[next(filter(None, self.node.inputs))].shape
        return sorted(dict.fromkeys(values), key=lambda x: bool(front) and self.trace[x].shape != whole)


def dequantization(trace: Trace, collective: ir.Node, among: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """The nodes, in order, that dequantize an AllGather's or an AllToAll's operand for it alone."""
    value, front = collective.inputs[0], list[ir.Node]()
    if (
        collective.op_type not in ("AllGather", "AllToAll")
        or value is None
        or trace[value].dtype not in FLOATS
    ):
        return []
    while len(front) < _LONGEST_DEQUANTIZATION and (node := value.producer()) and among(node):
        if (
            node.op_type not in _DEQUANTIZING
            or node in trace.unsupported
            or not _is_only_for(value, [collective, *front])
        ):
            break
        large = [x for x in node.inputs if x and trace[x].shape == trace[value].shape]
        small = [trace[x] for x in node.inputs if x and x not in large]
        if (
            len(large) != 1
            or op_of(node).kind != Kind.POINTWISE
            or not all(_is_few(x, trace[value], trace) for x in small)
        ):
            break
        front.insert(0, node)
        if trace[value := large[0]].dtype in BYTES | FLOAT8S:
            return [] if isinstance(trace[value], ShapeTensor) else front
    return []


def _is_only_for(value: ir.Value, readers: Collection[ir.Node]) -> bool:
    return not value.is_graph_output() and all(x in readers for x in value.consumers())


def _is_few(scales: Tensor, values: Tensor, trace: Trace) -> bool:
    return scales.size == 1 or trace.shape_env.at_least(values.size, _VALUES_PER_SCALE * scales.size)
