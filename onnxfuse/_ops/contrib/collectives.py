"""The ops that all the ranks of a tensor-parallel model run together."""

import functools
import operator
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import FLOATS, INTEGERS
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import CollectiveResult, Map, Reader, Tensor
from onnxfuse._ops.compose import part, replaced, reshape, transpose
from onnxfuse._ops.registry import Call, Kind, find_op, op
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index

OWN_DOMAIN = "ai.onnxfuse.collectives"  # ONNX Runtime defines no ReduceScatter for inference

# MPI and NCCL both add these. They would accumulate 16-bit floats in 16 bits, so our own kernel does that.
_SUMMED_BY_TRANSPORTS = frozenset({DataType.FLOAT, DataType.DOUBLE, DataType.INT32, DataType.INT64})


def is_collective(node: ir.Node) -> bool:
    return bool(node.domain) and (found := find_op(node)) is not None and found.kind == Kind.COLLECTIVE


@op("com.microsoft::AllReduce", Kind.COLLECTIVE)
def all_reduce(call: Call) -> list[Tensor]:
    def of(x: Tensor) -> Tensor:
        if x.dtype in _SUMMED_BY_TRANSPORTS:
            return CollectiveResult(x.dtype, x.shape, "all_reduce", operands=(x,))
        whole = _gathered(call, _scattered_sum(call, reshape(x, [x.size]), 0), 0)
        return reshape(whole if whole.size == x.size else part(whole, 0, 0, x.size), x.shape)

    return list(map(of, _operands(call)))


@op("com.microsoft::AllGather", Kind.COLLECTIVE)
def all_gather(call: Call) -> list[Tensor]:
    return [_gathered(call, x, _axis(call, x)) for x in _operands(call)]


@op(f"{OWN_DOMAIN}::ReduceScatter com.microsoft::ReduceScatter", Kind.COLLECTIVE)
def reduce_scatter(call: Call) -> list[Tensor]:
    """Every rank gets a shard as long as the first. Positions past the end of the axis are zero."""
    return [_scattered_sum(call, x, _axis(call, x)) for x in _operands(call)]


@op("com.microsoft::AllToAll", Kind.COLLECTIVE)
def all_to_all(call: Call) -> list[Tensor]:
    count, operands = call.ranks.size, _operands(call)
    for x in operands:
        call.require(
            call.shape_env.equal(x.size % count, 0),
            f"its {call.shape_env.hint(x.size)} elements do not make {count} equal chunks",
        )
    return [CollectiveResult(x.dtype, x.shape, "all_to_all", operands=(x,)) for x in operands]


def padded(x: Tensor, axis: int, length: Dim) -> Tensor:
    """With zeros at the end of `axis`."""
    zero = scalar.constant(0, x.dtype)

    def element(at: Reader, index: Index) -> Scalar:
        return at.when([x.shape[axis] - 1 - index[axis]], lambda: at(x, index), zero)

    shape = replaced(x.shape, axis, length)
    return x if shape == x.shape else Map(x.dtype, shape, element, operands=(x,))


def summed(terms: Sequence[Tensor]) -> Map:
    """The sum of `terms` in order, rounded only once if they are 16-bit floats."""

    def element(at: Reader, index: Index) -> Scalar:
        return functools.reduce(operator.add, (at(x, index) for x in terms))

    return Map(terms[0].dtype, terms[0].shape, element, operands=tuple(terms))


def _operands(call: Call) -> list[Tensor]:
    call.attribute("group_size")  # `call.ranks` already agrees with it
    call.require(0 < len(call.inputs) == len(call.node.outputs), "it needs one output for each input")
    if "Reduce" in call.node.op_type:
        for x in call.inputs:
            call.require(x.dtype in FLOATS | INTEGERS, f"{x.dtype.name.lower()} cannot be summed")
    return call.inputs


def _axis(call: Call, x: Tensor) -> int:
    axis = call.attribute("axis")
    call.require(
        isinstance(axis, int), "it must state its axis, since ONNX Runtime's schema takes 1 and its kernel 0"
    )
    return call.axis(axis, x.rank)


def _gathered(call: Call, x: Tensor, axis: int) -> Tensor:
    count = call.ranks.size
    stacked = CollectiveResult(x.dtype, (count, *x.shape), "all_gather", operands=(x,))
    order = [*range(1, axis + 1), 0, *range(axis + 1, stacked.rank)]
    return reshape(transpose(stacked, order), replaced(x.shape, axis, count * x.shape[axis]))


def _scattered_sum(call: Call, x: Tensor, axis: int) -> Tensor:
    count = call.ranks.size
    length = (x.shape[axis] + count - 1) // count
    shape = replaced(x.shape, axis, length)
    if not call.shape_env.equal(count * length - x.shape[axis], 0):
        x = padded(x, axis, count * length)
    order = [axis, *range(axis), *range(axis + 1, x.rank + 1)]
    stacked = transpose(reshape(x, replaced(shape, axis, count, length)), order)
    if x.dtype in _SUMMED_BY_TRANSPORTS:
        return CollectiveResult(x.dtype, shape, "reduce_scatter", operands=(stacked,))
    terms = CollectiveResult(x.dtype, stacked.shape, "all_to_all", operands=(stacked,))
    return summed([reshape(part(terms, 0, rank, 1), shape) for rank in range(count)])
