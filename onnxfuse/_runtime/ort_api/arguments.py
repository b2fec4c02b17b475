"""A session's arguments: onnxfuse's own and ONNX Runtime's, which share the positions after the model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from onnxfuse._distributed.world import DEFAULT_TIMEOUT
from onnxfuse._support.errors import InputError
from onnxfuse._support.precision import checked_precision
from onnxfuse._targets.registry import gpu_target, resolve_device

_OUR_ORDER = ("path", "device", "precision", "threads")
_ONNX_RUNTIME_ORDER = ("path", "sess_options", "providers", "provider_options")


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """All but the model."""

    device: str = "auto"
    precision: str | None = None
    threads: int | None = None
    arch: str | None = None
    tuning: str | os.PathLike[str] | None = None
    rank_timeout: float = DEFAULT_TIMEOUT
    sess_options: Any = None
    providers: Sequence[Any] | None = None
    provider_options: Sequence[Mapping[Any, Any]] | None = None
    enable_fallback: bool = True
    disabled_optimizers: Any = None  # ONNX Runtime's optimizers never run here
    read_config_from_model: bool = False

    def __post_init__(self) -> None:
        if self.device != "auto":
            resolve_device(self.device)
        if self.precision is not None:
            checked_precision(self.precision)
        if self.threads is not None and (not isinstance(self.threads, int | np.integer) or self.threads < 1):
            raise InputError(f"threads must be a whole number from 1 up, not {self.threads!r}")
        if self.arch is not None:
            gpu_target(self.arch)
        if not isinstance(self.rank_timeout, int | float) or not self.rank_timeout > 0:
            raise InputError(f"rank_timeout must be a number of seconds above 0, not {self.rank_timeout!r}")
        if self.read_config_from_model not in (False, "0"):
            raise InputError("onnxfuse cannot honour read_config_from_model: pass sess_options instead")


def read_arguments(positional: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, Arguments]:
    """The model and the rest. Positions are ONNX Runtime's unless the second argument is a device's name."""
    order = _OUR_ORDER if len(positional) > 1 and isinstance(positional[1], str) else _ONNX_RUNTIME_ORDER
    if len(positional) > len(order):
        raise TypeError(f"InferenceSession() takes at most {len(order)} positional arguments")
    given = dict(zip(order, positional, strict=False))
    for keyword, value in keywords.items():
        name = "path" if keyword == "path_or_bytes" else keyword
        if name != "path" and name not in (field.name for field in fields(Arguments)):
            raise TypeError(f"InferenceSession() got an unexpected keyword argument {keyword!r}")
        if name in given:
            raise TypeError(f"InferenceSession() got multiple values for argument {keyword!r}")
        given[name] = value
    if "path" not in given:
        raise TypeError("InferenceSession() needs a model")
    return given.pop("path"), Arguments(**given)
