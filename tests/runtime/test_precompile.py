"""After its first answer, a session compiles in the background what other sizes need."""

import gc
import os
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import onnx
import pytest

from onnxfuse import InferenceSession
from onnxfuse._runtime import interpreter
from onnxfuse._support.background import Background
from tests.plan.test_padding import PADDED, encoder, feeds_of
from tests.support import parse, random

# Its weights are dequantized as they are read, so few rows take a GEMV on every instruction set.
MODEL = parse(
    "g (float[M, 32] x) => (float[M, 16] y) { w = DequantizeLinear(codes, scale)  y = MatMul(x, w) }",
    codes=random(32, 16, dtype=np.int8),
    scale=np.float32(0.1),
)


@pytest.fixture
def background(monkeypatch):
    monkeypatch.setattr(interpreter, "BACKGROUND", own := Background())
    yield own
    own.stop()


def answers(session, *sizes):
    return [session.run(None, {"x": random(x, 32)})[0].tobytes() for x in sizes]


def test_other_sizes_find_their_kernels_built_and_give_the_same_bits(background):
    session = InferenceSession(MODEL, "cpu")
    kind = type(session._device.target)
    with mock.patch.object(kind, "compile_all", autospec=True, side_effect=kind.compile_all) as compiler:

        def sources():
            found = {x for call in compiler.call_args_list for x in call.args[1]}
            compiler.reset_mock()
            return found

        answers(session, 50)
        background.wait()
        ahead, kernels = sources(), session.stats.kernels
        results = answers(session, 1, 3, 700)
        assert session.stats.kernels > kernels and sources() < ahead
    background.stop()
    assert results == [answers(InferenceSession(MODEL, "cpu"), x)[0] for x in (1, 3, 700)]


@pytest.mark.parametrize("order", [1, -1], ids=["padded first", "padded later"])
def test_batches_with_padding_and_without_find_each_other_s_kernels_built(background, order):
    first, later = [PADDED, feeds_of("111111111", "111111111")][::order]
    session = InferenceSession(encoder(), "cpu")
    kind = type(session._device.target)
    with mock.patch.object(kind, "compile_all", autospec=True, side_effect=kind.compile_all) as compiler:
        session.run(None, first)
        background.wait()
        ahead, calls = {x for call in compiler.call_args_list for x in call.args[1]}, compiler.call_count
        session.run(None, later)
        assert set(compiler.call_args_list[calls].args[1]) < ahead


def test_a_model_of_fixed_sizes_starts_no_thread(background):
    session = InferenceSession(parse("g (float[3] x) => (float[3] y) { y = Relu(x) }"), "cpu")
    session.run(None, {"x": random(3)})
    assert "onnxfuse" not in [x.name for x in threading.enumerate()]


def test_work_ends_with_its_owner_and_a_failure_spares_the_next(background):
    def steps(name, action):
        for _ in range(3):
            taken.append(name)
            action()
            yield

    taken, lasting, owners = [], Background(), [Background()]
    background.add(lasting, steps("failing", lambda: 1 / 0))
    background.add(owners[0], steps("orphan", lambda: (owners.clear(), gc.collect())))
    background.add(lasting, steps("whole", lambda: None))
    background.wait()
    assert taken == ["failing", "orphan", "whole", "whole", "whole"]


SERVER = """
import os, pathlib, signal, sys, time, numpy, onnxfuse
session = onnxfuse.InferenceSession(sys.argv[1], "cpu")
def answer(rows): return session.run(None, {"x": numpy.zeros((rows, 32), "f")})[0].shape[0]
answer(50)
(folder := pathlib.Path(sys.argv[2])).joinpath("hold").touch()
while not (folder / "held").exists():
    time.sleep(0.01)
(folder / "hold").unlink()
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(answer(1) != 1)
print(os.waitpid(child, 0)[1], answer(1))
(folder / "go").touch()
"""
HELD_COMPILER = """#!/bin/sh
if [ -e {0}/hold ]; then touch {0}/held; until [ -e {0}/go ]; do sleep 0.05; done; fi
exec cc "$@"
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_request_a_fork_and_an_exit_while_the_background_compiles(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    (compiler := tmp_path / "cc").write_text(HELD_COMPILER.format(tmp_path))
    compiler.chmod(0o755)
    (temporary := tmp_path / "temporary").mkdir()
    settings = {"CC": str(compiler), "ONNXFUSE_CACHE": str(tmp_path / "cache"), "TMPDIR": str(temporary)}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SERVER, path, tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings, timeout=120)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "0 1\n", "")
    assert not list(temporary.iterdir())
