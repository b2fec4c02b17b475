"""Reductions as folds, and where to cut a region whose results need folds that finish too late."""

from collections.abc import Iterable, Sequence

from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.scalar import Apply, Scalar, cast, position, read, walk
from onnxfuse._ir.tensor import Reduction, Tensor
from onnxfuse._lowering.kernel_ir.kernels import ReduceOp
from onnxfuse._lowering.region import Region
from onnxfuse._symbolic.expression import Dim, product
from onnxfuse._symbolic.indexing import Index, loop_index


def parted(reduction: Reduction, index: Index) -> tuple[Index, Index]:
    """The index of the result that an operand's element goes to, and its place along the reduced axes."""
    kept = tuple(0 if axis in reduction.axes else place for axis, place in enumerate(index))
    return kept, tuple(index[axis] for axis in reduction.axes)


def fold_of(region: Region, reduction: Reduction, place: Index, earlier: Sequence[ReduceOp]) -> ReduceOp:
    """`place` runs over the operand. The `earlier` folds combine the same elements."""
    (operand,) = reduction.operands
    value, count = region.at(operand, place), product(operand.shape[axis] for axis in reduction.axes)
    variance_of = _deviating(value, earlier, count) if reduction.combine == "add" else None
    return ReduceOp(read(reduction, parted(reduction, place)[0]), reduction.combine, value, variance_of)


def _deviating(value: Scalar, earlier: Sequence[ReduceOp], count: Dim) -> Scalar | None:
    """x, if `value` is (x - mean(x))^2."""
    if isinstance(value, Apply) and value.dtype in FLOATS:
        for fold in earlier:
            if fold.combine == "add" and fold.value.dtype == value.dtype:
                deviation = fold.value - fold.result / cast(position(count), value.dtype)
                if value is deviation * deviation:
                    return fold.value
    return None


def need_results(scalars: Iterable[Scalar], folds: Sequence[ReduceOp]) -> bool:
    return not {fold.result for fold in folds}.isdisjoint(walk(scalars))


def cut_behind(region: Region, folds: Sequence[ReduceOp]) -> list[Tensor]:
    """The folds' results and what follows from them alone, and what the work after them needs from before."""
    reductions = [fold.result.tensor for fold in folds]
    small = region.matching({x: loop_index("i", x.shape) for x in reductions})
    late = region.following(reductions)
    needed = {region.behind_views(x) for tensor in late if tensor not in small for x in tensor.operands}
    early = {*region.outputs, *(needed & region.following(region.anchors))}
    return [x for x in region.tensors if x in (small if x in late else early)]
