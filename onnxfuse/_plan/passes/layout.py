"""Layout assignment: choose each tensor's layout, and each kernel's loop order to match.

A result is stored in its kernel's loop order, and a kernel loops in the order in which its largest input
is stored. A convolution writes channels-last, so that layout propagates by itself.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.prepack import data_of, static
from onnxfuse._codegen.recurrent_weights import with_packed_weights
from onnxfuse._codegen.weights import Rows, Weight
from onnxfuse._graph.io.external_data import release_mapped_pages
from onnxfuse._graph.tensors import size_of
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    AttentionKernel,
    Axes,
    BundleKernel,
    Kernel,
    MapKernel,
    ReduceKernel,
    as_plain_load,
)
from onnxfuse._lowering.kernel_ir.recurrence import RecurrenceKernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._plan.kernel_graph import KernelGraph, PassContext
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Division,
    Quotient,
    Variable,
    atoms_of,
    evaluate,
    lookups_in,
    variables_of,
)
from onnxfuse._symbolic.indexing import Index, dense_strides, offset_of
from onnxfuse._target_api.target import Target

_LONG_RUN = 16  # elements
_MOST_SCANNED_BYTES = 2**24


def assign_layouts(graph: KernelGraph, context: PassContext) -> KernelGraph:
    """Also prepacks the constant operands of GEMMs."""
    assignment = _Assignment(graph, context.options.target, context.trace.shape_env.hints)
    steps = [replace(step, kernel=assignment.place(step.kernel)) for step in graph.steps]
    return replace(graph, steps=steps, layouts=assignment.layouts, weights=assignment.weights)


class _Assignment:
    def __init__(self, graph: KernelGraph, target: Target, hints: Sizes) -> None:
        self.layouts: dict[Tensor, TensorLayout] = {}
        self.weights: dict[Tensor, Weight] = {}
        self._target, self._hints, self._types = target, hints, graph.downcast
        self._scanned_bytes = 0
        self._order = functools.cache(functools.partial(_axis_order, hints))
        for tensor in graph.exposed:
            self._assign(tensor, range(tensor.rank))
        # A GEMM's A is best stored in the order that the GEMM reads it.
        self._preferred = {
            a.tensor: (self._order(a.index, kernel.batch + kernel.m + kernel.k), kernel.kind)
            for kernel in reversed(graph.kernels)
            if isinstance(kernel, GemmKernel) and (a := as_plain_load(kernel.a))
        }

    def place(self, kernel: Kernel) -> Kernel:
        """`kernel` with its loops in their best order. All its tensors then have a layout."""
        if isinstance(kernel, TransferKernel):
            return kernel
        if isinstance(kernel, BundleKernel):
            return replace(kernel, domains=tuple(self.place(member).loops[0] for member in kernel.members))
        if isinstance(kernel, GemmKernel):
            kernel = self._prepacked(kernel)
        if isinstance(kernel, RecurrenceKernel):
            kernel = with_packed_weights(kernel, self.layouts, self.weights)
        for one in kernel.reads:
            if one.tensor not in self.layouts:
                if isinstance(kernel, MapKernel) and data_of(one.tensor) and set(kernel.taps) & one.variables:
                    # A depthwise weight goes channels-last, like its input.
                    self._assign(one.tensor, [*range(1, one.tensor.rank), 0])
                else:
                    self._assign(one.tensor, range(one.tensor.rank))
        for tensor in kernel.outputs:
            order, consumer = self._preferred.get(tensor, ((), ""))
            if consumer == "conv" and tensor not in self.layouts:
                self._assign(tensor, order)

        kernel, loops = self._with_ordered_loops(kernel)
        for store in kernel.stores:
            if store.tensor not in self.layouts:
                order = self._order(store.index, loops)
                preferred, _ = self._preferred.get(store.tensor, (order, ""))
                self._assign(store.tensor, preferred if preferred[-1:] == order[-1:] else order)
        return kernel

    def _prepacked(self, kernel: GemmKernel) -> GemmKernel:
        """A target may read the weights to choose their packing, which would leave them all resident."""
        self._scanned_bytes += sum(size_of(data) for x in kernel.inputs if (data := data_of(x)))
        kernel = self._target.prepack(kernel, self.layouts, self.weights)
        if self._scanned_bytes > _MOST_SCANNED_BYTES:
            release_mapped_pages()
            self._scanned_bytes = 0
        return kernel

    def _with_ordered_loops(self, kernel: Kernel) -> tuple[Kernel, Axes]:
        if isinstance(kernel, GemmKernel):
            columns = tuple(x for part in kernel.parts for x in part.n) + (kernel.k if kernel.norm else ())
            return kernel, kernel.batch + kernel.m + columns
        if isinstance(kernel, AttentionKernel):
            return kernel, kernel.batch + kernel.queries + kernel.v_head_dim
        if not isinstance(kernel, MapKernel | ReduceKernel):
            return kernel, tuple(axis for axes in kernel.loops for axis in axes)
        accesses = [(x.tensor, x.index) for x in kernel.reads if not x.lookups and not data_of(x.tensor)]
        if isinstance(kernel, MapKernel) and not kernel.reduction:
            # Scattered stores cost more than scattered loads, which the cache absorbs.
            stores = (x for x in kernel.stores if x.tensor in self.layouts and not lookups_in(*x.index))
            accesses = [(x.tensor, x.index) for x in stores] + accesses
        leading_offset: Dim = 0
        if accesses:
            tensor, index = max(accesses, key=lambda access: len(variables_of(*access[1])))
            leading_offset = offset_of(index, self.layouts[tensor].strides)
        if isinstance(kernel, MapKernel):
            axes = self._by_stride(kernel.axes, leading_offset)
            return replace(kernel, axes=axes), axes
        loops = self._by_stride(
            tuple(sorted(kernel.rows + kernel.columns, key=_logical_order)), leading_offset
        )
        rows, columns = (
            tuple(axis for axis in loops if axis in group) for group in (kernel.rows, kernel.columns)
        )
        return replace(kernel, rows=rows, columns=columns), loops

    def _by_stride(self, axes: Axes, offset: Dim) -> Axes:
        """`axes` from the longest stride in `offset` to the shortest. Unused ones keep their positions."""
        origin: dict[Atom, int] = {**self._hints, **dict.fromkeys(variables_of(offset), 0)}
        strides: dict[Variable, float] = {}
        for axis in axes:
            most = max(evaluate(axis.extent, origin) - 1, 1)
            # An axis of merged heads is only piecewise contiguous, which matters little if the runs are long.
            for steps in (most, min(most, _LONG_RUN - 1)):
                if distance := abs(evaluate(offset, {**origin, axis: steps}) - evaluate(offset, origin)):
                    strides[axis] = min(distance / steps, strides.get(axis, math.inf))
        moved = iter(sorted(strides, key=lambda axis: -strides[axis]))
        return tuple(next(moved) if axis in strides else axis for axis in axes)

    def _assign(self, tensor: Tensor, order: Sequence[int]) -> None:
        dtype = self._types.get(tensor, tensor.dtype)
        self.layouts[tensor] = TensorLayout(dtype, dense_strides(tensor.shape, order))
        if data := data_of(tensor):
            shape, strides = (
                static([x[axis] for axis in order]) for x in (tensor.shape, dense_strides(tensor.shape))
            )
            self.weights[tensor] = Rows(data, id(data), dtype, shape, strides)


def _logical_order(axis: Variable) -> tuple[int, str]:
    return len(axis.name), axis.name


def _axis_order(hints: Sizes, index: Index, loops: Axes) -> Sequence[int]:
    """The tensor's axes, from the one that changes most slowly as `loops` run to the fastest."""
    extents = [evaluate(axis.extent, hints) for axis in loops]
    periods: dict[Atom, float] = {axis: math.prod(extents[place + 1 :]) for place, axis in enumerate(loops)}

    def period(x: Dim) -> float:
        return min(map(atom_period, atoms_of(x)), default=math.inf)

    @functools.cache
    def atom_period(atom: Atom) -> float:
        if isinstance(atom, Division):
            return period(atom.numerator) * (
                evaluate(atom.divisor, hints) if isinstance(atom, Quotient) else 1
            )
        return periods.get(atom, math.inf)

    return sorted(range(len(index)), key=lambda axis: -period(index[axis]))
