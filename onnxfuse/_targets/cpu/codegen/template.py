"""The base of the CPU templates. Sizes and block sizes are arguments, so one kernel serves all shapes."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store, extent_of
from onnxfuse._symbolic.expression import Symbol, evaluate, nested_atoms
from onnxfuse._targets.cpu.arch import CpuArch, MicroTile
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder, KernelFunction
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.vector_loop import Access

# A smaller task takes longer to hand to another thread than to run.
_MIN_POINTS_PER_TASK, _MAX_TASKS = 8192, 256

_Kernel = TypeVar("_Kernel", bound=Kernel)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def grain_size(units: int, points_each: int = 1, multiple: int = 1) -> int:
    """How many `units` one task takes. It ignores the thread count, so results do not depend on that."""
    grain = max(ceil_div(_MIN_POINTS_PER_TASK, max(points_each, 1)), ceil_div(units, _MAX_TASKS))
    return ceil_div(grain, multiple) * multiple


def task_range(builder: KernelBuilder, first: str, end: str, grain: str, count: str) -> str:
    """Declares a task's range within [0, count). `grain` names the setting that holds its length."""
    return (
        f"const Index {first} = task * {builder.setting(grain)}, "
        f"{end} = index_min({first} + {grain}, {count});"
    )


class Template(Generic[_Kernel]):
    def __init__(self, kernel: _Kernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> None:
        self.kernel, self.layouts, self.arch = kernel, layouts, arch
        self.frame = Frame()
        self.temporaries: dict[Tensor, str] = {}
        counts = [x.size for x in (*kernel.inputs, *kernel.outputs)] + list(map(extent_of, kernel.loops))
        atoms = nested_atoms(*counts, *(index for scalar in kernel.scalars for index in scalar.indices))
        self.symbols = sorted(atom for atom in atoms if isinstance(atom, Symbol))
        self._functions: dict[Hashable, KernelFunction] = {}

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        raise NotImplementedError

    def candidates(self, sizes: Sizes) -> list[Choice]:
        return []

    @property
    def tile(self) -> MicroTile:
        return self.arch.tiles[0]

    def workspaces(self, sizes: Sizes) -> dict[str, int]:
        return {name: evaluate(x.size, sizes) * byte_size(x.dtype) for x, name in self.temporaries.items()}

    def builder(self) -> KernelBuilder:
        return KernelBuilder(self.layouts, self.arch, self.tile, self.temporaries)

    def function(self, variant: Hashable, write: Callable[[KernelBuilder], KernelFunction]) -> KernelFunction:
        if variant not in self._functions:
            self._functions[variant] = write(self.builder())
        return self._functions[variant]

    def accesses(self, scalars: Iterable[Scalar], stores: Iterable[Store] = ()) -> list[Access]:
        """The stores, and the loads and index expressions that `scalars` and `stores` depend on."""
        stores, materialized = list(stores), self.frame.materialized
        known = {*self.kernel.supplied, *materialized}
        found = walk([*scalars, *(x.value for x in stores)], known.__contains__)
        return [
            *(materialized.get(x, x) for x in found if x in materialized or (x.indices and x not in known)),
            *stores,
        ]
