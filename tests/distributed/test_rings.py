"""Windowed ops under real MPI: every rank has weights, scales and inputs of its own."""

import ml_dtypes
import numpy as np
import pytest

from onnxfuse import InputError
from tests.distributed.support import assert_ranks_match, rank_models, rings
from tests.support import random


def codes(*shape, dtype=np.int8):
    return lambda rank: random(*shape, dtype=np.int8, seed=rank).astype(dtype)


def scales(*shape):
    return lambda rank: np.abs(random(*shape, seed=rank)) / np.float32(8) + np.float32(0.05)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_gather_then_a_product(ranks, host_device, size):
    models = rank_models(
        """
        g (float[B, S, 16] x) => (float[B, ?, 24] y) {
            whole = AllGather<axis = 1>(x)
            p = MatMul(whole, w) q = Add(p, b) y = Relu(q)
        }""",
        size,
        w=(16, 24),
        b=(24,),
    )
    report = assert_ranks_match(ranks, models, host_device, "always", size - 1, B=[2, 1], S=[5, 1])
    assert rings(report) == [
        (["AllGather", "MatMul", "Add", "Relu"], f"AllGather, then {size} chunks along M")
    ]


@pytest.mark.parametrize("size", [2, 3])
def test_a_product_then_a_reduce_scatter(ranks, host_device, size):
    models = rank_models(
        "g (float[B, S, 16] x) => (float[B, ?, 24] y) { p = MatMul(x, w) y = ReduceScatter<axis = 1>(p) }",
        size,
        w=(16, 24),
    )
    exchanges = [size - 1, size - 1, 0]
    report = assert_ranks_match(ranks, models, host_device, "always", exchanges, B=[2, 1, 2], S=[7, 6, 1])
    assert rings(report) == [(["MatMul", "ReduceScatter"], f"{size} chunks along M, then ReduceScatter")]


@pytest.mark.parametrize("size", [2, 3])
def test_a_product_then_an_all_reduce_keeps_each_bias_on_its_side(ranks, host_device, size):
    models = rank_models(
        """
        g (float[B, S, 16] x) => (float[B, S, 24] y) {
            p = MatMul(x, w) q = Add(p, before)
            whole = AllReduce(q) y = Add(whole, after)
        }""",
        size,
        w=(16, 24),
        before=(24,),
        after=(24,),
    )
    exchanges = [2 * size, size, 2 * size]  # two laps; too few rows for two; one row, so the columns are cut
    report = assert_ranks_match(ranks, models, host_device, "always", exchanges, B=[5, 1, 1], S=[7, 3, 1])
    assert rings(report) == [(["MatMul", "Add", "AllReduce"], f"{2 * size} chunks along M, then AllReduce")]


@pytest.mark.parametrize(
    ("inputs", "body", "dimension"),
    [
        ("float[5, 8] x", "a = AllGather<axis = 1>(x) p = MatMul(a, w) y = Sigmoid(p)", "K"),
        ("float[5, 24] x", "a = AllGather<axis = 1>(v) y = MatMul(x, a)", "N"),
        ("float[2, 5, 8] x, float[6, 8, 7] z", "a = AllGather<axis = 0>(x) y = MatMul(a, z)", "batch"),
        ("float[2, 5, 24] x", "a = AllGather<axis = 1>(x) r = Reshape(a, flat) y = Gemm(r, w)", "M"),
        (
            "float[3, 24] x",
            "a = AllGather<axis = 0>(x) r = Slice(a, zero, seven, zero) y = MatMul(r, w)",
            "M",
        ),
        ("float[3, 24] x", "a = AllGather<axis = 0>(x) p = MatMul(a, square) y = Add(p, a)", "M"),
        ("float[5, 24] x", "p = MatMul(x, w) y = ReduceScatter<axis = 1>(p)", "N"),
        ("float[14, 24] x", "p = MatMul(x, w) r = Reshape(p, split) y = ReduceScatter<axis = 1>(r)", "M"),
    ],
)
@pytest.mark.slow
def test_any_dimension_of_the_gemm_may_be_the_sharded_one(ranks, host_device, inputs, body, dimension):
    weights = {"w": (24, 10), "v": (24, 4), "square": (24, 24), "flat": [-1, 24], "split": [2, 7, 10]}
    weights |= {"zero": [0], "seven": [7]}
    dims = "?, ?, ?" if dimension == "batch" or "split" in body else "?, ?"
    models = rank_models(f"g ({inputs}) => (float[{dims}] y) {{ {body} }}", 3, **weights)
    ((_, words),) = rings(assert_ranks_match(ranks, models, host_device, "always", exchanges=2))
    assert f"3 chunks along {dimension}" in words


def test_a_gated_pair_of_products_sums_each_over_the_depth(ranks, host_device):
    models = rank_models(
        """
        g (float16[5, 8] x) => (float16[5, 16] y) {
            a = AllGather<axis = 1>(x)
            gate = MatMul(a, g) up = MatMul(a, u) y = Mul(gate, up)
        }""",
        2,
        g=lambda rank: codes(16, 16, dtype=np.float16)(rank),
        u=lambda rank: codes(16, 16, dtype=np.float16)(rank + 2),
    )
    assert_ranks_match(ranks, models, host_device, "always", exchanges=1)


def test_a_second_gather_of_one_input_uses_the_shards_of_the_first(ranks, host_device):
    models = rank_models(
        """
        g (float[S, 16] x, float[7, 16] z) => (float[?, 24] p, float[7, ?] q, float[?, 16] r) {
            first = AllGather<axis = 0>(x) p = MatMul(first, w)
            second = AllGather<axis = 0>(x) turned = Transpose(second) q = MatMul(z, turned)
            third = AllGather<axis = 0>(x) r = Softmax<axis = 0>(third)
        }""",
        3,
        w=(16, 24),
    )
    report = assert_ranks_match(ranks, models, host_device, "always", exchanges=2, S=[5, 2])
    assert report["simplifications"]["second AllGather of a tensor removed"] == 2
    ((ops, words),) = rings(report)
    assert ops.count("AllGather") == 1 and "2 GEMMs share the ring" in words


def test_a_partial_result_that_others_read_is_still_stored(ranks, host_device):
    text = "g (float[9, 16] x) => (float[9, 8] p, float[9, 8] y) { p = MatMul(x, w) y = AllReduce(p) }"
    assert_ranks_match(ranks, rank_models(text, 2, w=(16, 8)), host_device, "always", exchanges=4)


@pytest.mark.parametrize("collective", ["AllGather<axis = 0>", "AllToAll"])
@pytest.mark.parametrize(
    ("dtype", "dequantize", "arithmetic"),
    [
        (np.int8, "DequantizeLinear(q, scale, zero)", "8-bit"),
        (np.int8, "DequantizeLinear<axis = 0>(q, row_scales)", "8-bit"),
        (np.int8, "Cast<to = 1>(q) d = Mul(c, scale)", "8-bit"),
        (ml_dtypes.float8_e4m3fn, "DequantizeLinear(q, scale)", "half"),
    ],
)
@pytest.mark.slow
def test_codes_travel_with_their_own_ranks_scales(
    ranks, host_device, collective, dtype, dequantize, arithmetic
):
    name = "int8" if dtype == np.int8 else "float8e4m3fn"
    models = rank_models(
        f"""
        g ({name}[6, 32] q) => (float[?, 16] y) {{
            {"c" if "Cast" in dequantize else "d"} = {dequantize}
            whole = {collective}(d)
            weights = DequantizeLinear(w, w_scale)
            y = MatMul(whole, weights)
        }}""",
        3,
        scale=scales(),
        row_scales=scales(6),
        zero=lambda rank: np.int8(3 * rank),
        w=codes(32, 16, dtype=dtype),
        w_scale=scales(),
    )
    report = assert_ranks_match(ranks, models, host_device, "always", exchanges=2)
    (ring,) = report["fused_ops"]
    assert f"{name} travels" in ring["schedule"] and ring["arithmetic"] == arithmetic


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a = AllToAll(x) y = MatMul(a, w)", "AllToAll, then {} chunks along M"),
        ("p = MatMul(x, w) y = AllToAll(p)", "{} chunks along M, then AllToAll"),
        ("a = AllToAll(x) y = MatMul(a, experts)", "AllToAll, then {} chunks along batch"),
        (
            "a = AllToAll(x) t = Transpose<perm = [1, 0, 2]>(a) r = Reshape(t, heads) y = MatMul(r, deep)",
            "AllToAll, then {} chunks along K",
        ),
    ],
)
@pytest.mark.slow
def test_an_all_to_all_is_pipelined_with_its_product(ranks, host_device, size, body, words):
    weights = {"w": (8, 12), "experts": (6, 8, 12), "deep": (48, 12), "heads": [1, -1, 48]}
    models = rank_models(f"g (float[6, S, 8] x) => (float[?, S, 12] y) {{ {body} }}", size, **weights)
    report = assert_ranks_match(ranks, models, host_device, "always", size - 1, S=[5, 2])
    assert rings(report)[0][1] == words.format(size)


def test_chunks_that_end_inside_a_row_block(ranks, host_device):
    models = rank_models(
        "g (float[5, 8] x) => (float[5, 4] y) { a = AllToAll(x) y = MatMul(a, w) }", 2, w=(8, 4)
    )
    report = assert_ranks_match(ranks, models, host_device, "always", exchanges=0)
    assert report["refusals"][0]["reason"] == "its chunks do not hold whole rows"


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_layer_whose_split_sums_share_no_counters(ranks, precision):
    models = rank_models(
        """
        g (float[4, 2048] x) => (float[4, 32] y) {
            whole = AllGather<axis = 0>(x) p = MatMul(whole, up) h = Relu(p)
            q = MatMul(h, down) y = ReduceScatter<axis = 0>(q)
        }""",
        2,
        up=(2048, 64),
        down=(64, 32),
    )
    report = assert_ranks_match(ranks, models, "emulator", "always", exchanges=2, precision=precision)
    assert len(rings(report)) == 2


def test_ranks_that_dequantize_in_different_ways_are_told_so(ranks):
    text = """
        g (int8[32, 32] q) => (float[64, 8] y) {{
            d = DequantizeLinear<axis = {}>(q, scale) whole = AllGather<axis = 0>(d) y = MatMul(whole, w)
        }}"""
    models = [rank_models(text.format(x), 2, scale=scales(32), w=(32, 8))[x] for x in range(2)]
    with pytest.raises(InputError, match=r"do not match.*axis=0.*axis=1"):
        assert_ranks_match(ranks, models, "cpu", "always")
