"""Pointwise ops. To add one, add a formula here and a case to tests/ops/test_pointwise.py."""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial

from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOAT8S, FLOATS, INT4S, INTEGERS, SUPPORTED, finite_limits
from onnxfuse._ir.scalar import (
    Constant,
    Operand,
    Scalar,
    apply,
    cast,
    equal,
    is_nan,
    maximum,
    minimum,
    select,
)
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._ops.checks import check_divisor
from onnxfuse._ops.compose import along_axis, elementwise
from onnxfuse._ops.registry import Call, Kind, op

exp, expm1, tanh, sqrt = (partial(apply, name) for name in ("exp", "expm1", "tanh", "sqrt"))


def formula(
    name: str,
    function: Callable[..., Scalar],
    *,
    cheap: bool = False,
    floats_only: bool = False,
    dtype: DataType | None = None,
    **defaults: object,
) -> None:
    """Enter an op whose `function` takes one scalar per input, then its attributes by name."""

    @op(name, Kind.POINTWISE, cheap=cheap)
    def describe(call: Call) -> Tensor:
        call.require(not floats_only or call[0].dtype in FLOATS, "its input is not floating-point")
        call.require(len({x.dtype for x in call.inputs}) == 1, "its inputs differ in type")
        attributes = {key: call.attribute(key, default) for key, default in defaults.items()}
        return elementwise(call, partial(function, **attributes), *call.inputs, dtype=dtype)


def comparison(name: str, function: Callable[..., Scalar], **defaults: object) -> None:
    """Like `formula`, but on 16-bit floats rounded as they would be stored, so that one equals its copy."""

    @op(name, Kind.POINTWISE, cheap=True)
    def describe(call: Call) -> Tensor:
        call.require(len({x.dtype for x in call.inputs}) == 1, "its inputs differ in type")
        attributes = {key: call.attribute(key, default) for key, default in defaults.items()}

        def compared(*operands: Scalar) -> Scalar:
            return function(*(cast(x, call[0].dtype) for x in operands), **attributes)

        return elementwise(call, compared, *call.inputs, dtype=DataType.BOOL)


def variadic(function: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Scalar]:
    return lambda *xs: functools.reduce(function, xs)


def clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return minimum(maximum(x, low), high)


def saturated(x: Scalar, dtype: DataType) -> Scalar:
    """`x` as `dtype`, in which what is too large becomes the largest finite value."""
    return cast(clamp(cast(x, DataType.FLOAT), *finite_limits(dtype)), dtype)


def sigmoid(x: Scalar) -> Scalar:
    return apply("sigmoid", x)


def softplus(x: Scalar) -> Scalar:
    return maximum(x, 0) + apply("log1p", exp(-abs(x)))


def gelu(x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def is_infinite(x: Scalar, detect_negative: int, detect_positive: int) -> Scalar:
    return (equal(x, -math.inf) & bool(detect_negative)) | (equal(x, math.inf) & bool(detect_positive))


for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"):
    formula(_name, partial(apply, _name.lower()), floats_only=True)
for _name in ("Erf", "Exp", "Expm1", "Log", "Log1p", "Sqrt"):
    formula(_name, partial(apply, _name.lower()), floats_only=True)
formula("Floor", partial(apply, "floor"), cheap=True, floats_only=True)
formula("Ceil", partial(apply, "ceil"), cheap=True, floats_only=True)
formula("Round", partial(apply, "rint"), cheap=True, floats_only=True)

formula("Add", operator.add, cheap=True)
formula("Sub", operator.sub, cheap=True)
formula("Mul", operator.mul, cheap=True)
formula("Neg", operator.neg, cheap=True)
formula("Abs", abs, cheap=True)
formula("Sign", lambda x: select(x > 0, 1, select(x < 0, -1, x)), cheap=True)
formula("Reciprocal", lambda x: 1 / x, floats_only=True)
formula("Sum", variadic(operator.add), cheap=True)
formula("Mean", lambda *xs: variadic(operator.add)(*xs) / len(xs), floats_only=True)
formula("Max", variadic(maximum), cheap=True)
formula("Min", variadic(minimum), cheap=True)

comparison("Equal", equal)
comparison("Less", operator.lt)
comparison("LessOrEqual", operator.le)
comparison("Greater", operator.gt)
comparison("GreaterOrEqual", operator.ge)
comparison("IsInf", is_infinite, detect_negative=1, detect_positive=1)
formula("IsNaN", is_nan, cheap=True, dtype=DataType.BOOL)
formula("And BitwiseAnd", operator.and_, cheap=True)
formula("Or BitwiseOr", operator.or_, cheap=True)
formula("Xor BitwiseXor", operator.xor, cheap=True)
formula("Not BitwiseNot", operator.invert, cheap=True)

formula("Relu", lambda x: maximum(x, 0), cheap=True)
formula("PRelu", lambda x, slope: select(x < 0, x * slope, x), cheap=True)
formula("LeakyRelu", lambda x, alpha: select(x < 0, x * alpha, x), cheap=True, alpha=0.01)
formula("ThresholdedRelu", lambda x, alpha: select(x > alpha, x, 0), cheap=True, alpha=1.0)
formula("Elu", lambda x, alpha: select(x < 0, alpha * expm1(x), x), alpha=1.0)
formula("Celu", lambda x, alpha: maximum(x, 0) + minimum(alpha * expm1(x / alpha), 0), alpha=1.0)
formula(
    "Selu",
    lambda x, alpha, gamma: gamma * select(x > 0, x, alpha * expm1(x)),
    alpha=1.67326319217681884765625,
    gamma=1.05070102214813232421875,
)
formula("Sigmoid", sigmoid)
formula("HardSigmoid", lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), alpha=0.2, beta=0.5)
formula("HardSwish", lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1))
formula("Softplus", softplus)
formula("Softsign", lambda x: x / (1 + abs(x)))
formula("Mish", lambda x: x * tanh(softplus(x)))
formula("Swish", lambda x, alpha: x * sigmoid(x * alpha), alpha=1.0)
formula("Gelu", gelu, approximate="none")


@op("Pow", Kind.POINTWISE)
def power(call: Call) -> Tensor:
    call.require(call[0].dtype in FLOATS or call[1].dtype in INTEGERS, "it raises integers to real powers")

    def raised(base: Scalar, exponent: Scalar) -> Scalar:
        if isinstance(exponent, Constant) and exponent.value in (1, 2, 3):
            return variadic(operator.mul)(*[base] * int(exponent.value))
        if base.dtype in INTEGERS:
            return cast(apply("pow", cast(base, DataType.INT64), cast(exponent, DataType.INT64)), base.dtype)
        # Rounded to float32, a large whole exponent would lose its parity, and the result its sign.
        is_small = isinstance(exponent, Constant) and -(2**24) <= exponent.value <= 2**24
        wide = base.dtype if is_small or exponent.dtype in FLOATS else DataType.DOUBLE
        return cast(apply("pow", cast(base, wide), cast(exponent, wide)), base.dtype)

    return elementwise(call, raised, call[0], call[1])


def _divided(call: Call, function: Callable[[Scalar, Scalar], Scalar]) -> Tensor:
    call.require(call[0].dtype == call[1].dtype, "its inputs differ in type")
    result = elementwise(call, function, call[0], call[1])
    if result.dtype in INTEGERS and result.size != 0:
        check_divisor(call, call[1])
    return result


@op("Div", Kind.POINTWISE)
def divide(call: Call) -> Tensor:
    return _divided(call, operator.truediv)


@op("Mod", Kind.POINTWISE)
def modulo(call: Call) -> Tensor:
    def with_sign_of_divisor(a: Scalar, b: Scalar) -> Scalar:
        rest = apply("fmod", a, b)
        return select(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)

    if call.attribute("fmod", 0):
        return _divided(call, partial(apply, "fmod"))
    call.require(call[0].dtype in INTEGERS, "it is a floored remainder of floats")
    return _divided(call, with_sign_of_divisor)


@op("Where", Kind.POINTWISE, cheap=True)
def where(call: Call) -> Tensor:
    return elementwise(call, select, *call.inputs, dtype=call[1].dtype)


@op("Clip", Kind.POINTWISE, cheap=True)
def clip(call: Call) -> Tensor:
    if call.opset < 11:
        low, high = map(call.attribute, ("min", "max"), finite_limits(DataType.FLOAT))
        return elementwise(call, partial(clamp, low=low, high=high), call[0])
    dtype = call[0].dtype
    # A missing bound is the largest finite number, so it still clips an infinity.
    bounds = (
        call.optional(slot) or ShapeTensor(dtype, (), (default,))
        for slot, default in enumerate(finite_limits(dtype), 1)
    )
    return elementwise(call, clamp, call[0], *bounds, shape=call[0].shape)


@op("Cast CastLike", Kind.POINTWISE, cheap=True, shape_inputs=(1,))
def convert(call: Call) -> Tensor:
    target = DataType(call.attribute("to")) if call.node.op_type == "Cast" else call[1].dtype
    call.require(target in SUPPORTED, f"no kernel writes {target.name.lower()}")
    call.require(target not in INT4S, "runtimes disagree on how a cast to four bits rounds and overflows")
    call.attribute("round_mode")  # only for float8e8m0
    narrowed = saturated if call.attribute("saturate", 1) and target in FLOAT8S else cast
    return elementwise(call, partial(narrowed, dtype=target), call[0], dtype=target)


@op("BatchNormalization", Kind.POINTWISE)
def batch_normalization(call: Call) -> Tensor:
    call.attribute("momentum")
    training = call.attribute("training_mode", 0) or len(call.node.outputs) > 1
    call.require(not training and call.attribute("spatial", 1) == 1, "it is in training mode")
    call.require(call[0].rank > 1, "its input has no channel axis")
    epsilon = call.attribute("epsilon", 1e-5)

    def normalized(x: Scalar, *parameters: Scalar) -> Scalar:
        scale, bias, mean, variance = (cast(parameter, x.dtype) for parameter in parameters)
        return (x - mean) * (scale / sqrt(variance + epsilon)) + bias

    return elementwise(call, normalized, call[0], *(along_axis(call, x, 1, call[0]) for x in call.inputs[1:]))
