"""Prints the types, literals and primitives of scalar expressions in C with vector extensions."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS, SIGNED, byte_size, compute_type
from onnxfuse._ir.scalar import Constant
from onnxfuse._support.errors import InputError

_LANE_TYPES = {
    DataType.FLOAT: "f32",
    DataType.DOUBLE: "f64",
    DataType.INT64: "i64",
    DataType.UINT32: "u32",
    DataType.UINT64: "u64",
}
_WRAPPED = {
    DataType.INT8: "({}) << 24 >> 24",
    DataType.INT16: "({}) << 16 >> 16",
    DataType.UINT8: "({}) & 0xff",
    DataType.UINT16: "({}) & 0xffff",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
_VECTORIZED_FLOAT_FUNCTIONS = {
    "exp",
    "erf",
    "one_plus_erf",
    "tanh",
    "sin",
    "cos",
    "sigmoid",
    "sqrt",
    "floor",
    "ceil",
    "rint",
}


def lane_type(dtype: DataType) -> str:
    """The C type of a lane that computes on `dtype`."""
    return _LANE_TYPES.get(compute_type(dtype), "i32")


def memory_type(dtype: DataType) -> str:
    return _LANE_TYPES.get(dtype) or f"{'i' if dtype in SIGNED else 'u'}{8 * byte_size(dtype)}"


def is_encoded(dtype: DataType) -> bool:
    """Whether the stored bits need decoding to become a lane value."""
    return dtype == DataType.BOOL or compute_type(dtype) != dtype


def decoded(bits: str, dtype: DataType) -> str:
    return f"widen_{dtype.name.lower()}({bits})" if is_encoded(dtype) else bits


def encoded(value: str, dtype: DataType) -> str:
    return f"narrow_{dtype.name.lower()}({value})" if is_encoded(dtype) else value


def wrapped(value: str, dtype: DataType) -> str:
    """Wraps a narrow integer to its own width, since its lanes have 32 bits."""
    return _WRAPPED.get(dtype, "{}").format(value)


def converted(value: str, source: DataType, target: DataType) -> str:
    if source == target:
        return value
    if target == DataType.BOOL:
        return f"CONVERT(i32, {value} != 0)"
    value = f"({value} & 1)" if source == DataType.BOOL else value
    return wrapped(f"CONVERT({lane_type(target)}, {value})", target)


def vector_op(function: str, dtype: DataType, operands: Sequence[str]) -> str | None:
    """`dtype` is the last operand's. Returns None if `function` has no vector form."""
    lanes, a, b = lane_type(dtype), operands[0], operands[-1]
    if dtype == DataType.BOOL and function in ("min", "max", "less", "less_equal"):
        return {"min": f"{a} & {b}", "max": f"{a} | {b}", "less": f"~{a} & {b}"}.get(function, f"~{a} | {b}")
    if function in _OPERATORS:
        return wrapped(f"{a} {_OPERATORS[function]} {b}", dtype)
    if function in _COMPARISONS:
        return f"CONVERT(i32, {a} {_COMPARISONS[function]} {b})"
    if function.startswith("round_"):
        narrow = function.removeprefix("round_")
        return f"widen_{narrow}(narrow_{narrow}({a}))"
    match function:
        case "select":
            return f"select_{lanes}({', '.join(operands)})"
        case "min" | "max" if dtype == DataType.FLOAT:
            return f"select_f32({a} != {a}, {a}, {'max_f32' if function == 'max' else 'min_f32'}({a}, {b}))"
        case "min" | "max":
            first = f"({a} {'>' if function == 'max' else '<'} {b})" + f" | ({a} != {a})" * (dtype in FLOATS)
            return f"select_{lanes}(CONVERT(i32, {first}), {a}, {b})"
        case "neg" | "not":
            return wrapped(f"{'-' if function == 'neg' else '~'}{a}", dtype)
        case "abs" if dtype in FLOATS:
            return f"abs_{lanes}({a})"
        case "abs":
            return wrapped(f"select_{lanes}(CONVERT(i32, {a} < 0), -{a}, {a})", dtype)
        case "div" if dtype in FLOATS:
            return f"{a} / {b}"
    return (
        f"{function}_f32({a})"
        if dtype == DataType.FLOAT and function in _VECTORIZED_FLOAT_FUNCTIONS
        else None
    )


def scalar_op(function: str, dtype: DataType, operands: Sequence[str]) -> str:
    if dtype in FLOATS:
        name = function if function == "sigmoid" else f"__builtin_{function}{'f' * (dtype == DataType.FLOAT)}"
    elif function in ("div", "fmod"):
        name = f"{'signed' if dtype in SIGNED else 'unsigned'}_{function}"
    elif function == "pow":
        name = "power"
    else:
        raise InputError(
            f"the model gives {dtype.name.lower()} to an op that takes floats, for its {function}"
        )
    return wrapped(f"{name}({', '.join(operands)})", dtype)


def number(constant: Constant) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype == DataType.BOOL:
        return "-1" if value else "0"
    if dtype not in FLOATS:
        return str(value) if -(2**63) < int(value) < 2**63 else f"{int(value) % 2**64:#x}ull"
    if np.isfinite(value):
        return f"{value!s}{'f' * (dtype == DataType.FLOAT)}"
    return "NOT_A_NUMBER" if np.isnan(value) else "INFINITE" if value > 0 else "-INFINITE"


def literal(constant: Constant) -> str:
    return f"splat_{lane_type(constant.dtype)}({number(constant)})"
