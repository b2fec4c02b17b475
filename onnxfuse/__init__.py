"""Fuse ONNX models into generated CUDA kernels. Only `__all__` and the module `backend` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxfuse._support.errors import InputError, OnnxfuseError, UnavailableError

if TYPE_CHECKING:
    from onnxfuse._optimizer import optimize
    from onnxfuse._runtime.patch import patch_onnxruntime
    from onnxfuse._runtime.session import InferenceSession

__all__ = [
    "InferenceSession",
    "InputError",
    "OnnxfuseError",
    "UnavailableError",
    "optimize",
    "patch_onnxruntime",
]

# Imported on first use, so that `onnxfuse --help` does not wait for onnx and NumPy.
_HOMES = {
    "optimize": "onnxfuse._optimizer",
    "InferenceSession": "onnxfuse._runtime.session",
    "patch_onnxruntime": "onnxfuse._runtime.patch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxfuse' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
