"""The first-use check, through sessions on a stand-in for an H100."""

import contextlib
import io
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.host.fake_cupy import standing_in
from onnxfuse import InferenceSession, InputError
from onnxfuse._cli.environment import findings
from onnxfuse._plan.tuning import Tuning
from onnxfuse._plan.tuning_file import as_file
from onnxfuse._runtime import session as session_module
from onnxfuse._runtime.checker import PlannedModel
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.first_use import probes, verdicts
from onnxfuse._targets.registry import serve_check
from onnxfuse._toolchain import cache
from tests.kernels.inspection import last_calls, last_schedules
from tests.runtime import faulty_checker
from tests.support import assert_close, parse, random, reference_outputs

MODEL = parse(
    "g (float[70, 64] x) => (float[70, 64] y) { p = MatMul(x, w) y = MatMul(p, w) }", w=random(64, 64) / 8
)
FEEDS = {"x": random(70, 64)}
WGMMA, DEPENDENT = Family.WGMMA, Family.DEPENDENT_LAUNCH


@pytest.fixture
def h100(tmp_path, monkeypatch):
    """Its verdicts have a cache of their own, and `checks` counts the processes that are started."""
    cached_binary = verdicts.cached_binary

    def cached_apart(*arguments):
        *place, check = arguments

        def check_with_the_kernel_cache():
            with mock.patch.object(cache, "cache_folder", verdicts.cache_folder):
                return check()

        with mock.patch.object(cache, "cache_folder", lambda: tmp_path / "cache"):
            return cached_binary(*place, check_with_the_kernel_cache)

    monkeypatch.setattr(verdicts, "cached_binary", cached_apart)
    monkeypatch.setattr(verdicts, "_run", checks := mock.Mock(side_effect=verdicts._run))
    with standing_in(emulates=True, gpu="H100") as driver:
        driver.checks, driver.verdicts = checks, tmp_path / "cache" / "verdicts"
        yield driver


def only(monkeypatch, *families):
    monkeypatch.setenv("ONNXFUSE_DISTRUST", ",".join(x for x in Family if x not in families))


def in_this_process(checks):
    """Saves the seconds that Python takes to start."""

    def run(module, request):
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            serve_check(request, PlannedModel)
        return subprocess.CompletedProcess([], 0, printed.getvalue(), "")

    checks.side_effect = run


def passing(checks):
    def run(module, request):
        reports = [verdicts.REPORT + json.dumps([x, None]) for x in json.loads(request)["pending"]]
        return subprocess.CompletedProcess([], 0, "\n".join(reports), "")

    checks.side_effect = run


def opened(**options):
    session = InferenceSession(MODEL, "cuda", "tf32", **options)
    return SimpleNamespace(session=session, trusted=set(filter(session._device.target.arch.allows, Family)))


def assert_runs_right(session):
    for _ in range(2):
        assert_close(session.run(None, FEEDS), reference_outputs(MODEL, FEEDS), "tf32")


@pytest.mark.slow
def test_an_h100_takes_every_family_after_one_check_in_another_process(h100, caplog):
    run, contexts = h100.checks.side_effect, []
    h100.checks.side_effect = lambda *arguments: contexts.append(set(h100.contexts)) or run(*arguments)
    first = opened()
    assert (first.trusted, caplog.messages) == (set(Family), [])
    assert contexts == [set()], "in exclusive mode a context would shut the check out"
    assert not h100.kernels and not h100.calls["launch"]
    assert_runs_right(first.session)
    assert "wgmma" in last_schedules(first.session) and h100.calls["programmatic edge"] == 1
    assert opened().trusted == first.trusted and h100.checks.call_count == 1


@pytest.mark.parametrize(
    ("fault", "others", "words"),
    [("trap", {WGMMA}, "stopped: the GPU failed"), ("hang", set(), "a launch did not finish")],
)
@pytest.mark.slow
def test_a_kernel_that_ruins_its_process_costs_only_its_own_family(
    h100, monkeypatch, caplog, fault, others, words
):
    only(monkeypatch, DEPENDENT, *others)
    monkeypatch.setenv(faulty_checker.FAULT_VARIABLE, f"{fault}:griddepcontrol")
    with mock.patch.object(session_module, "_CHECKER", faulty_checker.__name__):
        found = [opened(), opened()]
    assert [x.trusted for x in found] == [others] * 2 and h100.checks.call_count == 1 + len(others)
    assert ["the dependent_launch kernels failed" in x and words in x for x in caplog.messages] == [True] * 2
    assert_runs_right(found[0].session)
    assert not h100.calls["programmatic edge"]


@pytest.mark.parametrize(
    ("family", "fault", "instruction"),
    [(WGMMA, "lost block", "wgmma"), (DEPENDENT, "skipped when replayed", "griddepcontrol")],
)
def test_a_wrong_result_distrusts_the_family(h100, monkeypatch, caplog, family, fault, instruction):
    only(monkeypatch, family)
    in_this_process(h100.checks)
    with faulty_checker.planted(fault, instruction):
        found = opened()
        assert_runs_right(found.session)
    (warning,) = caplog.messages
    assert not found.trusted and f"the {family} kernels" in warning and "differs from the proven" in warning


def test_a_probe_that_does_not_select_its_family_does_not_pass(h100, monkeypatch, caplog):
    only(monkeypatch, WGMMA)
    in_this_process(h100.checks)
    monkeypatch.setitem(probes.PROBES, WGMMA, (replace(probes.PROBES[WGMMA][0], settings={"loop": "mma"}),))
    assert not opened().trusted and "was not selected" in caplog.text


def test_a_check_that_runs_out_of_memory_trusts_nothing_and_is_tried_again(h100, monkeypatch, caplog):
    only(monkeypatch, WGMMA, DEPENDENT)
    in_this_process(h100.checks)
    with faulty_checker.planted("out of memory", "wgmma"):
        assert not opened().trusted and "could not be checked" in caplog.text and not h100.verdicts.exists()
    assert opened().trusted == {WGMMA, DEPENDENT}


LAUNCHING = f"print({verdicts.REPORT + json.dumps([WGMMA, verdicts.LAUNCHING])!r}, flush=True)\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(
    ("script", "words", "is_cached"),
    [
        (f"{LAUNCHING}os._exit(139)", "a launch crashed with status 139", True),
        (f"{LAUNCHING}os.kill(os.getpid(), {int(signal.SIGTERM)})", "stopped by signal", False),
        ("import no_such_module", "No module named 'no_such_module'", False),
        ("print('a greeting from sitecustomize')", "ended with status 0", False),
    ],
)
def test_a_process_that_dies_is_blamed_on_a_family_only_during_its_launch(
    h100, monkeypatch, tmp_path, caplog, script, words, is_cached
):
    only(monkeypatch, WGMMA)
    (tmp_path / "scripted.py").write_text(f"import os\n{script}")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.object(session_module, "_CHECKER", "scripted"):
        assert not opened().trusted and words in caplog.text and h100.verdicts.exists() == is_cached


@pytest.mark.parametrize(
    ("name", "value"), [("executable", ""), ("executable", "no such python"), ("frozen", True)]
)
def test_a_program_that_cannot_start_python_trusts_nothing(h100, monkeypatch, caplog, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    assert not opened().trusted and "could not be checked" in caplog.text


def test_a_process_that_finds_another_gpu_gives_no_verdict(h100, caplog):
    in_this_process(h100.checks)
    run = h100.checks.side_effect
    h100.checks.side_effect = lambda *x: setattr(h100, "gpu", replace(h100.gpu, name="H200")) or run(*x)
    assert not opened().trusted and "finds another GPU" in caplog.text


def test_a_verdict_is_kept_until_what_it_rests_on_changes(h100, monkeypatch):
    passing(h100.checks)
    changes = [
        lambda: None,
        lambda: setattr(h100, "version", h100.version + 10),
        lambda: setattr(h100, "gpu", replace(h100.gpu, multiprocessors=114)),
        lambda: monkeypatch.setattr(verdicts, "nvrtc_release", lambda: "another"),
        lambda: monkeypatch.setattr(verdicts, "_source_digest", lambda: "another"),
        lambda: [x.write_bytes(x.read_bytes()[:-2]) for x in h100.verdicts.iterdir()],
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert opened().trusted == opened().trusted == set(Family) and h100.checks.call_count == count


def test_doctor_runs_the_check_before_it_opens_a_context(h100):
    passing(h100.checks)
    run, contexts = h100.checks.side_effect, []
    h100.checks.side_effect = lambda *arguments: contexts.append(set(h100.contexts)) or run(*arguments)
    (gpu,) = (x for x in findings() if x.subject == "cuda")
    assert "sm_90a" in gpu.words and not gpu.lacks and contexts == [set()]


def test_threads_share_one_check_even_if_the_cache_cannot_be_written(h100):
    passing(h100.checks)
    h100.gpu = replace(h100.gpu, name=str(h100.verdicts))  # the process keeps this verdict
    h100.verdicts.parent.write_text("a file in the folder's place")
    with ThreadPoolExecutor(3) as pool:
        assert all(x.trusted == set(Family) for x in pool.map(lambda _: opened(), range(3)))
    assert h100.checks.call_count == 1


def test_what_is_ruled_out_is_not_checked(h100, monkeypatch, caplog):
    passing(h100.checks)
    assert opened(arch="sm_90").trusted == {DEPENDENT}
    assert json.loads(h100.checks.call_args.args[1])["pending"] == [DEPENDENT]
    with mock.patch("onnxfuse._targets.cuda.runtime.device.nvrtc_version", lambda: (12, 9)):
        h100.version = 12020  # which has no programmatic edges
        assert not opened(arch="sm_90").trusted
    h100.version = 99000
    monkeypatch.setenv("ONNXFUSE_DISTRUST", "all")
    found = opened()
    assert_runs_right(found.session)
    assert (found.trusted, h100.checks.call_count, caplog.messages) == (set(), 1, [])
    assert not h100.calls["programmatic edge"]
    monkeypatch.setenv("ONNXFUSE_DISTRUST", "wgmma,fast")
    with pytest.raises(InputError, match="but not 'fast'"):
        opened()


@pytest.mark.parametrize(
    ("tuned_on", "loop", "is_used"), [("sm_90", "mma", True), ("sm_90a", "wgmma", False)]
)
def test_a_tuning_file_of_either_architecture_is_usable(
    h100, monkeypatch, tmp_path, caplog, tuned_on, loop, is_used
):
    passing(h100.checks)
    session = opened(arch=tuned_on).session
    partition, sizes = session._engine.first_partition(session._inputs.checked(FEEDS))
    schedules = {
        x.place(sizes): [y for y in x.generator.candidates(sizes) if y.settings()["loop"] == loop][
            -1
        ].settings()
        for x in partition.specializers
    }
    (path := tmp_path / "tuning.json").write_text(
        json.dumps(as_file(Tuning(schedules), "H100", tuned_on, "tf32"))
    )
    if not is_used:
        only(monkeypatch)
    assert_runs_right(session := opened(tuning=path).session)
    assert all((x.settings in schedules.values()) == is_used for x in last_calls(session))
    assert ("a kernel family that is not in use" in caplog.text) != is_used
