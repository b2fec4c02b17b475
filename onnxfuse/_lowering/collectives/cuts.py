"""Restrict a product's kernel to a window of one of its loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfuse._ir.scalar import Read, Scalar, read, with_indices, with_reads
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, Kernel, Store, extent_of, position_in, spread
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

_NO_LOOP = "no loop of the product runs along the axis that the ranks share out"


@dataclass(frozen=True)
class Stripe:
    """The axes of `tensor` from `first` up to `last`, taken as the one axis that the ranks share out."""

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
class Cut:
    """A kernel whose loop `along` counts the places of a stripe."""

    kernel: GemmKernel
    along: Variable
    loops: str  # that hold it: batch, rows, columns or depth

    def window(self, start: Dim, length: Dim) -> tuple[GemmKernel, Dim]:
        """The kernel for those places alone, and the place within them."""
        (place,) = loop_index("window", [length])
        return _with_loops(self.kernel, (self.along,), axes_of((place,)), {self.along: start + place}), place


def cut_along(kernel: Kernel, stripe: Stripe) -> Cut:
    """Raises NotOneKernelError unless each step of one loop meets just one place of the stripe."""
    if not isinstance(kernel, GemmKernel) or kernel.kind != "gemm":
        raise NotOneKernelError("only a matrix product is cut into windows")
    if kernel.groups:
        raise NotOneKernelError("a product with a reduction in its epilogue is not cut into windows")
    if any(x.lookups for x in kernel.scalars):
        raise NotOneKernelError("a product that looks up indices is not cut into windows")
    accesses: list[Read | Store] = [*kernel.reads, *kernel.stores]
    place, *others = {stripe.place(x.index) for x in accesses if x.tensor is stripe.tensor}
    used = variables_of(place)
    groups = {"batch": kernel.batch, "rows": kernel.m, "depth": kernel.k}
    groups |= {"columns": kernel.n} if kernel.is_single else {}
    loops = next((name for name, axes in groups.items() if used and used <= set(axes)), None)
    if others or loops is None:
        raise NotOneKernelError(_NO_LOOP)
    old = tuple(axis for axis in groups[loops] if axis in used)
    digits = loop_index("digit", _digits(place, extent_of(old)))
    places = spread(position_in(axes_of(digits)), old)
    if not isinstance(along := lone_atom(digits[1]), Variable) or substitute(place, places) != digits[1]:
        raise NotOneKernelError(_NO_LOOP)
    return Cut(_with_loops(kernel, old, axes_of(digits), places), along, loops)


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
    """Of a kernel that is not packed yet, and has no groups."""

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


def chained(windows: Sequence[GemmKernel]) -> list[GemmKernel]:
    """Windows of the depth. Each adds to the unrounded sums of the one before. The last has the epilogue."""
    kernels = []
    totals: dict[Read, Scalar] = {}  # the windows have the same results, since those ignore the depth
    for kernel in windows[:-1]:
        stores = []
        for number, part in enumerate(kernel.parts):
            axes = kernel.batch + kernel.m + part.n
            for result in part.results:
                sums = Placeholder(result.dtype, tuple(axis.extent for axis in axes))
                stores.append(
                    Store(sums, tuple(axis.expr for axis in axes), totals.get(result, result), number)
                )
        kernels.append(replace(kernel, stores=tuple(stores)))
        results = (result for part in kernel.parts for result in part.results)
        totals = {x: x + read(store.tensor, store.index) for x, store in zip(results, stores, strict=True)}
    last = (replace(x, value=with_reads(x.value, lambda y: totals.get(y, y))) for x in windows[-1].stores)
    return [*kernels, replace(windows[-1], stores=tuple(last))]
