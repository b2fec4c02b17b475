"""The cpu device's threads, and its use of the caller's arrays."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from onnxfuse import InferenceSession, UnavailableError
from onnxfuse._graph.io import spill
from onnxfuse._plan_ir import launches
from onnxfuse._support import cores
from tests.support import assert_close, parse, random

WEIGHT, X = random(256, 256), random(300, 256)
MODEL = parse("g (float[M, 256] x) => (float[M, 256] y) { p = MatMul(x, w) y = Softmax(p) }", w=WEIGHT)
on_linux = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")


def threads():
    return {x.name for x in Path("/proc/self/task").iterdir()}


def run(session):
    return session.run(None, {"x": X})[0].tobytes()


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(cores, "_allowed", lambda: {0, 1, 2, 3})


@on_linux
@pytest.mark.parametrize(("wanted", "started"), [(1, 0), (3, 2), (64, 3)])
def test_threads_start_as_asked_sleep_when_idle_and_end_with_the_session(four_cores, wanted, started):
    def ticks(thread):
        return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[11:13]

    session = InferenceSession(MODEL, "cpu", threads=wanted)
    before = threads()
    run(session)
    time.sleep(0.2)  # also for the threads that compiled to end
    workers = threads() - before
    assert len(workers) == started
    idle = list(map(ticks, workers))
    time.sleep(0.2)
    assert list(map(ticks, workers)) == idle
    del session
    gc.collect()
    time.sleep(0.1)
    assert not workers & threads()


@on_linux
def test_the_default_follows_the_affinity_and_counts_physical_cores(monkeypatch, tmp_path):
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert cores.thread_count(None) == cores.thread_count(8) == 1
    finally:
        os.sched_setaffinity(0, allowed)
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(8)))
    monkeypatch.setattr(cores, "_CORES", tmp_path)
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    for number in range(8):
        (topology := tmp_path / f"cpu{number}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    assert cores.thread_count(None) == 4


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "root", "kind", "files", "count"),
    [
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, 64),
        ("0::/", "/", V2, {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", "/", V2, {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("0::/a/b", "/", V2, {"a/b/cpu.max": "1000 100000", "c/cpu.max": "500000 100000"}, 1),
        ("3:cpu,cpuacct:/", "/", V1, {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100"}, 64),
        ("3:cpu,cpuacct:/box/1", "/box/1", V1, {"cpu.cfs_quota_us": "200", "cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/a-b", "/", V1, {"a-b/cpu.cfs_quota_us": "400", "a-b/cpu.cfs_period_us": "100"}, 4),
    ],
)
def test_the_default_follows_the_least_quota_above_it(monkeypatch, tmp_path, group, root, kind, files, count):
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(64)))
    monkeypatch.setattr(cores, "_CORES", tmp_path)
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    (tmp_path / "cgroup").write_text(f"4:cpuset:/c\n{group}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {tmp_path}/the\\040groups rw shared:4 - {kind}\n"
    )
    for name, text in files.items():
        (path := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert cores.thread_count(None) == count


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_and_memory_of_its_own(four_cores):
    session = InferenceSession(MODEL, "cpu", threads=3)
    expected = run(session)

    def child():
        os._exit(int(any(run(session) != expected for _ in range(50)) or len(threads()) < 3))

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    while process.is_alive():
        np.testing.assert_allclose(session.run(None, {"x": 0 * X})[0], 1 / 256)
    assert process.exitcode == 0 and run(session) == expected


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_run_does_not_wait_for_it():
    session = InferenceSession(MODEL, "cpu", threads=np.int64(2))
    expected, context = run(session), multiprocessing.get_context("fork")
    with session._turn, session._engine.interpreter.build_lock:
        (process := context.Process(target=lambda: os._exit(run(session) != expected), daemon=True)).start()
    process.join(120)
    assert process.exitcode == 0


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_while_another_thread_meets_new_sizes_does_not_wait_for_it(monkeypatch):
    parent, expressions = os.getpid(), launches.Evaluator
    is_inside, is_forked = threading.Event(), threading.Event()

    def pausing(roots):
        if os.getpid() == parent:
            is_inside.set()
            is_forked.wait(120)
        return expressions(roots)

    expected, session = (
        run(InferenceSession(MODEL, "cpu", threads=1)),
        InferenceSession(MODEL, "cpu", threads=1),
    )
    monkeypatch.setattr(launches, "Evaluator", pausing)
    (other := threading.Thread(target=run, args=[session])).start()
    assert is_inside.wait(120)
    context = multiprocessing.get_context("fork")
    (process := context.Process(target=lambda: os._exit(run(session) != expected), daemon=True)).start()
    is_forked.set()
    other.join(), process.join(120)
    assert process.exitcode == 0


FORKING_SERVER = """
import os, signal, sys, time, numpy, onnxfuse
session = onnxfuse.InferenceSession(sys.argv[1], "cpu", threads=2)
def answer(): return session.run(None, {"x": numpy.float32([1, 3, 2])})[1].tolist()
answer()
time.sleep(0.3)  # for ONNX Runtime's threads to fall asleep
for serves in (True, False):
    if not (child := os.fork()):
        signal.alarm(30)
        sys.exit(serves and answer() != [1])
    print(os.waitpid(child, 0)[1], answer(), flush=True)
"""


@on_linux
@pytest.mark.parametrize("environment", [{}, {"CC": "no-such-compiler"}], ids=["fallback", "whole"])
def test_a_forked_child_can_exit_though_onnx_runtime_has_run(tmp_path, environment):
    model = parse("g (float[3] x) => (float[3] h, int64[1] i) { p = Exp(x) h = Hardmax(p) i = ArgMax(h) }")
    onnx.save(model, path := tmp_path / "model.onnx")
    command = [sys.executable, "-c", FORKING_SERVER, path]
    assert subprocess.check_output(command, text=True, env=os.environ | environment) == "0 [1]\n" * 2


def test_a_request_too_large_for_memory_does_not_harm_the_next():
    session = InferenceSession(
        parse("g (float[M, 1] x, float[1, N] z) => (float[M, N] y) { y = Add(x, z) }"), "cpu"
    )

    def total(size):
        return session.run(None, {"x": np.ones((size, 1), "f"), "z": np.ones((1, size), "f")})[0].sum()

    assert total(8) == 128
    with pytest.raises(UnavailableError, match="out of memory"):
        total(2**24)
    assert [total(16), total(2**10)] == [512, 2**21]


LATE_THREAD = """
import sys, threading, numpy, onnxfuse
session = onnxfuse.InferenceSession(sys.argv[1], "cpu")
def serve():
    threading.main_thread().join()
    print(session.run(None, {"x": numpy.zeros((3, 256), "f")})[0].sum())
threading.Thread(target=serve).start()
"""


def test_a_thread_that_outlives_the_main_one_can_still_load_kernels(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    assert subprocess.check_output([sys.executable, "-c", LATE_THREAD, path], text=True) == "3.0\n"


def test_sessions_and_their_callers_run_side_by_side(four_cores):
    sessions = [InferenceSession(MODEL, "cpu", threads=4) for _ in range(2)]
    with ThreadPoolExecutor(4) as callers:
        assert len(set(callers.map(run, sessions * 100))) == 1


def test_inputs_may_be_strided_unaligned_or_read_only_and_stay_as_they_were():
    session = InferenceSession(MODEL, "cpu")
    unaligned = np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (np.asfortranarray(X), X.repeat(2, 1)[:, ::2], unaligned, X.copy()):
        assert session.run(None, {"x": x})[0].tobytes() == run(session)
        np.testing.assert_array_equal(x, X)


def test_outputs_share_no_memory_with_inputs_weights_or_each_other():
    model = parse(
        """
        g (float[4, 6] x) => (float[24] flat, float[4, 6] y, float[24] again, float[24] weight)
        <int64[1] all = {-1}> {
            flat = Reshape(x, all) y = Exp(x) again = Reshape(y, all) weight = Reshape(w, all)
        }""",
        w=random(6, 4),
    )
    session, x = InferenceSession(model, "cpu"), random(4, 6)
    first, second = session.run(None, {"x": x}), session.run(None, {"x": -x})
    assert_close(first, [x.ravel(), np.exp(x), np.exp(x).ravel(), random(6, 4).ravel()])
    arrays = [x, *first, *second]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize("has_room", [True, False])
def test_weights_that_are_set_aside_outlive_their_file(monkeypatch, tmp_path, has_room):
    expected = run(InferenceSession(MODEL, "cpu"))
    monkeypatch.setattr(spill, "_KEPT_ORIGINAL_BYTES", 0)
    if not has_room:
        monkeypatch.setattr(spill.tempfile, "TemporaryFile", lambda: (tmp_path / "nowhere/file").open("wb"))
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    session = InferenceSession(path, "cpu")
    path.write_bytes(bytes(path.stat().st_size))
    assert run(session) == expected


PEAK_GROWTH = """
import sys, numpy, onnxfuse, onnxfuse._runtime.session
def peak(): return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
before = peak()
onnxfuse.InferenceSession(sys.argv[1], "cpu").run(None, {"x0": numpy.ones((8, 1024), "f")})
print(peak() - before)
"""


@on_linux
@pytest.mark.parametrize("is_external", [False, True])
def test_memory_holds_each_weight_once(tmp_path, is_external):
    weights = {f"w{i}": random(1024, 1024) + i for i in range(48)}
    layers = " ".join(f"p{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(p{i})" for i in range(48))
    model = parse(f"g (float[8, 1024] x0) => (float[8, 1024] x48) {{ {layers} }}", **weights)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK_GROWTH, path]))
    assert growth < 1.5 * sum(x.nbytes for x in weights.values())


def test_weights_stay_in_memory_rather_than_fill_the_temporary_folder(monkeypatch):
    monkeypatch.setattr(spill, "_KEPT_ORIGINAL_BYTES", 0)
    monkeypatch.setattr(spill.shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * WEIGHT.nbytes))
    monkeypatch.setattr(spill.tempfile, "TemporaryFile", pytest.fail)
    assert run(InferenceSession(MODEL, "cpu"))
