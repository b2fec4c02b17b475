"""What the templates share. Sizes and schedules are arguments, so one kernel's code serves them all."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store, extent_of
from onnxfuse._symbolic.expression import Symbol, evaluate, nested_atoms
from onnxfuse._targets.cpu.arch import CpuArch, Tile
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.sweep import Access

# Handing less to another thread takes longer than doing it.
_LEAST_POINTS, _MOST_TASKS = 8192, 256

_Kernel = TypeVar("_Kernel", bound=Kernel)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def share_of(units: int, points_each: int = 1, multiple: int = 1) -> int:
    """How many of the `units` one task takes. The threads have no say, so they cannot change a sum."""
    share = max(ceil_div(_LEAST_POINTS, max(points_each, 1)), ceil_div(units, _MOST_TASKS))
    return ceil_div(share, multiple) * multiple


def task_range(builder: KernelBuilder, first: str, end: str, share: str, count: str) -> str:
    """Declares a task's part of `count` places. `share` names the setting that says how long it is."""
    return (
        f"const Index {first} = task * {builder.setting(share)}, {end} = at_most({first} + {share}, {count});"
    )


class Template(Generic[_Kernel]):
    def __init__(self, kernel: _Kernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> None:
        self.kernel, self.layouts, self.arch = kernel, layouts, arch
        self.frame = Frame()
        self.temporaries: dict[Tensor, str] = {}
        counts = [x.size for x in (*kernel.inputs, *kernel.outputs)] + list(map(extent_of, kernel.loops))
        atoms = nested_atoms(*counts, *(index for scalar in kernel.scalars for index in scalar.indices))
        self.symbols = sorted(atom for atom in atoms if isinstance(atom, Symbol))
        self._functions: dict[Hashable, Function] = {}

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        raise NotImplementedError

    def candidates(self, sizes: Sizes) -> list[Choice]:
        return []

    @property
    def tile(self) -> Tile:
        return self.arch.tiles[0]

    def workspaces(self, sizes: Sizes) -> dict[str, int]:
        return {name: evaluate(x.size, sizes) * byte_size(x.dtype) for x, name in self.temporaries.items()}

    def builder(self) -> KernelBuilder:
        return KernelBuilder(self.layouts, self.arch, self.tile, self.temporaries)

    def function(self, variant: Hashable, write: Callable[[KernelBuilder], Function]) -> Function:
        if variant not in self._functions:
            self._functions[variant] = write(self.builder())
        return self._functions[variant]

    def accesses(self, scalars: Iterable[Scalar], stores: Iterable[Store] = ()) -> list[Access]:
        """All that has an index of its own, in `scalars` and `stores`."""
        stores, kept = list(stores), self.frame.kept
        known = {*self.kernel.supplied, *kept}
        found = walk([*scalars, *(x.value for x in stores)], known.__contains__)
        return [*(kept.get(x, x) for x in found if x in kept or (x.indices and x not in known)), *stores]
