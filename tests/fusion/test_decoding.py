"""Attention over a cache: heads that share keys are rows of one tile, and few queries split the keys."""

import numpy as np
import pytest

import onnxfuse
from tests.kernels.inspection import counters_of, last_calls
from tests.support import assert_matches_reference, parse, random, random_feeds, refusals, regions

LOWEST = np.finfo(np.float32).min
# Each way to make 6 heads of 2, for `x` in k and v.
REPEATS = {
    "Expand": "{x}_group = Unsqueeze({x}, third) {x}_copies = Expand({x}_group, copies) "
    "{x}_heads = Reshape({x}_copies, heads)",
    "Tile in groups": "{x}_group = Unsqueeze({x}, third) {x}_copies = Tile({x}_group, copies) "
    "{x}_heads = Reshape({x}_copies, heads)",
    "Tile in turns": "{x}_heads = Tile({x}, turns)",
}
PLAIN = "p = Softmax(scores) y = MatMul(p, v_heads)"


def grouped(repeat=REPEATS["Expand"], rest=PLAIN, value_repeat=None):
    return parse(f"""
        g (float[B, 6, S, 16] q, float[B, 2, T, 16] k, float[B, 2, T, 16] v, float[6, 1, T] bias)
          => (float[B, 6, S, 16] y)
          <int64[1] third = {{2}}, int64[5] copies = {{1, 1, 3, 1, 1}}, int64[4] heads = {{0, 6, -1, 16}},
           int64[4] turns = {{1, 3, 1, 1}}, int64[1] last = {{-1}}, float zero = {{0}}> {{
            {repeat.format(x="k")}
            {(value_repeat or repeat).format(x="v")}
            turned = Transpose<perm = [0, 1, 3, 2]>(k_heads)
            product = MatMul(q, turned)
            scores = Add(product, bias)
            {rest}
        }}""")


def grid(session):
    """The tiles of queries, and the splits of their keys. The cpu merges those in a second launch."""
    call, *merge = last_calls(session)
    return (merge[0].grid[0], call.grid[0] // merge[0].grid[0]) if merge else call.grid[:2]


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=list(REPEATS))
def test_heads_that_share_their_keys_share_a_block(device, repeat):
    session = assert_matches_reference(grouped(repeat), device, launches=1, B=2, S=[37, 1], T=37)
    assert grid(session) == (2 * 2, 1)


def test_heads_share_a_block_when_they_are_merged_with_the_batch():
    model = parse("""
        g (float[12, 1, 16] q, float[2, 2, 1, T, 16] k) => (float[12, 1, 16] y)
          <int64[5] copies = {1, 1, 3, 1, 1}, int64[3] heads = {12, -1, 16}> {
            repeated = Expand(k, copies)
            flat = Reshape(repeated, heads)
            turned = Transpose<perm = [0, 2, 1]>(flat)
            scores = MatMul(q, turned)
            p = Softmax(scores)
            y = MatMul(p, flat)
        }""")
    assert grid(assert_matches_reference(model, launches=1, T=37)) == (4, 1)


def test_heads_that_share_keys_but_not_values_keep_their_own_blocks():
    model = grouped(value_repeat=REPEATS["Tile in turns"])
    assert grid(assert_matches_reference(model, launches=1, B=1, S=1, T=37)) == (6, 1)


def test_one_token_reads_each_key_and_value_once():
    model = grouped()
    session = onnxfuse.InferenceSession(model, "emulator")
    feeds = random_feeds(model, B=1, S=1, T=1024)
    session.run(None, feeds)
    cache_sectors = (feeds["k"].nbytes + feeds["v"].nbytes) // 32
    # The rest is the bias, and what the splits hand on.
    assert cache_sectors < counters_of(session).load_sectors < 1.5 * cache_sectors


def test_a_growing_cache_is_split_more_ways_by_the_same_kernel(device):
    sizes = {"B": 1, "S": 1, "T": [1, 8, 255, 256, 700, 1028]}
    session = assert_matches_reference(grouped(), device, launches=1, cpu_launches=[1] * 4 + [2] * 2, **sizes)
    assert grid(session) == (2, 5 if device == "cpu" else 6)
    assert session.stats.kernels == 1


def test_the_keys_stay_whole_when_the_queries_fill_the_gpu():
    assert grid(assert_matches_reference(grouped(), launches=1, B=54, S=1, T=256)) == (108, 2)
    assert grid(assert_matches_reference(grouped(), launches=1, B=55, S=1, T=256)) == (110, 1)


def extreme_bias(shape):
    """Over 700 keys in 4 splits, what each head does to them."""
    bias = random(*shape)
    bias[0, :, :-1] = -np.inf  # all splits but the last are hidden
    bias[1, :, 200:] = LOWEST
    bias[2] = -np.inf
    bias[3] = LOWEST
    bias[4, :, :400], bias[4, :, 300] = -np.inf, np.nan  # in a split that is otherwise hidden
    bias[5, :, 500] = np.inf
    return bias


@pytest.mark.parametrize(
    "rest",
    [PLAIN, "p = Softmax(scores) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v_heads)"],
    ids=["plain", "guarded"],
)
def test_splits_that_are_hidden_or_not_numbers_give_what_the_unfused_ops_give(device, rest):
    feeds = {"bias": extreme_bias}
    session = assert_matches_reference(
        grouped(rest=rest), device, launches=1, cpu_launches=2, feeds=feeds, B=1, S=1, T=700
    )
    assert grid(session) == (2, 3 if device == "cpu" else 4)


def test_a_value_that_is_not_finite_spoils_its_column_from_a_hidden_split(device):
    def values(shape):
        v = random(*shape)
        v[0, 0, 3, 3], v[0, 1, 250, 5] = np.inf, np.nan
        return v

    feeds = {"v": values, "bias": lambda shape: np.where(np.arange(700) < 400, -np.inf, np.zeros(shape))}
    assert_matches_reference(grouped(), device, launches=1, cpu_launches=2, feeds=feeds, B=1, S=1, T=700)


def test_a_softmax_without_its_maximum_vanishes_and_overflows_across_splits(device):
    def bias(shape):
        values = np.zeros(shape)
        values[0], values[1, :, :600], values[2, :, 300] = -1e4, -1e4, 1e3
        values[3] = 84  # each power is finite, but their sum is not
        return values

    rest = "power = Exp(scores) total = ReduceSum(power, last) p = Div(power, total) y = MatMul(p, v_heads)"
    feeds = {"q": np.zeros, "bias": bias}
    assert_matches_reference(
        grouped(rest=rest), device, launches=1, cpu_launches=2, feeds=feeds, B=1, S=1, T=700
    )


def test_a_scale_on_the_repeated_keys_does_not_copy_them():
    repeat = REPEATS["Expand"].replace("{x}_heads =", "{x}_all =")
    model = grouped(
        repeat + " half = Constant<value_float = 0.5>() k_heads = Mul(k_all, half)",
        value_repeat=REPEATS["Expand"],
    )
    assert [kind for kind, _ in regions(model)] == ["attention"]
    assert grid(assert_matches_reference(model, launches=1, B=1, S=1, T=37)) == (2, 1)


def test_a_cache_that_is_dequantized_on_its_way_in_is_refused():
    model = parse("""
        g (float[2, 1, 16] q, int8[2, 16, T] k, float[2, T, 16] v) => (float[2, 1, 16] y)
          <float scale = {0.1}> {
            keys = DequantizeLinear(k, scale)
            scores = MatMul(q, keys)
            p = Softmax(scores)
            y = MatMul(p, v)
        }""")
    reason = "a GEMM's operand must be in memory; only views of it are free"
    assert f"attention not fused at p: {reason}" in refusals(model)
    assert_matches_reference(model, launches=3, T=37)
