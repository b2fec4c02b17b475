"""A bias that is looked up by the distance between two tokens is stored once for each distance."""

import pytest

import onnxfuse
from onnxfuse._symbolic.expression import evaluate
from tests.support import assert_matches_reference, parse, random, random_feeds


def attention(place, outputs=""):
    """Two attentions share the bias, so it is stored."""
    return parse(
        f"""
        g (float[2, Q, 16] q, float[2, 16, K] k, float[2, K, 16] v) => (float[2, Q, 16] y {outputs}) {{
            zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  two = Constant<value_int = 2>()
            low = Constant<value_int = -12>()  high = Constant<value_int = 11>()
            q_shape = Shape(q)  k_shape = Shape(k)
            q_count = Gather(q_shape, one)  k_count = Gather(k_shape, two)
            keys = Range(zero, k_count, one)  flat = Range(zero, q_count, one)
            second = Constant<value_ints = [1]>()  queries = Unsqueeze(flat, second)
            {place}
            found = Gather(table, place)
            bias = Transpose<perm = [2, 0, 1]>(found)
            qk = MatMul(q, k)  scores = Add(qk, bias)  p = Softmax(scores)  h = MatMul(p, v)
            hk = MatMul(h, k)  again = Add(hk, bias)  p2 = Softmax(again)  y = MatMul(p2, v)
        }}""",
        table=random(24, 2),
    )


def bucketed(distance="Sub(keys, queries)"):
    return f"""
        d = {distance}  size = Abs(d)  above = Add(size, one)  real = Cast<to = 1>(above)
        log = Log(real)  steps = Add(log, log)  bucket = Cast<to = 7>(steps)
        is_ahead = Greater(d, zero)  back = Neg(bucket)  place = Where(is_ahead, bucket, back)"""


def stored_elements(session):
    ((partition, binding),) = session._last_visits
    pointwise = (x for x in partition.graph.kernels if x.kind == "pointwise")
    return [evaluate(x.size, binding.sizes) for kernel in pointwise for x in kernel.outputs]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_bias_is_stored_for_each_distance(device, precision):
    session = assert_matches_reference(attention(bucketed()), device, precision=precision, Q=9, K=21)
    assert stored_elements(session) == [2 * 29]


@pytest.mark.parametrize("distance", ["Sub(keys, queries)", "Sub(queries, keys)"])
def test_the_distances_hold_at_every_size(distance):
    assert_matches_reference(attention(bucketed(distance)), "cpu", Q=[9, 1, 40, 2], K=[21, 5, 1, 2])


@pytest.mark.parametrize(
    ("place", "outputs"),
    [
        (bucketed("Add(keys, queries)"), ""),
        (f"twice = Mul(keys, two) {bucketed('Sub(twice, queries)')}", ""),
        (f"near = Min(keys, high) {bucketed('Sub(near, queries)')}", ""),
        (bucketed(), ", float[Q, K, 2] found"),
    ],
)
def test_any_other_bias_is_stored_for_each_pair(place, outputs):
    session = assert_matches_reference(attention(place, outputs), "cpu", Q=9, K=21)
    assert stored_elements(session) == [2 * 9 * 21]


def test_only_a_distance_that_occurs_can_be_a_bad_index():
    model = attention("d = Sub(keys, queries)  size = Abs(d)  place = Add(size, two)")
    session = assert_matches_reference(model, "cpu", Q=[22, 3], K=[3, 22])
    for sizes in ({"Q": 23, "K": 3}, {"Q": 3, "K": 23}):
        with pytest.raises(onnxfuse.InputError, match="out of range"):
            session.run(None, random_feeds(model, **sizes))
