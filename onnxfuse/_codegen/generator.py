"""What a code generator is given and what it gives back. Nothing here names a target."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from onnx_ir import DataType

from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, extent_of
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Atom, Dim, Symbol, nested_atoms

_Kernel = TypeVar("_Kernel", bound=Kernel)
_Key = TypeVar("_Key", bound=Hashable)
_Cached = TypeVar("_Cached")


@dataclass(frozen=True)
class TensorLayout:
    """How a tensor lies in its buffer, in elements."""

    dtype: DataType
    strides: tuple[Dim, ...]
    offset: Dim = 0
    packed: bool = False  # as a GEMM's mainloop reads it: padded, and on a GPU already rounded
    reduce_range: bool = False  # no pair of its bytes sums to over 128 in magnitude


class TunableConfig(Protocol):
    def settings(self) -> dict[str, int | str]:
        """As a tuning file holds it."""


_Config = TypeVar("_Config", bound=TunableConfig, covariant=True)


class Schedule(NamedTuple, Generic[_Config]):
    """What `onnxfuse tune` chooses: a config, and its split-K or split-KV factor."""

    config: _Config
    splits: int

    def settings(self) -> dict[str, int | str]:
        return {**self.config.settings(), "splits": self.splits}


class Generator(Generic[_Kernel, _Key]):
    """Turns one kernel description into variants, in two steps.

    `select` is cheap and runs for each new range of sizes. `generate` writes source, and runs once for each
    key. It never sees a concrete size, so a variant serves every size that selects its key.
    """

    def __init__(self, kernel: _Kernel, layouts: Mapping[Tensor, TensorLayout]) -> None:
        self.kernel, self.layouts = kernel, layouts
        self._cache: dict[Hashable, Any] = {}

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> _Key:
        """The key of the variant for these sizes. `tuned` is one of the `candidates` to impose."""
        raise NotImplementedError

    def generate(self, key: _Key) -> Variant:
        raise NotImplementedError

    def candidates(self, sizes: Sizes) -> list[Schedule[Any]]:
        """The legal schedules that are worth timing, with the most promising first."""
        return []

    def estimated_seconds(self, sizes: Sizes) -> float:
        raise NotImplementedError

    def cached(self, key: Hashable, make: Callable[[], _Cached]) -> _Cached:
        """For what several variants share, such as a kernel's source."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    @cached_property
    def operands(self) -> list[Tensor]:
        return operands_of(self.kernel)

    @cached_property
    def element_counts(self) -> list[Dim]:
        """Of each tensor and each group of loops."""
        return [*(x.size for x in self.operands), *map(extent_of, self.kernel.loops)]

    @cached_property
    def atoms(self) -> list[Atom]:
        indices = (index for scalar in self.kernel.scalars for index in scalar.indices)
        return nested_atoms(*self.element_counts, *indices)

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The only sizes that matter to this kernel."""
        return sorted(atom for atom in self.atoms if isinstance(atom, Symbol))


def operands_of(kernel: Kernel) -> list[Tensor]:
    """A step's buffers. A launch refers to them by position."""
    return list(dict.fromkeys([*kernel.inputs, *kernel.outputs]))
