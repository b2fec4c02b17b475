"""The base of the CUDA templates: specialization, vector widths, estimates and a code cache."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Generator, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering import cost
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store
from onnxfuse._plan_ir.host_expr import HostExpr, Number, Sizes, ceil_div, host, maximum
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.bounds import undominated
from onnxfuse._symbolic.expression import Dim, Division, Symbol, Variable, evaluate, leaves_of
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import Family, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter

VECTOR_BYTES = 16
# Half the range of an int, which leaves room for indices in the padding and past a ragged edge.
_INT32_INDEX_LIMIT = 2**30

_Kernel = TypeVar("_Kernel", bound=Kernel)
_Key = TypeVar("_Key", bound=Hashable)


def busy_splits(steps: Number, limit: Number) -> Number:
    """The most splits of a loop, up to `limit`, that leave no block without a step."""
    return ceil_div(steps, ceil_div(steps, limit))


def next_power_of_two(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


class Template(Generator[_Kernel, _Key]):
    def __init__(self, kernel: _Kernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch) -> None:
        super().__init__(kernel, layouts)
        self.arch = arch

    @property
    def fastest_math(self) -> Math:
        """The fastest arithmetic that the types and the precision allow. A config may use a slower one."""
        return Math.SIMT

    def estimated_seconds(self, sizes: Sizes) -> float:
        moving = cost_model.traffic_nanoseconds(self.arch, self._traffic(sizes))
        launches = self.generate(self.select(SizeGuards(sizes))).launches
        launching = len(launches) * cost_model.launch_nanoseconds(self.arch)
        return 1e-9 * (launching + cost_model.overlapped(moving, self.compute_nanoseconds(sizes)))

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        """The compute time, with no stall on memory bandwidth."""
        instructions = cost.scalar_instructions(self.kernel, lambda x: evaluate(x, sizes))
        return cost_model.issue_nanoseconds(self.arch, instructions)

    def floor_seconds(self, sizes: Sizes) -> float:
        flops = evaluate(self.kernel.gemm_flops, sizes)
        multiplying = flops / cost_model.peak_flops_per_nanosecond(self.arch, self.fastest_math)
        return 1e-9 * max(multiplying, self._traffic(sizes) / self.arch.gigabytes_per_second)

    def _traffic(self, sizes: Sizes) -> int:
        return cost.traffic(self.kernel, lambda x: evaluate(x, sizes), lambda x: self.layouts[x].dtype)

    def size_class(self, sizes: SizeGuards) -> SizeClass:
        multiples = tuple((x, sizes.divisor_of(x.expr, (8, 4))) for x in self.symbols)
        return SizeClass(
            multiples=multiples, wide=not sizes.at_most(self._largest_index, _INT32_INDEX_LIMIT - 1)
        )

    @cached_property
    def _largest_index(self) -> HostExpr:
        """Of all that an Index must hold, the steps of arithmetic on sizes included."""
        counts = [*self.element_counts, *(symbol.expr for symbol in self.symbols)]
        for x in self.atoms:
            if isinstance(x, Division) and all(isinstance(leaf, Symbol) for leaf in leaves_of(x.expr)):
                counts += [x.numerator, -x.numerator, x.divisor]
        return maximum(*map(host, undominated(tuple(counts))))

    def function(
        self, size_class: SizeClass, schedule: Hashable, write: Callable[[KernelBuilder], KernelFunction]
    ) -> KernelFunction:
        is_dependent = self.arch.allows(Family.DEPENDENT_LAUNCH)
        return self.cached(
            (size_class, schedule),
            lambda: write(KernelBuilder(self.layouts, self.operands, size_class, is_dependent)),
        )

    def probe(
        self, size_class: SizeClass, coordinates: Coordinates, along: Variable, width: int
    ) -> ExprEmitter:
        """A throwaway emitter, for analysing strides and alignment."""
        return ExprEmitter(KernelBuilder(self.layouts, self.operands, size_class), coordinates, along, width)

    def has_unit_stride(self, size_class: SizeClass, access: Read | Store, axis: Variable) -> bool:
        """Whether the access has unit stride along `axis`."""
        probe = self.probe(size_class, {}, axis, 2)
        return probe.lanes.step(probe.offset(access.tensor, access.index)) == 1

    def epilogue(self, emitter: ExprEmitter, result: Read, acc: str) -> list[str]:
        """Emits the kernel's stores, with the anchor's `result` in the array named `acc`."""
        emitter.bind(result, f"{acc}[{emitter.lane}]")
        for store in self.kernel.stores:
            emitter.store(store)
        return emitter.lines()

    def reads_in(self, scalars: Iterable[Scalar]) -> list[Read]:
        supplied = set(self.kernel.supplied)
        return [x for x in walk(scalars, supplied.__contains__) if isinstance(x, Read) and x not in supplied]

    def max_vector_width(self, tensors: Iterable[Tensor]) -> int:
        """The vector width: 16 bytes of the narrowest type, but at most 32 of the widest."""
        widths = [byte_size(self.layouts[tensor].dtype) for tensor in tensors] or [4]
        return max(min(VECTOR_BYTES // min(widths), 2 * VECTOR_BYTES // max(widths)), 1)

    def dividing_width(self, size_class: SizeClass, extent: Dim, width: int) -> int:
        while not self.probe(size_class, {}, Variable("lane", width), width).lanes.is_multiple(extent):
            width //= 2
        return width
