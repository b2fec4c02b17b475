"""onnxfuse as an `onnx.backend`, for ONNX's own test suite and for tools that take one.

`prepare` optimizes the model and opens a session. A device is "CUDA", "CPU" or "EMULATOR".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import InputError
from onnxfuse._targets.registry import is_available

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are by name, or in the order of those that have no default."""
        inputs = _by_name(inputs, [x.name for x in self.session.get_inputs()])
        outputs = base.namedtupledict("Outputs", [x.name for x in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        """Takes the keywords of `InferenceSession`, and ignores others."""
        options = {key: kwargs[key] for key in ("precision", "threads", "arch", "tuning") if key in kwargs}
        return _Prepared(InferenceSession(model, _device_of(device), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest unless given."""
        feeds, helper = _by_name(inputs, [name for name in node.input if name]), onnx.helper
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, _type_of(x)) for name, x in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        newest = {domain: last for domain, (_, last) in onnx.defs.C.schema_version_map().items()}
        opsets = {node.domain: newest.get(node.domain, 1), "": kwargs.get("opset_version", newest[""])}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*x) for x in opsets.items()])
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return is_available(_device_of(device))


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    given = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
    if len(given) > len(names):
        raise InputError(f"{len(given)} inputs were given, but the model takes {len(names)}")
    return dict(zip(names, given, strict=False))


def _type_of(value: Any) -> onnx.TypeProto:
    """A list of arrays is a sequence."""
    is_sequence = isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)
    array = value[0] if is_sequence else np.asarray(value)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.helper.make_tensor_type_proto(dtype, None if is_sequence else array.shape)
    return onnx.helper.make_sequence_type_proto(tensor) if is_sequence else tensor


def _device_of(device: str) -> str:
    return device.lower().removesuffix(":0")


is_compatible, prepare, run_model = Backend.is_compatible, Backend.prepare, Backend.run_model
run_node, supports_device = Backend.run_node, Backend.supports_device
