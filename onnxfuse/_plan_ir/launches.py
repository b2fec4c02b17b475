"""Launches, and the choice among a kernel's variants."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from onnx_ir import DataType

from onnxfuse._plan_ir.conditions import Condition, Matcher
from onnxfuse._plan_ir.host_expr import Evaluator, HostExpr, Sizes, evaluate
from onnxfuse._support.locks import cached_property

# HostExpr in a plan, and int once the sizes are known.
_Size = TypeVar("_Size", covariant=True)
Text: TypeAlias = tuple[str | HostExpr, ...]  # words with numbers in between

# Blocks that share a split reduction count their arrivals here, and leave each counter at zero.
COUNTERS = 4096
LAST_COUNTER = COUNTERS - 1  # for all the blocks of a launch; a split tile or row never gets this far


class GlobalScratch(enum.Enum):
    """Small buffers that all kernels of a run share. They are zero when it starts."""

    COUNTERS = enum.auto()  # each stream has its own
    STATUS = enum.auto()  # one bit for each kind of bad data, such as an index that is out of range


# A position in the step's buffers, the name of one of the variant's scratch buffers, or a global one.
BufferRef: TypeAlias = int | str | GlobalScratch


@dataclass(frozen=True)
class KernelSource:
    name: str  # ends in a hash of the source
    kind: str
    source: str
    index_bits: int  # of its scalar parameters


class Im2col(NamedTuple, Generic[_Size]):
    """What TMA's im2col mode adds to a tensor map, for each spatial axis from the innermost out.

    Windows start at `lower`, and then every `traversal_strides` up to `upper` past the last pixel.
    """

    lower: tuple[_Size, ...]
    upper: tuple[_Size, ...]
    traversal_strides: tuple[int, ...]

    def with_sizes(self, value: Callable[[_Size], Any]) -> Im2col[Any]:
        return self._replace(lower=(*map(value, self.lower),), upper=(*map(value, self.upper),))


class TensorMap(NamedTuple, Generic[_Size]):
    """A TMA descriptor. Axes go from the innermost out, and the innermost has no stride."""

    buffer: int  # its position in the launch's buffers
    start: _Size  # in bytes, like the strides
    element_bytes: int
    extents: tuple[_Size, ...]
    strides: tuple[_Size, ...]
    box: tuple[int, ...]  # its rows are as long as the swizzle
    rounds_to_tf32: bool
    im2col: Im2col[_Size] | None = None  # the box is then channels by pixels


class Message(NamedTuple, Generic[_Size]):
    """Bytes of one of a launch's buffers, and the rank that they go to or come from."""

    buffer: int
    start: _Size
    nbytes: _Size
    peer: int


class Transfer(NamedTuple, Generic[_Size]):
    """A collective of one buffer into another, or an "exchange" of messages. MPI or NCCL carries it out."""

    pattern: str
    dtype: DataType  # of what is summed
    sent: tuple[Message[_Size], ...]
    received: tuple[Message[_Size], ...]
    description: tuple[str | _Size, ...]  # all ranks must agree on it


class Launch(NamedTuple, Generic[_Size]):
    """A kernel's parameters are the buffers, the tensor maps and the scalars, in that order.

    On a CPU the grid counts tasks, and `shared_bytes` is each thread's scratch memory.
    """

    kernel: KernelSource | None  # None for a transfer
    buffers: tuple[BufferRef, ...]
    grid: tuple[_Size, ...] = ()
    threads: int = 1
    shared_bytes: _Size | int = 0
    scalars: tuple[_Size, ...] = ()
    tensor_maps: tuple[TensorMap[_Size], ...] = ()
    transfer: Transfer[_Size] | None = None
    schedule: Text = ()  # for the report

    @property
    def name(self) -> str:
        return self.kernel.name if self.kernel else self.kind

    @property
    def kind(self) -> str:
        if self.kernel:
            return self.kernel.kind
        assert self.transfer
        return self.transfer.pattern


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to run a kernel description: its launches, and the scratch buffers that only they use."""

    launches: tuple[Launch[HostExpr], ...]
    scratch: tuple[tuple[str, HostExpr], ...] = ()  # names and bytes
    settings: tuple[tuple[str, str | HostExpr], ...] = ()  # of a tunable schedule, as a tuning file has them
    arithmetic: str | None = None  # what multiplies, where the target has a choice

    @classmethod
    def of(
        cls,
        launches: Iterable[Launch[HostExpr]],
        scratch: Mapping[str, HostExpr] | None = None,
        **fields: Any,
    ) -> Variant:
        """`scratch` may also name buffers that none of the launches takes."""
        launches = tuple(launches)
        taken = {x for launch in launches for x in launch.buffers}
        return cls(launches, tuple(x for x in (scratch or {}).items() if x[0] in taken), **fields)

    def at(self, sizes: Sizes) -> BoundVariant:
        value = dict(zip(self._expressions, self._evaluator(sizes), strict=True)).__getitem__
        launches = [_with_sizes(x, value) for x in self.launches]
        return BoundVariant(self, launches, [value(nbytes) for _, nbytes in self.scratch])

    def settings_at(self, sizes: Sizes) -> dict[str, int | str]:
        return {key: x if isinstance(x, str) else evaluate(x, sizes) for key, x in self.settings}

    @cached_property
    def linkage(self) -> str:
        """Variants that agree on this differ only in numbers, and so share a command list."""
        # As a string, which keeps its hash.
        return repr([*((x.name, x.buffers) for x in self.launches), *(name for name, _ in self.scratch)])

    @cached_property
    def _expressions(self) -> list[HostExpr]:
        found = [nbytes for _, nbytes in self.scratch]
        for launch in self.launches:
            _with_sizes(launch, found.append)
        return list(dict.fromkeys(found))

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._expressions)


class BoundVariant(NamedTuple):
    """A variant at concrete sizes."""

    variant: Variant
    launches: list[Launch[int]]
    scratch_bytes: list[int]


class Rule(NamedTuple):
    conditions: tuple[Condition, ...]
    variant: int


@dataclass(frozen=True, eq=False)
class Dispatch:
    """The variants of one kernel description. Steps that differ only in their buffers share it.

    The first rule whose conditions hold picks the variant. A rule without conditions accepts any size.
    """

    kind: str
    precision: str
    symbols: tuple[str, ...]  # the only sizes that matter to it
    variants: tuple[Variant, ...] = ()
    rules: tuple[Rule, ...] = ()

    def select(self, sizes: Sizes) -> Variant | None:
        number = self._matcher.first(sizes)
        return None if number is None else self.variants[self.rules[number].variant]

    def with_rule(self, conditions: tuple[Condition, ...], variant: Variant) -> Dispatch:
        variants = self.variants if variant in self.variants else (*self.variants, variant)
        rules = (*self.rules, Rule(conditions, variants.index(variant)))
        longer = replace(self, variants=variants, rules=rules)
        vars(longer)["_matcher"] = self._matcher.followed_by(conditions)  # far cheaper than a new one
        return longer

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher([rule.conditions for rule in self.rules])


def text_at(text: Text, sizes: Sizes) -> str:
    return "".join(x if isinstance(x, str) else str(evaluate(x, sizes)) for x in text)


def _with_sizes(launch: Launch[HostExpr], value: Callable[[HostExpr], Any]) -> Launch[Any]:
    """`launch` with `value` applied to each expression that a device needs."""
    kernel, buffers, grid, threads, shared_bytes, scalars, tensor_maps, transfer, schedule = launch
    if tensor_maps:
        tensor_maps = tuple(
            x._replace(
                start=value(x.start),
                extents=(*map(value, x.extents),),
                strides=(*map(value, x.strides),),
                im2col=x.im2col and x.im2col.with_sizes(value),
            )
            for x in tensor_maps
        )
    if transfer:
        sent, received = (
            tuple(x._replace(start=value(x.start), nbytes=value(x.nbytes)) for x in messages)
            for messages in (transfer.sent, transfer.received)
        )
        description = tuple(x if isinstance(x, str) else value(x) for x in transfer.description)
        transfer = transfer._replace(sent=sent, received=received, description=description)
    grid, scalars = (*map(value, grid),), (*map(value, scalars),)
    return Launch(
        kernel, buffers, grid, threads, value(shared_bytes), scalars, tensor_maps, transfer, schedule
    )
