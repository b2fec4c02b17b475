"""A stage at concrete sizes, as plain data.

What is long, the launches and where their tensors lie, is an Arrangement, which serves many sizes. What
changes with every size is short, since all layers share it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import GlobalScratch, KernelCall
from onnxfuse._codegen.weights import Weight
from onnxfuse._lowering.collectives.ring import Stream


class Slot(NamedTuple):
    """Bytes of the arena."""

    offset: int
    measure: int  # where a plan's `nbytes` says how many


class Narrowed(NamedTuple):
    """A float32 tensor that a launch finds in half width, or rounds to it. `dtype` is how it is stored."""

    name: str
    slot: Slot
    dtype: ir.DataType


class Launch(NamedTuple):
    step: int  # of the stage
    call: int  # of a plan's calls
    places: tuple[Slot | Weight | GlobalScratch, ...]  # of the call's buffers
    writes: frozenset[Slot]
    claims: tuple[Slot, ...]  # slots that change owner here, so that what they held is no longer valid
    narrowed: tuple[Narrowed, ...]
    stream: Stream  # whose launches run in order
    waits: tuple[int, ...]  # the places of launches on other streams that must finish first


class Result(NamedTuple):
    place: Slot | Weight
    dtype: ir.DataType
    shape: int  # of a plan's shapes


@dataclass(frozen=True, eq=False)
class Arrangement:
    launches: list[Launch]
    arena_bytes: int
    room: list[int]  # the most that each of a plan's `nbytes` may be
    inputs: dict[ir.Value, Slot]
    outputs: dict[ir.Value, Result]


class LaunchPlan(NamedTuple):
    arrangement: Arrangement
    calls: list[KernelCall]
    nbytes: list[int]
    shapes: list[tuple[int, ...]]
    known: dict[ir.Value, np.ndarray]  # the outputs that the host worked out
