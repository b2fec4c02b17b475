"""Size expressions as straight-line C, in the functions of runtime/arithmetic.h."""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx_ir import DataType

from onnxfuse._plan_ir.conditions import Condition
from onnxfuse._plan_ir.host_expr import CALL, SYMBOL, Evaluator, HostExpr, HostOp, Sizes, postorder

LEAST, MOST = -(2**63), 2**63 - 1
_CHECKED = {"+": "add", "-": "subtract", "*": "multiply", "//": "divide", "%": "modulo"}
_UNCHECKED = {"min": "least", "max": "most", "gcd": "gcd"}
_TYPED = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "cast": "{0}",
    # As in NumPy, a NaN on either side wins.
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
}
# Each is exact in double, or rounds to the same float from there.
_REAL = {"div": "{0} / {1}", "fmod": "fmod({0}, {1})", "abs": "fabs({0})"} | {
    x: f"{x}({{0}})" for x in ("floor", "ceil", "sqrt")
}
_WHOLE = {
    "div": "{0} / divisor({0}, {1}, &fault)",
    "fmod": "{0} % divisor({0}, {1}, &fault)",
    "abs": "{0} < 0 ? -{0} : {0}",
    "floor": "{0}",
    "ceil": "{0}",
}
_REAL_TYPES = {DataType.FLOAT: "float", DataType.DOUBLE: "double"}


class Body:
    """The statements of a function that has `sizes` and `fault`. `symbols` gives each symbol's place."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self._symbols, self._names = symbols, dict[HostOp, str]()
        self.lines: list[str] = []
        self.functions: set[str] = set()  # the declarations of those that the back end supplies

    def values(self, roots: Iterable[HostExpr]) -> list[str]:
        """Adds the statements that compute `roots`, and gives a C expression for each."""
        roots = list(roots)
        for x in postorder(x for x in roots if x not in self._names):
            if x not in self._names:
                value = self._operation(x)
                self._names[x] = f"v{len(self._names)}"
                self.lines.append(f"const Index {self._names[x]} = {value};")
        return list(map(self._operand, roots))

    def test(self, conditions: Iterable[Condition]) -> str:
        terms = []
        for x in conditions:
            (value,) = self.values([x.value])
            low, high = bounds_of(x)
            terms += [f"{value} >= {literal(low)}"] * (low > LEAST) + [f"{value} <= {literal(high)}"] * (
                high < MOST
            )
        return " && ".join(terms) or "1"

    def _operand(self, x: HostExpr) -> str:
        if isinstance(x, HostOp):
            return self._names[x]
        return literal(x) if LEAST <= x <= MOST else "(fault = 1)"

    def _operation(self, x: HostOp) -> str:
        if x.op == SYMBOL:
            return f"sizes[{self._symbols[x.operands[0]]}]"
        if x.op == CALL:
            name, *arguments = x.operands
            self.functions.add(f"Index {name}({', '.join(['Index'] * len(arguments))});")
            return f"fault ? 1 : {name}({', '.join(map(self._operand, arguments))})"
        if x.op.endswith(".from_bits"):
            return literal(signed(x.operands[0]))
        if x.op == "==" and any(isinstance(y, int) and not LEAST <= y <= MOST for y in x.operands):
            return "0"
        operands = list(map(self._operand, x.operands))
        if x.op in _CHECKED:
            return f"{_CHECKED[x.op]}({', '.join(operands)}, &fault)"
        if x.op in _UNCHECKED:
            return f"{_UNCHECKED[x.op]}({', '.join(operands)})"
        if x.op == "==":
            return " == ".join(operands)
        return operands[0] if x.op == "bits" or x.op.endswith(".from_size") else _typed(x, operands)


def overflows(roots: Iterable[HostExpr], sizes: Sizes) -> bool:
    """Whether the C for `roots` faults at `sizes`, where Python's integers do not."""
    checked = [x for x in postorder(roots) if x.op in _CHECKED or x.op in _UNCHECKED]
    values = Evaluator([*checked, *(operand for x in checked for operand in x.operands)])(sizes)
    return not all(LEAST <= x <= MOST for x in values)


def literal(x: int) -> str:
    return "INT64_MIN" if x == LEAST else str(x)


def signed(bits: int) -> int:
    return bits - 2**64 if bits > MOST else bits


def bounds_of(x: Condition) -> tuple[int, int]:
    if isinstance(x.value, HostOp) and x.value.op == "bits" and x.low is not None and x.low == x.high:
        return signed(x.low), signed(x.low)
    low, high = LEAST if x.low is None else max(x.low, LEAST), MOST if x.high is None else min(x.high, MOST)
    return (low, high) if low <= high else (1, 0)


def type_of(x: HostOp) -> DataType | None:
    """Of a typed operation."""
    name, dot, _ = x.op.partition(".")
    return DataType[name.upper()] if dot else None


def _typed(x: HostOp, operands: list[str]) -> str:
    dtype, source, function = type_of(x), type_of(x.operands[0]), x.op.partition(".")[2]
    assert dtype and source
    values = [f"as_{_c_type(source)}({operand})" for operand in operands]
    if function == "not":
        value = f"{'!' if dtype == DataType.BOOL else '~'}{values[0]}"
    elif function == "cast" and source in _REAL_TYPES and dtype.is_integer():
        limits = np.iinfo(dtype.numpy())
        low, high = float(max(limits.min, -(2**62))), float(min(limits.max, 2**62))
        value = f"truncate_real({values[0]}, {low}, {high}, &fault)"
    else:
        value = (_TYPED | (_REAL if source in _REAL_TYPES else _WHOLE))[function].format(*values)
    return f"bits_of_{_c_type(dtype)}({value})"


def _c_type(dtype: DataType) -> str:
    return _REAL_TYPES.get(dtype) or f"{dtype.name.lower()}_t"
