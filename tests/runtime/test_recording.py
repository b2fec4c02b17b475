"""Small runs on the cpu device are replayed, and give what an ordinary run gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._runtime.recording import Recording
from onnxfuse._target_api.host_memory import Allocator
from tests.support import assert_close, parse, random, reference_outputs

BRANCHES = parse(
    """g (float[M, 8] x, int64 rate) => (float[M, 8] y, float[M, 8] same, float[M, 8] again) {
        is_high = Greater(rate, limit)
        p = MatMul(x, w)
        y = If(is_high) <
            then_branch = a () => (float[M, 8] r) { r = Relu(p) },
            else_branch = b () => (float[M, 8] s) { s = Identity(x) }>
        same = Identity(x)
        again = Identity(y)
    }""",
    w=random(8, 8),
    limit=8000,
)
REPEATS = 5


@pytest.fixture
def replays(monkeypatch):
    """Whether each replay so far ran to its end."""
    found, replay = [], Recording.replay

    def noting(self, feeds):
        found.append(result := replay(self, feeds))
        return result

    monkeypatch.setattr(Recording, "replay", noting)
    return found


def check(model, all_feeds):
    """Results are compared only after the last run, which must not have changed the earlier ones."""
    session = InferenceSession(model, "cpu")
    runs = [(feeds, session.run(None, feeds), session.stats) for feeds in all_feeds]
    for feeds, results, _ in runs:
        for ours, expected in zip(results, reference_outputs(model, feeds), strict=True):
            assert_close(ours, expected)
        arrays = [*results, *feeds.values()]
        assert not any(np.shares_memory(a, b) for n, a in enumerate(results) for b in arrays[n + 1 :])
    return [stats for *_, stats in runs]


def at_rates(*rates, rows=3):
    return [{"x": random(rows, 8, seed=n), "rate": np.array(rate)} for n, rate in enumerate(rates)]


@pytest.mark.parametrize("rate", [8000, 16000])
def test_the_third_run_is_replayed_with_its_own_inputs(rate, replays):
    assert len(set(check(BRANCHES, at_rates(*[rate] * REPEATS)))) == 1
    assert replays == [True] * (REPEATS - 2)


def test_a_replay_is_abandoned_when_the_other_branch_is_due(replays):
    check(BRANCHES, at_rates(1, 1, 1, 9000, 9000, 9000))
    assert replays == [True, False, True]


def test_branches_that_alternate_are_seldom_tried(replays):
    check(BRANCHES, at_rates(*[1, 9000] * 32))
    assert replays == [False] * 5


def test_each_shape_has_its_own_recording_and_strides_do_not_matter(replays):
    strided = {"x": random(8, 3).T, "rate": np.array(9000)}
    check(BRANCHES, [*at_rates(9000), *at_rates(9000, rows=4), strided] * 3)
    assert replays == [True] * 5


def test_a_fed_shape_is_a_guard(replays):
    model = parse("g (float[12] x, int64[2] s) => (float[?, ?] y) { r = Reshape(x, s) y = Softmax(r) }")
    check(model, [{"x": random(12), "s": np.array(s)} for s in [[3, 4]] * 3 + [[2, 6]]])
    assert replays == [True, False]


def test_a_bad_index_is_still_an_error_and_spoils_no_later_run(replays):
    table = random(5, 4)
    session = InferenceSession(
        parse("g (int64[1] i) => (float[1, 4] y) { y = Gather(w, i) }", w=table), "cpu"
    )
    for _ in range(3):
        for row in range(5):
            assert np.array_equal(session.run(None, {"i": np.array([row])})[0], table[[row]])
        with pytest.raises(InputError, match="index"):
            session.run(None, {"i": np.array([5])})
    assert True in replays
    assert False in replays


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("float[3, 3] x) => (float y", "r = Relu(x) y = Det(r)"),
        ("float[300, 300] x) => (float[300, 300] y", "y = Relu(x)"),
        ("float[300, 1] x) => (float[300, 300] y", "t = Transpose(x) y = Add(x, t)"),
        (
            "float[3] x) => (float[2, 3] y",
            """two = Constant<value_int = 2>()
            y = Loop(two, "") <
                body = b (int64 i, bool c) => (bool d, float[3] r) { d = Identity(c) r = Relu(x) }>""",
        ),
    ],
    ids=["fallback", "large input", "large output", "loop"],
)
def test_what_is_never_replayed(signature, body, replays):
    model = parse(f"g ({signature}) {{ {body} }}")
    shape = [x.dim_value for x in model.graph.input[0].type.tensor_type.shape.dim]
    check(model, [{"x": random(*shape, seed=n)} for n in range(REPEATS)])
    assert not replays


def test_concurrent_callers_never_share_a_recording(replays):
    session, all_feeds = InferenceSession(BRANCHES, "cpu", threads=1), at_rates(*[9000] * 4, rows=500)
    expected = [session.run(None, x)[0] for x in all_feeds]

    def is_right(number):
        return all(
            np.array_equal(session.run(None, all_feeds[number])[0], expected[number]) for _ in range(300)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(4)))
    assert True in replays


def test_a_recording_shares_no_region_that_it_would_keep_alive(replays, monkeypatch):
    model = parse(
        "g (float[M, 16] x) => (float[M, 16] y) { p = MatMul(x, w) q = Relu(p) y = MatMul(q, v) }",
        w=random(16, 2048),
        v=random(2048, 16),
    )
    session, feeds = InferenceSession(model, "cpu"), {"x": random(60, 16)}
    session.run(None, feeds)
    monkeypatch.setattr(Allocator, "allocate", lambda *_: pytest.fail("it took from a region"))
    for _ in range(2):
        session.run(None, feeds)
    assert replays == [True]
