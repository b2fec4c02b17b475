"""Arrays over a caller's memory and over ONNX Runtime's `OrtValue`s, and back."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.onnx_runtime import import_runtime, to_array, to_ort_value
from onnxfuse._runtime.values import ONNX_TYPES, is_on_gpu
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import Device, OrtProvider


def gpu_for(device_type: str, device_id: int, device: Device | None) -> OrtProvider | None:
    """None for the host's memory. It raises for memory that `device` cannot reach."""
    if device_type == "cpu":
        return None
    gpu = device and device.ort_provider
    if not gpu or (device_type, device_id) != ("cuda", gpu.device_id):
        own = f"cuda:{gpu.device_id}" if gpu else "the CPU"
        raise InputError(f"a tensor is on {device_type}:{device_id}, but the session is on {own}")
    return gpu


def view(
    gpu: OrtProvider | None, element_type: Any, shape: Sequence[int], address: int, owner: Any = None
) -> Any:
    """The dense array at `address`. `element_type` is a NumPy type, or ONNX's number for one."""
    try:
        kind = (
            ir.DataType(element_type) if isinstance(element_type, int) else ONNX_TYPES[np.dtype(element_type)]
        )
        shape, address = tuple(map(operator.index, shape)), operator.index(address)
    except (TypeError, ValueError) as error:
        raise InputError(f"a buffer needs an element type, a shape and an address: {error}") from error
    if kind is None or kind in (ir.DataType.UNDEFINED, ir.DataType.STRING) or kind.bitwidth < 8:
        raise InputError(f"a buffer cannot have the element type {kind or element_type}")
    dtype, size = kind.numpy(), math.prod(shape)
    if min(shape, default=0) < 0 or (size and address <= 0):
        raise InputError(f"there can be no buffer of shape {list(shape)} at address {address}")
    if gpu:
        try:
            return gpu.view((address, dtype, shape), owner)
        except ValueError as error:
            raise InputError(f"CuPy cannot hold {dtype}: bind that tensor on the CPU") from error
    if not size:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)


def view_of_value(value: Any, device: Device | None) -> Any:
    """An array over the memory of an OrtValue."""
    if not value.is_tensor():
        raise InputError(f"an OrtValue must hold a tensor here, not {value.data_type()}")
    where = value.device_name()
    gpu = gpu_for(where, 0 if where == "cpu" else value.__dlpack_device__()[1], device)
    return view(gpu, value.element_type(), value.shape(), value.data_ptr(), value)


def array_of_value(value: Any, device: Device | None) -> Any:
    """As `view_of_value`, but strings and packed 4-bit elements are copied out."""
    if value.is_tensor() and value.device_name() == "cpu":
        kind = ir.DataType(value.element_type())
        if kind == ir.DataType.STRING or kind.bitwidth < 8:
            return to_array(value)
    return view_of_value(value, device)


def value_of_array(array: Any) -> Any:
    """An OrtValue that keeps its memory alive, on the device that `array` is on."""
    if is_on_gpu(array):
        return import_runtime().OrtValue.from_dlpack(array)
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OUS":
        raise InputError("only a tensor of numbers can be returned as an OrtValue: use run for this output")
    return to_ort_value(array)
