"""Round a GEMM's A to int8 in a kernel of its own, where the model allows that and the GEMM has many rows.

The GEMM then dequantizes those codes in its prologue, so any mainloop can run it. One of them recognizes
that, and multiplies the codes on tensor cores.
"""

from dataclasses import replace

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.scalar import apply, cast, minimum, read, walk, with_indices
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.gemm.block_quantized import dequantization_of
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    ReduceKernel,
    ReduceOp,
    Store,
    extent_of,
    flat_index,
    unflatten_axes,
)
from onnxfuse._plan.kernel_graph import KernelGraph, KernelStep, PassContext
from onnxfuse._symbolic.expression import Variable, substitute

_LARGEST_CODE = 127
# Where the CUDA target's estimates of a decoder's layer, with and without the rounding, cross.
_LEAST_ROWS = 64


def round_activations(graph: KernelGraph, context: PassContext) -> KernelGraph:
    if not (mma_k := context.options.target.int8_mma_k):
        return graph
    steps: list[KernelStep] = []
    for step in graph.steps:
        gemm = step.kernel
        if (
            isinstance(gemm, GemmKernel)
            and not step.ring
            and _suits(gemm, mma_k)
            and context.trace.shape_env.at_least(extent_of(gemm.m), _LEAST_ROWS)
        ):
            steps += [replace(step, kernel=x) for x in _split(gemm)]
        else:
            steps.append(step)
    return replace(graph, steps=steps)


def _suits(gemm: GemmKernel, mma_k: int) -> bool:
    """Scaling each block's sums takes about as long as the product in tf32, so only fp32 gains."""
    if gemm.a_block < mma_k or gemm.dtype != DataType.FLOAT or gemm.precision != "fp32":
        return False
    found = (dequantization_of(b) for part in gemm.parts for b in part.b_operands)
    return all(x and x.centered for x in found) and not any(x.lookups for x in walk([gemm.a]))


def _split(gemm: GemmKernel) -> tuple[ReduceKernel, GemmKernel]:
    """Each block has the scale max|x| / 127, as in ONNX Runtime. That also carries a NaN."""
    length, rows, k = gemm.a_block, extent_of(gemm.batch, gemm.m), extent_of(gemm.k)
    codes, scales = Placeholder(DataType.INT8, (rows, k)), Placeholder(DataType.FLOAT, (rows, k // length))

    row, block, place = Variable("i0", rows), Variable("i1", k // length), Variable("i2", length)
    column, of_block = block.expr * length + place.expr, (row.expr, block.expr)
    places = unflatten_axes(row.expr, gemm.batch + gemm.m) | unflatten_axes(column, gemm.k)
    x = with_indices(gemm.a, lambda index: substitute(index, places))
    largest = read(Tensor(DataType.FLOAT, scales.shape), of_block)
    inverse = minimum(_LARGEST_CODE / largest, float(np.finfo(np.float32).max))
    rounding = ReduceKernel(
        kind="reduce",
        stores=(
            Store(codes, (row.expr, column), cast(apply("rint", x * inverse), DataType.INT8)),
            Store(scales, of_block, largest / _LARGEST_CODE),
        ),
        rows=(row, block),
        columns=(place,),
        reductions=(ReduceOp(largest, "max", abs(x)),),
    )

    m, along = flat_index(gemm.batch + gemm.m), flat_index(gemm.k)
    a = cast(read(codes, (m, along)), DataType.FLOAT) * read(scales, (m, along // length))
    return rounding, replace(gemm, a=a)
