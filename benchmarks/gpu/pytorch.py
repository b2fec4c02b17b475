"""The PyTorch side: its fastest layouts and flags, replayed from a CUDA graph as ours is."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import internals
from benchmarks.gpu.cases import Peer
from benchmarks.gpu.isolation import Acquire
from benchmarks.gpu.timing import Contender
from benchmarks.workloads.case import Case, Instance, Tensors
from onnxfuse import InferenceSession

Runner = Callable[[], list[Any]]

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SDPA_BACKENDS = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def contenders(
    case: Case, instance: Instance, peer: Peer, session: InferenceSession, acquire: Acquire
) -> Iterator[Contender]:
    """Each is timed by the session's own events, on its stream."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.arithmetic != "fp32"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True
    stream = torch.cuda.ExternalStream(internals.stream_of(session))

    def microseconds(graph: Any) -> float:
        with torch.cuda.stream(stream):
            return internals.device_microseconds(session, graph.replay)

    for name, run in runners(case, to_tensors(case, instance, "cuda"), peer, acquire):
        graph, outputs = _capture(run)
        graph.replay()
        arrays = [x.float().cpu().numpy() for x in outputs]
        # A graph does not keep its tensors alive.
        yield Contender(name, functools.partial(microseconds, graph), arrays, owner=(run, outputs))


def to_tensors(case: Case, instance: Instance, device: str) -> Tensors:
    tensors = {name: _tensor(x).to(device) for name, x in (instance.weights | instance.feeds).items()}
    if half := _HALF_TYPES.get(case.precision):  # as model.half() would
        tensors = {name: x.to(half) if x.dtype == torch.float32 else x for name, x in tensors.items()}
    for name, weight in instance.weights.items():
        if weight.ndim == 4:
            tensors[name] = tensors[name].contiguous(memory_format=torch.channels_last)
        elif weight.ndim == 2 and not name.startswith(("embeddings", "pooler", "classifier")):
            # MatMul's weight is the transpose of the one that torch.nn.Linear keeps.
            tensors[name] = tensors[name].t().contiguous().t()
    return tensors


def _tensor(array: np.ndarray) -> Any:
    if array.dtype.name == "float8_e4m3fn":
        return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array.astype(np.int8) if array.dtype.name == "int4" else array)


def runners(case: Case, tensors: Tensors, peer: Peer, acquire: Acquire) -> Iterator[tuple[str, Runner]]:
    """Each has run once. Inductor and cuDNN autotune in that run, so the GPU is acquired before it."""

    def run(tensors: Tensors) -> list[Any]:
        return case.workload.eager(torch, tensors)

    def compile_and_acquire(graph: Any, inputs: list[Any]) -> Any:
        from torch import _inductor

        # The other cores are compiling other jobs.
        compiled = _inductor.compile(graph, inputs, options={"compile_threads": 1})
        acquire()
        return compiled

    if peer is Peer.COMPILED:
        run = torch.compile(run, backend=compile_and_acquire, fullgraph=True, dynamic=False)
    else:
        acquire()
    default = functools.partial(torch.no_grad()(run), tensors)
    default()
    yield peer.value, default
    for name, backend in _SDPA_BACKENDS.items() if peer is Peer.SDPA else ():
        forced = functools.partial(_with_backend, backend, default)
        try:
            with warnings.catch_warnings(action="ignore"):
                forced()
        except RuntimeError:  # it does not take these types or this mask
            continue
        yield name, forced


def _with_backend(backend: SDPBackend, run: Runner) -> list[Any]:
    with sdpa_kernel(backend):
        return run()


def _capture(run: Runner) -> tuple[Any, list[Any]]:
    # cuBLAS allocates its workspace on its first use of a stream, which a capture forbids.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = run()
    return graph, outputs
