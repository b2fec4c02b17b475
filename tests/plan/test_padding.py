"""On the cpu, no work is done for a batch's trailing padding where the outputs cannot tell."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import evaluate
from tests.support import assert_close, parse, random, reference_outputs

LOWEST = float(np.finfo(np.float32).min)
VISIBLE = """
    axes = Constant<value_ints = [1, 2]>()
    wide = Unsqueeze(mask, axes)
    visible = Cast<to = 9>(wide)"""
POSITIONS = """
    zero = Constant<value_int = 0>()  step = Constant<value_int = 1>()  second = Constant<value_ints = [1]>()
    shape = Shape(mask)
    length = Gather(shape, step)
    key = Range(zero, length, step)
    query = Unsqueeze(key, second)"""
SELECTED = """
    nothing = Constant<value_float = 0.0>()  masked = Where(both, nothing, fill)  scores = Add(qk, masked)"""
MASKS = {
    "added": f"""{VISIBLE}
        one = Constant<value_float = 1.0>()
        live = Cast<to = 1>(wide)  dead = Sub(one, live)
        masked = Mul(dead, fill)  scores = Add(qk, masked)""",
    "selected": f"{VISIBLE} scores = Where(visible, qk, fill)",
    "causal": f"{VISIBLE} {POSITIONS} past = LessOrEqual(key, query) both = And(past, visible) {SELECTED}",
    "future": f"{VISIBLE} {POSITIONS} next = LessOrEqual(query, key) both = And(next, visible) {SELECTED}",
    "inverted": f"{VISIBLE} scores = Where(visible, fill, qk)",
    "gathered": f"""{POSITIONS}
        batch = Gather(shape, zero)  rows = Range(zero, batch, step)  starts = Mul(rows, length)
        axes = Constant<value_ints = [1, 2, 3]>()  all = Constant<value_ints = [-1]>()
        column = Unsqueeze(starts, axes)  places = Add(column, key)
        flat = Reshape(mask, all)  found = Gather(flat, places)  both = Cast<to = 9>(found)
        {SELECTED}""",
}
POOLING = """
    last = Constant<value_ints = [2]>()  over = Constant<value_ints = [1]>()
    tall = Unsqueeze(mask, last)  weights = Cast<to = 1>(tall)  kept = Mul(h, weights)
    total = ReduceSum(kept, over)  count = ReduceSum(weights, over)"""
ENDINGS = {
    "tokens": "y = Identity(h)",
    "first": "token = Constant<value_ints = [0]>()  y = Gather<axis = 1>(h, token)",
    "last": "token = Constant<value_ints = [-1]>()  y = Gather<axis = 1>(h, token)",
    "mean": f"{POOLING} y = Div(total, count)",
    "plain mean": "over = Constant<value_ints = [1]>()  y = ReduceMean(h, over)",
    "mean over all": f"{POOLING} y = ReduceMean(kept, over)",
    "max": f"{POOLING} y = ReduceMax(kept, over)",
}


def encoder(masking="added", ending="mean", fill=LOWEST, embedding="x = Gather(table, ids)", inputs=""):
    names = ["table", "wq", "wk", "wv", "wo"]
    return parse(
        f"""
        g (int64[B, S] ids, int64[B, S] mask {inputs}) => (float[B, T, 32] y) {{
            {embedding}
            n = LayerNormalization(x, gain)
            q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)
            split = Constant<value_ints = [0, 0, 2, 16]>()  joined = Constant<value_ints = [0, 0, 32]>()
            q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
            qt = Transpose<perm = [0, 2, 1, 3]>(q4)
            kt = Transpose<perm = [0, 2, 3, 1]>(k4)
            vt = Transpose<perm = [0, 2, 1, 3]>(v4)
            qk = MatMul(qt, kt)
            {MASKS[masking]}
            p = Softmax(scores)
            heads = MatMul(p, vt)
            tokens = Transpose<perm = [0, 2, 1, 3]>(heads)
            a = Reshape(tokens, joined)
            o = MatMul(a, wo)
            r = Add(o, n)
            h = LayerNormalization(r, gain)
            {ENDINGS[ending]}
        }}""",
        gain=random(32),
        fill=np.float32(fill),
        **{name: random(32, 32, seed=seed) / 6 for seed, name in enumerate(names)},
    )


def feeds_of(*rows):
    mask = np.array([[int(x) for x in row] for row in rows])
    return {"ids": random(*mask.shape, dtype=np.int64), "mask": mask}


def checked_work(session, model, feeds):
    """The keys of the attention, and the tokens of each GEMM, in a run that gives the reference's results."""
    assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    ((partition, binding),) = session._last_visits
    kernels, sizes, batch = partition.graph.kernels, binding.sizes, len(feeds["mask"])
    (keys,) = (evaluate(extent_of(x.keys), sizes) for x in kernels if x.kind == "attention")
    return keys, [evaluate(extent_of(x.m), sizes) // batch for x in kernels if x.kind == "gemm"]


def work_of(model, feeds):
    return checked_work(onnxfuse.InferenceSession(model, "cpu", threads=1), model, feeds)


PADDED = feeds_of("111110000", "101000000")


@pytest.mark.parametrize(
    ("ending", "tokens"),
    [
        ("mean", [5, 5]),
        ("mean over all", [5, 5]),
        ("first", [5, 1, 1]),
        ("last", [5, 1, 1]),
        ("tokens", [5, 9, 9]),
        ("plain mean", [5, 9, 9]),
        ("max", [5, 9, 9]),
    ],
)
def test_padded_tokens_are_computed_only_as_far_as_the_outputs_show_them(ending, tokens):
    assert work_of(encoder(ending=ending), PADDED) == (5, tokens)


@pytest.mark.parametrize(
    ("masking", "fill", "keys"),
    [
        ("selected", -np.inf, 5),
        ("causal", LOWEST, 5),
        ("gathered", LOWEST, 5),
        ("added", -10000, 9),
        ("added", -np.inf, 9),  # zero times that is NaN
        ("selected", -1e9, 9),
        ("future", LOWEST, 9),  # a padded query sees no key, and so averages them all
        ("inverted", LOWEST, 9),
    ],
)
def test_keys_are_skipped_only_if_the_mask_is_sure_to_hide_them(masking, fill, keys):
    assert work_of(encoder(masking, "tokens", fill), PADDED)[0] == keys


def test_one_session_takes_any_mask_with_two_plans():
    model = encoder(ending="tokens")
    session, partitions = onnxfuse.InferenceSession(model, "cpu", threads=1), set()
    for rows, keys in [
        (["11100000", "11111100"], 6),
        (["10000000", "10000000"], 1),
        (["1001000000000", "1100000000000", "1000000010000"], 9),
        (["11111111", "11000000"], 8),
        (["00111000", "11100000"], 8),
        (["11000000", "00000000"], 8),
        (["12100000", "11000000"], 8),
    ]:
        assert checked_work(session, model, feeds_of(*rows))[0] == keys
        partitions.add(session._last_visits[0].partition)
    assert len(partitions) == 2


def test_a_bad_index_in_the_padding_is_still_an_error():
    ids = PADDED["ids"].copy()
    ids[1, -1] = 32
    with pytest.raises(onnxfuse.InputError, match="out of range"):
        onnxfuse.InferenceSession(encoder(), "cpu").run(None, PADDED | {"ids": ids})


def test_a_nan_that_is_fed_in_the_padding_still_spoils_its_row():
    x = random(2, 9, 32)
    x[1, -1] = np.nan
    assert work_of(encoder(embedding="", inputs=", float[B, S, 32] x"), PADDED | {"x": x}) == (9, [9, 9])


def test_padded_runs_go_on_with_the_same_random_numbers():
    model = parse("""
        g (int64[B, S] mask) => (float[B, S] y) {
            x = Cast<to = 1>(mask)
            y = RandomNormalLike<seed = 1.0>(x)
        }""")
    session, masks = onnxfuse.InferenceSession(model, "cpu"), [np.ones((2, 9), np.int64), PADDED["mask"]]
    first, second = (session.run(None, {"mask": x})[0] for x in masks)
    assert not np.array_equal(first, second)
