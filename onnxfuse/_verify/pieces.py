"""Check each intermediate value of a run against its nodes, run on the values that preceded it.

Both sides start from the same inputs, so no error is carried from one op to the next.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import reads, subgraphs
from onnxfuse._graph.extract import extract
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.onnx_runtime import run_session
from onnxfuse._graph.passes.constants import Constants
from onnxfuse._ops.registry import Kind, find_op
from onnxfuse._runtime.values import dtype_of
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.diagnosis.rounding import Probes, differs_only_in_ties, is_typically_off
from onnxfuse._verify.reference import open_reference, outputs_of
from onnxfuse._verify.shortcuts import with_int8_activations, without_shortcuts
from onnxfuse._verify.tolerance import NEGLIGIBLE, Tolerance

_LEVELLING = {
    *("Erf", "Tanh", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Swish", "FusedConv"),
    *("Softplus", "Mish", "Elu", "Selu", "Celu"),
}


@dataclass
class Piece:
    """The subgraph between some observed values and the observed values before them."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


class Pieces:
    """Cuts `model` into pieces. `values` are the observed arrays, keyed by its values."""

    def __init__(
        self, model: ir.Model, values: Mapping[ir.Value, Any], constants: Constants, precision: str
    ) -> None:
        self._model, self._values, self._constants, self.precision = model, values, constants, precision
        self._places = {node: place for place, node in enumerate(model.graph.all_nodes())}

    def piece(self, outputs: Sequence[ir.Value], inner: Collection[ir.Value] = ()) -> Piece:
        """The piece that ends at `outputs`. It recomputes the `inner` values, though they were observed."""
        nodes, inputs, pending = set[ir.Node](), dict[ir.Value, None](), list(outputs)
        while pending:
            value = pending.pop()
            if isinstance(self._values.get(value), np.ndarray) and value not in (*outputs, *inner):
                inputs[value] = None
            elif value not in self._constants and (node := value.producer()) and node not in nodes:
                nodes.add(node)
                pending += reads(node)
        made = {value for node in nodes for value in node.outputs}
        return Piece(
            sorted(nodes, key=self._places.__getitem__), [x for x in inputs if x not in made], list(outputs)
        )

    def check(self, outputs: Sequence[ir.Value]) -> list[Comparison]:
        return self.judged([self._values[x] for x in outputs], self.piece(outputs))

    def judged(self, ours: Iterable[Any], piece: Piece) -> list[Comparison]:
        """Compare `ours`, excusing what rounding alone explains, as in a difference of large sums."""
        multiplies = any(subgraphs(x) or ((op := find_op(x)) and op.kind == Kind.ANCHOR) for x in piece.nodes)
        levels_off = any(subgraphs(x) or x.op_type in _LEVELLING for x in piece.nodes)
        # That would pass anything in a tiny result, so the model's own must come straight from such an op.
        makers = (x.producer() for x in piece.outputs if x in self._model.graph.outputs)
        levels_off &= all(x is not None and x.op_type in _LEVELLING for x in makers)
        precision = "fp32" if self.precision == "tf32" and not multiplies else self.precision
        tolerance = Tolerance(atol=NEGLIGIBLE, precision=precision, negligible=NEGLIGIBLE * levels_off)
        names = [x.name or "" for x in piece.outputs]
        given, wanted = (dict(zip(names, x, strict=True)) for x in (ours, self.expected(piece)))
        if self._requantizes(piece):
            given = {
                name: y if differs_only_in_ties(given[name], y) else given[name] for name, y in wanted.items()
            }
        found = list(_compared(given, wanted, tolerance))
        if not any(x.mismatch for x in found):
            return found
        model, feeds = load_model(self.model(piece)), self.feeds(piece)
        exact, shortcuts = without_shortcuts(model)
        others = []
        for other in filter(None, (exact if shortcuts else None, with_int8_activations(model))):
            found = list(_compared(given, wanted := outputs_of(other, feeds), tolerance))
            if not any(x.mismatch for x in found):
                return found
            others.append((other, wanted, found))
        if others:
            model, wanted, found = min(others, key=lambda x: max(y.typical_error for y in x[2]))
        probes = Probes(model, feeds, precision)
        unsettled = [x for x in _compared(probes.settled(given, wanted), wanted, tolerance) if x.mismatch]
        wrong = {x.name for x in unsettled if not probes.is_noise(x.name, given, wanted)}
        return [x if x.name in wrong else replace(x, mismatch=None) for x in found]

    def model(self, piece: Piece) -> onnx.ModelProto:
        types = {x: ir.TensorType(dtype_of(self._values[x]) or ir.DataType.UNDEFINED) for x in piece.inputs}
        try:
            return extract(self._model, piece.nodes, types, piece.outputs, self._constants)
        except KeyError as error:
            raise InputError("it reads an input that is not a tensor") from error

    def feeds(self, piece: Piece) -> dict[str, Any]:
        return {x.name or "": self._values[x] for x in piece.inputs}

    def expected(self, piece: Piece) -> list[Any]:
        return run_session(open_reference(self.model(piece)), None, self.feeds(piece))

    def _requantizes(self, piece: Piece) -> bool:
        reads_codes = any(self._values[x].dtype.name in ("int8", "uint8") for x in piece.inputs)
        return any(
            x.op_type.startswith(("QLinear", "QGemm")) or (reads_codes and x.op_type == "QuantizeLinear")
            for x in piece.nodes
        )


def _compared(
    ours: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance
) -> Iterator[Comparison]:
    for name, wanted in expected.items():
        for x in compare(name, ours[name], wanted, tolerance):
            if (
                not x.mismatch
                and getattr(wanted, "dtype", None) == np.float32
                and is_typically_off(x, tolerance)
            ):
                x = replace(x, mismatch=f"its typical error is {x.typical_error:.1e}")
            yield x
