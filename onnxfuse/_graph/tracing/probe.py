"""Learn the shapes that nothing else tells, by running a node in ONNX Runtime on example inputs.

What ONNX Runtime can run differs between builds, so this never decides what a fused file holds.
"""

import contextlib
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.edges import reads, subgraphs
from onnxfuse._graph.onnx_runtime import extract, open_session, run_session
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.infer import Guess
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import ShapeTensor
from onnxfuse._support.errors import InputError

_MOST_NODES = 64  # in one run, since a sequence has to be made by the nodes before
_MOST_INPUT_BYTES = 2**28  # with the weights


class Prober:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._found: dict[Hashable, dict[ir.Value, Guess]] = {}
        self._failed: set[ir.Node] = set()

    @property
    def has_answered(self) -> bool:
        return any(self._found.values())

    def outputs(self, trace: Trace, node: ir.Node) -> dict[ir.Value, Guess]:
        """The types and shapes of the node's tensor outputs, or nothing if it cannot be run."""
        nodes = _with_unknown_sources(trace, node)
        if not nodes or not self._failed.isdisjoint(nodes) or any(map(_may_not_end, nodes)):
            return {}
        made, constants = {x for one in nodes for x in one.outputs}, trace.context.constants
        inputs = {x: None for one in nodes for x in reads(one) if x not in made}
        fed = [x for x in inputs if x not in constants]
        key = (node, *(tuple(map(trace.shape_env.hint, trace[x].shape)) for x in fed))
        if key not in self._found and sum(map(trace.nbytes, inputs)) <= _MOST_INPUT_BYTES:
            self._failed.add(node)
            with contextlib.suppress(InputError):
                self._found[key] = self._run(trace, nodes, fed)
                self._failed.remove(node)
        return self._found.get(key, {})

    def _run(self, trace: Trace, nodes: list[ir.Node], fed: list[ir.Value]) -> dict[ir.Value, Guess]:
        outputs = [value for value in nodes[-1].outputs if value.name]
        types = {value: ir.TensorType(trace[value].dtype) for value in fed}
        model = extract(self._model, nodes, types, outputs, trace.context.constants)
        session = open_session(model, optimize=False, threads=1)
        results = run_session(session, None, {x.name or "": _example_input(trace, x) for x in fed})
        return {
            value: Guess(ir.DataType.from_numpy(x.dtype), list(x.shape))
            for value, x in zip(outputs, results, strict=True)
            if isinstance(x, np.ndarray)
        }


def _with_unknown_sources(trace: Trace, last: ir.Node) -> list[ir.Node]:
    """`last` and the producers of its inputs that are not known tensors, or nothing if one is missing."""
    nodes, pending = {last}, [last]
    while pending:
        for value in (x for x in reads(pending.pop()) if trace.find(x) is None):
            producer = value.producer()
            if producer is None or producer.graph is not last.graph or len(nodes) == _MOST_NODES:
                return []
            pending += [producer] * (producer not in nodes)
            nodes.add(producer)
    return [x for x in trace.context.nodes if x in nodes] if len(nodes) > 1 else [last]


def _may_not_end(node: ir.Node) -> bool:
    return is_op(node, "Loop") or any(is_op(x, "Loop") for body in subgraphs(node) for x in body.all_nodes())


def _example_input(trace: Trace, value: ir.Value) -> np.ndarray:
    """An array of ones, which are valid as a count, a size, a scale and a divisor."""
    tensor, hint = trace[value], trace.shape_env.hint
    shape, dtype = tuple(map(hint, tensor.shape)), tensor.dtype
    if isinstance(tensor, ShapeTensor):
        numbers = list(map(hint, tensor.values)) if dtype.is_integer() else tensor.values
        return np.array(numbers, dtype.numpy()).reshape(shape)
    return np.full(shape, "1" if dtype == ir.DataType.STRING else 1, dtype.numpy())
