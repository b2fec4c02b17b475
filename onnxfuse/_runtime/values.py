"""The values that go in and out of a session: describing them, and checking what is fed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._plan.signature import Fact
from onnxfuse._runtime.devices.interface import Device

_DLPACK_CPU_DEVICES = (1, 3)  # plain and pinned host memory


@dataclass(frozen=True)
class ValueInfo:
    """As ONNX Runtime's NodeArg."""

    name: str
    shape: list[int | str | None]
    type: str


def value_info(value: ir.Value) -> ValueInfo:
    shape = [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape or ()]
    return ValueInfo(value.name or "", shape, _type_name(value.type))


def _type_name(kind: Any) -> str:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({_type_name(kind.elem_type)})"
    return "" if kind is None else f"tensor({kind.dtype.name.lower()})"


def is_on_gpu(array: Any) -> bool:
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return False
    return array.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES


def on_host(array: Any) -> Any:
    return array.get() if is_on_gpu(array) else array


def dtype_of(array: Any) -> ir.DataType | None:
    try:
        return ir.DataType.from_numpy(array.dtype)
    except TypeError:
        return None


def fact_about(array: Any) -> Fact | None:
    """None for a sequence, a map or an absent optional."""
    dtype = dtype_of(array) if hasattr(array, "shape") else None
    if dtype is None:
        return None
    return Fact(dtype, tuple(array.shape), lambda: on_host(array).ravel().tolist())


def checked_feed(value: ir.Value, fed: Any, device: Device | None) -> Any:
    """`fed` as an array of the input's type and a shape that it allows."""
    if not isinstance(value.type, ir.TensorType):
        return fed
    name, wanted = repr(value.name), value.type.dtype
    if is_on_gpu(fed):
        if device is None:
            raise InputError(f"input {name} is on a GPU, but the session's device is cpu")
        array = device.adopt(fed)
    else:
        try:
            array = np.asarray(fed)
            if not hasattr(fed, "dtype"):  # Python numbers have no width of their own
                exact, array = array, np.asarray(fed, wanted.numpy())
                if not wanted.is_floating_point() and not np.array_equal(exact, array):
                    raise ValueError("its values would change")
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"input {name} cannot be made a tensor of {wanted.name.lower()}: {error}"
            ) from error
        array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    if dtype_of(array) != wanted:
        raise InputError(f"input {name} must be {np.dtype(wanted.numpy()).name}, not {array.dtype}")
    shape = value_info(value).shape
    fits = len(shape) == array.ndim and all(
        dim == size for dim, size in zip(shape, array.shape, strict=True) if isinstance(dim, int)
    )
    if value.shape is not None and not fits:
        raise InputError(f"input {name} must have shape {shape}, not {list(array.shape)}")
    return array
