"""Decides whether TMA can load an operand's tiles, and finds the tensor map's layout."""

from itertools import pairwise

from onnxfuse._ir.scalar import Read
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Atom, Dim, is_nonnegative, substitute, variables_of
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter

_MAX_BATCH_AXES = 3


def tensor_map_layout(
    probe: ExprEmitter, read: Read, k: Axes, mn: Axes, batch: Axes
) -> tuple[Dim, list[Axes], list[Dim]] | None:
    """The base offset, the axis groups from the innermost out, and the stride of each but the first.

    `probe` has no coordinates, and a vector width of 16 bytes.
    """
    offset = probe.offset(read.tensor, read.index)
    origin: dict[Atom, Dim] = dict.fromkeys(variables_of(offset), 0)
    start = substitute(offset, origin)
    steps: dict[Atom, Dim] = {axis: substitute(offset, {**origin, axis: 1}) - start for axis in origin}
    if read.guard or offset != start + sum(axis.expr * step for axis, step in steps.items()):
        return None
    groups = [k, mn, *((axis,) for axis in reversed(batch) if axis in steps)]
    if len(groups) > 2 + _MAX_BATCH_AXES or not all(axes and steps.keys() >= set(axes) for axes in groups):
        return None
    if any(steps[a] != steps[b] * b.extent for axes in groups for a, b in pairwise(axes)):
        return None
    strides = [steps[axes[-1]] for axes in groups]
    # The driver documents only tensor maps in which each stride spans the previous dimension.
    spans = (stride * extent_of(axes) for stride, axes in zip(strides, groups, strict=True))
    is_nested = all(is_nonnegative(stride - span) for stride, span in zip(strides[1:], spans, strict=False))
    is_aligned = all(map(probe.lanes.is_multiple, [start, *strides[1:]]))
    return (start, groups, strides[1:]) if strides[0] == 1 and is_nested and is_aligned else None
