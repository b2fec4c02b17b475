import numpy as np
import pytest

from tests.kernels.inspection import last_calls
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, random, reference_outputs


def padding(shape):
    """The first sequence is padded on the left and has holes, and the last is all padding."""
    mask = np.random.default_rng(0).integers(0, 2, shape)
    mask[0, ..., :2], mask[-1] = 0, 0
    return mask


# Adding -10000 rounds a score to a thousandth, so a row with every key padded is not a test of precision.
LOWEST = "mask_filter_value=-3.4028234663852886e38"
PROJECTED = "float[3, S, 12] x, float[12, 48] w, float[48] bias"
WEIGHTS = {"w": random(12, 48) / 4}
SEPARATE = "float[3, S, 16] q, float[3, T, 16] k, float[3, T, 24] v"

TABLES = {
    "projected": Table(
        f"{PROJECTED}, int32[3, S] mask, int32[3, S, S] pairs, float[1, 2, S, S] extra",
        [
            "ms.Attention(x, w, bias, num_heads=2)",
            f"ms.Attention(x, w, bias, mask, num_heads=2, {LOWEST})",
            f"ms.Attention(x, w, bias, mask, num_heads=2, unidirectional=1, {LOWEST})",
            f"ms.Attention(x, w, bias, pairs, None, extra, num_heads=2, scale=0.2, {LOWEST})",
            "ms.Attention(x, w, bias, num_heads=2, qkv_hidden_sizes=[8, 8, 32])",
        ],
        sizes={"S": [7, 70]},
        feeds={"mask": padding, "pairs": padding},
        weights=WEIGHTS,
    ),
    "lengths": Table(
        f"{PROJECTED}, int32[3] ends, int32[6] both",
        ["ms.Attention(x, w, bias, ends, num_heads=2)", "ms.Attention(x, w, bias, both, num_heads=2)"],
        sizes={"S": 7},
        feeds={"ends": np.int32([7, 1, 4]), "both": np.int32([7, 2, 6, 0, 1, 3])},
        weights=WEIGHTS,
    ),
    "projected, with a cache": Table(
        f"{PROJECTED}, float[2, 3, 2, P, 8] past",
        [
            "ms.Attention(x, w, bias, None, past, num_heads=2, unidirectional=1, outputs=2)",
            "ms.Attention(x, w, bias, num_heads=2, unidirectional=1, outputs=2)",
        ],
        sizes={"S": [5, 1, 3], "P": [4, 9, 0]},
        weights=WEIGHTS,
    ),
    "separate": Table(
        f"{SEPARATE}, float[56] bias, int32[3, T] mask, float[3, 1, S, T] extra, float[3, 2, T, 8] split",
        [
            "ms.MultiHeadAttention(q, k, v, num_heads=2)",
            f"ms.MultiHeadAttention(q, k, v, bias, mask, extra, num_heads=2, {LOWEST})",
            "ms.MultiHeadAttention(q, split, split, num_heads=2)",
        ],
        sizes={"S": [5, 1], "T": [9, 40]},
        feeds={"mask": padding},
    ),
    "separate, with a cache": Table(
        "float[3, S, 16] q, float[3, S, 16] k, float[3, 2, P, 8] past, float[48] bias",
        [
            "ms.MultiHeadAttention(q, k, q, bias, None, None, past, past, "
            "num_heads=2, unidirectional=1, outputs=3)"
        ],
        sizes={"S": [5, 1], "P": [3, 8]},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("prefused_attention", TABLES)


def test_projected_attention_is_a_product_and_one_attention_kernel():
    model = Table(PROJECTED, ["ms.Attention(x, w, bias, num_heads=2)"], sizes={"S": 7}).model()
    calls = last_calls(assert_matches_reference(model, launches=2, S=7, feeds=WEIGHTS))
    assert [call.kind for call in calls] == ["gemm", "attention"]


def test_a_cache_that_is_not_returned_still_counts(device):
    """ONNX Runtime then reads past the end of the new keys, so it judges only a node that returns it."""
    inputs = "float[3, 2, 16] q, float[3, 2, 4, 8] past"
    case = "ms.MultiHeadAttention(q, q, q, None, None, None, past, past, num_heads=2, outputs=3)"
    returning, model = (Table(inputs, [case]).model() for _ in range(2))
    del model.graph.node[0].output[1:], model.graph.output[1:]
    assert_matches_reference(model, device, reference=lambda **feeds: reference_outputs(returning, feeds)[:1])
