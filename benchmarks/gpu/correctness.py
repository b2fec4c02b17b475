"""Check one case against unoptimized ONNX Runtime at full precision."""

import numpy as np

from benchmarks.gpu.results import Result
from benchmarks.workloads.case import Case
from benchmarks.workloads.reference import reference_outputs, relative_error
from onnxfuse import InferenceSession


def check(case: Case, device: str, arch: str | None = None) -> list[Result]:
    instance = case.instance()
    session = InferenceSession(instance.model, device=device, precision=case.precision, arch=arch)
    expected = reference_outputs(case, instance)
    results = []
    for label, feeds in case.runs(instance.feeds):
        outputs = session.run(None, feeds)
        wanted = expected
        if case.workload.is_whole_model:
            wanted = [values[: len(next(iter(feeds.values())))] for values in expected]
        error = relative_error(outputs, wanted)
        result = Result(label, error=error, launches=session.stats.launches)
        if error > case.tolerance:
            result.problems.append(
                f"the error is {error:.1e} of the largest value, over {case.tolerance:.0e}"
            )
        if session.stats.fallback_nodes:
            result.problems.append(f"ONNX Runtime ran {session.stats.fallback_nodes} nodes")
        if not session.stats.launches:
            result.problems.append("no kernel was launched")
        # On a GPU the first run launches directly, the second captures a graph and the rest replay it.
        # Other inputs in between keep a replay that writes nothing from passing on stale results.
        for repeat in range(3 if device == "cuda" else 1):
            session.run(None, {name: np.flip(values).copy() for name, values in feeds.items()})
            again = session.run(None, feeds)
            if any(new.tobytes() != old.tobytes() for new, old in zip(again, outputs, strict=True)):
                result.problems.append(f"repeat {repeat + 1} differs from the first run")
                break
        results.append(result)
    return results
