"""Matrix products."""

import operator

from onnxfuse._ops import scalar
from onnxfuse._ops.compose import (
    broadcast_index,
    broadcast_shape,
    elementwise,
    filled,
    reshape,
    stretched_axes,
    transpose,
)
from onnxfuse._ops.dtypes import FLOATS
from onnxfuse._ops.table import Call, Kind, op
from onnxfuse._ops.tensor import Contraction, Tensor


def _matrix_product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    call.require(a.dtype == b.dtype, "its inputs differ in type")
    call.require_equal([a.shape[-1]], [b.shape[-2]])
    batch = broadcast_shape(call, [a.shape[:-2], b.shape[:-2]])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.shape[-1] == 0:
        return filled(scalar.constant(0, a.dtype), a.dtype, shape)
    a_stretched, b_stretched = (stretched_axes(call, x.shape[:-2], batch) for x in (a, b))
    return Contraction(
        a.dtype,
        shape,
        (a.shape[-1],),
        lambda at, index, k: at(a, (*broadcast_index(a_stretched, index[:-2]), index[-2], *k)),
        lambda at, index, k: at(b, (*broadcast_index(b_stretched, index[:-2]), *k, index[-1])),
        "gemm",
        operands=(a, b),
    )


@op("MatMul", Kind.ANCHOR)
def matmul(call: Call) -> Tensor:
    a, b = call[0], call[1]
    call.require(a.rank > 0 and b.rank > 0, "it multiplies a scalar")
    if a.rank > 1 and b.rank > 1:
        return _matrix_product(call, a, b)
    left = a if a.rank > 1 else reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else reshape(b, (*b.shape, 1))
    result = _matrix_product(call, left, right)
    *batch, rows, columns = result.shape
    return reshape(result, batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


@op("Gemm", Kind.ANCHOR)
def gemm(call: Call) -> Tensor:
    a, b, bias = call[0], call[1], call.optional(2)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    call.require(a.rank == b.rank == 2, "its inputs are not matrices")
    call.require(a.dtype in FLOATS or alpha == beta == 1, "it scales integers")
    a = transpose(a, [1, 0]) if call.attribute("transA", 0) else a
    b = transpose(b, [1, 0]) if call.attribute("transB", 0) else b
    result = _matrix_product(call, a, b)
    if alpha != 1:
        result = elementwise(call, lambda x: x * alpha, result)
    if bias is None or beta == 0:
        return result
    add = operator.add if beta == 1 else lambda x, c: x + c * beta
    return elementwise(call, add, result, bias, shape=result.shape)
