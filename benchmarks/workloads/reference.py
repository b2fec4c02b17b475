"""What a workload should compute, and how far a result is from that."""

from collections.abc import Sequence

import numpy as np
import onnx

from benchmarks.workloads.case import Case, GraphWorkload, Instance
from benchmarks.workloads.graph import Feeds, Graph
from benchmarks.workloads.memory_bound import RowSum
from onnxfuse._graph.onnx_runtime import open_session, run_session


def run_unoptimized(model: onnx.ModelProto, feeds: Feeds, threads: int | None = None) -> Feeds:
    """The outputs of ONNX Runtime's CPU provider, which here runs every node as written."""
    names = [output.name for output in model.graph.output]
    session = open_session(model, optimize=False, as_it_is=True, threads=threads)
    return dict(zip(names, run_session(session, names, feeds), strict=True))


def reference_outputs(case: Case, instance: Instance, threads: int | None = None) -> list[np.ndarray]:
    """The same graph on the same values, in float32. A sum of millions of elements needs float64."""
    assert isinstance(case.workload, GraphWorkload)
    model, feeds = instance.model, instance.feeds
    wide = np.float64 if isinstance(case.workload, RowSum) else np.float32
    if case.float_type != wide:
        graph = Graph("case", float_type=wide)
        case.workload.build(graph)
        graph.weights = {
            name: x.astype(wide) if x.dtype == case.float_type else x for name, x in instance.weights.items()
        }
        model, feeds = graph.model(), {name: values.astype(wide) for name, values in feeds.items()}
    return list(run_unoptimized(model, feeds, threads).values())


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's largest error over its largest expected value. NaN counts as infinite."""
    errors = []
    for ours, reference in zip(outputs, expected, strict=True):
        if ours.shape != reference.shape:
            raise ValueError(f"an output has shape {ours.shape}, not {reference.shape}")
        errors.append(np.abs(ours.astype(np.float64) - reference).max() / np.abs(reference).max())
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
