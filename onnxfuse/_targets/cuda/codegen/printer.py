"""Prints the types, literals and primitives of scalar expressions as CUDA C++."""

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS, compute_type
from onnxfuse._ir.scalar import Apply, Constant, Read
from onnxfuse._ir.tensor import Reduction
from onnxfuse._support.errors import InputError

TYPES = {
    DataType.FLOAT: "float",
    DataType.DOUBLE: "double",
    DataType.FLOAT16: "f16",
    DataType.BFLOAT16: "bf16",
    DataType.FLOAT8E4M3FN: "e4m3",
    DataType.FLOAT8E5M2: "e5m2",
    DataType.BOOL: "bool",
    DataType.INT4: "i4",
    DataType.UINT4: "u4",
    DataType.INT8: "i8",
    DataType.INT16: "i16",
    DataType.INT32: "i32",
    DataType.INT64: "i64",
    DataType.UINT8: "u8",
    DataType.UINT16: "u16",
    DataType.UINT32: "u32",
    DataType.UINT64: "u64",
}

_ANY_TYPE = {
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "select": "{0} ? {1} : {2}",
    "cast": "convert<{type}>({0})",
    **{
        f"round_{dtype.name.lower()}": f"widen(narrow<{name}>({{0}}))"
        for dtype, name in TYPES.items()
        if compute_type(dtype) != dtype
    },
}
_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "divide_by_constant": "divide_by_constant({0}, {1})",
    "one_plus_erf": "one_plus_erf({0})",
    "sigmoid": "sigmoid({0})",
    "softmax_exp": "softmax_exp({0})",
    "softmax_divide": "softmax_divide({0}, {1})",
    "neg": "-({0})",
    "abs": "fabs({0})",
}
_INTEGER = {
    "add": "add({0}, {1})",
    "sub": "subtract({0}, {1})",
    "mul": "multiply({0}, {1})",
    "div": "divide({0}, {1})",
    "fmod": "truncated_remainder({0}, {1})",
    "pow": "power({0}, {1})",
    "neg": "negate({0})",
    "abs": "magnitude({0})",
    "not": "~{0}",
    "bit_field": "bit_field({0}, {1}, {2})",
}


def function_of(scalar: Apply) -> str:
    match scalar:
        # From 1 up, so that the quotient cannot overflow.
        case Apply(DataType.FLOAT, "div", (_, Constant(value=divisor))) if 1 <= abs(divisor) <= 2**24:
            return "divide_by_constant"
        case Apply(DataType.FLOAT, "exp", (Apply(_, "sub", (_, Read(tensor=Reduction(combine="max")))),)):
            return "softmax_exp"
        case Apply(DataType.FLOAT, "div", (Apply(_, "exp"), Read(tensor=Reduction(combine="add")))):
            return "softmax_divide"
    return scalar.function


def application(function: str, dtype: DataType, operands: list[str]) -> str:
    """The call of a primitive whose result is a `dtype`. Unlisted float functions have libm's names."""
    if function == "not" and dtype == DataType.BOOL:
        return f"!{operands[0]}"
    pattern = _ANY_TYPE.get(function) or (_FLOAT if dtype in FLOATS else _INTEGER).get(function)
    if pattern is None and dtype not in FLOATS:
        raise InputError(
            f"the model gives {dtype.name.lower()} to an op that takes floats, for its {function}"
        )
    if pattern is None:
        return f"{function}{'f' if dtype == DataType.FLOAT else ''}({', '.join(operands)})"
    return pattern.format(*operands, type=TYPES[dtype])


def literal(constant: Constant) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype == DataType.BOOL:
        return "true" if value else "false"
    if dtype not in FLOATS:
        digits = str(value) if -(2**63) < int(value) < 2**63 else f"{int(value) % 2**64:#x}ull"
        return f"{TYPES[dtype]}({digits})"
    if np.isfinite(value):
        # The shortest digits that read back as the same value.
        digits = (
            np.format_float_scientific(value)
            if value and not 1e-4 <= abs(value) < 1e9
            else np.format_float_positional(value, trim="0")
        )
        return digits + ("f" if dtype == DataType.FLOAT else "")
    bits = np.float32(value).view(np.uint32)
    return f"{TYPES[dtype]}(__uint_as_float({bits:#x}u))"
