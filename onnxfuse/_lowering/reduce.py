"""Reductions over the same rows, one after another or side by side, as one kernel."""

from collections.abc import Sequence
from dataclasses import replace

from onnxfuse._ir.tensor import Reduction
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, Kernel, ReduceKernel, ReduceOp
from onnxfuse._lowering.reductions import cut_behind, fold_of, need_results, parted
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of, place_of
from onnxfuse._symbolic.expression import variables_of
from onnxfuse._symbolic.indexing import loop_index


def lower_reductions(region: Region, reductions: Sequence[Reduction]) -> Kernel:
    first = next((x for x in reductions if x.size != 1), reductions[0])
    (domain,) = first.operands
    index = loop_index("i", domain.shape)
    rows, columns = map(axes_of, parted(first, index))
    elements = region.matching({domain: index})

    folds: list[ReduceOp] = []
    totals: list[ReduceOp] = []
    for reduction in reductions:
        place = place_of(reduction.operands[0], elements)
        if place is None:
            raise NotOneKernelError("its reductions run over tensors of different shapes")
        row, column = parted(reduction, place)
        if rows and reduction.size == 1:
            totals.append(fold_of(region, reduction, place, ()))
        elif variables_of(*row) <= set(rows) and variables_of(*column) <= set(columns):
            folds.append(fold_of(region, reduction, place, folds))
        else:
            raise NotOneKernelError("its reductions run over different axes")

    per_row = region.matching({fold.result.tensor: fold.result.index for fold in (*folds, *totals)})
    stores = region.stores(elements | per_row, "a reduction's kernel stores one value per row or per element")
    terms = [fold.value for fold in (*folds, *totals)]
    region.require_only(
        [fold.result for fold in (*folds, *totals)],
        [*terms, *(store.value for store in stores)],
        "a row needs the reduced value of another row",
    )
    if totals:
        reason = "a reduction over all rows ends only with the kernel"
        if need_results(terms, totals):
            raise NotOneKernelError(reason)
        stores = tuple(replace(x, part=REDUCED) if x.tensor.size == 1 else x for x in stores)
        if any(need_results([x.value], folds if x.part == REDUCED else totals) for x in stores):
            raise NotOneKernelError(reason, cut=cut_behind(region, totals))
    return ReduceKernel("reduce", stores, rows, columns, tuple(folds), tuple(totals))
