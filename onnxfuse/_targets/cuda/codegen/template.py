"""The base of the CUDA templates: specialization, vector widths, estimates and a code cache."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering import cost
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store, extent_of
from onnxfuse._symbolic.expression import Dim, Division, Symbol, Variable, evaluate, leaves_of, nested_atoms
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter

VECTOR_BYTES = 16
# Half the range of an int, which leaves room for indices in the padding and past a ragged edge.
_INT32_INDEX_LIMIT = 2**30

_Kernel = TypeVar("_Kernel", bound=Kernel)
_Cached = TypeVar("_Cached")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


class Template(Generic[_Kernel]):
    def __init__(
        self, kernel: _Kernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch, precision: str
    ) -> None:
        self.kernel, self.layouts, self.arch, self.precision = kernel, layouts, arch, precision
        counts = [x.size for x in (*kernel.inputs, *kernel.outputs)] + list(map(extent_of, kernel.loops))
        atoms = nested_atoms(*counts, *(index for scalar in kernel.scalars for index in scalar.indices))
        self.symbols = sorted(atom for atom in atoms if isinstance(atom, Symbol))
        # Everything that an Index must hold, the steps of arithmetic on sizes included.
        self._counts = {*counts, *(symbol.expr for symbol in self.symbols)}
        for x in atoms:
            if isinstance(x, Division) and all(isinstance(leaf, Symbol) for leaf in leaves_of(x.expr)):
                self._counts |= {x.numerator, -x.numerator, x.divisor}
        self._cache: dict[Hashable, object] = {}

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        raise NotImplementedError

    def candidates(self, sizes: Sizes) -> list[Choice]:
        return []

    @property
    def fastest_math(self) -> Math:
        """The fastest arithmetic that the types and the precision allow. A config may use a slower one."""
        return Math.SIMT

    def math_at(self, sizes: Sizes) -> Math:
        """The arithmetic of the default config."""
        return self.fastest_math

    def estimated_seconds(self, sizes: Sizes) -> float:
        moving = cost_model.traffic_nanoseconds(self.arch, self._traffic(sizes))
        launching = len(self.calls(sizes)) * cost_model.LAUNCH_NANOSECONDS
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

    def size_class(self, sizes: Sizes) -> SizeClass:
        multiples = tuple((x, next(n for n in (8, 4, 1) if sizes[x] % n == 0)) for x in self.symbols)
        return SizeClass(
            multiples=multiples, wide=any(evaluate(x, sizes) >= _INT32_INDEX_LIMIT for x in self._counts)
        )

    def cached(self, key: Hashable, make: Callable[[], _Cached]) -> _Cached:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]  # type: ignore[return-value]

    def function(
        self, size_class: SizeClass, schedule: Hashable, write: Callable[[KernelBuilder], Function]
    ) -> Function:
        return self.cached((size_class, schedule), lambda: write(KernelBuilder(self.layouts, size_class)))

    def probe(
        self, size_class: SizeClass, coordinates: Coordinates, along: Variable, width: int
    ) -> ExprEmitter:
        """A throwaway emitter, for analysing strides and alignment."""
        return ExprEmitter(KernelBuilder(self.layouts, size_class), coordinates, along, width)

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
