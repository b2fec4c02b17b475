"""Hopper's persistent, warp-specialized GEMM."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._emulator import Machine
from onnxfuse._targets.cuda import arch
from onnxfuse._targets.cuda.codegen.gemm.config import PERSISTENT_GEMM_CONFIGS
from onnxfuse._targets.cuda.codegen.gemm.mainloop import sm90_persistent
from onnxfuse._targets.cuda.codegen.gemm.problem import K_TILE_BYTES
from onnxfuse._targets.cuda.runtime import emulated
from onnxfuse._toolchain import compile_cuda, nvrtc
from tests.fusion.test_grouped_reductions import RMS_NORM, after_a_convolution, grouped
from tests.kernels.inspection import (
    ARITHMETICS,
    calls_of,
    forced_gemm,
    last_calls,
    last_schedules,
    planned,
    shown,
)
from tests.kernels.test_gemm import product
from tests.kernels.test_gemv import four_bit_siblings
from tests.ops.codes import E4M3, any_codes, codes
from tests.support import assert_matches_reference, parse, random

LARGEST, _, COOPERATIVE, PING_PONG, SMALL_PING_PONG, _, SPLIT, SMALL_SPLIT = PERSISTENT_GEMM_CONFIGS
FLOAT_MAX = np.finfo(np.float32).max


@pytest.fixture
def few_blocks(monkeypatch):
    """An emulated GPU of two SMs, so that each block takes several tiles of a small product."""
    monkeypatch.setitem(arch.GPUS, "H100", replace(arch.GPUS["H100"], multiprocessors=2))


def check(config, model, device, precision="tf32", split=False, **checks):
    """Returns the words of the schedules."""
    with forced_gemm(config, split):
        session = assert_matches_reference(model, device, precision, arch="sm_90a", **checks)
    assert not any(compile_cuda(call.source, "sm_90a").spill_bytes for call in last_calls(session))
    return last_schedules(session)


def arithmetic_for(config):
    return "fp32" if config.splits_operands else "fp16"


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize(
    "config",
    [replace(x, cluster=2) if x in (LARGEST, PING_PONG) else x for x in PERSISTENT_GEMM_CONFIGS],
    ids=shown,
)
def test_every_config_takes_several_ragged_tiles_in_each_block(hopper, config):
    element, dtype, precision = ARITHMETICS[arithmetic_for(config)]
    model, reference = product(element, transposed_b=True)
    tile_k = K_TILE_BYTES // np.dtype(dtype).itemsize
    # Three tiles of M leave a cluster one that is empty. Then a K shorter than the pipeline.
    sizes = {"M": [259, 131], "N": [config.tile_n + 8, 8], "K": [tile_k * config.stages + 8, 16]}
    words = check(config, model, hopper, precision, launches=1, reference=reference, **sizes)
    assert "persistent" in words and "TMA stores" in words


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize("seed", [1, 2])
def test_the_order_of_blocks_and_warps_does_not_matter(monkeypatch, seed):
    monkeypatch.setattr(emulated, "Machine", functools.partial(Machine, seed=seed))
    model, reference = product("float16", transposed_b=True)
    check(replace(PING_PONG, cluster=2), model, "emulator", "fp32", reference=reference, M=259, N=136, K=136)


@pytest.mark.parametrize("config", [COOPERATIVE, SMALL_PING_PONG, SPLIT], ids=shown)
def test_k_is_split_where_the_tiles_do_not_fill_the_gpu(hopper, config):
    element, _, precision = ARITHMETICS[arithmetic_for(config)]
    model, reference = product(element, transposed_b=True)
    assert "split-K" in check(config, model, hopper, precision, True, reference=reference, M=131, N=24, K=456)


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize(
    ("config", "arithmetic", "transposed_a", "right"),
    [
        (SMALL_PING_PONG, "fp16", False, "weight"),
        (COOPERATIVE, "bf16", True, "input"),
        (COOPERATIVE, "tf32", False, "weight"),
        (SMALL_SPLIT, "fp32", True, "weight"),
    ],
    ids=lambda x: x if isinstance(x, bool) else shown(x),
)
def test_the_producers_threads_copy_what_tma_cannot(hopper, config, arithmetic, transposed_a, right):
    element, dtype, precision = ARITHMETICS[arithmetic]
    weights = {"b": random(202, 70, dtype=dtype), "c": random(70, dtype=dtype)} if right == "weight" else {}
    model, reference = product(element, transposed_a, **weights)
    words = check(config, model, hopper, precision, launches=1, reference=reference, M=392, N=70, K=202)
    assert "TMA stores" not in words


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize(
    ("config", "precision"), [(SMALL_PING_PONG, "fp16"), (SMALL_SPLIT, "fp32")], ids=shown
)
def test_convolutions_and_batches_with_a_residual(hopper, config, precision):
    model = parse(
        """
        g (float[4, 16, 9, 8] image, float[3, 2, 40, 32] a, float[2, 24, 32] b, float[2, 40, 24] skip)
          => (float[4, 40, 9, 8] y, float[3, 2, 40, 24] z) {
            y = Conv<pads = [1, 1, 1, 1]>(image, filters)
            turned = Transpose<perm = [0, 2, 1]>(b)
            p = MatMul(a, turned)
            z = Add(p, skip)
        }""",
        filters=random(40, 16, 3, 3),
    )
    check(config, model, hopper, precision, launches=2)


@pytest.mark.usefixtures("few_blocks")
def test_the_producer_splits_a_b_that_it_has_dequantized(hopper):
    check(SMALL_SPLIT, four_bit_siblings("MatMulNBits"), hopper, "fp32", launches=1, M=140)


@pytest.mark.usefixtures("few_blocks")
def test_tma_stores_siblings_and_a_gated_product_from_an_epilogue_that_is_not_unrolled(hopper, monkeypatch):
    monkeypatch.setattr(sm90_persistent, "_MAX_UNROLLED_INSTRUCTIONS", 0)
    model = parse(
        """
        g (float[M, 48] x, float[M, 64] skip) => (float[M, 64] y, float[M, 40] gated) {
            p = MatMul(x, w)
            y = Add(p, skip)
            gate = MatMul(x, w_gate)
            up = MatMul(x, w_up)
            opened = Sigmoid(gate)
            gated = Mul(opened, up)
        }""",
        w=random(48, 64),
        w_gate=random(48, 40, seed=1) / 7,
        w_up=random(48, 40, seed=2),
    )
    assert "TMA stores" in check(SMALL_PING_PONG, model, hopper, launches=1, M=133)


@pytest.mark.usefixtures("few_blocks")
def test_groups_are_reduced_in_a_tile_and_across_tiles(hopper):
    normed = grouped([0, -1, 16], [2], RMS_NORM, columns=144)
    assert "in the tile" in check(replace(COOPERATIVE, stages=4), normed, hopper, launches=1, M=259)
    pooled = after_a_convolution("y = GlobalAveragePool(active)", "float[N, 40, 1, 1] y")
    assert "across tiles" in check(replace(SMALL_SPLIT, stages=5), pooled, hopper, "fp32", N=3, H=13, W=11)


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize(("config", "dtype", "zero"), [(PING_PONG, np.uint8, 3), (COOPERATIVE, E4M3, 0)])
def test_codes_are_multiplied(hopper, config, dtype, zero):
    weight, element = (
        codes(dtype if dtype == E4M3 else np.int8, 400, 72),
        np.dtype(dtype).name.replace("_", ""),
    )
    model = parse(
        f"""
        g ({element}[M, 400] a) => (float[M, 72] y) <float scale = {{0.125}}> {{
            left = DequantizeLinear(a, scale, zero)
            right = DequantizeLinear(w, scale)
            y = MatMul(left, right)
        }}""",
        21,
        w=weight,
        zero=np.array(zero, dtype),
    )

    def reference(a):
        return [(a.astype(np.float32) - zero) @ weight.astype(np.float32) / 64]

    check(config, model, hopper, launches=1, feeds={"a": any_codes(dtype)}, reference=reference, M=259)


@pytest.mark.parametrize(
    ("fields", "rule"),
    [({"warps_m": 4}, "8 warps"), ({"tile_m": 64}, "64 or 128 rows"), ({"cluster": 4}, "clusters, of 2")],
)
def test_a_config_that_it_cannot_run_is_refused(fields, rule):
    with pytest.raises(ValueError, match=rule):
        replace(LARGEST, **fields)


def split_product(device, a, b, split_k=False):
    model, _ = product("float", transposed_b=True)
    with forced_gemm(SPLIT, split_k):
        feeds = {"a": a, "b": b, "c": np.zeros(len(b), np.float32)}
        return InferenceSession(model, device, arch="sm_90a").run(None, feeds)[0]


@pytest.mark.parametrize(("depth", "scale"), [(64, 1e-30), (64, 1e30), (2048, 1)])
def test_split_operands_err_by_a_few_last_places(hopper, depth, scale):
    a, b = random(32, depth) * np.float32(scale), random(32, depth, seed=1)
    exact = a.astype(np.float64) @ b.T.astype(np.float64)
    assert np.linalg.norm(split_product(hopper, a, b) - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("split_k", [False, True])
def test_the_edges_of_the_range_come_out_as_in_float32(hopper, split_k):
    a, b = random(136, 136) / 8, random(40, 136, seed=1) / 8
    nan = np.uint32(0x7F800001).view(np.float32)
    pairs = [(np.inf, 1 - 2**-13), (1.1, -np.inf), (np.inf, 0), (np.inf, 1e-42), (FLOAT_MAX, 0.5)]
    pairs += [(0.25, -FLOAT_MAX), (1.0001e30, 0.9999e30), (nan, 1)]
    for i, (left, right) in enumerate(pairs):
        a[19 * i, 17 * i], b[5 * i, 17 * i] = left, right
    with np.errstate(all="ignore"):
        expected = (a.astype(np.float64)[:, None] * b.astype(np.float64)).sum(axis=2).astype(np.float32)
    np.testing.assert_allclose(split_product(hopper, a, b, split_k), expected, rtol=1e-5, atol=1e-6)


def large_product(arithmetic):
    element, dtype, precision = ARITHMETICS[arithmetic]
    model, _ = product(element, transposed_b=True)
    shapes = {"a": (8192, 4096), "b": (4096, 4096), "c": (4096,)}
    feeds = {name: np.broadcast_to(dtype(0), shape) for name, shape in shapes.items()}
    (call,) = calls_of(*planned(model, feeds, arch="sm_90a", precision=precision))
    return call


@pytest.mark.parametrize("arithmetic", ["fp16", "fp32"])
def test_a_large_product_is_persistent_and_ptxas_keeps_its_pipeline(arithmetic):
    """ptxas says so if it serializes wgmma or ignores setmaxnreg, whose sums rely on 168 registers."""
    call = large_product(arithmetic)
    assert "persistent" in call.schedule and call.grid == (132, 1, 1)
    *_, log = nvrtc._run_nvrtc(call.source, ["-arch=sm_90a", *nvrtc._OPTIONS])
    assert "Used 168 registers" in log and " 0 bytes spill stores" in log
    assert "serialized" not in log and "setmaxnreg" not in log


@pytest.mark.parametrize(
    ("distrusted", "words"),
    [(None, "multicast"), ("cluster_multicast", "persistent"), ("persistent_gemm", "wgmma")],
)
def test_a_distrusted_family_gives_way_to_the_one_before(monkeypatch, distrusted, words):
    monkeypatch.setenv("ONNXFUSE_DISTRUST", distrusted or "")
    schedule = large_product("fp16").schedule
    assert next(x for x in ("multicast", "persistent", "wgmma") if x in schedule) == words
