"""Reductions, and the softmaxes and norms composed of them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.scalar import Scalar, apply, cast, constant, equal, is_nan, select
from onnxfuse._ir.tensor import Combine, Tensor, identity_of
from onnxfuse._ops.compose import along_axis, elementwise, mean, positions, reduce, replaced, reshape
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import product

Reducer = Callable[[Call, Tensor, Sequence[int]], Tensor]
exp, log, sqrt = (partial(apply, name) for name in ("exp", "log", "sqrt"))


def square(x: Scalar) -> Scalar:
    return x * x


def combining(
    combine: Combine,
    before: Callable[[Scalar], Scalar] | None = None,
    after: Callable[[Scalar], Scalar] | None = None,
) -> Reducer:
    def reducer(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
        call.require(after is None or x.dtype in FLOATS, "its input is not floating-point")
        result = reduce(x if before is None else elementwise(call, before, x), combine, axes)
        return result if after is None else elementwise(call, after, result)

    return reducer


def log_sum_exp(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    call.require(x.dtype in FLOATS, "its input is not floating-point")
    shift = elementwise(call, lambda top: select(abs(top) < math.inf, top, 0), reduce(x, "max", axes))
    total = reduce(elementwise(call, lambda a, b: exp(a - b), x, shift), "add", axes)
    return elementwise(call, lambda a, b: log(a) + b, total, shift)


def any_mean(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype in FLOATS or x.dtype.bitwidth == 64:
        return mean(call, x, axes)
    # The mean of narrow integers fits their type, though their sum may not.
    return converted(call, mean(call, converted(call, x, DataType.INT64), axes), x.dtype)


def converted(call: Call, x: Tensor, dtype: DataType) -> Tensor:
    return elementwise(call, partial(cast, dtype=dtype), x, dtype=dtype)


def reduction(name: str, reducer: Reducer) -> None:
    @op(name, Kind.REDUCTION, host_inputs=(1,))
    def describe(call: Call) -> Tensor:
        x = call[0]
        default = range(0 if call.attribute("noop_with_empty_axes", 0) else x.rank)
        axes = sorted({call.axis(axis, x.rank) for axis in call.integers(1, "axes") or default})
        result = reducer(call, x, axes)
        if call.attribute("keepdims", 1):
            return result
        return reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


reduction("ReduceSum", combining("add"))
reduction("ReduceProd", combining("mul"))
reduction("ReduceMax", combining("max"))
reduction("ReduceMin", combining("min"))
reduction("ReduceMean", any_mean)
reduction("ReduceL1", combining("add", abs))
reduction("ReduceL2", combining("add", square, sqrt))
reduction("ReduceSumSquare", combining("add", square))
reduction("ReduceLogSum", combining("add", after=log))
reduction("ReduceLogSumExp", log_sum_exp)


@op("GlobalAveragePool GlobalMaxPool", Kind.REDUCTION)
def global_pool(call: Call) -> Tensor:
    reducer = mean if call.node.op_type == "GlobalAveragePool" else combining("max")
    return reducer(call, call[0], range(2, call[0].rank))


def _trailing_axes(call: Call, default: int) -> range:
    return range(call.axis(call.attribute("axis", default), call[0].rank), call[0].rank)


def _exponentials(call: Call, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """x less its maximum, the exponentials of that, and their sum."""
    shifted = elementwise(call, operator.sub, x, reduce(x, "max", axes))
    weights = elementwise(call, exp, shifted)
    return shifted, weights, reduce(weights, "add", axes)


def softmax_over(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return elementwise(call, operator.truediv, *_exponentials(call, x, axes)[1:])


@op("Softmax LogSoftmax", Kind.REDUCTION)
def softmax(call: Call) -> Tensor:
    axes = _trailing_axes(call, 1) if call.opset < 13 else _trailing_axes(call, -1)[:1]
    if call.node.op_type == "Softmax":
        return softmax_over(call, call[0], axes)
    # The maximum's exp(0) is left out of the sum, where it would absorb the other terms if they are small.
    shifted, weights, _ = _exponentials(call, call[0], axes)
    others = elementwise(call, lambda x, weight: select(equal(x, 0), 0, weight), shifted, weights)
    largest = elementwise(call, lambda x: select(equal(x, 0), constant(1, x.dtype), 0), shifted)
    sums = (reduce(x, "add", axes) for x in (others, largest))
    return elementwise(call, lambda x, rest, ties: x - apply("log1p", rest + (ties - 1)), shifted, *sums)


def _inverse_root_mean_square(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    epsilon = call.attribute("epsilon", 1e-5)
    return elementwise(call, lambda m: 1 / sqrt(m + epsilon), mean(call, elementwise(call, square, x), axes))


def _standardize(call: Call, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The standardized tensor, the mean and the inverse standard deviation."""
    center = mean(call, x, axes)
    deviation = elementwise(call, operator.sub, x, center)
    inverse = _inverse_root_mean_square(call, deviation, axes)
    return elementwise(call, operator.mul, deviation, inverse), center, inverse


def _affine(call: Call, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = elementwise(call, lambda a, b: cast(a, b.dtype) * b, x, scale, dtype=scale.dtype, shape=x.shape)
    return scaled if bias is None else elementwise(call, operator.add, scaled, bias, shape=x.shape)


def _require_float_statistics(call: Call) -> None:
    call.require(call.attribute("stash_type", 1) == DataType.FLOAT, "its statistics are not float32")


@op("LayerNormalization", Kind.REDUCTION)
def layer_normalization(call: Call) -> list[Tensor]:
    _require_float_statistics(call)
    standard, *statistics = _standardize(call, call[0], _trailing_axes(call, -1))
    return [
        _affine(call, standard, call[1], call.optional(2)),
        *(converted(call, x, DataType.FLOAT) for x in statistics),
    ]


@op("RMSNormalization SimplifiedLayerNormalization", Kind.REDUCTION)
def rms_normalization(call: Call) -> Tensor:
    _require_float_statistics(call)
    inverse = _inverse_root_mean_square(call, call[0], _trailing_axes(call, -1))
    return _affine(call, elementwise(call, operator.mul, call[0], inverse), call[1], None)


def _per_channel_affine(call: Call, x: Tensor) -> Tensor:
    return _affine(call, x, along_axis(call, call[1], 1, x), along_axis(call, call[2], 1, x))


@op("InstanceNormalization", Kind.REDUCTION)
def instance_normalization(call: Call) -> Tensor:
    call.require(call[0].rank > 2, "its input has no spatial axis")
    return _per_channel_affine(call, _standardize(call, call[0], range(2, call[0].rank))[0])


@op("GroupNormalization", Kind.REDUCTION)
def group_normalization(call: Call) -> Tensor:
    x, groups = call[0], call.attribute("num_groups")
    _require_float_statistics(call)
    call.require(call.opset >= 21, "ONNX withdrew its first definition")
    fits = x.rank > 1 and groups > 0 and x.size != 0 and call.shape_env.equal(x.shape[1] % groups, 0)
    call.require(fits, "its groups do not divide its channels")
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:])])
    return _per_channel_affine(call, reshape(_standardize(call, grouped, (2, 3))[0], x.shape))


@op("LpNormalization", Kind.REDUCTION)
def lp_normalization(call: Call) -> Tensor:
    order = call.attribute("p", 2)
    call.require(order in (1, 2), "its order is neither 1 nor 2")
    reducer = combining("add", abs) if order == 1 else combining("add", square, sqrt)
    norm = reducer(call, call[0], _trailing_axes(call, -1)[:1])
    return elementwise(call, lambda x, length: select(equal(length, 0), 0, x / length), call[0], norm)


@op("ArgMax ArgMin", Kind.REDUCTION)
def arg_extreme(call: Call) -> Tensor:
    x, takes_last = call[0], call.attribute("select_last_index", 0)
    axis = call.axis(call.attribute("axis", 0), x.rank)
    call.require(x.shape[axis] != 0, "it searches an empty axis")
    exact = elementwise(call, partial(cast, dtype=x.dtype), x)
    extreme = reduce(exact, "max" if call.node.op_type == "ArgMax" else "min", [axis])
    places = positions(x.shape, axis)
    pick: Combine = "max" if takes_last else "min"

    def candidate(value: Scalar, best: Scalar, place: Scalar) -> Scalar:
        return select(equal(value, best) | is_nan(value), place, identity_of(pick, DataType.INT64))

    result = reduce(elementwise(call, candidate, exact, extreme, places, dtype=DataType.INT64), pick, [axis])
    return result if call.attribute("keepdims", 1) else reshape(result, replaced(x.shape, axis))
