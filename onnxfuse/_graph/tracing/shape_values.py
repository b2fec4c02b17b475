"""Shape arithmetic: small tensors that the host works out from sizes, by the op table's own formulas."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import FLOATS, INTEGERS, limits
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.real_sizes import EXACT, applied, decided, truncated
from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Predicate, Scalar
from onnxfuse._ir.tensor import Map, Placeholder, Reader, Reduction, ShapeTensor, Tensor, known_scalar
from onnxfuse._symbolic.expression import Dim, Expr
from onnxfuse._symbolic.indexing import Index
from onnxfuse._symbolic.shape_env import ShapeEnv

MOST_ELEMENTS = 64

_POLYNOMIAL: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


class _NotKnownError(Exception):
    pass


def host_value(tensor: Tensor, shape_env: ShapeEnv, decides_a_shape: bool) -> ShapeTensor | None:
    """`tensor`'s elements, if its operands are all constant or known and it is small."""
    if tensor.size == 0:
        return ShapeTensor(tensor.dtype, tensor.shape, ())
    if not isinstance(tensor.size, int) or tensor.size > MOST_ELEMENTS:
        return None
    reader = _HostReader(shape_env, decides_a_shape)
    indices = np.ndindex(*map(shape_env.fixed, tensor.shape))
    try:
        values = tuple(reader.number(reader(tensor, index)) for index in indices)
    except _NotKnownError:
        return None
    if tensor.dtype in INTEGERS:
        values = tuple(map(_as_size, values))
    return ShapeTensor(tensor.dtype, tensor.shape, values)


def _as_size(number: Any) -> Dim:
    return number if isinstance(number, Expr) else int(number)


class _HostReader(Reader):
    def __init__(self, shape_env: ShapeEnv, decides_a_shape: bool) -> None:
        super().__init__(boundary=lambda _: False)
        self._shape_env, self._decides_a_shape = shape_env, decides_a_shape

    def element(self, tensor: Tensor, index: Index) -> Scalar:
        index = tuple(map(self._fixed, index))
        if isinstance(tensor, Placeholder) and tensor.data is not None:
            return scalar.constant(tensor.data.numpy()[tuple(map(self._fixed, index))], tensor.dtype)
        if isinstance(tensor, ShapeTensor | Map):
            return known_scalar(self.number(super().element(tensor, index)), tensor.dtype)
        if isinstance(tensor, Reduction) and tensor.dtype not in FLOATS:
            (x,) = tensor.operands
            if isinstance(x.size, int) and x.size <= MOST_ELEMENTS:
                spans = [
                    range(self._fixed(x.shape[axis])) if axis in tensor.axes else [place]
                    for axis, place in enumerate(index)
                ]
                terms = [self(x, place) for place in itertools.product(*spans)]
                return functools.reduce(functools.partial(scalar.apply, tensor.combine), terms)
        raise _NotKnownError

    def when(self, conditions: Any, then: Callable[[], Scalar], otherwise: Scalar) -> Scalar:
        return then() if all(self._fixed(x) >= 0 for x in conditions) else otherwise

    def lookup(self, value: Scalar, extent: Dim, problem: Problem = Problem.INDEX) -> Dim:
        place, size = self._fixed(_as_size(self.number(value))), self._fixed(extent)
        if not -size <= place < size:
            raise _NotKnownError
        return place % size

    def number(self, x: Scalar) -> Any:
        """A NumPy scalar, an integer expression in sizes, or the scalar of a float that depends on them."""
        if isinstance(x, Constant | IndexValue):
            return x.value
        if isinstance(x, Predicate):
            return np.bool_(all(self._shape_env.at_least(condition, 0) for condition in x.conditions))
        assert isinstance(x, Apply)
        if x.function == "select":
            return self.number(x.operands[1 if self.number(x.operands[0]) else 2])
        numbers = [self.number(operand) for operand in x.operands]
        if x.function not in EXACT:
            raise _NotKnownError
        if any(isinstance(number, Scalar) for number in numbers):
            result = self._from_reals(x, numbers)
        elif any(isinstance(number, Expr) for number in numbers):
            result = self._symbolic(x, *map(_as_size, numbers))
        else:
            return applied(x.function, x.dtype, *numbers)
        if isinstance(result, Scalar):
            return result
        if not isinstance(result, Expr):
            return scalar.constant(result, x.dtype).value
        lowest, highest = map(int, limits(x.dtype))
        if not (self._shape_env.at_least(result, lowest) and self._shape_env.at_least(highest, result)):
            raise _NotKnownError  # it wraps around, which a polynomial does not
        return result

    def _symbolic(self, x: Apply, a: Dim, b: Dim = 0) -> Any:
        shape_env = self._shape_env
        match x.function:
            case "add" | "sub" | "mul" | "neg":
                return _POLYNOMIAL[x.function](*(a, b)[: len(x.operands)])
            case "div" | "fmod" if shape_env.at_least(a, 0) and shape_env.at_least(b, 1):
                return a // b if x.function == "div" else a % b
            case "abs":
                return shape_env.maximum(a, -a)
            case "min":
                return shape_env.minimum(a, b)
            case "max":
                return shape_env.maximum(a, b)
            case "less":
                return not shape_env.at_least(a, b)
            case "less_equal":
                return shape_env.at_least(b, a)
            case "equal":
                return shape_env.equal(a, b)
            case "cast" if x.dtype == DataType.BOOL:
                return not shape_env.equal(a, 0)
            case "cast" if x.dtype in INTEGERS:
                return a
            case "cast" if self._decides_a_shape:
                return scalar.cast(scalar.position(a), x.dtype)
        raise _NotKnownError

    def _from_reals(self, x: Apply, numbers: Sequence[Any]) -> Any:
        operands = [known_scalar(number, y.dtype) for number, y in zip(numbers, x.operands, strict=True)]
        if x.dtype in INTEGERS:
            return truncated(self._shape_env, operands[0])
        result = scalar.with_operands(x, operands)
        return result if x.dtype in FLOATS else decided(self._shape_env, result)

    def _fixed(self, x: Dim) -> int:
        """Specializing on a size needs a new plan for each value, so do it only to decide a shape."""
        if isinstance(x, Expr) and not self._decides_a_shape:
            raise _NotKnownError
        return self._shape_env.fixed(x)
