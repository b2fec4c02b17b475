"""Hopper's warp-specialized attention: its pipelines, its tile scheduler, and the code that ptxas makes."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from benchmarks import sass
from onnxfuse._optimize import describe
from onnxfuse._targets.cuda.arch import GPUS, Family, arch_named
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.attention import template
from onnxfuse._targets.cuda.codegen.attention.config import SPECIALIZED_ATTENTION_CONFIGS, choose
from onnxfuse._targets.cuda.codegen.attention.problem import AttentionProblem
from onnxfuse._toolchain import compile_cuda
from tests.kernels.inspection import calls_of, counters_of, forced_attention, last_calls, planned
from tests.kernels.test_attention import assert_attends, attention
from tests.kernels.test_causal_attention import POSITIONS, left_padded
from tests.support import assert_matches_reference, parse, random, random_feeds

CONFIGS = {(x.queries, x.keys): x for x in SPECIALIZED_ATTENTION_CONFIGS}


@pytest.fixture
def two_sms():
    """So that each persistent block takes several tiles of a small problem."""
    with mock.patch.dict(GPUS, H100=replace(GPUS["H100"], multiprocessors=2)):
        yield


def heads(masking="scores = Identity(scaled)", head_dim=64, kv_heads=3, scale=0.125, fill=-60000):
    """Three heads that lie side by side in each token's row, as after a projection."""
    padding = ", bool[2, 1, 1, T] is_token" * ("is_token" in masking)
    return parse(
        f"""
        g (float16[2, S, 3, {head_dim}] q, float16[2, T, {kv_heads}, {head_dim}] k,
           float16[2, T, {kv_heads}, {head_dim}] v{padding}) => (float16[2, S, 3, {head_dim}] y)
          <int64 zero = {{0}}, int64 one = {{1}}, int64[1] axis = {{1}}> {{
            a = Transpose<perm = [0, 2, 1, 3]>(q) b = Transpose<perm = [0, 2, 3, 1]>(k)
            c = Transpose<perm = [0, 2, 1, 3]>(v)
            product = MatMul(a, b)
            scaled = Mul(product, scale)
            {masking}
            p = Softmax(scores)
            mixed = MatMul(p, c)
            y = Transpose<perm = [0, 2, 1, 3]>(mixed)
        }}""",
        scale=np.float16(scale),
        **({"fill": np.float16(fill)} if "fill" in masking else {}),
    )


def assert_heads_attend(
    device, config, masking=None, feeds=None, head_dim=64, kv_heads=3, scale=0.125, fill=-60000, **sizes
):
    """Against double precision. Returns the kernel's own source."""

    def reference(q, k, v, is_token=True):
        q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
        queries, keys = q.shape[2], k.shape[2]
        seen = np.tri(queries, keys, keys - queries, dtype=bool) if "seen" in (masking or "") else True
        scores = np.where(seen & is_token, q @ k.swapaxes(2, 3) * scale, fill)
        with np.errstate(invalid="ignore"):
            power = np.exp(scores - scores.max(-1, keepdims=True))
        return [(power / power.sum(-1, keepdims=True) @ v).swapaxes(1, 2).astype(np.float16)]

    model = heads(masking or "scores = Identity(scaled)", head_dim, kv_heads, scale, fill)
    feeds = dict(feeds or {})
    if "is_token" in (masking or ""):
        feeds["is_token"] = lambda shape: left_padded(shape)[:, None]
    with forced_attention(config):
        session = assert_matches_reference(
            model, device, "fp16", 1, feeds=feeds, reference=reference, arch="sm_90a", **sizes
        )
    (call,) = last_calls(session)
    assert "warp-specialized" in call.schedule and compile_cuda(call.source, "sm_90a").spill_bytes == 0
    return call.source.partition('extern "C"')[2]


PADDING = "scores = Where(is_token, scaled, fill)"
CAUSAL = POSITIONS + "scores = Where(seen, scaled, fill)"
CAUSAL_AND_PADDING = POSITIONS + "both = And(seen, is_token) scores = Where(both, scaled, fill)"


@pytest.mark.parametrize(
    ("tile", "head_dim"), [((192, 128), 64), ((128, 128), 80), ((128, 64), 256)], ids=str
)
def test_tma_loads_interleaved_heads_with_ragged_edges(hopper, two_sms, tile, head_dim):
    sizes = {"S": [tile[0] + 3, 3], "T": [2 * tile[1] + 5, 3]}
    assert assert_heads_attend(hopper, CONFIGS[tile], head_dim=head_dim, **sizes).count("tma_rows") == 3


def test_scores_too_large_for_the_fused_scale_have_their_tile_redone(hopper, two_sms):
    """Whole numbers, so that the products are exact and only the softmax is tried."""
    feeds = {
        x: lambda shape, seed=seed: 64 * random(*shape, dtype=np.int8, seed=seed)
        for seed, x in enumerate("qk")
    }
    assert_heads_attend(hopper, CONFIGS[192, 128], feeds=feeds, scale=1024, S=195, T=261)


def test_the_producer_evaluates_a_padding_mask(hopper, two_sms):
    source = assert_heads_attend(hopper, CONFIGS[192, 128], PADDING, head_dim=32, S=195, T=261)
    assert "in3" not in source.partition("score_mod")[2].partition("key_terms")[0]


@pytest.mark.parametrize(("tile", "fill"), [((128, 128), -60000), ((192, 64), -np.inf)], ids=str)
def test_fully_masked_rows_of_grouped_queries_have_their_tile_redone(hopper, two_sms, tile, fill):
    """The rows are the mean of all values with a finite fill, and NaN with an infinite one."""
    sizes = {"S": [135, 71, 141], "T": [135, 333, 101]}
    source = assert_heads_attend(hopper, CONFIGS[tile], CAUSAL_AND_PADDING, kv_heads=1, fill=fill, **sizes)
    assert source.count("tma_rows") == 3


def test_threads_pack_the_queries_of_heads_that_share_their_keys(hopper, two_sms):
    model = parse(
        """
        g (float16[1, 6, S, 32] q, float16[1, 2, S, 32] k, float16[1, 2, S, 32] v)
          => (float16[1, 6, S, 32] y) {
            y = Attention<is_causal = 1>(q, k, v)
        }""",
        23,
    )
    with forced_attention(CONFIGS[192, 128]):
        session = assert_matches_reference(model, hopper, "fp16", 1, arch="sm_90a", S=261)
    (call,) = last_calls(session)
    assert "copied_rows<Query" in call.source and "tma_rows<Key" in call.source
    assert compile_cuda(call.source, "sm_90a").spill_bytes == 0


def test_a_bias_on_every_score_is_loaded_ahead(hopper, two_sms):
    with forced_attention(CONFIGS[128, 128]):
        assert_attends(attention("float16"), hopper, "fp16", arch="sm_90a", S=136, T=[264, 256])


def test_threads_fill_what_tma_cannot(hopper, two_sms):
    with forced_attention(CONFIGS[128, 64]):
        assert_attends(attention("bfloat16", 20, 9), hopper, "fp32", arch="sm_90a", S=131, T=[133, 3])


def test_each_causal_tile_runs_once_and_stops_at_the_diagonal(two_sms, monkeypatch):
    """Three heads' K and V fit in a section, so the seven make sections of three, three and one."""
    monkeypatch.setattr(template, "_SECTION_BYTES", 3 * 2 * 384 * 16 * 2)
    shape = "float16[1, 7, S, 16]"
    model = parse(
        f"g ({shape} q, {shape} k, {shape} v) => ({shape} y) {{ y = Attention<is_causal = 1>(q, k, v) }}", 23
    )
    with forced_attention(CONFIGS[128, 64]):
        session = assert_matches_reference(model, "emulator", "fp16", 1, arch="sm_90a", S=384)
    runs, blocks, mmas_per_block = 2, 7 * (1 + 2 + 3), 2 * 128 * 128 * 16 // (16 * 8 * 16)
    assert counters_of(session).tensor_core_instructions == runs * blocks * mmas_per_block


@pytest.mark.parametrize(("masking", "head_dim"), [(CAUSAL, 128), (PADDING, 64)], ids=["causal", "padding"])
def test_the_softmax_runs_while_a_gemm_is_in_flight(masking, head_dim):
    """ptxas waits after each wgmma if code touches its registers too early. The emulator cannot tell."""
    shapes = dict.fromkeys("qkv", (2, 8192, 3, head_dim))
    (source,) = describe(heads(masking, head_dim), "sm_90a", "fp16", shapes).kernels.values()
    kernel = compile_cuda(source, "sm_90a")
    body = sass.main_loop(sass.disassemble(kernel.cubin_path), sass.multiply_adds).body
    waits = [place for place, x in enumerate(body) if x.opcode.startswith("WARPGROUP.DEPBAR")]
    assert [body[x].operands for x in waits] == ["gsb0, 0x1", "gsb0, 0x0"]
    exponentials = [place for place, x in enumerate(body) if x.opcode == "MUFU.EX2"]
    assert exponentials and all(waits[0] < x < waits[1] for x in exponentials)
    # setmaxnreg would wait for ever if the block had been launched with fewer registers.
    threads = int(source.partition("__launch_bounds__(")[2].partition(",")[0])
    assert (kernel.registers, kernel.spill_bytes) == ({384: 168, 512: 128}[threads], 0)


@pytest.mark.parametrize(
    ("changes", "is_chosen"),
    [
        ({}, True),
        ({"head_dim": 64, "v_head_dim": 64}, True),
        ({"head_dim": 256, "v_head_dim": 256}, True),
        ({"queries": 16, "batch": 4096}, False),
        ({"queries": 512, "batch": 12}, False),
        ({"loads_asynchronously": False}, False),
        ({"fastest_math": Math.TF32, "element_bytes": 4}, False),
    ],
    ids=str,
)
def test_it_is_chosen_for_long_sequences_that_fill_the_gpu(changes, is_chosen):
    problem = AttentionProblem(
        batch=64,
        queries=4096,
        head_dim=128,
        v_head_dim=128,
        fastest_math=Math.HALF,
        element_bytes=2,
        loads_per_score=0,
        loads_asynchronously=True,
    )._replace(**changes)
    arch = arch_named("sm_90a")
    assert choose(problem, arch).is_specialized == is_chosen
    assert not choose(
        problem, replace(arch, distrusted=frozenset([Family.SPECIALIZED_ATTENTION]))
    ).is_specialized


def test_tma_is_not_given_more_axes_than_a_tensor_map_has():
    shape = "float16[2, 3, 2, S, 2, 16]"
    model = parse(f"""
        g ({shape} q, {shape} k, {shape} v) => (float16[2, 3, 2, 2, S, 16] y) {{
            a = Transpose<perm = [0, 1, 2, 4, 3, 5]>(q) b = Transpose<perm = [0, 1, 2, 4, 5, 3]>(k)
            c = Transpose<perm = [0, 1, 2, 4, 3, 5]>(v)
            scores = MatMul(a, b) p = Softmax(scores) y = MatMul(p, c)
        }}""")
    with forced_attention(CONFIGS[128, 64]):
        (call,) = calls_of(*planned(model, random_feeds(model, S=9), arch="sm_90a"))
    assert "= copied_rows" in call.source and "= tma_rows" not in call.source
