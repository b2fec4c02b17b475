"""The pieces of `python -m benchmarks gpu`. Times come from the fake CuPy's instruction counter."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import benchmarks.gpu
from benchmarks import internals
from benchmarks.gpu import trials
from benchmarks.gpu.cases import Peer, Trial, trials_by_part
from benchmarks.gpu.results import Result
from benchmarks.gpu.timing import Contender
from benchmarks.host.fake_cupy import standing_in
from benchmarks.workloads.case import Case
from benchmarks.workloads.memory_bound import Softmax
from benchmarks.workloads.reference import reference_outputs
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.first_use import verdicts

SOFTMAX = Case("softmax", Softmax(5, 1000))


def result_of(trial, device, arch=None):
    list(trials.run_trial(trial, device, arch, result := Result("trial"), lambda: None))
    return result


@pytest.mark.parametrize(
    ("peer_microseconds", "factor", "verdict"), [(1e6, 1, "ok"), (1e-3, 1, "SLOW"), (1e6, 2, "FAIL")]
)
def test_a_case_is_held_to_its_fastest_peer(driver, monkeypatch, peer_microseconds, factor, verdict):
    """PyTorch needs a real GPU, so the reference stands in for it."""
    outputs = [factor * x for x in reference_outputs(SOFTMAX, SOFTMAX.instance())]
    peers = [Contender("slow", lambda: 1e9, outputs), Contender("fast", lambda: peer_microseconds, outputs)]
    monkeypatch.setattr(
        benchmarks.gpu, "pytorch", SimpleNamespace(contenders=lambda *_: peers), raising=False
    )
    result = result_of(Trial(case=SOFTMAX, peer=Peer.SDPA, bound=0.9), "cuda")
    assert (result.peer, result.verdict) == ("fast", verdict)
    assert result.microseconds["ours"] == pytest.approx(result.profile[0].microseconds)
    assert result.speed.median == pytest.approx(peer_microseconds / result.microseconds["ours"])


def test_a_family_passes_only_if_its_kernels_ran():
    used, unused = (
        result_of(Trial(case=SOFTMAX, peer=x, bound=None), "emulator", "sm_90a")
        for x in (Family.DEPENDENT_LAUNCH, Family.WGMMA)
    )
    assert used.verdict == "ok" and used.error == used.error_without < SOFTMAX.tolerance
    assert unused.problems == ["none of the family's kernels ran"]


@pytest.mark.slow
def test_each_trial_of_a_family_selects_it_on_an_h100():
    """The plans alone: a trial that selected nothing would waste a GPU's time."""

    def sources(case, instance, *without):
        session = internals.session_without(without, instance.model, "emulator", case.precision, "sm_90a")
        kernels = internals.planned_kernels(session, instance.feeds)
        return {launch.kernel.source for x in kernels for launch in x.launches()}

    assert {x.peer for x in trials_by_part(small=False)["families"]} == set(Family)
    for case, family, _ in trials_by_part(small=False)["families"]:
        if family is not Family.DEPENDENT_LAUNCH:  # it is in every kernel
            instance = case.instance()
            assert sources(case, instance) != sources(case, instance, family), case.name


def test_the_verdicts_are_named_and_a_failed_one_is_a_problem(monkeypatch):
    failures = dict.fromkeys(Family) | {Family.IM2COL: "it differs"}
    monkeypatch.setattr(verdicts, "_cached_failures", lambda *_: failures)
    with standing_in(emulates=False, gpu="H100"):
        list(trials.first_use(None, result := Result("verdicts"), lambda: None))
    assert "sm_90a, wgmma passed" in result.note and "im2col DISTRUSTED" in result.note
    assert ["it differs" in x for x in result.problems] == [True]


def printed_by(program, *arguments):
    """The jobs are forked, which a process with pytest's threads must not do."""
    imports = """
import math, os, signal, sys, time
from benchmarks.gpu.isolation import Job, run_each
from benchmarks.gpu.results import report
"""
    command = [sys.executable, "-c", imports + program, *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


def test_a_job_that_raises_dies_or_hangs_loses_only_itself():
    printed = printed_by("""
def job(name, ending, seconds=600):
    def run(result, acquire):
        result.launches = 77
        yield
        ending()
        acquire()
    return Job(name, run, seconds)

jobs = [job("dies", lambda: os._exit(9)), job("raises", lambda: 1 / 0), job("hangs", signal.pause, 0.5)]
print(report({"jobs": list(run_each([*jobs, job("works", int)], math.inf))}))
""")
    for words in ("dies: its process died with status 9", "raises: ZeroDivision", "hangs: it did not finish"):
        assert f"FAIL {words}" in printed
    assert "1 of 4 passed" in printed and "dies 77 FAIL" in " ".join(printed.split())


def test_no_other_job_runs_while_one_holds_the_gpu():
    printed = printed_by("""
os.cpu_count = lambda: 3
def run(result, acquire):
    time.sleep(0.1 * int(result.name))
    os.write(1, b"c")
    acquire()
    os.write(1, b"(")
    time.sleep(0.05)
    os.write(1, b")")
    yield

list(run_each([Job(str(x % 3), run, 600) for x in range(5)], math.inf))
""")
    assert printed == "ccc()()()cc()()"


def test_the_deadline_ends_a_running_job_without_blaming_it():
    printed = printed_by("""
job = Job("endless", lambda *_: signal.pause(), 600)
print(report({"jobs": list(run_each([job], time.monotonic() + 0.2))}))
""")
    assert printed.endswith("skipped for lack of time: endless\n0 of 1 passed\n")
