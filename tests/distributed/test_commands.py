"""The command line under mpiexec, when all is well and when it is not. A hang fails by its time limit."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse._cli import main
from tests.distributed.ranks import ROOT, mpiexec
from tests.distributed.support import expected_outputs, rank_feeds, rank_models
from tests.support import assert_close

LAYER = "g (float[S, 16] x) => (float[S, 8] y) { p = MatMul(x, w) y = AllReduce(p) }"
ONNXFUSE = sys.executable, "-m", "onnxfuse"
RUN = *ONNXFUSE, "run", "m{rank}.onnx", "--data", "in{rank}.npz", "-o", "out.npz", "--device", "cpu"


def write(models, **sizes):
    for rank, (model, feeds) in enumerate(zip(models, rank_feeds(models, **sizes), strict=True)):
        onnx.save(model, f"m{rank}.onnx")
        np.savez(f"in{rank}.npz", **feeds)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(both := rank_models(LAYER, 2, w=(16, 8)), S=5)
    return both


def assert_all_refuse(finished, count, words):
    lines = finished.stderr.splitlines()
    assert (finished.returncode, len(lines)) == (2, count), finished.stderr
    assert all(x.startswith("error: ") and words in x for x in lines), lines
    assert not Path("out.npz").exists()


def test_optimize_takes_all_ranks_files_and_run_writes_once(mpi, models, capfd):
    assert main(["optimize", "m{rank}.onnx", "--windows", "always", "--require", "windowed=1"]) == 0
    assert "Wrote m1.fused.onnx" in capfd.readouterr().out
    finished = mpiexec("-n", 2, *(x.replace(".onnx", ".fused.onnx") for x in RUN))
    assert (finished.returncode, finished.stderr, finished.stdout.count("Wrote")) == (0, "", 1)
    assert_close([np.load("out.npz")["y"]], expected_outputs(models, rank_feeds(models, S=5))[0])


def test_verify_judges_each_rank_and_finds_a_wrong_weight(mpi):
    original = ROOT / "models" / "encoder" / "model.onnx"
    assert main(["shard", str(original), "--ranks", "2", "-o", "m{rank}.onnx"]) == 0
    words = "-n", 2, *ONNXFUSE, "verify", "m{rank}.onnx", "--against", original, "--device", "cpu"
    finished = mpiexec(*words, "--junit", "{rank}.xml")
    assert (finished.returncode, finished.stdout.count("PASS")) == (0, 2) and Path("1.xml").exists()
    model = onnx.load("m1.onnx")
    weight = next(x for x in model.graph.initializer if x.name.endswith("output.weight.shard"))
    weight.raw_data = bytes(len(weight.raw_data))
    onnx.save(model, "m1.onnx")
    finished = mpiexec(*words)
    assert (finished.returncode, finished.stdout.count("FAIL")) == (1, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("optimize m{rank}.onnx -o one.onnx", "put {rank} in --output"),
        ("optimize m{rank}.onnx --ranks 3", "for 2 ranks, not 3"),
        ("optimize m{rank}.onnx --verify", "start onnxfuse verify with mpiexec"),
        ("optimize m{rank}.onnx -o m{rank}.onnx", "it is an input"),
        ("optimize m0.onnx --ranks 4", "for 2 ranks, not 4"),
        ("report m{rank}.onnx", "this takes one rank's"),
        ("verify m0.onnx", "is one rank's file"),
        ("verify m{rank}.onnx --junit all.xml", "put {rank} in --junit"),
        ("bench m0.onnx", "bench does not take tensor-parallel models"),
        ("tune m{rank}.onnx", "tune does not take tensor-parallel models"),
    ],
)
def test_what_one_process_cannot_do_is_refused(capfd, arguments, words):
    before = sorted(Path().iterdir())
    assert main(arguments.split()) == 2
    assert words in capfd.readouterr().err and sorted(Path().iterdir()) == before


@pytest.mark.parametrize(("count", "words"), [(1, "use mpiexec -n 2"), (3, "3 ranks were started")])
def test_a_wrong_count_of_ranks(mpi, count, words):
    assert_all_refuse(mpiexec("-n", count, *RUN), count, words)


@pytest.mark.parametrize(
    "arguments",
    [
        "verify --junit m{rank}.onnx",
        "verify --json in{rank}.npz",
        "run -o m1.onnx",
        "run -o in1.npz",
    ],
)
def test_no_rank_writes_over_any_ranks_input(mpi, arguments):
    before = {x: x.read_bytes() for x in Path().iterdir()}
    finished = mpiexec("-n", 2, *ONNXFUSE, *arguments.split(), "m{rank}.onnx", "--data", "in{rank}.npz")
    assert_all_refuse(finished, 2, "it is an input")
    assert {x: x.read_bytes() for x in Path().iterdir()} == before


def test_files_in_the_wrong_order(mpi, models):
    write(models[::-1], S=5)
    assert_all_refuse(mpiexec("-n", 2, *RUN), 2, "was given the file of rank")


def test_a_damaged_file(mpi):
    Path("m1.onnx").write_bytes(Path("m1.onnx").read_bytes()[:50])
    assert_all_refuse(mpiexec("-n", 2, *RUN), 2, "m1.onnx")


def test_files_of_two_models(mpi, models):
    models[1].metadata_props.add(key="onnxfuse.shard_set", value="other")
    write(models, S=5)
    assert_all_refuse(mpiexec("-n", 2, *RUN), 2, "rank 1 has a file of the set 'other'")
    assert main(["optimize", "m{rank}.onnx"]) == 2


def test_files_of_two_precisions(mpi):
    assert main(["optimize", "m1.onnx", "--precision", "bf16", "-o", "narrow.onnx"]) == 0
    Path("narrow.onnx").replace("m1.onnx")
    assert_all_refuse(mpiexec("-n", 2, *RUN[:-1], "emulator"), 2, "rank 1 has the precision bf16")


def test_files_of_which_only_one_has_windows(mpi):
    assert main(["optimize", "m1.onnx", "--windows", "always", "-o", "always.onnx"]) == 0
    Path("always.onnx").replace("m1.onnx")
    assert_all_refuse(mpiexec("-n", 2, *RUN), 2, "the ranks' files or inputs do not match")


def test_inputs_of_other_sizes(mpi):
    np.savez("in1.npz", x=np.zeros((6, 16), np.float32))
    assert_all_refuse(mpiexec("-n", 2, *RUN), 2, "the ranks' files or inputs do not match")


def test_a_missing_input_file(mpi):
    Path("in1.npz").unlink()
    assert_all_refuse(mpiexec("-n", 2, *RUN), 2, "in1.npz")


PROGRAM = """
import os, signal, sys, time
import numpy as np, onnxfuse
from onnxfuse._distributed.mpi_streams import MpiStreams

def fail(*_):
    {failure}

if os.environ["PMI_RANK"] == "1" and {moment!r} == "start":
    fail()
session = onnxfuse.InferenceSession("m{{rank}}.onnx", "cpu", rank_timeout={timeout})
feeds = dict(x=np.ones((5, 16), np.float32))
session.run(None, feeds)
if os.environ["PMI_RANK"] == "1":
    fail() if {moment!r} == "between" else setattr(MpiStreams, "_requests", fail)
session.run(None, feeds)
print("finished")
"""


@pytest.mark.parametrize(
    ("moment", "failure", "timeout", "words"),
    [
        ("between", "sys.exit(0)", 600, "rank 1 has ended"),
        pytest.param("between", "raise KeyError('its own')", 600, "rank 1 has ended", marks=pytest.mark.slow),
        pytest.param(
            "between", "time.sleep(3600)", 8, "another rank did not answer within 8 s", marks=pytest.mark.slow
        ),
        pytest.param(
            "between", "os.kill(os.getpid(), signal.SIGKILL)", 600, "BAD TERMINATION", marks=pytest.mark.slow
        ),
        ("transfer", "os.kill(os.getpid(), signal.SIGKILL)", 600, "BAD TERMINATION"),
        ("transfer", "raise MemoryError('its own')", 600, "MemoryError: its own"),
        pytest.param("start", "sys.exit('its own')", 8, "did not start within 8 s", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_dies_or_stalls_ends_them_all(mpi, moment, failure, timeout, words):
    finished = mpiexec("-n", 2, sys.executable, "-c", PROGRAM.format(**locals()))
    assert finished.returncode and "finished" not in finished.stdout
    assert words in finished.stdout + finished.stderr


def test_without_the_extra_only_running_collectives_is_missed():
    program = f"""
import sys
sys.modules["mpi4py"] = None
from onnxfuse._cli import main
assert main(["verify", {str(ROOT / "models" / "cnn")!r}, "--device", "cpu"]) == 0
assert main(["optimize", "m{{rank}}.onnx"]) == main(["report", "m0.fused.onnx"]) == 0
sys.exit(main({list(RUN[3:])}))"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert finished.returncode == 3 and 'pip install "mpi4py>=4.1" "mpich"' in finished.stderr


@pytest.mark.slow
def test_the_benchmark_draws_transfers_beside_products(mpi):
    options = (ROOT / "models" / "encoder", "--tokens", 8, "--seconds", 0, "--timeline")
    finished = mpiexec("-n", 2, sys.executable, "-m", "benchmarks", "distributed", *options)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("8 tokens: blocking") == 3 and finished.stdout.count("  transfers |") == 10
