"""MatMul, Gemm and Einsum."""

import operator

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.tensor import Contraction, Tensor, Term
from onnxfuse._ops.compose import (
    broadcast_index,
    broadcast_shape,
    elementwise,
    filled,
    reshape,
    stretched_axes,
    transpose,
)
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim


def _contraction(call: Call, a: Tensor, b: Tensor, a_block: int = 0) -> Tensor:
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
        a_block,
        operands=(a, b),
    )


@op("MatMul", Kind.ANCHOR)
def matmul(call: Call, a_block: int = 0) -> Tensor:
    a, b = call[0], call[1]
    call.require(a.rank > 0 and b.rank > 0, "it multiplies a scalar")
    if a.rank > 1 and b.rank > 1:
        return _contraction(call, a, b, a_block)
    left = a if a.rank > 1 else reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else reshape(b, (*b.shape, 1))
    result = _contraction(call, left, right, a_block)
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
    result = _contraction(call, a, b)
    if alpha != 1:
        result = elementwise(call, lambda x: x * alpha, result)
    if bias is None or beta == 0:
        return result
    add = operator.add if beta == 1 else lambda x, c: x + c * beta
    return elementwise(call, add, result, bias, shape=result.shape)


def _einsum_labels(call: Call) -> tuple[list[list[str]], list[str]]:
    """The axis labels of each operand and of the result. An ellipsis numbers its axes from the end."""
    left, arrow, right = call.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    call.require(len(terms) == len(call.inputs) == 2, "it is not a product of two tensors")

    def spelled_out(operand: str, count: int) -> list[str]:
        before, dots, after = operand.partition("...")
        call.require(all(letter.isalpha() for letter in before + after), "its equation is malformed")
        return [*before, *(str(place) for place in range(-count, 0) if dots), *after]

    hidden = [x.rank - len(operand.replace("...", "")) for operand, x in zip(terms, call.inputs, strict=True)]
    operands = list(map(spelled_out, terms, hidden))
    call.require(
        [len(x) for x in operands] == [x.rank for x in call.inputs], "its equation does not fit its inputs"
    )
    call.require(len(set(hidden) - {0}) <= 1, "its ellipses differ in length")
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    return operands, spelled_out(right, max(hidden))


@op("Einsum", Kind.ANCHOR)
def einsum(call: Call) -> Tensor:
    operands, result = _einsum_labels(call)
    call.require(all(len(set(x)) == len(x) for x in (*operands, result)), "it takes a diagonal")
    sizes: dict[str, Dim] = {}
    for labels, x in zip(operands, call.inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            call.require_equal([sizes.setdefault(label, size)], [size])
    summed = [label for label in sizes if label not in result]
    is_product = all(label in labels for label in summed for labels in operands) and set(result) <= set(sizes)
    call.require(is_product and bool(summed) and call[0].dtype == call[1].dtype, "it is not a matrix product")
    call.require(call[0].dtype in FLOATS or call[0].dtype.bitwidth >= 32, "it multiplies narrow integers")
    shape, k_shape = (tuple(sizes[label] for label in labels) for labels in (result, summed))
    if 0 in k_shape:
        return filled(scalar.constant(0, call[0].dtype), call[0].dtype, shape)

    def operand(x: Tensor, labels: list[str]) -> Term:
        places = [(result + summed).index(label) for label in labels]
        return lambda at, index, k: at(x, tuple((index + k)[place] for place in places))

    left, right = map(operand, call.inputs, operands)
    return Contraction(call[0].dtype, shape, k_shape, left, right, "gemm", operands=tuple(call.inputs))
