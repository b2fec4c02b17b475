"""A model in ONNX Runtime, set up as someone who cares for its speed would."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxfuse._bench.inputs import Feeds, is_plain_array, named_outputs, on_device
from onnxfuse._graph.onnx_runtime import cuda_provider_listed, listed_providers, open_session, run_session
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import InputError
from onnxfuse._support.precision import keeps_float32

_CPU, _CUDA, _TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
_RUNS_TO_CAPTURE = 3

_log = logging.getLogger("onnxfuse")


class Rival(NamedTuple):
    name: str
    run: Callable[[], object]  # returns when the outputs are complete
    outputs: dict[str, Any]


def host_rival(path: Path, feeds: Feeds, threads: int | None, providers: Sequence[Any] = (_CPU,)) -> Rival:
    """Its inputs and outputs are in the host's memory."""
    session = open_session(path, optimize=True, threads=threads, providers=providers)
    provider = session.get_providers()[0].removesuffix("ExecutionProvider")
    return _unbound(f"ONNX Runtime, {provider} provider", session, feeds)


def gpu_rivals(
    path: Path, ours: InferenceSession, feeds: Feeds, like: Mapping[str, Any], threads: int | None
) -> Iterator[Rival]:
    """Each provider that works here, with CUDA graphs if it can capture the model. `like` are the outputs."""
    gpu, precision = ours._device and ours._device.ort_provider, ours.precision
    assert gpu
    cuda = {"device_id": str(gpu.device_id), "use_tf32": str(int(not keeps_float32(precision)))}
    tensorrt = {"device_id": str(gpu.device_id)} | {
        f"trt_{x}_enable": "True" for x in ("fp16", "bf16") if x == precision
    }
    settings = {
        _CUDA: ("CUDA provider", cuda, {"enable_cuda_graph": "1"}, []),
        _TENSORRT: ("TensorRT provider", tensorrt, {"trt_cuda_graph_enable": "True"}, [(_CUDA, cuda)]),
    }
    can_bind = all(map(is_plain_array, [*feeds.values(), *like.values()]))
    for provider in (x for x in settings if cuda_provider_listed() and x in listed_providers()):
        name, options, capturing, behind = settings[provider]
        for extra in [capturing] * can_bind + [{}]:
            title, providers = (
                f"ONNX Runtime, {name}{', CUDA graph' * bool(extra)}",
                [(provider, options | extra), *behind, _CPU],
            )
            try:
                session = open_session(path, optimize=True, threads=threads, providers=providers)
                if provider not in session.get_providers():
                    _log.warning("ONNX Runtime's %s is left out: its libraries are missing", name)
                else:
                    yield (
                        bound_rival(title, session, ours, feeds, like)
                        if can_bind
                        else _unbound(title, session, feeds)
                    )
                break
            except InputError as error:
                _log.warning("%s is left out: %s", title, error)


def _unbound(name: str, session: Any, feeds: Feeds) -> Rival:
    run = functools.partial(run_session, session, None, feeds)
    return Rival(name, run, named_outputs(session, run()))


def bound_rival(
    name: str, session: Any, ours: InferenceSession, feeds: Feeds, like: Mapping[str, Any]
) -> Rival:
    """Its inputs and outputs stay in fixed buffers on our session's device."""
    inputs = on_device(ours, {key: np.ascontiguousarray(x).reshape(x.shape) for key, x in feeds.items()})
    outputs = on_device(ours, {key: np.zeros_like(x) for key, x in like.items()})
    binding, gpu = session.io_binding(), ours._device and ours._device.ort_provider

    def run(buffers: object = (inputs, outputs)) -> None:  # the binding keeps no reference to them
        session.run_with_iobinding(binding)

    try:
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for key, x in arrays.items():
                place, address = (("cuda", gpu.device_id), x.data.ptr) if gpu else (("cpu", 0), x.ctypes.data)
                bind(key, *place, x.dtype.type, x.shape, address)
        for _ in range(_RUNS_TO_CAPTURE):
            run()
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot run the model: {' '.join(str(error).split())}") from error
    return Rival(name, run, outputs)
