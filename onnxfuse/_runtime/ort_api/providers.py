"""From ONNX Runtime's list of execution providers to a device."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfuse._graph.onnx_runtime import import_runtime
from onnxfuse._runtime.ort_api.arguments import Arguments
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._targets.registry import require_device, resolve_device

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# Options of the CUDA provider that only tune ONNX Runtime's own kernels, allocator and streams.
_TUNING_PREFIXES = ("cudnn_", "tunable_op_", "external_data_loader_")
_TUNING = {
    "arena_extend_strategy", "do_copy_in_default_stream", "enable_cuda_graph", "enable_cudnn",
    "enable_skip_layer_norm_strict_mode", "fuse_conv_bias", "prefer_nhwc", "sdpa_kernel",
    "use_ep_level_unified_stream",
}  # fmt: skip
# Those that we can honour only at their defaults.
_DEFAULTS = {
    "gpu_mem_limit": str(2**64 - 1),
    "gpu_external_alloc": "0",
    "gpu_external_empty_cache": "0",
    "gpu_external_free": "0",
    "has_user_compute_stream": "0",
    "user_compute_stream": "0",
}
_BOOLEANS = {"0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True, kw_only=True)
class DeviceChoice:
    name: str
    may_use_cpu: bool = field(default=False, compare=False)  # if the GPU turns out to be busy
    gpu: int | None = None  # None for the current one
    allows_tf32: bool = True


def choose_device(arguments: Arguments) -> DeviceChoice:
    """The device that is named, else that of the first provider that can be used, else the best there is."""
    listed = options_by_provider(arguments.providers, arguments.provider_options)
    may_use_cpu = arguments.device == "auto" and arguments.enable_fallback not in (False, "0")
    if arguments.device == "auto" and listed:
        name = _first_usable(list(listed), may_use_cpu)
    else:
        name = resolve_device(arguments.device)
    if name != "cuda":
        return DeviceChoice(name=name)
    options = dict(listed.get(CUDA, {}))
    gpu, use_tf32 = options.pop("device_id", None), options.pop("use_tf32", "1")
    if gpu is not None and not gpu.isdecimal():
        raise InputError(f"device_id must be the number of a GPU, not {gpu!r}")
    if use_tf32.lower() not in _BOOLEANS:
        raise InputError(f"use_tf32 must be 0 or 1, not {use_tf32!r}")
    for key, value in options.items():
        if key not in _TUNING and not key.startswith(_TUNING_PREFIXES) and _DEFAULTS.get(key) != value:
            raise InputError(f"onnxfuse cannot honour the option {key!r} of {CUDA}")
    return DeviceChoice(
        name=name,
        may_use_cpu=may_use_cpu,
        gpu=None if gpu is None else int(gpu),
        allows_tf32=_BOOLEANS[use_tf32.lower()],
    )


def options_by_provider(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """In order of preference, with keys and values as text. A repeated provider counts once."""
    if providers is None:
        return {}
    if not _is_list(providers):
        raise InputError(f"providers must be a list, not {providers!r}")
    if provider_options is None:
        entries: list[Any] = [(entry, {}) if isinstance(entry, str) else entry for entry in providers]
    elif _is_list(provider_options) and len(provider_options) == len(providers):
        entries = list(zip(providers, provider_options, strict=True))
    else:
        raise InputError("provider_options must be a list with one dict for each provider")
    listed: dict[str, dict[str, str]] = {}
    for entry in entries:
        match entry:
            case (str(name), Mapping() as options):
                listed.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise InputError(f"a provider must be a name, with or without a dict of options: {entry!r}")
    for name in listed:
        if name not in (CPU, CUDA) and name not in import_runtime().get_all_providers():
            raise InputError(f"unknown provider {name!r}: onnxfuse stands in for {CUDA} and {CPU}")
    return listed


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _first_usable(providers: Sequence[str], may_use_cpu: bool) -> str:
    first = next((name for name in providers if name in (CPU, CUDA)), None)
    if first is None:
        raise InputError(f"onnxfuse stands in for {CUDA} and {CPU}, and not for {', '.join(providers)}")
    log = logging.getLogger("onnxfuse")
    if skipped := providers[: providers.index(first)]:
        log.warning("onnxfuse does not stand in for %s, and goes on to %s", ", ".join(skipped), first)
    if first == CPU:
        return "cpu"
    try:
        require_device("cuda")
    except UnavailableError as error:
        if not may_use_cpu:
            raise
        log.warning("the model runs on the cpu device: %s", error)
        return "cpu"
    return "cuda"
