import pytest

import onnxfuse
from tests.support import assert_matches_reference, parse, random


def test_feeds_that_disagree_on_a_dimension_are_named(device):
    model = parse("g (float[N, 4] a, float[4, N] b) => (float[N, 4] y) { t = Transpose(b)  y = Add(a, t) }")
    session = onnxfuse.InferenceSession(model, device)
    with pytest.raises(
        onnxfuse.InputError, match="'N' is 3 in axis 0 of input 'a' and 5 in axis 1 of input 'b'"
    ):
        session.run(None, {"a": random(3, 4), "b": random(4, 5)})
    session.run(None, {"a": random(3, 4), "b": random(4, 3)})


def test_one_name_may_stand_for_sizes_that_differ(device):
    model = parse("g (float[N, 4] a, float[N, 4] b) => (float[M, 4] y) { y = Concat<axis = 0>(a, b) }")
    assert_matches_reference(model, device, feeds={"a": random(3, 4), "b": random(5, 4)})
