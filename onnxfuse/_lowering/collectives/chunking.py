"""Split a GEMM kernel into chunks along the loop that runs over a collective's sharded axis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfuse._ir.scalar import Read, Scalar, read, with_indices, with_reads
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, Kernel, Store, extent_of, flat_index, unflatten_axes
from onnxfuse._lowering.region import NotOneKernelError, axes_of
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Quotient,
    Remainder,
    Variable,
    divide_exactly,
    lone_atom,
    substitute,
    variables_of,
)
from onnxfuse._symbolic.indexing import Index, Shape, dense_strides, element_count, loop_index, offset_of

_NO_LOOP = "no loop of the GEMM runs along the sharded axis"


@dataclass(frozen=True)
class ShardedAxis:
    """The axes of `tensor` from `first` up to `last`, flattened into the one axis that is sharded."""

    tensor: Tensor
    first: int
    last: int

    @property
    def length(self) -> Dim:
        return element_count(self.tensor.shape[self.first : self.last])

    def place(self, index: Index) -> Dim:
        own = slice(self.first, self.last)
        return offset_of(index[own], dense_strides(self.tensor.shape[own]))

    def index(self, index: Index, place: Dim) -> Index:
        return (*index[: self.first], place, *index[self.last :])

    def shape(self, length: Dim) -> Shape:
        return self.index(self.tensor.shape, length)


@dataclass(frozen=True)
class ChunkableGemm:
    """A GEMM whose loop `along` runs over a sharded axis."""

    kernel: GemmKernel
    along: Variable
    dimension: str  # which dimension that is: batch, M, N or K

    def chunk(self, start: Dim, length: Dim) -> tuple[GemmKernel, Dim]:
        """The kernel for one chunk of the sharded axis, and the index within that chunk."""
        (place,) = loop_index("within_chunk", [length])
        return _with_loops(self.kernel, (self.along,), axes_of((place,)), {self.along: start + place}), place


def chunkable_along(kernel: Kernel, sharded: ShardedAxis) -> ChunkableGemm:
    """Raises NotOneKernelError unless each iteration of some loop touches one index of the sharded axis."""
    if not isinstance(kernel, GemmKernel) or kernel.kind != "gemm":
        raise NotOneKernelError("only a matrix multiplication is split into chunks")
    if kernel.groups:
        raise NotOneKernelError("a GEMM with a reduction in its epilogue is not split into chunks")
    if any(x.lookups for x in kernel.scalars):
        raise NotOneKernelError("a GEMM that looks up indices is not split into chunks")
    accesses: list[Read | Store] = [*kernel.reads, *kernel.stores]
    place, *others = {sharded.place(x.index) for x in accesses if x.tensor is sharded.tensor}
    used = variables_of(place)
    groups = {"batch": kernel.batch, "M": kernel.m, "K": kernel.k}
    groups |= {"N": kernel.n} if kernel.is_single else {}
    dimension = next((name for name, axes in groups.items() if used and used <= set(axes)), None)
    if others or dimension is None:
        raise NotOneKernelError(_NO_LOOP)
    old = tuple(axis for axis in groups[dimension] if axis in used)
    digits = loop_index("digit", _digits(place, extent_of(old)))
    places = unflatten_axes(flat_index(axes_of(digits)), old)
    if not isinstance(along := lone_atom(digits[1]), Variable) or substitute(place, places) != digits[1]:
        raise NotOneKernelError(_NO_LOOP)
    return ChunkableGemm(_with_loops(kernel, old, axes_of(digits), places), along, dimension)


def _digits(place: Dim, extent: Dim) -> Shape:
    """If `place` is `position // step % span`: `extent` as the three digits of which it is the middle one."""
    span: Dim | None = None
    if isinstance(atom := lone_atom(place), Remainder):
        place, span = atom.numerator, atom.divisor
    step = atom.divisor if isinstance(atom := lone_atom(place), Quotient) else 1
    span = span or divide_exactly(extent, step)
    if span is None or (outer := divide_exactly(extent, span * step)) is None:
        raise NotOneKernelError(_NO_LOOP)
    return outer, span, step


def _with_loops(kernel: GemmKernel, old: Axes, new: Axes, places: Mapping[Atom, Dim]) -> GemmKernel:
    def loops(axes: Axes) -> Axes:
        return tuple(x for axis in axes for x in (new if axis == old[0] else () if axis in old else [axis]))

    def moved(x: Dim) -> Dim:
        return substitute(x, places)

    kernel = with_scalars(kernel, lambda x: with_indices(x, moved))
    return replace(
        kernel,
        batch=loops(kernel.batch),
        m=loops(kernel.m),
        k=loops(kernel.k),
        parts=tuple(replace(x, n=loops(x.n)) for x in kernel.parts),
        stores=tuple(replace(x, index=tuple(map(moved, x.index))) for x in kernel.stores),
    )


def with_scalars(kernel: GemmKernel, change: Callable[[Scalar], Scalar]) -> GemmKernel:
    """`kernel` with `change` applied to each expression. It must not be prepacked or have groups."""

    def each(scalars: Sequence[Scalar | None]) -> tuple:
        return tuple(x and change(x) for x in scalars)

    return replace(
        kernel,
        a=change(kernel.a),
        a_zero=kernel.a_zero and change(kernel.a_zero),
        parts=tuple(
            replace(
                x,
                b_operands=each(x.b_operands),
                results=each(x.results),
                zeros=each(x.zeros),
                scales=each(x.scales),
            )
            for x in kernel.parts
        ),
        stores=tuple(replace(x, value=change(x.value)) for x in kernel.stores),
    )


def chained_along_k(chunks: Sequence[GemmKernel]) -> list[GemmKernel]:
    """Each chunk adds to the unrounded accumulators of the one before, and the last has the epilogue."""
    kernels = []
    totals: dict[Read, Scalar] = {}  # all chunks have the same results, since those do not depend on K
    for kernel in chunks[:-1]:
        stores = []
        for number, part in enumerate(kernel.parts):
            axes = kernel.batch + kernel.m + part.n
            for result in part.results:
                accumulators = Placeholder(result.dtype, tuple(axis.extent for axis in axes))
                stores.append(
                    Store(accumulators, tuple(axis.expr for axis in axes), totals.get(result, result), number)
                )
        kernels.append(replace(kernel, stores=tuple(stores)))
        results = (result for part in kernel.parts for result in part.results)
        totals = {x: x + read(store.tensor, store.index) for x, store in zip(results, stores, strict=True)}
    last = (replace(x, value=with_reads(x.value, lambda y: totals.get(y, y))) for x in chunks[-1].stores)
    return [*kernels, replace(chunks[-1], stores=tuple(last))]
