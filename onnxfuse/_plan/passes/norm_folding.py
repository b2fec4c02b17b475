"""Fold a norm into the GEMM that produces its input and the GEMM that consumes its result."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_ir import DataType

from onnxfuse._codegen.prepack import data_of
from onnxfuse._ir.scalar import (
    Read,
    Scalar,
    walk,
)
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.cost import MOST_TENSORS
from onnxfuse._lowering.gemm.affine_norm import as_affine_norm
from onnxfuse._lowering.kernel_ir.gemm import NORM_CHUNK, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    Axes,
    Kernel,
    ReduceKernel,
    Store,
    extent_of,
    flat_index,
)
from onnxfuse._lowering.reductions import uses_results
from onnxfuse._plan.kernel_graph import KernelGraph, KernelStep, PassContext
from onnxfuse._plan.passes.norm_cancellation import may_cancel
from onnxfuse._plan.passes.norm_constants import norm_constants
from onnxfuse._plan.passes.norm_rewriting import ZERO, Fold, moved_to
from onnxfuse._symbolic.indexing import dense_strides, offset_of

_OPERAND_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
_MOST_STATISTICS = 3  # that the kernel keeps for a row
# Where the CUDA target's estimates of a transformer layer, with and without the fold, cross.
_MOST_ROWS, _ELEMENTS_PER_MULTIPROCESSOR = 256, 1536


def fold_norms(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not context.options.target.folds_norms:
        return graph
    steps, exposed, folded = list(graph.steps), set(map(graph.owner, graph.exposed)), dict[int, int]()
    writers = {x: place for place, kernel in enumerate(graph.kernels) for x in kernel.outputs}
    readers: dict[Tensor, list[int]] = {}
    for place, kernel in enumerate(graph.kernels):
        for tensor in kernel.inputs:
            readers.setdefault(graph.owner(tensor), []).append(place)
    for place, step in enumerate(graph.steps):
        if not isinstance(norm := step.kernel, ReduceKernel) or (y := _result_of(norm)) is None:
            continue
        # The producer is the last to write an input, and the consumer the first to read the result.
        written = sorted(writers[owner] for x in norm.inputs if (owner := graph.owner(x)) in writers)
        if not written or y.tensor not in readers:
            continue
        before, (after, *later) = written[-1], readers[y.tensor]
        if written.count(before) > 1 or after in later:
            continue
        if not all(_may_change(steps[i]) for i in (before, place, after)):
            continue
        fold = _matched(steps[before].kernel, norm, y, steps[after].kernel)
        if fold is None or not _pays(fold, context):
            continue
        kernels = fold.producer_kernel(), fold.consumer_kernel(bool(later) or y.tensor in exposed)
        if all(len(kernel.inputs) + len(kernel.outputs) <= MOST_TENSORS for kernel in kernels):
            for i, kernel in zip((before, after), kernels, strict=True):
                steps[i] = replace(steps[i], kernel=kernel)
            writers |= {x: after if x is y.tensor else before for x in norm.outputs}
            folded[place] = after
    kept = [step for place, step in enumerate(steps) if place not in folded]
    launched = {step.fused_op for step in kept}
    consumers = {
        norm_op: consumer_op
        for place, after in folded.items()
        if (norm_op := steps[place].fused_op)
        and norm_op not in launched
        and (consumer_op := steps[after].fused_op)
    }
    # A result that is now only a residual need not be rounded, which makes up for rounding the operand apart.
    residuals = {x for place in folded for x in steps[place].kernel.outputs}
    residuals -= {x.tensor for step in kept for x in step.kernel.operands if isinstance(x, Read)}
    downcast = {x: half for x, half in graph.downcast.items() if x not in residuals}
    return replace(graph, steps=kept, folded_norms=consumers, downcast=downcast)


def _may_change(step: KernelStep) -> bool:
    return step.fused_op is not None and not step.fused_op.is_skipped and not step.ring


def _pays(fold: Fold, context: PassContext) -> bool:
    """A fold saves a launch and lengthens every tile's epilogue, so it pays up to about one wave of tiles.

    The bound depends only on the norm, so that a model's layers share one guard.
    """
    elements = context.options.target.machine.cores * _ELEMENTS_PER_MULTIPROCESSOR
    most_rows = min(_MOST_ROWS, elements // fold.length)
    return context.trace.shape_env.at_least(most_rows, extent_of(fold.norm.rows))


def _result_of(norm: ReduceKernel) -> Store | None:
    """The one store that needs the statistics, if all stores are whole tensors and no read is indirect."""
    if norm.kind != "reduce" or norm.totals or any(x.lookups for x in norm.scalars):
        return None
    results = [x for x in norm.stores if uses_results([x.value], norm.reductions)]
    are_dense = all(_is_dense(x, norm.rows + norm.columns) for x in norm.stores)
    return results[0] if len(results) == 1 and are_dense else None


def _matched(producer: Kernel, norm: ReduceKernel, y: Store, consumer: Kernel) -> Fold | None:
    length = extent_of(norm.columns)
    if not isinstance(length, int) or length % NORM_CHUNK:
        return None
    if not isinstance(producer, GemmKernel) or not isinstance(consumer, GemmKernel):
        return None
    if (produced := _produced(producer, norm)) is None or not _consumes(consumer, y.tensor, length):
        return None
    operands = [op.variance_of or op.value for op in norm.reductions]
    statistics = len(norm.reductions) + sum(op.variance_of is not None for op in norm.reductions)
    if statistics > _MOST_STATISTICS or uses_results(operands, norm.reductions):
        return None
    if (x := _input_of(norm, y, operands)) is None or any(one.dtype != DataType.FLOAT for one in operands):
        return None
    if (affine := as_affine_norm(y.value, x, norm.columns, y.tensor.dtype)) is None:
        return None
    constants = None
    if affine.shift or affine.bias:
        gain, bias = (moved_to(one, norm, consumer, consumer.k) for one in (affine.gain, affine.bias or ZERO))
        if (constants := norm_constants(consumer, gain, bias)) is None:
            return None
        if may_cancel(norm, x, affine, constants.gain, constants.bias):
            return None
    return Fold(
        producer=producer,
        produced=produced,
        norm=norm,
        x=x,
        y=y,
        length=length,
        affine=affine,
        consumer=consumer,
        constants=constants,
    )


def _produced(gemm: GemmKernel, norm: ReduceKernel) -> Store | None:
    """The one store of `gemm` that `norm` reads, if both have the same rows and columns."""
    if not gemm.is_single or gemm.groups or extent_of(gemm.n) != extent_of(norm.columns):
        return None
    stores = [x for x in gemm.stores if x.tensor in norm.inputs]
    reads = [x for x in norm.reads if x.tensor in gemm.outputs]
    if len(stores) != 1 or len(reads) != 1 or stores[0].part != 0:
        return None
    is_dense = _is_dense(stores[0], gemm.batch + gemm.m + gemm.n)
    return stores[0] if is_dense and _is_dense(reads[0], norm.rows + norm.columns) else None


def _consumes(gemm: GemmKernel, y: Tensor, length: int) -> bool:
    """Whether `gemm` takes `y` as all of A and only as that, and its epilogue can correct the results."""
    indices = (lookup.source for x in gemm.scalars for lookup in x.lookups)
    return (
        isinstance(gemm.a, Read)
        and [x for x in gemm.reads if x.tensor is y] == [gemm.a]
        and _is_dense(gemm.a, gemm.batch + gemm.m + gemm.k)
        and extent_of(gemm.k) == length
        and isinstance(extent_of(gemm.n), int)
        and gemm.dtype in _OPERAND_TYPES
        and not any(part.scales for part in gemm.parts)
        and set(gemm.supplied).isdisjoint(walk(indices))
    )


def _input_of(norm: ReduceKernel, y: Store, operands: Sequence[Scalar]) -> Scalar | None:
    """The last value through which alone the norm uses its data, such as the sum in a skip norm."""
    data = {x for x in norm.reads if x.variables & set(norm.columns) and data_of(x.tensor) is None}
    common = (
        x
        for x in reversed(list(walk(operands)))
        if (data - {x}).isdisjoint(walk([y.value, *operands], {x}.__contains__))
    )
    return next(common, None)


def _is_dense(access: Read | Store, loops: Axes) -> bool:
    """Whether `loops` visit the whole tensor, in row-major order."""
    offset = offset_of(access.index, dense_strides(access.tensor.shape))
    is_guarded = isinstance(access, Read) and bool(access.guard)
    return not is_guarded and offset == flat_index(loops) and access.tensor.size == extent_of(loops)
