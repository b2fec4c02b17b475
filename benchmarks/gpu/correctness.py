"""Check one session against the outputs of unoptimized ONNX Runtime at full precision."""

from collections.abc import Sequence

import numpy as np

from benchmarks.workloads.graph import Feeds
from benchmarks.workloads.reference import relative_error
from onnxfuse import InferenceSession


def check(
    session: InferenceSession, feeds: Feeds, expected: Sequence[np.ndarray], tolerance: float
) -> tuple[float, list[str]]:
    """The error, and the problems."""
    outputs, problems = session.run(None, feeds), []
    if (error := relative_error(outputs, expected)) > tolerance:
        problems.append(f"the error is {error:.1e} of the largest value, over {tolerance:.0e}")
    if session.stats.fallback_nodes:
        problems.append(f"ONNX Runtime ran {session.stats.fallback_nodes} nodes")
    if not session.stats.launches:
        problems.append("no kernel was launched")
    # On a GPU the first run launches directly, the second builds a graph and the rest replay it.
    # Other inputs in between keep a replay that writes nothing from passing on stale results.
    others = {name: np.flip(values).copy() for name, values in feeds.items()}
    for repeat in range(3 if session.device == "cuda" else 1):
        session.run(None, others)
        again = session.run(None, feeds)
        if any(new.tobytes() != old.tobytes() for new, old in zip(again, outputs, strict=True)):
            problems.append(f"repeat {repeat + 1} differs from the first run")
            break
    return error, problems
