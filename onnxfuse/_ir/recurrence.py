"""The primitive of recurrent networks: states that are multiplied by a matrix and updated, step by step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Reader, Tensor
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index

# From an index (time, direction, sequence, unit), each gate's product and each state, to the new states.
Update: TypeAlias = Callable[[Reader, Index, Sequence[Scalar], Sequence[Scalar]], Sequence[Scalar]]


@dataclass(frozen=True)
class Stage:
    """Multiplies the state numbered `source` by `weight`, which is (direction, gate and unit, unit)."""

    source: int
    weight: Tensor
    update: Update


@dataclass(frozen=True, eq=False)
class Cell:
    """What each step does. Sequences and directions are independent."""

    steps: Dim
    initial: tuple[Tensor, ...]  # each state, as (direction, sequence, unit)
    stages: tuple[Stage, ...]
    forward: int  # how many directions run forward in time; the others run backward


@dataclass(eq=False, repr=False)
class Recurrence(Tensor):
    """A cell's first state after each step or, with `final`, the state of that number after the last step."""

    cell: Cell
    final: int | None = None
