"""What has no kernel runs in ONNX Runtime, between stretches that run on ours."""

import itertools
import sys

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from tests.support import (
    assert_close,
    assert_matches_reference,
    parse,
    random,
    random_feeds,
    reference_outputs,
)


def test_kernels_follow_a_shape_that_depends_on_data(device):
    model = parse("""
        g (float[20] x) => (float[?] y) <float zero = {0}> {
            keep = Greater(x, zero)
            kept = Compress(x, keep)
            y = Exp(kept)
        }""")
    session = assert_matches_reference(model, device, launches=2, fallback_nodes=1)
    for count in (20, 1, 0, 7):
        feeds = {"x": np.float32(np.arange(20) < count) - np.float32(0.5)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert session.stats.fallback_nodes == 1


def test_a_sequence_passes_from_fallback_to_fallback_and_out(device):
    model = parse("""
        g (float[M, 4] x) => (seq(float[?, 4]) both, float[M, 4] y) <int64 first = {0}> {
            a = Exp(x)
            one = SequenceConstruct(a)
            element = SequenceAt(one, first)
            y = Tanh(element)
            both = SequenceInsert(one, y)
        }""")
    assert_matches_reference(model, device, launches=2, fallback_nodes=3, M=[3, 5])


def test_a_sequence_may_be_fed(device):
    model = parse("""
        g (seq(float[?]) parts) => (float[?] y) {
            joined = ConcatFromSequence<axis = 0>(parts)
            y = Exp(joined)
        }""")
    feeds = {"parts": [random(3), random(5)]}
    assert_matches_reference(model, device, launches=1, fallback_nodes=1, feeds=feeds)


def test_strings_go_in_and_come_out(device):
    model = parse(
        """
        g (string[3] words, float[3] x) => (string[3] doubled, float[3] y) {
            doubled = StringConcat(words, words)
            numbers = Cast<to = 1>(doubled)
            y = Add(numbers, x)
        }""",
        opset=20,
    )
    feeds = {"words": np.array(["1", "20", "3"], object)}
    assert_matches_reference(model, device, launches=1, fallback_nodes=2, feeds=feeds)


def test_a_branch_may_capture_a_kernels_result_and_decide_the_next_kernels_shape(device):
    model = parse("""
        g (bool flag, float[3, 4] x) => (float[?, ?] y) {
            inner = Exp(x)
            chosen = If(flag) <
                then_branch = yes () => (float[3, 4] a) { a = Neg(inner) },
                else_branch = no () => (float[4, 3] b) { b = Transpose(inner) }>
            y = Softmax(chosen)
        }""")
    session = InferenceSession(model, device)
    for flag in (True, False, True):
        feeds = {"flag": np.array(flag), "x": random(3, 4)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert (session.stats.launches, session.stats.fallback_nodes) == (3, 0)


def test_a_result_from_before_a_fallback_outlives_the_kernels_after_it(device):
    model = parse("""
        g (float[3, 3] x) => (float[3, 3] early, float[3, 3] y) {
            early = Tanh(x)
            determinant = Det(early)
            scaled = Mul(x, determinant)
            shares = Softmax(scaled)
            mixed = MatMul(x, x)
            kept = MatMul(shares, mixed)
            y = Add(kept, early)
        }""")
    assert_matches_reference(model, device, launches=4, fallback_nodes=1)


def test_a_fallback_that_fails_is_an_error_that_the_session_outlives(device):
    model = parse(
        "g (float[4] x, int64[1] k) => (float[?] y, int64[?] places) { y, places = TopK<sorted = 0>(x, k) }"
    )
    session, good = InferenceSession(model, device), {"x": random(4), "k": np.int64([2])}
    with pytest.raises(InputError, match="TopK"):
        session.run(None, {**good, "k": np.int64([5])})
    assert_close(session.run(None, good), reference_outputs(model, good))


def test_a_flag_that_is_neither_0_nor_1_means_what_onnx_runtime_says():
    model = parse("g (float[2, 3] x) => (int64[3] y) { y = ArgMax<keepdims = 2>(x) }")
    assert_matches_reference(model, fallback_nodes=1)


@pytest.mark.parametrize(
    "body", ["y = Softmax(whole)", "y = Gemm(whole, whole, x)", "y = com.microsoft.QuickGelu(whole)"]
)
def test_inputs_of_the_wrong_type_are_refused(body):
    model = parse(f"g (int32[2, 2] whole, float[2, 2] x) => (int32[2, 2] y) {{ {body} }}")
    with pytest.raises(InputError):
        InferenceSession(model, "emulator").run(
            None, {"whole": np.eye(2, dtype="i4"), "x": np.eye(2, dtype="f4")}
        )


@pytest.mark.parametrize(
    "step",
    [
        "y{0} = Shrink(x{0}) z{0} = Neg(y{0})",
        "z{0} = If(flag) <then_branch = a () => (float[2] p{0}) {{ p{0} = Neg(x{0}) }},"
        " else_branch = b () => (float[2] q{0}) {{ q{0} = Abs(x{0}) }}>",
    ],
    ids=["fallback", "if"],
)
def test_the_work_of_a_run_grows_no_faster_than_its_inputs(step):
    def lines_run(count):
        inputs, outputs = (", ".join(f"float[2] {x}{i}" for i in range(count)) for x in "xz")
        model = parse(
            f"g (bool flag, {inputs}) => ({outputs}) {{ {' '.join(map(step.format, range(count)))} }}"
        )
        session, feeds, lines = (
            InferenceSession(model, "cpu", threads=1),
            random_feeds(model),
            itertools.count(),
        )
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert session.stats.fallback_nodes == ("Shrink" in step) * count

        def trace(*_):
            next(lines)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            session.run(None, feeds)
        finally:
            sys.settrace(earlier)
        return next(lines)

    assert lines_run(40) <= 10 * lines_run(4)
