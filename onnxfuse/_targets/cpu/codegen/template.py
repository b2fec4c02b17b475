"""The base of the CPU templates. Sizes and block sizes are arguments, so one kernel serves all shapes."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Generator, TensorLayout
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host, maximum, round_up
from onnxfuse._plan_ir.launches import Launch, Variant
from onnxfuse._targets.cpu.arch import CpuArch, MicroTile
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.vector_loop import Access

# A smaller task takes longer to hand to another thread than to run.
_MIN_POINTS_PER_TASK, _MAX_TASKS = 8192, 256

_Kernel = TypeVar("_Kernel", bound=Kernel)
_Key = TypeVar("_Key", bound=Hashable)


def grain_size(units: HostExpr, points_each: HostExpr = 1, multiple: int = 1) -> HostExpr:
    """How many `units` one task takes. It ignores the thread count, so results do not depend on that."""
    grain = maximum(ceil_div(_MIN_POINTS_PER_TASK, maximum(points_each, 1)), ceil_div(units, _MAX_TASKS))
    return round_up(grain, multiple)


def even_block(count: HostExpr, limit: HostExpr, unit: HostExpr) -> HostExpr:
    """The size of the fewest equal blocks of whole `unit`s that cover `count` and do not exceed `limit`."""
    blocks = maximum(ceil_div(count, maximum(limit // unit, 1) * unit), 1)
    return round_up(ceil_div(count, blocks), unit)


def task_range(builder: KernelBuilder, first: str, end: str, grain: str, count: str) -> str:
    """Declares a task's range within [0, count). `grain` names the setting that holds its length."""
    return (
        f"const Index {first} = task * {builder.setting(grain)}, "
        f"{end} = index_min({first} + {grain}, {count});"
    )


class Template(Generator[_Kernel, _Key]):
    def __init__(self, kernel: _Kernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> None:
        super().__init__(kernel, layouts)
        self.arch, self.frame = arch, Frame()
        self.temporaries: dict[Tensor, str] = {}

    @property
    def tile(self) -> MicroTile:
        return self.arch.tiles[0]

    def variant(
        self, *launches: Launch[HostExpr], arithmetic: str | None = None, **scratch: HostExpr
    ) -> Variant:
        temporaries = {name: host(x.size * byte_size(x.dtype)) for x, name in self.temporaries.items()}
        return Variant.of(launches, scratch | temporaries, arithmetic=arithmetic)

    def builder(self) -> KernelBuilder:
        return KernelBuilder(self.layouts, self.operands, self.arch, self.tile, self.temporaries)

    def function(self, key: Hashable, write: Callable[[KernelBuilder], KernelFunction]) -> KernelFunction:
        return self.cached(key, lambda: write(self.builder()))

    def accesses(self, scalars: Iterable[Scalar], stores: Iterable[Store] = ()) -> list[Access]:
        """The stores, and the loads and index expressions that `scalars` and `stores` depend on."""
        stores, materialized = list(stores), self.frame.materialized
        known = {*self.kernel.supplied, *materialized}
        found = walk([*scalars, *(x.value for x in stores)], known.__contains__)
        return [
            *(materialized.get(x, x) for x in found if x in materialized or (x.indices and x not in known)),
            *stores,
        ]
