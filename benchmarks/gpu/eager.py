"""The PyTorch side: its fastest layouts and flags, replayed from a CUDA graph as ours is."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.workloads.case import Case, Tensors
from benchmarks.workloads.graph import Feeds

_REPLAYS = 30


def to_tensors(weights: Feeds, feeds: Feeds, device: str) -> Tensors:
    arrays = {
        name: x.astype(np.int8) if x.dtype.name == "int4" else x for name, x in (weights | feeds).items()
    }
    tensors = {name: torch.from_numpy(values).to(device) for name, values in arrays.items()}
    for name, weight in weights.items():
        if weight.ndim == 4:
            tensors[name] = tensors[name].contiguous(memory_format=torch.channels_last)
        elif weight.ndim == 2 and not name.startswith(("embeddings", "pooler", "classifier")):
            # MatMul's weight is the transpose of the one that torch.nn.Linear keeps.
            tensors[name] = tensors[name].t().contiguous().t()
    return tensors


def runner(case: Case, tensors: Tensors, compiled: bool) -> Callable[[], list[Any]]:
    def run(tensors: Tensors) -> list[Any]:
        return case.workload.eager(torch, tensors)

    if case.precision == "fp16":  # as model.half() would
        tensors = {name: x.half() if x.is_floating_point() else x for name, x in tensors.items()}
    if compiled:
        torch.compiler.reset()
    return functools.partial(torch.compile(run, fullgraph=True, dynamic=False) if compiled else run, tensors)


def run_and_time(
    case: Case, weights: Feeds, feeds: Feeds, compiled: bool = False
) -> tuple[list[np.ndarray], float]:
    """The outputs, and the median microseconds of one replay."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.arithmetic != "fp32"
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cudnn.benchmark = True
    run = runner(case, to_tensors(weights, feeds, "cuda"), compiled)
    with torch.no_grad():
        graph, outputs = _capture(run)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    graph.replay()
    for start, end in events:
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    microseconds = 1000 * statistics.median(start.elapsed_time(end) for start, end in events)
    return [output.cpu().numpy() for output in outputs], microseconds


def _capture(run: Callable[[], list[Any]]) -> tuple[Any, list[Any]]:
    # cuDNN picks its algorithms and cuBLAS makes its handle on first use, which a capture forbids.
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
