"""What a code generator is given and what it gives back. Neither side names a device."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from onnx_ir import DataType

from onnxfuse._ir.tensor import Tensor
from onnxfuse._symbolic.expression import Atom, Dim, Symbol

Sizes = Mapping[Atom, int]

# Blocks that finish a split sum count their arrivals here, and leave each counter at zero.
COUNTERS = 4096
LAST_COUNTER = COUNTERS - 1  # for all the blocks of a launch; a split tile or row never gets this far
# Rows of a packed operand are padded with zeros to a multiple of this many bytes.
PACKED_ROW_BYTES = 128


@dataclass(frozen=True)
class TensorLayout:
    """How a tensor lies in its buffer, in elements."""

    dtype: DataType
    strides: tuple[Dim, ...]
    offset: Dim = 0
    packed: bool = False  # as a product's main loop reads it: padded, and on a GPU already rounded
    reduce_range: bool = False  # its bytes are all from -64 to 64


@dataclass(frozen=True)
class Code:
    name: str
    source: str


class GlobalScratch(enum.Enum):
    """Small buffers that all kernels share."""

    COUNTERS = enum.auto()
    SECOND_COUNTERS = enum.auto()  # in their place, for launches on the second stream
    STATUS = enum.auto()  # set when a looked-up index is out of range


# A string names a workspace, which lives as long as the launches of one kernel description that use it.
Buffer = Tensor | GlobalScratch | str


class Boxes(NamedTuple):
    """A buffer as Hopper's copy unit sees it. Axes go from the innermost out, which has no stride."""

    buffer: int  # its place among the call's buffers
    start: int  # in bytes, like the strides
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # its lines are as long as the swizzle
    rounds_to_tf32: bool


class Choice(NamedTuple):
    """One of a template's schedules, and how many blocks share each of its sums."""

    schedule: Any
    splits: int

    def settings(self) -> dict[str, int | str]:
        """As a tuning file holds it."""
        return {**self.schedule.settings(), "splits": self.splits}


class Message(NamedTuple):
    """Bytes of one of a call's buffers, and the rank that they go to or come from."""

    buffer: int
    start: int
    nbytes: int
    peer: int


class Transfer(NamedTuple):
    """A collective of one buffer into another, or an "exchange" of messages."""

    pattern: str
    dtype: DataType  # of what is summed
    sent: tuple[Message, ...]
    received: tuple[Message, ...]
    terms: str  # the same on all ranks


class KernelCall(NamedTuple):
    """The kernel's parameters are the buffers, the boxes and the numbers, in that order.

    On a processor the grid counts tasks, and `shared_bytes` is each thread's scratch memory.
    """

    code: Code
    kind: str
    schedule: str  # in words, for the report
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    buffers: tuple[Buffer, ...]
    boxes: tuple[Boxes, ...]
    numbers: tuple[Any, ...]
    workspaces: Mapping[str, int]  # their bytes
    choice: Choice | None
    transfer: Transfer | None = None  # if it is that, and no kernel


class Generator(Protocol):
    """The calls that run one kernel description. Sizes of one class get the same code."""

    symbols: list[Symbol]  # the only sizes that matter to it

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        """`choice` is one of the candidates, to take in place of the default."""

    def candidates(self, sizes: Sizes) -> list[Choice]:
        """What is worth timing, with the most promising first."""


class GpuGenerator(Generator, Protocol):
    def math_at(self, sizes: Sizes) -> str:
        """What computes its products, in the default schedule."""

    def estimated_seconds(self, sizes: Sizes) -> float: ...

    def floor_seconds(self, sizes: Sizes) -> float:
        """The roofline: the time of its traffic or of its products, at the device's peak."""
