"""End the loops over tokens where a batch's padding starts, if the tokens after that add nothing.

Those are the keys of an attention that the mask hides, and the terms of a sum that it makes zero. Then
`keep_needed_rows` finds the work that only served them.
"""

import math
from dataclasses import replace

from onnxfuse._codegen.prepack import data_of
from onnxfuse._ir.dtypes import finite_limits
from onnxfuse._ir.scalar import IndexValue, Predicate, Read, Scalar, read, with_reads
from onnxfuse._ir.tensor import Contraction, Tensor
from onnxfuse._lowering.attention.causal import as_position, definition
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Kernel, ReduceKernel
from onnxfuse._plan.kernel_graph import KernelGraph, Padding, PassContext
from onnxfuse._plan.passes.kernel_editing import may_edit_loop, with_accesses, with_loop
from onnxfuse._plan.passes.value_bounds import ONE, ZERO, Bounds, bounds_of
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Variable,
    is_nonnegative,
    is_within,
    lookups_in,
    substitute,
    variables_of,
)
from onnxfuse._symbolic.indexing import Index

_HIDING_GAP = 1000  # exp of minus this is zero
_MOST_SCANNED = 2**21  # elements of a constant
_LARGEST_INDEX = 2**63 - 1


def skip_padding(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if (padding := context.padding) is None:
        return graph
    return replace(graph, steps=[replace(x, kernel=_without(padding, x.kernel)) for x in graph.steps])


def _without(padding: Padding, kernel: Kernel) -> Kernel:
    if isinstance(kernel, AttentionKernel):
        loops = [x for x in kernel.keys if _is_over_tokens(x, padding) and _hides(padding, kernel, x)]
    elif type(kernel) is ReduceKernel:
        loops = [x for x in kernel.columns if _is_over_tokens(x, padding) and _adds_zero(padding, kernel, x)]
    else:
        return kernel
    for loop in loops:
        if may_edit_loop(direct := with_accesses(kernel, _direct), loop):
            live = Variable(loop.name, padding.start)
            kernel = with_loop(direct, loop, live, {loop: live.expr})
    return kernel


def _is_over_tokens(loop: Variable, padding: Padding) -> bool:
    return loop.extent == padding.mask.shape[1]


def _hides(padding: Padding, kernel: AttentionKernel, key: Variable) -> bool:
    """Whether every query scores the first key so far above the padded ones that those get no weight."""
    score = _inlined(kernel.score, key)
    padded, first = (_bounds_at(score, key, padding, is_first) for is_first in (False, True))
    if padded is None or first is None or not math.isfinite(first[0]):
        return False
    return bool(min(first[0], 0) - padded[1] >= _HIDING_GAP)


def _adds_zero(padding: Padding, kernel: ReduceKernel, token: Variable) -> bool:
    if kernel.totals or any(token in variables_of(*x.index) for x in kernel.stores):
        return False
    return all(
        x.combine == "add"
        and x.variance_of is None
        and _bounds_at(_inlined(x.value, token), token, padding, is_first=False) == ZERO
        for x in kernel.reductions
    )


def _inlined(root: Scalar, token: Variable) -> Scalar:
    inlined = with_reads(root, lambda x: definition(x, token))
    return with_reads(inlined, lambda x: read(*_direct(x.tensor, x.index), x.guard))


def _direct(tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
    """Exporters gather a mask at indices that only count its elements, and so need no check."""
    places: dict[Atom, Dim] = {
        lookup: place
        for lookup in lookups_in(*index)
        if (place := as_position(lookup.source)) is not None and is_within(place, lookup.extent)
    }
    return tensor, tuple(substitute(x, places) for x in index) if places else index


def _bounds_at(root: Scalar, token: Variable, padding: Padding, is_first: bool) -> Bounds:
    """At the first token, or else at any padded one."""

    def placed(x: Dim) -> Dim:
        return substitute(x, {token: 0}) if is_first else x

    def leaf(x: Scalar) -> Bounds:
        match x:
            case Predicate(conditions=conditions):
                return ONE if all(is_nonnegative(placed(one)) for one in conditions) else None
            case IndexValue(value=value) if isinstance(index := placed(value), int):
                return index, index
            case IndexValue(value=value):
                return (0, _LARGEST_INDEX) if is_nonnegative(placed(value)) else None
            case Read(guard=()) if x.tensor is padding.mask and x.index[1] == token.expr:
                return ONE if is_first else ZERO
            case Read(guard=(), tensor=Contraction(dtype=dtype)) if dtype.is_floating_point():
                ceiling = float(finite_limits(dtype)[1]) / 8  # as for a causal mask
                return -ceiling, ceiling
            case Read(guard=()) if (data := data_of(x.tensor)) and data.size <= _MOST_SCANNED:
                return data.numpy().min().item(), data.numpy().max().item()
        return None

    return bounds_of(root, leaf)
