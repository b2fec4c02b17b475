"""What one process does: check a case and time it beside its peer, or run the first-use check."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler

from benchmarks import internals
from benchmarks.gpu import timing
from benchmarks.gpu.cases import FEW_MULTIPROCESSORS, Trial
from benchmarks.gpu.correctness import check
from benchmarks.gpu.isolation import Acquire
from benchmarks.gpu.results import Result
from benchmarks.workloads.reference import reference_outputs
from onnxfuse._bench.timing import kernel_times
from onnxfuse._targets.cuda.arch import Family, GpuArch

_REFERENCE_THREADS = 2  # the other cores have jobs of their own


def first_use(arch: str | None, result: Result, acquire: Acquire) -> Iterator[None]:
    """Opens the GPU as a user's first session does. The later jobs find the verdicts in the cache."""
    (log := logging.getLogger("onnxfuse")).addHandler(warnings := BufferingHandler(capacity=100))
    gpu = internals.checked_gpu(arch)
    log.removeHandler(warnings)
    verdicts = (f"{x} {'passed' if gpu.allows(x) else 'DISTRUSTED'}" for x in Family if _has(gpu, x))
    result.note = ", ".join([gpu.name, gpu.arch, *verdicts])
    result.problems += (x.getMessage() for x in warnings.buffer)
    yield


def run_trial(
    trial: Trial, device: str, arch: str | None, result: Result, acquire: Acquire
) -> Iterator[None]:
    """A family's trial runs without it first, so that a trap in its kernels loses only that half."""
    case, family = trial.case, trial.peer if isinstance(trial.peer, Family) else None
    instance = case.instance()
    opened = partial(
        internals.session_without,
        model=instance.model,
        device=device,
        precision=case.precision,
        arch=arch,
        multiprocessors=FEW_MULTIPROCESSORS if family and device != "cuda" else None,
    )
    session = opened(())
    if family and not _has(gpu := internals.gpu_of(session), family):
        result.skipped = f"since {gpu.arch} lacks the family"
        return
    feeds, expected = instance.feeds, reference_outputs(case, instance, _REFERENCE_THREADS)
    if family:
        baseline = opened([family])
        result.error_without, problems = check(baseline, feeds, expected, case.tolerance)
        result.problems += (f"without it, {x}" for x in problems)
        yield
    result.error, problems = check(session, feeds, expected, case.tolerance)
    result.problems += problems
    result.launches = session.stats.launches
    if family and internals.launched_sources(session) == internals.launched_sources(baseline):
        result.problems.append("none of the family's kernels ran")
    yield
    if result.problems or device != "cuda":
        return
    if family:
        acquire()
        peers = [timing.contender("without it", baseline, feeds)]
    else:
        from benchmarks.gpu import pytorch

        peers = list(pytorch.contenders(case, instance, trial.peer, session, acquire))
    result.bound = trial.bound
    timing.add_timings(result, timing.contender("ours", session, feeds), peers)
    yield
    result.profile = kernel_times(session, feeds)


def _has(gpu: GpuArch, family: Family) -> bool:
    return replace(gpu, distrusted=frozenset()).allows(family)
