"""Kernels compute only the rows that later ones read."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import evaluate
from tests.support import assert_matches_reference, parse, random, random_feeds

SPELLED_OUT = """
    split = Constant<value_ints = [0, 0, 2, 16]>()
    q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
    qt = Transpose<perm = [0, 2, 1, 3]>(q4)
    kt = Transpose<perm = [0, 2, 3, 1]>(k4)
    vt = Transpose<perm = [0, 2, 1, 3]>(v4)
    scores = MatMul(qt, kt)
    p = Softmax(scores)
    heads = MatMul(p, vt)
    tokens = Transpose<perm = [0, 2, 1, 3]>(heads)
    joined = Constant<value_ints = [0, 0, 32]>()
    a = Reshape(tokens, joined)"""
CAUSAL = "a = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, k, v)"


def taking(start, end):
    return f"""
        start = Constant<value_ints = [{start}]>()  end = Constant<value_ints = [{end}]>()
        axes = Constant<value_ints = [1]>()
        y = Slice(h, start, end, axes)"""


def gathering(token):
    return f"token = Constant<value_ints = [{token}]>()  y = Gather<axis = 1>(h, token)"


def layer(attention, ending, outputs=""):
    """Its MLP runs on rows that merge the batch and the tokens."""
    weights = {
        name: random(32, 32, seed=seed) / 6 for seed, name in enumerate(["wq", "wk", "wv", "w1", "w2"])
    }
    return parse(
        f"""
        g (float[B, S, 32] x) => (float[B, T, 32] y {outputs}) {{
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            {attention}
            r = Add(a, x)
            n = LayerNormalization(r, gain)
            flat = Constant<value_ints = [-1, 32]>()
            rows = Reshape(n, flat)
            wide = Gemm(rows, w1)
            active = Relu(wide)
            narrow = Gemm(active, w2)
            shape = Shape(x)
            m = Reshape(narrow, shape)
            h = Add(m, r)
            {ending}
        }}""",
        opset=23,
        gain=random(32),
        **weights,
    )


def rows_computed(session):
    """By each kernel but the pointwise ones, in the last run."""
    ((partition, binding),) = session._last_visits
    return [
        (x.kind, evaluate(extent_of(*x.loops[: 1 if x.kind == "reduce" else 2]), binding.sizes))
        for x in partition.graph.kernels
        if x.kind != "pointwise"
    ]


def layer_rows(tokens, kept):
    """The keys and values are for all tokens. Attention has a row for each of two heads."""
    return [
        ("gemm", tokens),
        ("gemm", kept),
        ("attention", 2 * kept),
        ("reduce", kept),
        *[("gemm", kept)] * 2,
    ]


def test_a_head_on_the_first_token_needs_one_query(device):
    session = assert_matches_reference(layer(SPELLED_OUT, gathering(0)), device, B=2, S=9)
    assert rows_computed(session) == layer_rows(18, 2)


@pytest.mark.parametrize(
    ("ending", "kept"),
    [(gathering(-1), 1), (taking(-1, 2**40), 1), (taking(0, 3), 3), (taking(-2, 2**40), 2)],
)
def test_a_decoders_chosen_tokens_keep_their_positions_at_every_size(ending, kept):
    session = assert_matches_reference(layer(CAUSAL, ending), "cpu", B=3, S=[11, 1, 2, 20])
    assert rows_computed(session) == layer_rows(60, 3 * kept)


@pytest.mark.parametrize(
    ("ending", "outputs"),
    [
        (gathering(0), ", float[B, S, 32] h"),
        (f"{gathering(0)} z = ReduceMax<keepdims = 0>(m)", ", float z"),
        (
            f"{gathering(0)} i = Constant<value_ints = [-1]>() z = Gather<axis = 1>(h, i)",
            ", float[B, 1, 32] z",
        ),
    ],
)
def test_all_rows_are_computed_for_another_reader(ending, outputs):
    session = assert_matches_reference(layer(CAUSAL, ending, outputs), "cpu", B=2, S=9)
    assert {rows for kind, rows in rows_computed(session) if kind == "gemm"} == {18}


def test_work_across_the_tokens_needs_them_all():
    model = parse(
        f"""
        g (float[B, S, 32] x) => (float[B, 1, 32] y) {{
            a = MatMul(x, w)
            b = Softmax<axis = 1>(a)
            h = MatMul(b, w)
            {gathering(2)}
        }}""",
        w=random(32, 32),
    )
    first, *_, last = rows_computed(assert_matches_reference(model, "cpu", B=2, S=9))
    assert (first, last) == (("gemm", 18), ("gemm", 2))


def test_a_token_past_the_end_is_an_error():
    model = layer(CAUSAL, gathering(5))
    session = assert_matches_reference(model, "cpu", B=1, S=6)
    with pytest.raises(onnxfuse.InputError, match="out of"):
        session.run(None, random_feeds(model, B=1, S=5))


def test_a_bad_index_in_a_row_that_nothing_needs_is_still_an_error():
    model = parse(
        f"""
        g (int64[B, S] ids) => (float[B, 1, 32] y) {{
            e = Gather(table, ids)
            n = LayerNormalization(e, gain)
            h = MatMul(n, w)
            {gathering(0)}
        }}""",
        table=random(9, 32),
        gain=random(32),
        w=random(32, 32),
    )
    session = assert_matches_reference(model, "cpu", B=2, S=5)
    assert rows_computed(session)[-1] == ("gemm", 2)
    with pytest.raises(onnxfuse.InputError, match="out of range"):
        session.run(None, {"ids": np.array([[0, 1, 2, 3, 9]] * 2)})
