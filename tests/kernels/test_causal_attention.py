"""Attention stops before the keys that a causal mask hides, but only where that changes nothing."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._targets.cuda.codegen.attention.config import ATTENTION_CONFIGS, WGMMA_ATTENTION_CONFIGS
from tests.kernels.inspection import counters_of, forced_attention, last_schedules
from tests.support import assert_matches_reference, parse, random, random_feeds

LOWEST = "-3.4028235e38"
POSITIONS = """
    q_shape = Shape(q) k_shape = Shape(k)
    queries = Gather(q_shape, one) keys = Gather(k_shape, one) past = Sub(keys, queries)
    row = Range(past, keys, one) rows = Unsqueeze(row, axis) columns = Range(zero, keys, one)
    seen = LessOrEqual(columns, rows)
"""
SPELLINGS = {
    "where": POSITIONS + "scores = Where(seen, scaled, fill)",
    "added": POSITIONS + "bias = Where(seen, nothing, fill) scores = Add(scaled, bias)",
    "with padding": POSITIONS
    + "both = And(seen, is_token) bias = Where(both, nothing, fill) scores = Add(scaled, bias)",
    "trilu": POSITIONS
    + """
        a = Unsqueeze(queries, first) b = Unsqueeze(keys, first) square = Concat<axis = 0>(a, b)
        full = Expand(fill, square) above = Add(past, one) bias = Trilu(full, above)
        scores = Add(scaled, bias)
    """,
}


def causal(masking, fill=LOWEST, scale=0.25, **weights):
    padding = ", bool[2, 1, T] is_token" * ("is_token" in masking)
    return parse(
        f"""
        g (float[2, S, 16] q, float[2, T, 16] k, float[2, T, 16] v{padding}) => (float[2, S, 16] y)
          <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] axis = {{1}},
           float nothing = {{0}}, float scale = {{{scale}}}> {{
            turned = Transpose<perm = [0, 2, 1]>(k)
            product = MatMul(q, turned)
            scaled = Mul(product, scale)
            {masking}
            p = Softmax(scores)
            y = MatMul(p, v)
        }}""",
        fill=np.float32(fill),
        **weights,
    )


def left_padded(shape):
    """The first queries of one sample see no token at all."""
    return np.arange(shape[-1]) >= np.reshape([0, shape[-1] // 2], (2, 1, 1))


def assert_skips(model, device="emulator", precision="tf32", skips=True, **options):
    feeds = {"is_token": left_padded} if len(model.graph.input) > 3 else {}
    session = assert_matches_reference(model, device, precision, feeds=feeds, **options)
    assert ("masked keys skipped" in last_schedules(session)) == skips


@pytest.mark.parametrize("fill", [LOWEST, "-inf"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_masks_that_follow_from_positions(device, spelling, fill):
    assert_skips(causal(SPELLINGS[spelling], fill), device, S=[200, 70, 210], T=[200, 333, 140])


@pytest.mark.parametrize("schedule", ATTENTION_CONFIGS, ids=str)
def test_every_schedule_skips(ptx_device, schedule):
    with forced_attention(schedule):
        assert_skips(causal(SPELLINGS["with padding"]), ptx_device, "fp16", S=[260, 3], T=[260, 700])


@pytest.mark.parametrize("schedule", WGMMA_ATTENTION_CONFIGS, ids=str)
def test_wgmma_skips(hopper, schedule):
    with forced_attention(schedule):
        assert_skips(causal(SPELLINGS["with padding"]), hopper, "fp16", arch="sm_90a", S=260, T=260)


@pytest.mark.parametrize(("also_seen", "is_causal"), [((0, 0), True), ((3, 190), True), ((0, 199), False)])
def test_a_constant_mask_is_causal_only_if_it_hides_an_upper_triangle(device, also_seen, is_causal):
    """A key that is seen above the diagonal shrinks the triangle, and one in the corner leaves none."""
    seen = np.tri(200, dtype=bool)
    seen[also_seen] = True
    model = causal("scores = Where(seen, scaled, fill)", seen=seen)
    for tensor in model.graph.input:
        tensor.type.tensor_type.shape.dim[1].dim_value = 200
    session = assert_matches_reference(model, device, "tf32")
    assert ("masked keys skipped" in last_schedules(session)) == is_causal


def test_a_mild_fill_hides_nothing(device):
    assert_skips(causal(SPELLINGS["where"], -5), device, skips=False, S=200, T=200)


def test_a_finite_fill_outweighs_scores_that_are_lower_still(device):
    feeds = {"q": lambda shape: np.full(shape, 128), "k": lambda shape: np.full(shape, -128)}
    session = assert_matches_reference(
        causal(SPELLINGS["where"], -1e4), device, "tf32", feeds=feeds, S=200, T=200
    )
    assert "masked keys skipped" in last_schedules(session)


@pytest.mark.parametrize("size", [1e3, 1e7, 1e30])
def test_huge_scores_pick_their_one_key(device, size):
    """Whole numbers, so that the products are exact and only the softmax is tried."""
    feeds = {
        name: lambda shape, seed=seed: random(*shape, dtype=np.int8, seed=seed)
        for seed, name in enumerate("qk")
    }
    model = causal("scores = Identity(scaled)", scale=2.0 ** round(np.log2(size)))
    assert_matches_reference(model, device, "tf32", feeds=feeds, S=70, T=200)


def test_about_half_the_products_are_left_out():
    counts = []
    for fill in (LOWEST, -5):
        model = causal(SPELLINGS["where"], fill)
        with forced_attention(ATTENTION_CONFIGS[0]):
            session = onnxfuse.InferenceSession(model, "emulator", "tf32")
            session.run(None, random_feeds(model, S=1024, T=1024))
        counts.append(counters_of(session).tensor_core_instructions)
    assert 0.5 < counts[0] / counts[1] < 0.62


def test_heads_that_share_their_keys_skip_too(device):
    model = parse(
        """
        g (float[1, 6, S, 16] q, float[1, 2, S, 16] k, float[1, 2, S, 16] v) => (float[1, 6, S, 16] y) {
            y = Attention<is_causal = 1>(q, k, v)
        }""",
        23,
    )
    assert_skips(model, device, S=[150, 7])
