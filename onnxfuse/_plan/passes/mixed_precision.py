"""Mixed precision: which float32 GEMMs take half operands, and which tensors are stored in a half type."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import ml_dtypes
from onnx_ir import DataType

from onnxfuse._codegen.prepack import data_of
from onnxfuse._ir.dtypes import QUANTIZED_TYPES, finite_limits
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    REDUCED,
    AccumulationKernel,
    AttentionKernel,
    Kernel,
    MapKernel,
    RankingKernel,
    ReduceKernel,
    ReduceOp,
    values_of,
)
from onnxfuse._lowering.kernel_ir.recurrence import RecurrenceKernel
from onnxfuse._lowering.reductions import uses_results
from onnxfuse._plan.kernel_graph import KernelGraph, PassContext

HALF_TYPES = {"fp16": DataType.FLOAT16, "bf16": DataType.BFLOAT16}
# These keep their operands' magnitude and relative error, roughly. A logarithm does not.
_SCALE_PRESERVING = {"add", "sub", "mul", "neg", "abs", "min", "max", "select"}


def downcast_to_half(graph: KernelGraph, context: PassContext) -> KernelGraph:
    halves = [half for name, half in HALF_TYPES.items() if any(x.precision == name for x in graph.kernels)]
    if not halves:
        return graph
    graph = replace(graph, steps=[replace(x, kernel=_with_half_operands(x.kernel)) for x in graph.steps])
    positions = context.positions().values
    wide = [*graph.exposed, *(tensor for tensor, value in context.trace.values.items() if value in positions)]
    wide += [rows for rows, whole in graph.cut_from.items() if context.trace.values.get(whole) in positions]
    return replace(graph, downcast={x: half for half in halves for x in _downcast(graph.kernels, wide, half)})


def downcast_inputs(graph: KernelGraph, kernel: Kernel) -> list[Tensor]:
    """The float32 tensors that `kernel` reads in a half type, or rounds to one."""
    half = HALF_TYPES.get(kernel.precision)
    rounded = _rounded_operands(kernel, half) if half else set()
    return [x for x in kernel.inputs if x in graph.downcast or x in rounded]


def _with_half_operands(kernel: Kernel) -> Kernel:
    """A GEMM keeps tf32 if its weights are outside the half type's range."""
    half = HALF_TYPES.get(kernel.precision)
    if not half or not isinstance(kernel, GemmKernel | AttentionKernel) or kernel.dtype != DataType.FLOAT:
        return kernel
    limits = ml_dtypes.finfo(half.numpy())
    sizes = filter(None, map(_magnitude_bound, kernel.operands))
    fits = all(float(limits.smallest_normal) <= size <= float(limits.max) for size in sizes)
    return replace(kernel, dtype=half) if fits else kernel


def _magnitude_bound(x: Scalar) -> float | None:
    """A bound on the magnitude of a weight or of a dequantized value. None if only the data can tell."""
    if isinstance(x, Constant):
        return abs(float(x.value))
    if isinstance(x, Read):
        if x.tensor.dtype in QUANTIZED_TYPES:
            return max(map(abs, finite_limits(x.tensor.dtype)))
        data = data_of(x.tensor)
        return None if data is None else max(float(data.numpy().max()), -float(data.numpy().min()))
    match x:
        case Apply(function="bit_field", operands=(_, _, Constant(value=bits))):
            return 2 ** int(bits)
        case Apply(function="cast", operands=(inner,)):
            return _magnitude_bound(inner)
        case Apply(function="mul" | "sub", operands=(a, b)) if (first := _magnitude_bound(a)) and (
            second := _magnitude_bound(b)
        ):
            return first * second if x.function == "mul" else first + second
    return None


def _rounded_operands(kernel: Kernel, half: DataType) -> set[Tensor]:
    """The float32 tensors that `kernel` rounds to `half` before it does anything else with them."""
    if not isinstance(kernel, GemmKernel | AttentionKernel) or kernel.dtype != half:
        return set()
    return {x.tensor for x in kernel.operands if isinstance(x, Read) and x.tensor.dtype == DataType.FLOAT}


def _downcast(kernels: Sequence[Kernel], exposed: Collection[Tensor], half: DataType) -> set[Tensor]:
    """The tensors to store in `half`: GEMM operands, and GEMM results that only feed those.

    All else stays float32. That spares masks, norm statistics and unnormalized residual sums, with no pattern
    to match. Only a norm's result may be an epilogue's residual and still be downcast.
    """
    from_anchors = {x for kernel in kernels if kernel.gemm_flops != 0 for x in kernel.outputs}
    beside_reductions = [
        (x, reductions)
        for kernel in kernels
        if (reductions := _row_reductions(kernel))
        for x in kernel.stores
    ]
    normalized = {
        x.tensor
        for x, reductions in beside_reductions
        if x.part != REDUCED and uses_results([x.value], reductions)
    }
    statistics_and_their_inputs = {x.tensor for x, _ in beside_reductions} - normalized
    wanted: set[Tensor] = set()
    wide = {*exposed, *(x.update.tensor for x in kernels if isinstance(x, AccumulationKernel))}
    chosen: set[Tensor] = set()
    for kernel in reversed(kernels):
        chosen.update(
            x for x in kernel.outputs if x in wanted and x not in wide and x.dtype == DataType.FLOAT
        )
        if isinstance(kernel, ReduceKernel | RecurrenceKernel | RankingKernel | AccumulationKernel):
            wide.update(kernel.inputs)
            continue
        rounded = _rounded_operands(kernel, half)
        wanted |= rounded
        exact = [x for x in kernel.operands if not (isinstance(x, Read) and x.tensor in rounded)]
        if isinstance(kernel, AttentionKernel):
            exact += [kernel.score, kernel.weight]
        wide.update(x.tensor for x in walk(exact) if isinstance(x, Read))
        for tensor, may_be_narrow in _epilogue_inputs(kernel, chosen):
            if tensor in statistics_and_their_inputs:
                wide.add(tensor)
            elif may_be_narrow and tensor in from_anchors:
                wanted.add(tensor)
            elif not may_be_narrow and not (kernel.operands and tensor in normalized):
                wide.add(tensor)
    return chosen


def _row_reductions(kernel: Kernel) -> Sequence[ReduceOp]:
    return kernel.reductions if isinstance(kernel, ReduceKernel | GemmKernel) else ()


def _epilogue_inputs(kernel: Kernel, narrow: Collection[Tensor]) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor that an epilogue reads, and whether it only feeds a `narrow` one by plain arithmetic."""
    window = kernel.reduction if isinstance(kernel, MapKernel) else None
    pending = [(x.value, x.tensor in narrow) for x in kernel.stores]
    pending += [(x, False) for x in values_of(_row_reductions(kernel))]
    seen = set()
    while pending:
        x, feeds_narrow = step = pending.pop()
        if step in seen:
            continue
        seen.add(step)
        if window and x is window.result:
            # A depthwise convolution may round its input as any other GEMM does.
            pending.append((window.value, feeds_narrow or kernel.kind == "conv"))
        elif isinstance(x, Read):
            yield x.tensor, feeds_narrow
        elif isinstance(x, Apply):
            is_kept = x.function in _SCALE_PRESERVING
            for place, operand in enumerate(x.operands):
                pending.append((operand, feeds_narrow and (is_kept or (x.function == "div" and place == 0))))
        pending += [(lookup.source, False) for lookup in x.lookups]
