"""Turn reductions into ReduceOps, and find the fusion barrier for those that finish only with the kernel."""

from collections.abc import Iterable, Sequence

from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.scalar import Apply, Scalar, cast, position, read, walk
from onnxfuse._ir.tensor import Reduction, Tensor
from onnxfuse._lowering.kernel_ir.kernels import ReduceOp
from onnxfuse._lowering.region import Region
from onnxfuse._symbolic.expression import Dim, product
from onnxfuse._symbolic.indexing import Index, loop_index


def split_reduced_index(reduction: Reduction, index: Index) -> tuple[Index, Index]:
    """An operand's index, split into the result's index and the part along the reduced axes."""
    kept = tuple(0 if axis in reduction.axes else place for axis, place in enumerate(index))
    return kept, tuple(index[axis] for axis in reduction.axes)


def reduce_op_of(region: Region, reduction: Reduction, place: Index, earlier: Sequence[ReduceOp]) -> ReduceOp:
    """`place` runs over the operand. The `earlier` reductions combine the same elements."""
    (operand,) = reduction.operands
    value, count = region.at(operand, place), product(operand.shape[axis] for axis in reduction.axes)
    variance_of = _variance_operand(value, earlier, count) if reduction.combine == "add" else None
    return ReduceOp(
        read(reduction, split_reduced_index(reduction, place)[0]), reduction.combine, value, variance_of
    )


def _variance_operand(value: Scalar, earlier: Sequence[ReduceOp], count: Dim) -> Scalar | None:
    """x, if `value` is (x - mean(x))^2."""
    if isinstance(value, Apply) and value.dtype in FLOATS:
        for op in earlier:
            if op.combine == "add" and op.value.dtype == value.dtype:
                deviation = op.value - op.result / cast(position(count), value.dtype)
                if value is deviation * deviation:
                    return op.value
    return None


def uses_results(scalars: Iterable[Scalar], ops: Sequence[ReduceOp]) -> bool:
    return not {op.result for op in ops}.isdisjoint(walk(scalars))


def barrier_after(region: Region, ops: Sequence[ReduceOp]) -> list[Tensor]:
    """The tensors to store so that a second kernel can go on after `ops`.

    They are the results, whatever follows from those alone, and the earlier values that the rest needs.
    """
    reductions = [op.result.tensor for op in ops]
    small = region.matching({x: loop_index("i", x.shape) for x in reductions})
    late = region.following(reductions)
    needed = {region.behind_views(x) for tensor in late if tensor not in small for x in tensor.operands}
    early = {*region.outputs, *(needed & region.following(region.anchors))}
    return [x for x in region.tensors if x in (small if x in late else early)]
