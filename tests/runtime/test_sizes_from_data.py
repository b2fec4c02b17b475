"""Sizes that kernels compute: the host reads them, and the next partition has them as symbols."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse import InferenceSession
from tests.support import assert_close, assert_matches_reference, parse, random, reference_outputs, regions

# A speech model's length regulator: as many frames as the durations add up to.
FRAMES = """
    g (int64[2, 9] durations) => (float[?] y) <int64 zero = {0}, int64 one = {1}> {
        total = ReduceSum<keepdims = 0>(durations)
        frames = Range(zero, total, one)
        times = Cast<to = 1>(frames)
        half = Sqrt(times)
        y = Tanh(half)
    }"""
MASKED = """
    g (float[4, 5] x) => (float[?] y) {
        r = Relu(x) places = NonZero(r) rows = Transpose(places) picked = GatherND(r, rows) y = Exp(picked)
    }"""


def durations(total):
    return {"durations": np.int64([total] + [0] * 17).reshape(2, 9)}


def assert_right(session, model, feeds):
    """Returns the run's last partition."""
    assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    assert session.stats.fallback_nodes == 0
    return session._last_visits[-1].partition


def test_a_range_of_a_computed_length_has_a_kernel_and_one_plan(device):
    model = parse(FRAMES)
    assert regions(model) == [("reduce", ["ReduceSum"]), ("pointwise", ["Cast", "Sqrt", "Tanh"])]
    session = InferenceSession(model, device)
    assert len({assert_right(session, model, durations(total)) for total in (37, 1, 501)}) == 1
    for total in (0, -4):
        assert_right(session, model, durations(total))


def test_a_computed_bound_that_counts_from_the_end_needs_no_plan_for_each_value(device):
    model = parse("""
        g (float[40] x, int64[1, 9] mask) => (float[?] y) <int64[1] axis = {1}, int64[1] end = {40}> {
            count = ReduceSum<keepdims = 0>(mask, axis) start = Neg(count) y = Slice(x, start, end)
        }""")
    session = InferenceSession(model, device)
    counts = (3, 9, 2, 1, 0, -5, 50)
    partitions = [
        assert_right(session, model, {"x": random(40), "mask": np.int64([[x] + [0] * 8])}) for x in counts
    ]
    assert len(set(partitions[:3])) == 1


def test_a_computed_shape_that_does_not_fit_is_an_error_that_names_the_node(device):
    model = parse("""
        g (float[6] x, float[2] sizes) => (float[?, ?] y) {
            shape = Cast<to = 7>(sizes) y = Reshape(x, shape)
        }""")
    session = InferenceSession(model, device)
    with pytest.raises(onnxfuse.InputError, match="Reshape"):
        session.run(None, {"x": random(6), "sizes": np.float32([4, 2])})
    assert_right(session, model, {"x": random(6), "sizes": np.float32([3, 2])})


def test_each_trip_of_a_loop_counts_anew(device):
    model = parse("""
        g (float[12] x) => (float[?] y) <int64 trips = {3}, bool go = {1}, int64[1] flat = {-1}> {
            y = Loop(trips, go, x) <body = b (int64 i, bool c, float[?] a) => (bool d, float[?] z) {
                d = Identity(c) r = Relu(a) places = NonZero(r) list = Reshape(places, flat)
                kept = Gather(a, list) z = Log(kept)
            }>
        }""")
    assert_matches_reference(model, device, feeds={"x": np.arange(-2, 10, dtype=np.float32)})


@pytest.mark.parametrize(("text", "feeds"), [(FRAMES, durations(128)), (MASKED, {"x": random(4, 5)})])
def test_the_report_tells_the_launches(text, feeds, device):
    result = onnxfuse.optimize(parse(text), device=device)
    session = InferenceSession(result.model, device)
    session.run(None, feeds)
    summary = result.report["summary"]
    assert (summary["kernels_after"], summary["fallback_nodes"]) == (session.stats.launches, 0)
