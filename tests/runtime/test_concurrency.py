"""Runs share weights and kernels, and nothing that they write."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._runtime.run import Run
from tests.support import parse, random

MODEL = parse(
    """
    g (float[M, 64] x, int64[M] i) => (float[M, 64] y, float total) {
        p = MatMul(x, v)
        e = Gather(table, i)
        h = Add(p, e)
        q = MatMul(h, w)
        y = Softmax(q)
        t = Shrink(y)
        total = ReduceSum<keepdims = 0>(t)
    }""",
    v=random(64, 256) / 8,
    w=random(256, 64) / 4,
    table=random(9, 256),
)


def feeds(rows, index=3):
    return {"x": random(rows, 64), "i": np.full(rows, index)}


def bits(outputs):
    return [x.tobytes() for x in outputs]


def test_two_runs_on_one_thread_each_are_under_way_at_once(monkeypatch):
    session, both, results = (
        InferenceSession(MODEL, "cpu", threads=1),
        threading.Barrier(2, timeout=60),
        Run.results,
    )
    expected = [bits(session.run(None, feeds(rows))) for rows in (40, 7)]
    assert session.stats.fallback_nodes  # so that ONNX Runtime is shared too

    def meeting(run):
        both.wait()  # both have launched, and neither has read its results
        return results(run)

    monkeypatch.setattr(Run, "results", meeting)
    with ThreadPoolExecutor(2) as pool:
        assert [bits(x) for x in pool.map(lambda rows: session.run(None, feeds(rows)), (40, 7))] == expected
    assert len(session._engine.interpreter.workspaces.idle) == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_callers_that_all_bring_new_sizes_and_some_bad_data_each_get_their_own_bits(threads):
    alone, shared = (InferenceSession(MODEL, "cpu", threads=threads) for _ in range(2))

    def answer(session, number):
        try:
            return bits(session.run(None, feeds(number * 7 % 90, index=99 if number % 5 == 4 else 3)))
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda number: answer(shared, number), range(200)))
    assert found == [answer(alone, number) for number in range(200)]


def test_a_session_keeps_no_array_of_a_run(device):
    session, fed = InferenceSession(MODEL, device), feeds(5)
    arrays = list(map(weakref.ref, [*fed.values(), *session.run(None, fed)]))
    del fed
    gc.collect()
    assert not any(x() is not None for x in arrays)
