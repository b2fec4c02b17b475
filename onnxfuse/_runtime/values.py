"""The values that go in and out of a session: describing them, and finding where they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.io.foreign_types import real_type
from onnxfuse._plan.signature import TensorSpec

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
    if (real := real_type(kind)) is not None:
        return _proto_type_name(real)
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({_type_name(kind.elem_type)})"
    return "" if kind is None else f"tensor({kind.dtype.name.lower()})"


def _proto_type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "map_type":
            key = ir.DataType(kind.map_type.key_type).name.lower()
            return f"map({key},{_proto_type_name(kind.map_type.value_type)})"
        case "sequence_type":
            return f"seq({_proto_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_proto_type_name(kind.optional_type.elem_type)})"
        case "tensor_type":
            return f"tensor({ir.DataType(kind.tensor_type.elem_type).name.lower()})"
    return "opaque"


def is_on_gpu(array: Any) -> bool:
    """Never for an OrtValue, since ONNX Runtime answers those with NumPy arrays wherever they are."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__") or is_ort_value(array):
        return False
    return array.__dlpack_device__()[0] not in _DLPACK_CPU_DEVICES


def is_ort_value(value: Any) -> bool:
    """Without importing ONNX Runtime."""
    return hasattr(value, "is_tensor_sequence")


def on_host(array: Any) -> Any:
    return array.get() if is_on_gpu(array) else array


class _OnnxTypes(dict[np.dtype[Any], ir.DataType | None]):
    def __missing__(self, dtype: np.dtype[Any]) -> ir.DataType | None:
        try:
            return self.setdefault(dtype, ir.DataType.from_numpy(dtype))
        except TypeError:
            return None


ONNX_TYPES = _OnnxTypes()  # a lookup, since a run asks for each of its inputs


def dtype_of(array: Any) -> ir.DataType | None:
    return ONNX_TYPES[array.dtype]


def spec_of(array: Any) -> TensorSpec | None:
    """None for a sequence, a map or an absent optional."""
    dtype = dtype_of(array) if hasattr(array, "shape") else None
    if dtype is None:
        return None
    return TensorSpec(dtype, tuple(array.shape), lambda: on_host(array).ravel().tolist())
