"""Reductions of a product's result, over groups that are blocks of its rows and columns."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfuse._ir.tensor import Reduction, Tensor
from onnxfuse._lowering.kernel_ir.gemm import Groups
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, Axes, ReduceOp, Store, extent_of, spread
from onnxfuse._lowering.reductions import cut_behind, fold_of, need_results, parted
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

# Of a group that a tile holds. Its sides are powers of two, as the tiles' are.
_LONGEST_SIDE, _LARGEST_AREA = 128, 4096


@dataclass(frozen=True)
class Loops:
    batch: Axes
    rows: Axes
    columns: Axes

    def group_shape(self, reduction: Reduction, place: Index) -> tuple[Dim, Dim] | None:
        """Guessed from the axes that are reduced, or from those that are kept, and then proved."""
        shape = reduction.operands[0].shape

        def extent(axes: Axes, is_reduced: bool) -> Dim:
            return product(
                size
                for axis, size in enumerate(shape)
                if (axis in reduction.axes) == is_reduced and variables_of(place[axis]) & set(axes)
            )

        sides, (kept, _) = (self.rows, self.columns), parted(reduction, place)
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
def _ignores_place_in_group(loops: Loops, index: Index, height: Dim, width: Dim) -> bool:
    places: dict[Atom, Dim] = {}
    inner = set()
    for name, axes, size in (("row", loops.rows, height), ("column", loops.columns, width)):
        if (count := divide_exactly(extent_of(axes), size)) is None:
            return False
        group, member = Variable(f"{name}_group", count), Variable(f"{name}_member", size)
        place = (0 if count == 1 else group.expr * size) + (0 if size == 1 else member.expr)
        places |= spread(place, axes)
        inner.add(member)
    return inner.isdisjoint(variables_of(*(substitute(x, places) for x in index)))


def lower_groups(
    region: Region, reductions: Sequence[Reduction], loops: Loops, places: Mapping[Tensor, Index]
) -> tuple[Groups, tuple[Store, ...]]:
    """`places` pair off with the product's result, and hold the operand of each reduction."""
    folds: list[ReduceOp] = []
    shapes = set()
    for reduction in reductions:
        place = place_of(reduction.operands[0], places)
        if place is None:
            raise NotOneKernelError("its reductions run over tensors of different shapes")
        if (shape := loops.group_shape(reduction, place)) is None:
            raise NotOneKernelError(
                "the groups of its reduction are not blocks of the product's rows and columns"
            )
        shapes.add(shape)
        folds.append(fold_of(region, reduction, place, folds))
    if len(shapes) > 1:
        raise NotOneKernelError("its reductions have groups of different shapes")
    height, width = shapes.pop()
    per_group = region.matching({fold.result.tensor: fold.result.index for fold in folds})
    stores = region.stores({**places, **per_group}, "an epilogue stores one value per element or per group")
    stores = tuple(
        replace(x, part=REDUCED) if _ignores_place_in_group(loops, x.index, height, width) else x
        for x in stores
    )
    reduced = (x.value for x in stores if x.part == REDUCED)
    region.require_only([x.result for x in folds], reduced, "a group needs more than its own reduced values")
    return Groups(height, width, tuple(folds)), stores


def held_or_spanning(region: Region, groups: Groups, stores: Sequence[Store], turns: int) -> Groups:
    """Groups that no tile holds are finished after every tile, so no element can use their results."""
    height, width = groups.height, groups.width
    if isinstance(height, int) and isinstance(width, int):
        sides = height, width * turns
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
    folds = groups.reductions
    if need_results((fold.variance_of or fold.value for fold in folds), folds):
        raise NotOneKernelError(reason)
    if need_results((x.value for x in stores if x.part != REDUCED), folds):
        # A norm over rows is as fast in one kernel of its own. Statistics over pixels are better begun here.
        are_statistics = height != 1 and all(x.combine == "add" or x.result.tensor.size == 1 for x in folds)
        raise NotOneKernelError(reason, cut=cut_behind(region, folds) if are_statistics else ())
    return groups
