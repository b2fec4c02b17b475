"""Checks what a caller feeds against what the model declares."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._runtime.ort_api.ort_values import array_of_value
from onnxfuse._runtime.values import ONNX_TYPES, is_on_gpu, is_ort_value, value_info
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import Device


class Inputs:
    def __init__(self, inputs: Sequence[ir.Value], device: Device | None) -> None:
        self._by_name = {value.name or "": _Input(value, device) for value in inputs}

    def checked(self, input_feed: Mapping[str, Any]) -> dict[ir.Value, Any]:
        by_name, feeds = self._by_name, {}
        if not by_name.keys() >= set(input_feed):
            name = next(name for name in input_feed if name not in by_name)
            raise InputError(f"there is no input {name!r}; the inputs are {', '.join(map(repr, by_name))}")
        for name, one in by_name.items():
            if name in input_feed:
                feeds[one.value] = one.checked(input_feed[name])
            elif isinstance(one.value.type, ir.OptionalType):
                feeds[one.value] = None
            elif one.value.const_value is None:
                raise InputError(f"input {name!r} is missing")
        return feeds

    def blame_sizes(self, input_feed: Mapping[str, Any], error: InputError) -> None:
        """After a run that failed, raise a clearer error if the feeds disagree on a named dimension.

        This is not checked beforehand, since exporters also give one name to sizes that may differ.
        """
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for value, array in self.checked(input_feed).items():
            for axis, dim in enumerate(value.shape or () if isinstance(value.type, ir.TensorType) else ()):
                if isinstance(dim, ir.SymbolicDim) and dim.value:
                    found[dim.value].setdefault(array.shape[axis], f"axis {axis} of input {value.name!r}")
        clashes = [
            f"{dim!r} is " + " and ".join(f"{size} in {place}" for size, place in sizes.items())
            for dim, sizes in found.items()
            if len(sizes) > 1
        ]
        if clashes:
            raise InputError(f"the inputs disagree on a dimension: {'; '.join(clashes)} ({error})") from error


class _Input:
    def __init__(self, value: ir.Value, device: Device | None) -> None:
        self.value, self._device, self._name = value, device, repr(value.name)
        self._dtype = value.type.dtype if isinstance(value.type, ir.TensorType) else None
        self._shape = None if value.shape is None else value_info(value).shape
        static = [axis for axis, size in enumerate(self._shape or ()) if isinstance(size, int)]
        self._static_sizes = operator.itemgetter(*static) if static else len
        self._expected = self._static_sizes(self._shape or ())

    def checked(self, fed: Any) -> Any:
        """`fed` as an array of the input's type and a shape that it allows."""
        if self._dtype is None:
            return array_of_value(fed, self._device) if is_ort_value(fed) else fed
        if type(fed) is np.ndarray and fed.dtype.isnative:
            array = fed
        elif self._device and (type(fed) is self._device.array_type or is_on_gpu(fed)):
            array = self._device.adopt(fed)
        elif is_ort_value(fed):
            array = array_of_value(fed, self._device)
        else:
            array = self._as_array(fed, self._dtype)
        if ONNX_TYPES[array.dtype] != self._dtype:
            raise InputError(
                f"input {self._name} must be {np.dtype(self._dtype.numpy()).name}, not {array.dtype}"
            )
        shape = array.shape
        if self._shape is not None and (
            len(shape) != len(self._shape) or self._static_sizes(shape) != self._expected
        ):
            raise InputError(f"input {self._name} must have shape {self._shape}, not {list(shape)}")
        return array

    def _as_array(self, fed: Any, wanted: ir.DataType) -> Any:
        if is_on_gpu(fed):
            raise InputError(f"input {self._name} is on a GPU, but the session's device is cpu")
        try:
            array = np.asarray(fed)
            if not hasattr(fed, "dtype"):  # Python numbers have no width of their own
                exact, array = array, np.asarray(fed, wanted.numpy())
                if not wanted.is_floating_point() and not np.array_equal(exact, array):
                    raise ValueError("its values would change")
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise InputError(
                f"input {self._name} cannot be made a tensor of {wanted.name.lower()}: {error}"
            ) from error
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
