"""Evaluate the ops whose result is the same, bit for bit, on every machine.

They move elements, work on integers, or are the operations that IEEE 754 rounds exactly. Each takes
the node's inputs in order and its attributes by name, so an attribute that a later opset adds is a
TypeError and the node is left alone.

Their results are written into the fused file, which rules out `onnx.reference`: it gives an empty tensor
for a backward Slice that starts before the front, and it computes where the result is undefined or depends
on the machine. Most of this file is those guards and the size limits, which it would need as well.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.schemas import schema_of

Array = np.ndarray

_FLOATS = frozenset(map(np.dtype, [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]))
# Before this opset, broadcasting followed other rules.
_OLDEST_OPSET = 7


def evaluate_exactly(
    node: ir.Node, operands: Sequence[ir.TensorProtocol | None], opsets: Mapping[str, int], limit: int
) -> list[ir.TensorProtocol] | None:
    """The node's outputs, or None unless they are exact, well defined and at most `limit` bytes."""
    arrays = exact_arrays(node, operands, opsets, limit)
    return None if arrays is None else list(map(row_major_tensor, arrays))


def row_major_tensor(array: np.ndarray) -> ir.TensorProtocol:
    return ir.Tensor(np.require(array, requirements="C"))


def exact_arrays(
    node: ir.Node, operands: Sequence[ir.TensorProtocol | None], opsets: Mapping[str, int], limit: int
) -> list[np.ndarray] | None:
    """As `evaluate_exactly`, but a result may be a strided view of an operand."""
    schema = schema_of(node, opsets)
    if node.domain != "" or node.op_type not in _OPS or schema is None or opsets[""] < _OLDEST_OPSET:
        return None
    if not _types_fit(schema, operands):
        return None
    arrays = [None if tensor is None else tensor.numpy() for tensor in operands]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == "Split":
        attributes.setdefault("num_outputs", len(node.outputs))
    try:
        if node.op_type in _SIZES and _SIZES[node.op_type](*arrays, **attributes) > limit:
            return None
        with np.errstate(all="ignore"):
            result = _OPS[node.op_type](*arrays, **attributes)
        results = [np.asarray(each) for each in (result if isinstance(result, list) else [result])]
        if len(results) != len(node.outputs) or sum(each.nbytes for each in results) > limit:
            return None
        return results
    except (ValueError, TypeError, IndexError, ArithmeticError):
        # A malformed node stays in the graph, to fail where it always did.
        return None


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or dtype in _FLOATS


def _types_fit(schema: onnx.defs.OpSchema, operands: Sequence[ir.TensorProtocol | None]) -> bool:
    """Whether the op takes these types. NumPy would promote those that ONNX refuses."""
    formals = schema.inputs
    bound: dict[str, ir.DataType] = {}
    for index, tensor in enumerate(operands):
        if tensor is None:
            continue
        formal, dtype = formals[min(index, len(formals) - 1)], tensor.dtype
        if f"tensor({dtype.name.lower()})" not in formal.types or not _is_plain(dtype.numpy()):
            return False
        if bound.setdefault(formal.type_str, dtype) != dtype:
            return False
    return True


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("undefined, or not the same on every machine")


def _without_nan(function: Callable[..., Array]) -> Callable[..., Array]:
    """The sign and payload of a computed NaN depend on the processor."""

    def checked(*arrays: Array, **attributes: Any) -> Array:
        result = function(*arrays, **attributes)
        _require(result.dtype not in _FLOATS or not np.isnan(result).any())
        return result

    return checked


def division_traps(left: Array, right: Array) -> bool:
    """Whether an integer division may be one that a processor refuses."""
    if left.dtype.kind not in "iu":
        return False
    overflows = left.dtype.kind == "i" and (left == np.iinfo(left.dtype).min).any() and (right == -1).any()
    return bool(overflows or not right.all())


def _divide(left: Array, right: Array) -> Array:
    if left.dtype in _FLOATS:
        return left / right
    _require(not division_traps(left, right))
    return (left - np.fmod(left, right)) // right


def _modulo(left: Array, right: Array, *, fmod: int = 0) -> Array:
    _require(left.dtype not in _FLOATS and not division_traps(left, right))
    return np.fmod(left, right) if fmod else np.mod(left, right)


def _integer_extreme(function: np.ufunc, *arrays: Array) -> Array:
    # Which of 0.0 and -0.0 wins depends on the processor.
    _require(arrays[0].dtype not in _FLOATS)
    return functools.reduce(function, arrays)


def _cast(data: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    target = ir.DataType(to).numpy()
    _require(_is_plain(target))
    if data.dtype in _FLOATS and target.kind in "iu" and data.size:
        bounds = np.iinfo(target)
        _require(np.isfinite(data).all() and bounds.min <= int(data.min()) and int(data.max()) <= bounds.max)
    if target in _FLOATS and target.itemsize == 2:
        # Runtimes differ on whether they round once or by way of float32.
        single = data.astype(np.float32)
        _require(data.dtype == np.float32 or (single == data).all())
        data = single
    return data.astype(target)


def _integers(values: Any) -> list[int]:
    """A list that is an attribute in some opsets and an input in others."""
    _require(np.ndim(values) == 1)
    return [int(value) for value in values]


def _reshape(data: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = _integers(shape)
    _require(min(sizes, default=0) >= -1)
    return data.reshape([size if size or allowzero else data.shape[axis] for axis, size in enumerate(sizes)])


def _flatten(data: Array, *, axis: int = 1) -> Array:
    _require(abs(axis) <= data.ndim)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


def _squeeze(data: Array, axes: Any = None) -> Array:
    # Runtimes differ on whether an empty list means every axis or none.
    _require(axes is None or len(axes))
    return data.squeeze(None if axes is None else tuple(_integers(axes)))


def _slice(data: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts = _integers(starts)
    axes = range(len(starts)) if axes is None else _integers(axes)
    steps = [1] * len(starts) if steps is None else _integers(steps)
    index = [slice(None)] * data.ndim
    for start, end, axis, step in zip(starts, _integers(ends), axes, steps, strict=True):
        _require(index[axis] == slice(None))
        # Going backwards, ONNX Runtime takes the largest integer as "to the front"; the standard does not.
        _require(step > 0 or end not in (2**31 - 1, 2**63 - 1))
        # ONNX clamps a start before the front to the first element, even going backwards.
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _split(data: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    length = data.shape[axis]
    if split is None:
        _require(length % num_outputs == 0)
        split = [length // num_outputs] * num_outputs
    sizes = _integers(split)
    _require(sum(sizes) == length and min(sizes) >= 0)
    return np.split(data, np.cumsum(sizes[:-1], dtype=np.int64), axis)


def _expand(data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(_integers(shape))))


def _tile(data: Array, repeats: Array) -> Array:
    _require(repeats.shape == (data.ndim,))
    return np.tile(data, _integers(repeats))


def _constant_of_shape(shape: Array, *, value: ir.TensorProtocol | None = None) -> Array:
    element = np.zeros((), np.float32) if value is None else value.numpy().reshape(())
    _require(_is_plain(element.dtype))
    return np.broadcast_to(element, _integers(shape))


def _range(start: Array, limit: Array, delta: Array) -> range:
    # For floats, runtimes differ on whether they add up or multiply.
    _require(start.dtype not in _FLOATS)
    return range(start.item(), limit.item(), delta.item())


def _triangle(data: Array, diagonal: Array | None = None, *, upper: int = 1) -> Array:
    _require(data.ndim >= 2)
    offset = 0 if diagonal is None else max(-data.shape[-2], min(diagonal.item(), data.shape[-1]))
    return np.triu(data, offset) if upper else np.tril(data, offset)


def _broadcast_count(*arrays: Array) -> int:
    return math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))


def _broadcast_size(*arrays: Array, **_: Any) -> int:
    return _broadcast_count(*arrays) * arrays[-1].itemsize


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": _modulo,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Min": functools.partial(_integer_extreme, np.minimum),
    "Max": functools.partial(_integer_extreme, np.maximum),
}

_LOGIC: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}

_OPS: dict[str, Callable[..., Any]] = {
    **{op_type: _without_nan(function) for op_type, function in _ARITHMETIC.items()},
    **_LOGIC,
    "Cast": _without_nan(_cast),
    "CastLike": _without_nan(lambda data, like, **rest: _cast(data, to=ir.Tensor(like).dtype, **rest)),
    "Where": np.where,
    "Identity": lambda data: data,
    "Shape": lambda data, start=0, end=None: np.array(data.shape[start:end], np.int64),
    "Size": lambda data: np.array(data.size, np.int64),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda data, axes: np.expand_dims(data, _integers(axes)),
    "Transpose": lambda data, perm=None: data.transpose(perm),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "Expand": _expand,
    "Tile": _tile,
    "Trilu": _triangle,
    "ConstantOfShape": _constant_of_shape,
    "Range": lambda *bounds: np.fromiter(_range(*bounds), bounds[0].dtype),
}

# The bytes of a result, for the ops that allocate more than they read. The others return views.
_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys([*_ARITHMETIC, "Where"], _broadcast_size),
    **dict.fromkeys(_LOGIC, _broadcast_count),
    "Cast": lambda data, to, **_: data.size * ir.DataType(to).numpy().itemsize,
    "CastLike": lambda data, like, **_: data.size * like.itemsize,
    "Concat": lambda *parts, axis: sum(part.nbytes for part in parts),
    "Gather": lambda data, indices, axis=0: data.nbytes // data.shape[axis] * indices.size,
    "Tile": lambda data, repeats: data.nbytes * math.prod(_integers(repeats)),
    "Range": lambda *bounds: len(_range(*bounds)) * bounds[0].itemsize,
}
