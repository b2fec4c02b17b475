"""Reductions over the same rows, one after another or side by side, as one kernel."""

from collections.abc import Sequence

from onnxfuse._lowering.kernels import Fold, Kernel, ReduceKernel, extent_of
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of, place_of
from onnxfuse._ops.dtypes import FLOATS
from onnxfuse._ops.scalar import Apply, Scalar, cast, position, read
from onnxfuse._ops.tensor import Reduction
from onnxfuse._symbolic.expression import Dim, variables_of
from onnxfuse._symbolic.indexing import Index, loop_index


def _parted(reduction: Reduction, index: Index) -> tuple[Index, Index]:
    """The index of the result that an operand's element goes to, and its place along the reduced axes."""
    kept = tuple(0 if axis in reduction.axes else place for axis, place in enumerate(index))
    return kept, tuple(index[axis] for axis in reduction.axes)


def lower_reductions(region: Region, reductions: Sequence[Reduction]) -> Kernel:
    (domain,) = reductions[0].operands
    index = loop_index("i", domain.shape)
    rows, columns = map(axes_of, _parted(reductions[0], index))
    elements = region.matching({domain: index})

    folds: list[Fold] = []
    for reduction in reductions:
        (operand,) = reduction.operands
        place = place_of(operand, elements)
        if place is None:
            raise NotOneKernelError("its reductions run over tensors of different shapes")
        row, column = _parted(reduction, place)
        if not (variables_of(*row) <= set(rows) and variables_of(*column) <= set(columns)):
            raise NotOneKernelError("its reductions run over different axes")
        value = region.at(operand, place)
        variance_of = _deviating(value, folds, extent_of(columns)) if reduction.combine == "add" else None
        folds.append(Fold(read(reduction, row), reduction.combine, value, variance_of))

    per_row = region.matching({fold.result.tensor: fold.result.index for fold in folds})
    stores = region.stores(elements | per_row, "a reduction's kernel stores one value per row or per element")
    region.require_only(
        [fold.result for fold in folds],
        [*(fold.value for fold in folds), *(store.value for store in stores)],
        "a row needs the reduced value of another row",
    )
    return ReduceKernel("reduce", stores, rows, columns, tuple(folds))


def _deviating(value: Scalar, earlier: Sequence[Fold], count: Dim) -> Scalar | None:
    """x, if `value` is (x - mean(x))^2."""
    if isinstance(value, Apply) and value.dtype in FLOATS:
        for fold in earlier:
            if fold.combine == "add" and fold.value.dtype == value.dtype:
                deviation = fold.value - fold.result / cast(position(count), value.dtype)
                if value is deviation * deviation:
                    return fold.value
    return None
