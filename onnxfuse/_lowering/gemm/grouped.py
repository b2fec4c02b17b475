"""Lower reductions in a GEMM's epilogue, over groups that are blocks of its M x N result."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfuse._ir.tensor import Reduction, Tensor
from onnxfuse._lowering.kernel_ir.gemm import Groups
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, Axes, ReduceOp, Store, extent_of, unflatten_axes
from onnxfuse._lowering.reductions import barrier_after, reduce_op_of, split_reduced_index, uses_results
from onnxfuse._lowering.region import NotOneKernelError, Region, place_of
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Variable,
    divide_exactly,
    product,
    substitute,
    variables_of,
)
from onnxfuse._symbolic.indexing import Index

# The largest group that fits a tile. Its sides must be powers of two, as a tile's are.
_LONGEST_SIDE, _LARGEST_AREA = 128, 4096


@dataclass(frozen=True)
class ResultLoops:
    batch: Axes
    m: Axes
    n: Axes

    def group_shape(self, reduction: Reduction, place: Index) -> tuple[Dim, Dim] | None:
        """A group's height and width: guessed from the reduced or the kept axes, and then proved."""
        shape = reduction.operands[0].shape

        def extent(axes: Axes, is_reduced: bool) -> Dim:
            return product(
                size
                for axis, size in enumerate(shape)
                if (axis in reduction.axes) == is_reduced and variables_of(place[axis]) & set(axes)
            )

        sides, (kept, _) = (self.m, self.n), split_reduced_index(reduction, place)
        count = product(shape[axis] for axis in reduction.axes)
        for height, width in (
            (extent(axes, True) for axes in sides),
            (divide_exactly(extent_of(axes), extent(axes, False)) for axes in sides),
        ):
            if (
                height
                and width
                and height * width == count
                and _ignores_place_in_group(self, kept, height, width)
            ):
                return height, width
        return None


@functools.lru_cache(maxsize=1024)
def _ignores_place_in_group(loops: ResultLoops, index: Index, height: Dim, width: Dim) -> bool:
    places: dict[Atom, Dim] = {}
    inner = set()
    for name, axes, size in (("row", loops.m, height), ("column", loops.n, width)):
        if (count := divide_exactly(extent_of(axes), size)) is None:
            return False
        group, member = Variable(f"{name}_group", count), Variable(f"{name}_member", size)
        place = (0 if count == 1 else group.expr * size) + (0 if size == 1 else member.expr)
        places |= unflatten_axes(place, axes)
        inner.add(member)
    return inner.isdisjoint(variables_of(*(substitute(x, places) for x in index)))


def lower_groups(
    region: Region, reductions: Sequence[Reduction], loops: ResultLoops, places: Mapping[Tensor, Index]
) -> tuple[Groups, tuple[Store, ...]]:
    """`places` map one to one to the GEMM's result, and include the operand of each reduction."""
    ops: list[ReduceOp] = []
    shapes = set()
    for reduction in reductions:
        place = place_of(reduction.operands[0], places)
        if place is None:
            raise NotOneKernelError("its reductions run over tensors of different shapes")
        if (shape := loops.group_shape(reduction, place)) is None:
            raise NotOneKernelError(
                "the groups of its reduction are not blocks of the GEMM's rows and columns"
            )
        shapes.add(shape)
        ops.append(reduce_op_of(region, reduction, place, ops))
    if len(shapes) > 1:
        raise NotOneKernelError("its reductions have groups of different shapes")
    height, width = shapes.pop()
    per_group = region.matching({op.result.tensor: op.result.index for op in ops})
    stores = region.stores({**places, **per_group}, "an epilogue stores one value per element or per group")
    stores = tuple(
        replace(x, part=REDUCED) if _ignores_place_in_group(loops, x.index, height, width) else x
        for x in stores
    )
    reduced = (x.value for x in stores if x.part == REDUCED)
    region.require_only([x.result for x in ops], reduced, "a group needs more than its own reduced values")
    return Groups(height, width, tuple(ops)), stores


def with_tile_fit(region: Region, groups: Groups, stores: Sequence[Store], interleave: int) -> Groups:
    """Mark whether `groups` fit a tile. If not, they finish after all tiles, too late for any element."""
    height, width = groups.height, groups.width
    if isinstance(height, int) and isinstance(width, int):
        sides = height, width * interleave
        if (
            all(x <= _LONGEST_SIDE and x.bit_count() == 1 for x in sides)
            and sides[0] * sides[1] <= _LARGEST_AREA
        ):
            return replace(groups, fits_a_tile=True)
    size = " x ".join(str(x) if isinstance(x, int) else "a varying count" for x in (height, width))
    reason = (
        f"no tile holds a group of {size}: its sides must be powers of two up to {_LONGEST_SIDE}, "
        f"with at most {_LARGEST_AREA} elements"
    )
    ops = groups.reductions
    if uses_results((op.variance_of or op.value for op in ops), ops):
        raise NotOneKernelError(reason)
    if uses_results((x.value for x in stores if x.part != REDUCED), ops):
        # A norm over rows is as fast in one kernel of its own. Statistics over pixels are better begun here.
        are_statistics = height != 1 and all(x.combine == "add" or x.result.tensor.size == 1 for x in ops)
        raise NotOneKernelError(reason, barrier=barrier_after(region, ops) if are_statistics else ())
    return groups
