"""Time one case beside PyTorch, with nothing else on the GPU."""

import traceback

from benchmarks import internals
from benchmarks.gpu import eager
from benchmarks.gpu.results import Result
from benchmarks.workloads.case import Case
from benchmarks.workloads.reference import relative_error
from onnxfuse import InferenceSession
from onnxfuse._bench.timing import kernel_times

# Loose: it only has to show that both sides were timed on the same computation.
_MOST_DISAGREEMENT = 3e-2


def add_timings(case: Case, results: list[Result], arch: str | None) -> None:
    try:
        instance = case.instance()
        session = InferenceSession(instance.model, device="cuda", precision=case.precision, arch=arch)
        for result, (_, feeds) in zip(results, case.runs(instance.feeds), strict=True):
            ours = session.run(None, feeds)
            result.microseconds = internals.replay_microseconds(session, feeds)
            theirs, result.torch_microseconds = eager.run_and_time(case, instance.weights, feeds)
            result.profile = kernel_times(session, feeds)
            if case.workload.is_whole_model:
                compiled, result.compiled_microseconds = eager.run_and_time(
                    case, instance.weights, feeds, compiled=True
                )
                theirs, ours = theirs + compiled, ours * 2
            if (error := relative_error(theirs, ours)) > _MOST_DISAGREEMENT:
                result.problems.append(f"PyTorch's outputs differ from ours by {error:.1e} of the largest")
    except Exception as error:
        traceback.print_exc(limit=-4)
        results[-1].problems.append(f"while timing, {type(error).__name__}: {error}")
