"""Lower reductions over the same rows, dependent or independent, to one kernel."""

from collections.abc import Sequence
from dataclasses import replace

from onnxfuse._ir.tensor import Reduction
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, Kernel, ReduceKernel, ReduceOp
from onnxfuse._lowering.reductions import barrier_after, reduce_op_of, split_reduced_index, uses_results
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of, place_of
from onnxfuse._symbolic.expression import variables_of
from onnxfuse._symbolic.indexing import loop_index


def lower_reductions(region: Region, reductions: Sequence[Reduction]) -> Kernel:
    first = next((x for x in reductions if x.size != 1), reductions[0])
    (domain,) = first.operands
    index = loop_index("i", domain.shape)
    rows, columns = map(axes_of, split_reduced_index(first, index))
    elements = region.matching({domain: index})

    ops: list[ReduceOp] = []
    totals: list[ReduceOp] = []
    for reduction in reductions:
        place = place_of(reduction.operands[0], elements)
        if place is None:
            raise NotOneKernelError("its reductions run over tensors of different shapes")
        row, column = split_reduced_index(reduction, place)
        if rows and reduction.size == 1:
            totals.append(reduce_op_of(region, reduction, place, ()))
        elif variables_of(*row) <= set(rows) and variables_of(*column) <= set(columns):
            ops.append(reduce_op_of(region, reduction, place, ops))
        else:
            raise NotOneKernelError("its reductions run over different axes")

    per_row = region.matching({op.result.tensor: op.result.index for op in (*ops, *totals)})
    stores = region.stores(elements | per_row, "a reduction's kernel stores one value per row or per element")
    operands = [op.value for op in (*ops, *totals)]
    region.require_only(
        [op.result for op in (*ops, *totals)],
        [*operands, *(store.value for store in stores)],
        "a row needs the reduced value of another row",
    )
    if totals:
        reason = "a reduction over all rows ends only with the kernel"
        if uses_results(operands, totals):
            raise NotOneKernelError(reason)
        stores = tuple(replace(x, part=REDUCED) if x.tensor.size == 1 else x for x in stores)
        if any(uses_results([x.value], ops if x.part == REDUCED else totals) for x in stores):
            raise NotOneKernelError(reason, barrier=barrier_after(region, totals))
    return ReduceKernel(
        kind="reduce", stores=stores, rows=rows, columns=columns, reductions=tuple(ops), totals=tuple(totals)
    )
