"""The execution plan of one partition. It refers to no graph, tensor or generator."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from onnx_ir import DataType

from onnxfuse._plan_ir.conditions import Condition, Matcher
from onnxfuse._plan_ir.host_expr import SYMBOL, Evaluator, HostExpr, HostOp, Sizes
from onnxfuse._plan_ir.launches import Dispatch
from onnxfuse._support.locks import cached_property

ALIGNMENT = 256  # of every buffer in a workspace

Shape: TypeAlias = tuple[HostExpr, ...]
# What a run gives for an input: its type, its shape, and its elements if the plan reads them as sizes.
# None stands for a value that is no tensor.
InputSpec: TypeAlias = tuple[DataType | None, tuple[int, ...], tuple[Any, ...] | None] | None


class Stream(enum.IntEnum):
    """Launches on one stream run in order. Only a collective that overlaps its GEMMs uses the later two."""

    MAIN = 0
    SECOND = 1  # for every other chunk, which can then start while the one before ends
    TRANSFERS = 2


class BufferKind(enum.Enum):
    INPUT = enum.auto()  # the caller's
    OUTPUT = enum.auto()  # becomes the caller's
    WEIGHT = enum.auto()  # shared by all runs
    TEMPORARY = enum.auto()  # in the run's workspace


class Buffer(NamedTuple):
    kind: BufferKind
    name: str
    dtype: DataType
    nbytes: HostExpr
    offset: HostExpr = 0  # of a temporary


class Input(NamedTuple):
    name: str
    dtype: DataType | None  # None if it is no tensor
    shape: Shape = ()
    elements: Shape | None = None  # of a list of sizes
    buffer: int | None = None  # None if no kernel reads it


class Output(NamedTuple):
    """Either a buffer holds it, or the host computes its elements."""

    name: str
    dtype: DataType
    shape: Shape
    buffer: int | None = None
    elements: tuple[HostExpr, ...] = ()


class Step(NamedTuple):
    label: str  # the id of its fused op, or the name of its node
    dispatch: int
    buffers: tuple[int, ...]
    writes: tuple[int, ...]  # those of them that it stores to
    stream: Stream = Stream.MAIN
    waits: tuple[int, ...] = ()  # steps on other streams that must finish first


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    """Valid for all inputs that `sizes_for` accepts. Each symbol is a dimension or an element of an input."""

    arch: str
    inputs: tuple[Input, ...]
    guards: tuple[Condition, ...]
    buffers: tuple[Buffer, ...]
    temporary_bytes: HostExpr
    dispatches: tuple[Dispatch, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    def sizes_for(self, specs: Sequence[InputSpec]) -> Sizes | None:
        """The value of each symbol, or None if the plan does not suit these inputs."""
        return self._signature.match(specs)

    def allows(self, sizes: Sizes) -> bool:
        """Whether `sizes` pass the guards."""
        return self._signature.allows(sizes)

    @cached_property
    def symbols(self) -> dict[str, tuple[int, int]]:
        """For each, the first input that gives it, and its place in that one's dimensions and elements."""
        found: dict[str, tuple[int, int]] = {}
        for number, x in enumerate(self.inputs):
            for place, dim in enumerate((*x.shape, *(x.elements or ()))):
                if name := _symbol_in(dim):
                    found.setdefault(name, (number, place))
        return found

    @cached_property
    def _signature(self) -> "_Signature":
        return _Signature(self.inputs, self.guards)


def _symbol_in(dim: HostExpr) -> str | None:
    """The name of the symbol that `dim` is, or is the negative of."""
    if isinstance(dim, HostOp) and dim.op == "-" and dim.operands[0] == 0:
        dim = dim.operands[1]
    return dim.operands[0] if isinstance(dim, HostOp) and dim.op == SYMBOL else None


class _Signature:
    def __init__(self, inputs: Sequence[Input], guards: Sequence[Condition]) -> None:
        # The tensors of a decoder's cache are all alike, and are then matched once.
        numbers: dict[tuple[DataType | None, Shape, Shape | None], int] = {}
        self._firsts = [numbers.setdefault(x[1:4], number) for number, x in enumerate(inputs)]
        self._distinct = [(number, inputs[number]) for number in numbers.values()]
        dims = [dim for _, x in self._distinct for dim in (*x.shape, *(x.elements or ()))]
        self._symbols = {name: place for place, dim in enumerate(dims) if (name := _symbol_in(dim))}
        self._dims, self._guards = Evaluator(dims), Matcher([guards])

    def match(self, specs: Sequence[InputSpec]) -> Sizes | None:
        if [specs[first] for first in self._firsts] != list(specs):
            return None
        dims: list[int] = []
        for number, expected in self._distinct:
            dtype, shape, elements = specs[number] or (None, (), None)
            if (dtype, len(shape)) != (expected.dtype, len(expected.shape)):
                return None
            if expected.elements is not None and shape != expected.shape:
                return None
            dims += (*shape, *(elements or ()))
        sizes = {name: abs(dims[place]) for name, place in self._symbols.items()}
        try:
            fits = min(sizes.values(), default=1) >= 1 and self._dims(sizes) == dims
        except ZeroDivisionError:
            return None
        return sizes if fits and self.allows(sizes) else None

    def allows(self, sizes: Sizes) -> bool:
        try:
            return self._guards.first(sizes) is not None
        except ZeroDivisionError:
            return False
