"""Checks each fused op against its own body, on the values that its kernels really read.

So no error is carried from one op to the next, and the kernels that are checked are the ones that ran.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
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
from onnxfuse._verify.rounding import NEGLIGIBLE, Probes, differs_only_in_ties, is_typically_off
from onnxfuse._verify.tolerance import Tolerance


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
        names = [x.name or "" for x in piece.outputs]
        given, wanted = (dict(zip(names, x, strict=True)) for x in (ours, expected))
        if self._requantizes(piece):
            given = {
                name: y if differs_only_in_ties(given[name], y) else given[name] for name, y in wanted.items()
            }
        found = list(_compared(given, wanted, precision))
        if not any(x.mismatch for x in found):
            return found
        settled = Probes(load_model(self.model(piece)), self.feeds(piece), precision).settled(given, wanted)
        wrong = {x.name for x in _compared(settled, wanted, precision) if x.mismatch}
        return [x if x.name in wrong else replace(x, mismatch=None) for x in found]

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

    def exceeds_float16(self, unit: Unit) -> bool:
        """Whether its body, in ONNX Runtime, reads or makes a finite value that float16 cannot hold."""
        piece = self.piece([unit])
        made = [x for node in piece.nodes for x in node.outputs if x.name]
        read = [x for node in piece.nodes for x in reads(node) if x in self.seen.constants]
        values = [*self.feeds(piece).values(), *self.expected(replace(piece, outputs=made))]
        values += (self.seen.constants[x].numpy() for x in read)
        return any(
            (np.abs(x[np.isfinite(x)]) > np.finfo(np.float16).max).any()
            for x in values
            if getattr(x, "dtype", None) == np.float32
        )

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

    def _requantizes(self, piece: Piece) -> bool:
        reads_codes = any(self.seen.values[x].dtype.name in ("int8", "uint8") for x in piece.inputs)
        return any(
            x.op_type.startswith(("QLinear", "QGemm")) or (reads_codes and x.op_type == "QuantizeLinear")
            for x in piece.nodes
        )


def _compared(ours: Mapping[str, Any], expected: Mapping[str, Any], precision: str) -> Iterator[Comparison]:
    for name, wanted in expected.items():
        for x in compare(name, ours[name], wanted, Tolerance(atol=NEGLIGIBLE, precision=precision)):
            if (
                not x.mismatch
                and getattr(wanted, "dtype", None) == np.float32
                and is_typically_off(x, precision)
            ):
                x = replace(x, mismatch=f"its typical error is {x.typical_error:.1e}")
            yield x
