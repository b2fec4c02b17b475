"""Checks each fused op against its own body, on the values that its kernels really read.

So no error is carried from one op to the next, and the kernels that are checked are the ones that ran.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._fusion.file_format import FusedOp
from onnxfuse._graph.edges import nested_graphs, reads, subgraphs
from onnxfuse._graph.extract import extract
from onnxfuse._graph.load import load_model
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._ops.table import Kind, find_op
from onnxfuse._runtime.observation import Observation
from onnxfuse._runtime.values import dtype_of
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.sensitivity import ROUNDING, as_if_rounded, is_explained
from onnxfuse._verify.tolerance import Tolerance

# Rounding may give the next code to this share of a quantized tensor, or turn this share of other decisions.
_MOST_NEXT_CODES, _MOST_TURNED = 0.2, 0.002
# A tolerance follows the largest value, so a fault among the small ones shows only in the typical error.
_MOST_TYPICAL_ROUNDINGS, _LEAST_TYPICAL_FAULT = 4, 3e-5
_NEGLIGIBLE = 1e-6  # ONNX Runtime's own approximations are off by nearly that


@dataclass(eq=False)
class Unit:
    """A fused op, or a node outside any, with those of its results that were seen."""

    owner: FusedOp | ir.Node
    outputs: list[ir.Value] = field(default_factory=list)


@dataclass
class Piece:
    """All that lies between some seen values and the seen values before them."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


@dataclass
class KernelCheck:
    checked: int = 0
    unchecked: int = 0  # ONNX Runtime cannot run their bodies
    wrong: dict[Unit, Comparison] = field(default_factory=dict)  # in the order in which they ran
    worst: tuple[Unit, float] | None = None  # of the right ones, with its error as a share of its scale


class Checker:
    def __init__(self, seen: Observation, precision: str) -> None:
        self.seen, self.precision = seen, precision
        self.owners: dict[ir.Node, FusedOp] = {node: x for x in seen.fused_ops for node in x.nodes}
        self._places = {node: place for place, node in enumerate(seen.model.graph)}
        units: dict[FusedOp | ir.Node, Unit] = {}
        for node in (x for x in seen.model.graph if x not in seen.left):
            for value in (
                x for x in node.outputs if x in seen.schedules or (x in seen.values and subgraphs(node))
            ):
                owner = self.owners.get(node, node)
                units.setdefault(owner, Unit(owner)).outputs.append(value)
        self.units = list(units.values())

    def check_all(self) -> KernelCheck:
        found = KernelCheck()
        for unit in self.units:
            piece = self.piece([unit])
            try:
                comparisons = self.judged(
                    [self.seen.values[x] for x in piece.outputs], piece, self.expected(piece)
                )
            except InputError:
                found.unchecked += 1
                continue
            found.checked += 1
            for comparison in comparisons:
                if comparison.mismatch:
                    found.wrong.setdefault(unit, comparison)
                elif comparison.relative_error > (found.worst[1] if found.worst else 0):
                    found.worst = unit, comparison.relative_error
        return found

    def judged(self, ours: Iterable[Any], piece: Piece, expected: list[Any]) -> list[Comparison]:
        """An op that rounding alone moves as far, as it does a difference of large sums, is not wrong."""
        multiplies = any(subgraphs(x) or ((op := find_op(x)) and op.kind == Kind.ANCHOR) for x in piece.nodes)
        precision = "fp32" if self.precision == "tf32" and not multiplies else self.precision
        found = list(self._compared(ours, piece, expected, precision))
        if not any(x.mismatch and x.largest_error is not None for x in found):
            return found
        model, feeds = as_if_rounded(load_model(self.model(piece)), self.feeds(piece), precision)
        moves = list(
            self._compared(
                run_session(open_session(model, optimize=False), None, feeds), piece, expected, precision
            )
        )
        return [replace(x, mismatch=None) if x.largest_error and is_explained(x, moves) else x for x in found]

    def piece(self, units: Collection[Unit], outputs: list[ir.Value] | None = None) -> Piece:
        inner = [value for unit in units for value in unit.outputs]
        nodes, inputs, pending = set[ir.Node](), dict[ir.Value, None](), list(outputs or inner)
        while pending:
            value = pending.pop()
            if isinstance(self.seen.values.get(value), np.ndarray) and value not in inner:
                inputs[value] = None
            elif value not in self.seen.constants and (node := value.producer()) and node not in nodes:
                nodes.add(node)
                pending += reads(node)
        made = {value for node in nodes for value in node.outputs}
        return Piece(
            sorted(nodes, key=self._places.__getitem__),
            [x for x in inputs if x not in made],
            outputs or inner,
        )

    def suspects(self, unit: Unit) -> list[FusedOp]:
        """Its own fused op, those that store straight into its results, and those in its bodies."""
        nodes = self.piece([unit]).nodes
        bodies = {inner for node in nodes for body in subgraphs(node) for inner in nested_graphs(body)}
        return [
            x for x in self.seen.fused_ops if x.nodes[0].graph in bodies or not set(nodes).isdisjoint(x.nodes)
        ]

    def model(self, piece: Piece) -> onnx.ModelProto:
        seen = self.seen
        types = {x: ir.TensorType(dtype_of(seen.values[x]) or ir.DataType.UNDEFINED) for x in piece.inputs}
        try:
            return extract(seen.model, piece.nodes, types, piece.outputs, seen.constants)
        except KeyError as error:
            raise InputError("it reads an input that is not a tensor") from error

    def feeds(self, piece: Piece) -> dict[str, Any]:
        return {x.name or "": self.seen.values[x] for x in piece.inputs}

    def expected(self, piece: Piece) -> list[Any]:
        return run_session(open_session(self.model(piece), optimize=False), None, self.feeds(piece))

    def _compared(
        self, ours: Iterable[Any], piece: Piece, expected: list[Any], precision: str
    ) -> Iterator[Comparison]:
        rounds = any("float" in self.seen.values[x].dtype.name for x in piece.inputs) or any(
            "uantize" in node.op_type or node.op_type.startswith("QLinear") for node in piece.nodes
        )
        for value, found, wanted in zip(piece.outputs, ours, expected, strict=True):
            if rounds and _is_only_rounded_otherwise(found, wanted):
                continue
            for x in compare(
                value.name or "", found, wanted, Tolerance(atol=_NEGLIGIBLE, precision=precision)
            ):
                most = max(_MOST_TYPICAL_ROUNDINGS * ROUNDING[precision], _LEAST_TYPICAL_FAULT)
                is_off = (
                    wanted.dtype == np.float32
                    and x.typical_error > most
                    and (x.largest_error or 0) > _NEGLIGIBLE
                )
                yield (
                    replace(x, mismatch=x.mismatch or f"its typical error is {x.typical_error:.1e}")
                    if is_off
                    else x
                )


def _is_only_rounded_otherwise(found: Any, wanted: Any) -> bool:
    if not isinstance(found, np.ndarray) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    name, differs = found.dtype.name, found != wanted
    if "float" in name and found.itemsize > 1:
        return False
    if (
        found.itemsize == 1
        and "int" in name
        and np.abs(found.astype(int) - wanted.astype(int)).max(initial=0) <= 1
    ):
        return bool(differs.sum() <= max(_MOST_NEXT_CODES * differs.size, 1))
    return bool(differs.sum() <= _MOST_TURNED * differs.size)
