"""Ops that make a tensor from sizes alone."""

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import SUPPORTED
from onnxfuse._ir.real_sizes import decided, truncated
from onnxfuse._ir.tensor import Map, ShapeTensor, Tensor, known_scalar
from onnxfuse._ops.compose import filled
from onnxfuse._ops.registry import Call, Kind, UnsupportedError, known_reals, op


@op("Shape", Kind.POINTWISE, shape_inputs=(0,))
def shape_of(call: Call) -> Tensor:
    sizes = call[0].shape[call.attribute("start", 0) : call.attribute("end")]
    return ShapeTensor(DataType.INT64, (len(sizes),), sizes)


@op("Size", Kind.POINTWISE, shape_inputs=(0,))
def size_of(call: Call) -> Tensor:
    return ShapeTensor(DataType.INT64, (), (call[0].size,))


@op("ConstantOfShape", Kind.POINTWISE, cheap=True, host_inputs=(0,))
def constant_of_shape(call: Call) -> Tensor:
    sizes, value = call.sizes(0) or [], call.attribute("value")
    dtype = DataType.FLOAT if value is None else value.dtype
    call.require(dtype in SUPPORTED, f"no kernel writes {dtype.name.lower()}")
    call.require(all(call.shape_env.at_least(size, 0) for size in sizes), "its shape is negative")
    number = scalar.constant(0 if value is None else value.numpy().reshape(()), dtype)
    return filled(number, dtype, tuple(map(call.shape_env.size, sizes)))


@op("Range", Kind.POINTWISE, cheap=True, host_inputs=(0, 1, 2))
def range_op(call: Call) -> Tensor:
    dtype = call[0].dtype
    call.require(all(x.size == 1 for x in call.inputs), "its bounds are not scalars")
    if not dtype.is_integer():
        return _real_range(call)
    (start,), (limit,), (step,) = call.sizes(0) or [], call.sizes(1) or [], call.integers(2) or []
    call.require(step != 0, "its step is zero")
    length = call.shape_env.size(((limit - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step))
    first = scalar.position(start)
    if start == 0 and step == 1:
        return Map(dtype, (length,), lambda at, index: scalar.cast(scalar.position(index[0]), dtype))
    return Map(
        dtype, (length,), lambda at, index: scalar.cast(scalar.position(index[0]) * step + first, dtype)
    )


def _real_range(call: Call) -> Tensor:
    def number(x: Tensor) -> float:
        if (values := known_reals(x, call.shape_env)) is None:
            raise UnsupportedError("its output shape depends on data")
        return values[0]

    dtype, start, end, step = call[0].dtype, number(call[0]), call[1], number(call[2])
    limit = known_scalar(end.values[0] if isinstance(end, ShapeTensor) else number(end), dtype)
    limit = scalar.cast(limit, DataType.DOUBLE)
    # Runtimes add the step up or multiply it out; only for whole numbers do the two agree.
    whole = start.is_integer() and step.is_integer() and step != 0 and abs(start) < 2**24
    whole = whole and dtype.bitwidth >= 32 and decided(call.shape_env, abs(limit) < 2**24)
    call.require(whole, "its steps are not whole numbers")
    length = call.shape_env.size(truncated(call.shape_env, scalar.apply("ceil", (limit - start) / step)))
    return Map(
        dtype, (length,), lambda at, index: scalar.cast(scalar.position(index[0]), dtype) * step + start
    )
