"""Checks each fused op against its own body, on the values that its kernels really read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.edges import reads
from onnxfuse._runtime.debug.observation import Observation
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import Comparison
from onnxfuse._verify.pieces import Pieces


@dataclass(eq=False)
class Unit:
    """A fused op, or a node outside any, with those of its results that were seen."""

    owner: FusedOp | ir.Node
    checker: "Checker"
    outputs: list[ir.Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.owner.id if isinstance(self.owner, FusedOp) else self.owner.name or ""


@dataclass
class KernelCheck:
    """Each fused op counts once, however many trips of a Loop it was checked in."""

    checked: set[FusedOp | ir.Node] = field(default_factory=set)
    unchecked: set[FusedOp | ir.Node] = field(default_factory=set)  # ONNX Runtime cannot run their bodies
    wrong: dict[Unit, Comparison] = field(default_factory=dict)
    worst: tuple[Unit, float] | None = None  # of the right ones, with its error as a share of its scale


class Checker(Pieces):
    def __init__(self, seen: Observation, precision: str) -> None:
        super().__init__(seen.model, seen.values, seen.constants, precision)
        self.seen = seen
        owners = {node: x for x in seen.fused_ops for node in x.nodes}
        units: dict[FusedOp | ir.Node, Unit] = {}
        for node in seen.graph:
            for value in (x for x in node.outputs if x in seen.traced):
                owner = owners.get(node, node)
                units.setdefault(owner, Unit(owner, self)).outputs.append(value)
        self.units = list(units.values())

    def suspects(self, unit: Unit) -> list[FusedOp]:
        """Its own fused op, and those that store straight into its results."""
        nodes = set(self.piece(unit.outputs).nodes)
        return [x for x in self.seen.fused_ops if not nodes.isdisjoint(x.nodes)]

    def exceeds_float16(self, unit: Unit) -> bool:
        """Whether its body, in ONNX Runtime, reads or makes a finite value that float16 cannot hold."""
        piece = self.piece(unit.outputs)
        made = [x for node in piece.nodes for x in node.outputs if x.name]
        read = [x for node in piece.nodes for x in reads(node) if x in self.seen.constants]
        values = [*self.feeds(piece).values(), *self.expected(replace(piece, outputs=made))]
        values += (self.seen.constants[x].numpy() for x in read)
        return any(
            (np.abs(x[np.isfinite(x)]) > np.finfo(np.float16).max).any()
            for x in values
            if getattr(x, "dtype", None) == np.float32
        )


def check_kernels(
    observations: Iterable[Observation], precision: str, on_step: Callable[[str], None] = lambda _: None
) -> KernelCheck:
    found, blamed = KernelCheck(), set[FusedOp | ir.Node]()
    units = [unit for seen in observations for unit in Checker(seen, precision).units]
    for number, unit in enumerate(units, 1):
        on_step(f"checking op {number:,} of {len(units):,}")
        if unit.owner in blamed:
            continue
        try:
            comparisons = unit.checker.check(unit.outputs)
        except InputError:
            found.unchecked.add(unit.owner)
            continue
        found.checked.add(unit.owner)
        for comparison in comparisons:
            if comparison.mismatch:
                found.wrong.setdefault(unit, comparison)
                blamed.add(unit.owner)
            elif comparison.relative_error > (found.worst[1] if found.worst else 0):
                found.worst = unit, comparison.relative_error
    return found
