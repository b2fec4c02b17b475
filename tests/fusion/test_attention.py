"""Attention is found by what it means, however an exporter spelled it."""

import numpy as np
import pytest

from tests.support import assert_matches_reference, parse, random, refusals, regions

LOWEST = np.finfo(np.float32).min
# One step of keys and several, ragged both times.
LENGTHS = [19, 77]


def attention(
    *,
    before="",
    product="MatMul(q, turned)",
    turn="turned = Transpose<perm = [0, 1, 3, 2]>(k)",
    scores="scores = Identity(product)",
    softmax="p = Softmax(scores)",
    result="y = MatMul(p, v)",
    inputs="",
    outputs="",
    head=16,
    **constants,
):
    """Plain attention over 2 batches of 3 heads, with any of its steps replaced."""
    heads = f"float[2, 3, S, {head}]"
    return parse(
        f"""
        g ({heads} q, {heads} k, {heads} v {inputs}) => ({heads} y {outputs})
          <float zero = {{0}}, float one = {{1}}, float half = {{0.5}}, float four = {{4}},
           int64[1] last = {{-1}}> {{
            {before}
            {turn}
            product = {product}
            {scores}
            {softmax}
            {result}
        }}""",
        **constants,
    )


def assert_is_one_kernel(model, **options):
    assert [kind for kind, _ in regions(model)] == ["attention"]
    assert refusals(model) == []
    assert_matches_reference(model, launches=1, **{"S": LENGTHS, **options})


def assert_is_refused(model, reason, launches, **options):
    assert "attention" not in [kind for kind, _ in regions(model)]
    assert f"attention not fused at p: {reason}" in refusals(model)
    assert_matches_reference(model, launches=launches, **{"S": 21, **options})


def padding(shape):
    """Left padding and holes in the first batch, and nothing to attend to in the second."""
    mask = np.zeros(shape)
    mask[0, ..., shape[-1] * 7 // 8 :: 2] = 1
    return mask


@pytest.mark.parametrize("scale", ["Identity(product)", "Div(product, four)", "Mul(half, product)"])
def test_the_scores_may_be_scaled_or_not(scale):
    assert_is_one_kernel(attention(scores=f"scores = {scale}"))


def projected(*, before_split="wide = Identity(q_all)", product="product = MatMul(q, k)"):
    """A layer as exporters write it, from the three projections to the joined heads."""
    return parse(
        f"""
        g (float[B, S, 32] x) => (float[B, S, 32] y)
          <float half = {{0.5}}, int64[4] heads = {{0, 0, 2, 16}}, int64[3] joined = {{0, 0, 32}}> {{
            q_all = MatMul(x, wq)
            k_all = MatMul(x, wk)
            v_all = MatMul(x, wv)
            {before_split}
            q_split = Reshape(wide, heads)
            k_split = Reshape(k_all, heads)
            v_split = Reshape(v_all, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(q_split)
            k = Transpose<perm = [0, 2, 3, 1]>(k_split)
            v = Transpose<perm = [0, 2, 1, 3]>(v_split)
            {product}
            p = Softmax(product)
            mixed = MatMul(p, v)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            y = Reshape(back, joined)
        }}""",
        **{name: random(32, 32, seed=seed) / 6 for seed, name in enumerate(["wq", "wk", "wv"])},
    )


@pytest.mark.parametrize(
    "spelling",
    [
        {"before_split": "wide = Mul(q_all, half)"},
        {"product": "a = Mul(q, half) b = Mul(k, half) product = MatMul(a, b)"},
    ],
    ids=["on the queries before the heads split", "its root on queries and keys"],
)
def test_a_scale_in_front_of_the_product_costs_no_launch(spelling):
    model = projected(**spelling)
    assert [kind for kind, _ in regions(model)] == ["gemm", "attention"]
    assert_matches_reference(model, B=[1, 3], S=LENGTHS, launches=2)


def test_the_keys_may_be_transposed_by_way_of_three_dimensions():
    turn = """
        length = Shape<start = 2, end = 3>(k)
        flat_shape = Concat<axis = 0>(last, length, size)
        flat = Reshape(k, flat_shape)
        swapped = Transpose<perm = [0, 2, 1]>(flat)
        full_shape = Concat<axis = 0>(leading, size, length)
        turned = Reshape(swapped, full_shape)"""
    assert_is_one_kernel(attention(turn=turn, size=np.int64([16]), leading=np.int64([2, 3])))


@pytest.mark.parametrize("fill", [LOWEST, -1e4])
def test_a_mask_may_be_one_minus_m_times_a_fill(fill):
    scores = """
        wide = Unsqueeze(mask, middle)
        kept = Cast<to = 1>(wide)
        hidden = Sub(one, kept)
        bias = Mul(hidden, fill)
        scores = Add(product, bias)"""
    model = attention(
        inputs=", int64[2, S] mask", scores=scores, fill=np.float32(fill), middle=np.int64([1, 2])
    )
    # Adding -1e4 rounds a score to a thousandth, so the scores must be exact to be rounded alike.
    whole = {"q": lambda shape: random(*shape).round(), "k": lambda shape: random(*shape, seed=1).round()}
    assert_is_one_kernel(model, feeds={"mask": padding, **whole})


CAUSAL = """
    shape = Shape(q)
    length = Gather(shape, second)
    places = Range(start, length, step)
    column = Unsqueeze(places, last)
    causal = LessOrEqual(places, column)"""
COUNTING = {"start": np.int64(0), "step": np.int64(1), "second": np.int64(2)}


def test_causality_may_be_only_a_tensor_made_from_shapes():
    scores = "scores = Where(causal, product, fill)"
    assert_is_one_kernel(attention(before=CAUSAL, scores=scores, fill=np.float32(-np.inf), **COUNTING))


@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
@pytest.mark.parametrize(
    "lookup",
    [
        "found = Gather<axis = 1>(kept, places)",
        "pairs = Unsqueeze(places, last) across = Transpose(kept) rows = GatherND(across, pairs) "
        "found = Transpose(rows)",
    ],
    ids=["Gather", "GatherND"],
)
def test_a_mask_may_be_looked_up_and_joined_with_causality(lookup, fill):
    scores = f"""
        kept = Cast<to = 9>(mask)
        {lookup}
        wide = Unsqueeze(found, middle)
        visible = And(causal, wide)
        bias = Where(visible, zero, fill)
        scores = Add(product, bias)"""
    model = attention(
        inputs=", int64[2, S] mask",
        before=CAUSAL,
        scores=scores,
        fill=np.float32(fill),
        middle=np.int64([1, 2]),
        **COUNTING,
    )
    assert_is_one_kernel(model, feeds={"mask": padding})


def test_a_position_bias_is_added_to_the_scores():
    assert_is_one_kernel(attention(inputs=", float[1, 3, S, S] bias", scores="scores = Add(product, bias)"))


def test_scores_may_be_capped_by_any_pointwise_function():
    scores = "small = Div(product, four) bent = Tanh(small) scores = Mul(bent, four)"
    assert_is_one_kernel(attention(scores=scores))


GUARD = "bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v)"


def biased(**steps):
    return attention(inputs=", float[2, 1, S, S] bias", scores="scores = Add(product, bias)", **steps)


def rows_of(value, columns):
    def bias(shape):
        values = random(*shape)
        values[:, :, 1::3, columns] = value
        return values

    return bias


@pytest.mark.parametrize("result", ["y = MatMul(p, v)", GUARD], ids=["plain", "guarded"])
@pytest.mark.parametrize(
    "bias",
    [
        pytest.param(rows_of(-np.inf, slice(None)), id="rows hidden by infinity"),
        pytest.param(rows_of(LOWEST, slice(None)), id="rows hidden by the lowest float"),
        pytest.param(rows_of(-np.inf, slice(None, -1)), id="all but the last key hidden"),
        pytest.param(rows_of(-np.inf, slice(1, None)), id="all but the first key hidden"),
        pytest.param(rows_of(np.nan, 0), id="NaN in the first key"),
        pytest.param(rows_of(np.nan, -1), id="NaN in the last key"),
        pytest.param(rows_of(np.inf, 2), id="an infinite score"),
        pytest.param(rows_of(3e38, 2), id="nearly the largest score"),
    ],
)
def test_extreme_scores_give_what_the_unfused_ops_give(bias, result):
    assert_is_one_kernel(biased(result=result), feeds={"bias": bias})


def test_a_value_that_is_not_finite_spoils_its_column_even_when_hidden():
    def values(shape):
        v = random(*shape)
        v[0, 0, 0, 3], v[1, 2, -1, 5] = np.inf, np.nan
        return v

    assert_is_one_kernel(biased(), feeds={"v": values, "bias": rows_of(-np.inf, 0)})


@pytest.mark.parametrize(
    "normalize", ["p = Div(power, total)", "inverse = Reciprocal(total) p = Mul(inverse, power)"]
)
@pytest.mark.parametrize(
    "power",
    ["top = ReduceMax(scores, last) lowered = Sub(scores, top) power = Exp(lowered)", "power = Exp(scores)"],
    ids=["lowered by the maximum", "as it stands"],
)
def test_the_softmax_may_be_spelled_out(power, normalize):
    assert_is_one_kernel(attention(softmax=f"{power} total = ReduceSum(power, last) {normalize}"))


@pytest.mark.parametrize(
    ("mask", "masking"),
    [
        ("float[1, 3, 1, 1] mask", "Mul(p, mask)"),
        ("float[2, 1, S, S] mask", "Mul(mask, p)"),
        ("bool[2, 1, 1, S] mask", "Where(mask, p, zero)"),
    ],
    ids=["heads", "a factor for each score", "keys set to zero"],
)
def test_a_mask_after_the_softmax_does_not_change_the_sum(mask, masking):
    assert_is_one_kernel(attention(inputs=f", {mask}", result=f"masked = {masking} y = MatMul(masked, v)"))


def test_work_after_the_second_product_is_its_epilogue():
    assert_is_one_kernel(attention(result="mixed = MatMul(p, v) gate = Sigmoid(q) y = Mul(mixed, gate)"))


def test_queries_keys_and_values_may_differ_in_length_and_width():
    model = parse("""
        g (float[3, S, 24] q, float[3, 24, T] k, float[3, T, 40] v) => (float[3, S, 40] y) {
            scores = MatMul(q, k)
            p = Softmax(scores)
            y = MatMul(p, v)
        }""")
    assert_is_one_kernel(model, S=[1, 77, 5], T=[77, 1, 131])


@pytest.mark.parametrize("head", [1, 7, 26, 128, 136, 256])
@pytest.mark.slow
def test_any_head_size_up_to_the_limit_is_fused(head):
    assert_is_one_kernel(attention(head=head, scores="scores = Div(product, four)"), S=37)


def test_a_head_size_that_no_tile_holds_runs_on_smaller_kernels():
    model = attention(head=512, scores="scores = Div(product, root)", root=np.float32(512**0.5))
    assert_is_refused(model, "no tile holds head size 512; the most is 256", launches=3)


def test_probabilities_that_are_also_an_output_are_refused():
    reason = "the result of p is a graph output, and the scores never reach memory"
    assert_is_refused(attention(outputs=", float[2, 3, S, S] p"), reason, launches=3)


def test_probabilities_with_another_reader_are_refused_and_the_reader_is_named():
    model = attention(outputs=", float[2, 3, S, S] other", result="y = MatMul(p, v) other = Sqrt(p)")
    reason = "the result of p is also read by other, and the scores never reach memory"
    assert_is_refused(model, reason, launches=3)


def test_a_softmax_over_the_queries_is_refused():
    model = attention(softmax="p = Softmax<axis = 2>(scores)")
    assert_is_refused(model, "the softmax runs over another axis than the keys", launches=3)


@pytest.mark.parametrize("change", ["Add(p, half)", "Mul(p, p)"])
def test_probabilities_changed_by_more_than_a_factor_are_refused(change):
    model = attention(result=f"changed = {change} y = MatMul(changed, v)")
    assert_is_refused(model, "the softmax's result is changed by more than a factor", launches=3)


def test_scores_that_mix_elements_of_the_product_are_refused():
    model = attention(scores="mirror = Transpose<perm = [0, 1, 3, 2]>(product) scores = Add(product, mirror)")
    assert_is_refused(model, "each score must use one element of the first GEMM", launches=3)


def test_a_guard_against_a_nan_that_a_factor_made_is_refused():
    model = attention(
        inputs=", float[2, 3, S, S] factor",
        result="""weighted = Mul(p, factor)
            bad = IsNaN(weighted)
            guarded = Where(bad, zero, weighted)
            y = MatMul(guarded, v)""",
    )
    feeds = {"factor": lambda shape: np.where(random(*shape) > 1, np.nan, 1)}
    assert_is_refused(model, "the softmax's result is changed by more than a factor", 3, feeds=feeds)


def test_probabilities_rounded_to_another_type_are_refused():
    model = attention(result="narrow = Cast<to = 16>(p) wide = Cast<to = 1>(narrow) y = MatMul(wide, v)")
    assert refusals(model)[0].endswith("at p: the softmax's result is changed by more than a factor")


@pytest.mark.parametrize("factors", ["w = Mul(p, big)", "u = Mul(p, big) w = Mul(u, big)"])
def test_float16_weights_cannot_overflow_before_they_are_normalized(factors):
    model = parse(
        f"""
        g (float16[64, 16] q, float16[16, 64] k, float16[64, 16] v) => (float16[64, 16] y) {{
            s = MatMul(q, k)
            p = Softmax(s)
            {factors}
            y = MatMul(w, v)
        }}""",
        big=np.float16(300),
    )
    assert_matches_reference(
        model, launches=1, feeds={"q": np.zeros, "v": lambda shape: np.full(shape, 0.01)}
    )


@pytest.mark.parametrize(
    "result", ["y = MatMul(p, v)", "bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)"]
)
@pytest.mark.parametrize("offset", [-1e4, 1e3])
def test_a_softmax_without_its_maximum_still_vanishes_and_overflows(offset, result):
    model = attention(
        inputs=", float[S, 1] offset",
        scores="scores = Add(product, offset)",
        softmax="power = Exp(scores) total = ReduceSum(power, last) p = Div(power, total)",
        result=result,
    )
    assert_is_one_kernel(model, feeds={"offset": lambda shape: np.arange(shape[0])[:, None] % 2 * offset})


def test_products_may_be_spelled_as_einsum():
    model = attention(
        product='Einsum<equation = "bhqd,bhkd->bhqk">(q, k)',
        result='y = Einsum<equation = "...qk,...kd->...qd">(p, v)',
    )
    assert_is_one_kernel(model)
