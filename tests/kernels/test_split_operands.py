"""float32 on tensor cores: as accurate as multiply-adds, and the same at the edges of the range."""

import dataclasses
import re

import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._targets.cuda.codegen.attention.config import SPLIT_ATTENTION_CONFIGS
from onnxfuse._targets.cuda.codegen.gemm.config import GEMM_CONFIGS
from onnxfuse._targets.cuda.codegen.gemm.problem import Mainloop
from onnxfuse._toolchain import compile_cuda
from tests.kernels import test_attention
from tests.kernels.inspection import (
    calls_of,
    counters_of,
    forced_attention,
    forced_gemm,
    last_schedules,
    planned,
    shown,
)
from tests.kernels.test_attention import assert_attends, attention
from tests.kernels.test_gemm import product
from tests.support import assert_close, assert_matches_reference, parse, random

SPLIT_TILINGS = [
    dataclasses.replace(x, mainloop=Mainloop.SPLIT_MMA) for x in GEMM_CONFIGS if x.acc_per_thread <= 64
]
SMALL, WORDS = SPLIT_TILINGS[-3], "float split for tensor cores"
LARGEST = np.finfo(np.float32).max
MATMUL = parse("g (float[M, K] a, float[K, N] b) => (float[M, N] y) { y = MatMul(a, b) }")


def multiplied(device, a, b, split_k=False):
    with forced_gemm(SMALL, split_k):
        return InferenceSession(MATMUL, device).run(None, {"a": a, "b": b})[0]


@pytest.mark.parametrize("config", SPLIT_TILINGS, ids=shown)
def test_every_config_handles_ragged_edges(ptx_device, config):
    model, reference = product("float", transposed_b=True)
    sizes = {"M": [config.tile_m + 3, 1], "N": [config.tile_n + 8, 8], "K": [32 * (config.stages + 1) + 8, 8]}
    with forced_gemm(config):
        session = assert_matches_reference(model, ptx_device, launches=1, reference=reference, **sizes)
    assert WORDS in last_schedules(session)


@pytest.mark.parametrize("schedule", SPLIT_ATTENTION_CONFIGS[1:], ids=shown)
def test_every_attention_schedule_handles_ragged_edges(ptx_device, schedule):
    with forced_attention(schedule):
        assert_attends(
            attention("float", 40, 80 if schedule.warp_queries * schedule.warp_keys <= 512 else 16),
            ptx_device,
            "fp32",
            S=schedule.queries + 3,
            T=2 * schedule.keys + 5,
        )


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("depth", [64, 4096])
def test_the_error_is_a_few_last_places_at_any_k_and_scale(ptx_device, depth, scale):
    a, b = random(32, depth) * np.float32(scale), random(depth, 32)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert np.linalg.norm(multiplied(ptx_device, a, b) - exact) < 1e-6 * np.linalg.norm(exact)


def test_a_long_sum_of_positive_terms_does_not_fall_short(ptx_device):
    """Left to the tensor cores, which truncate, it would by 1e-4."""
    a, b = np.abs(random(32, 16384)), np.abs(random(16384, 32))
    errors = multiplied(ptx_device, a, b) / (a.astype(np.float64) @ b.astype(np.float64)) - 1
    assert abs(errors.mean()) < 5e-7 and np.abs(errors).max() < 3e-6


@pytest.mark.parametrize("split_k", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        (np.inf, 1),  # the right one's low part is zero
        (np.inf, 1 - 2**-13),  # and here negative
        (1.1, -np.inf),
        (np.inf, 0),
        (np.inf, 1e-42),
        (LARGEST, 0.5),  # it rounds to infinity in tf32
        (0.25, -LARGEST),
        (1.0001e30, 0.9999e30),  # so do the corrections
        *((x, 1) for x in np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001]).view(np.float32)),
    ],
)
def test_the_edges_of_the_range_come_out_as_in_float32(ptx_device, left, right, split_k):
    a, b = random(40, 136) / 8, random(136, 40) / 8
    a[35, 70], b[70, 3] = left, right
    with np.errstate(all="ignore"):
        expected = (a.astype(np.float64)[:, :, None] * b.astype(np.float64)).sum(axis=1).astype(np.float32)
    np.testing.assert_allclose(multiplied(ptx_device, a, b, split_k), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "value"), [("k", -np.inf), ("k", -LARGEST), ("v", np.inf), ("v", LARGEST), ("v", np.nan)]
)
def test_attention_at_the_edges_of_the_range(ptx_device, name, value):
    feeds = {"q": np.abs(random(2, 19, 32)) / 8, "k": random(2, 70, 32), "v": random(2, 70, 32, seed=1)}
    feeds["bias"] = np.zeros((19, 70), np.float32)
    feeds[name][1, 40, 5] = value
    with forced_attention(SPLIT_ATTENTION_CONFIGS[3]):
        (y,) = InferenceSession(attention("float"), ptx_device).run(None, feeds)
    (expected,) = test_attention.reference(**feeds)
    assert np.isfinite(expected[..., :5]).all()
    assert_close(y, expected)


def test_it_takes_twice_the_tensor_core_instructions_of_tf32():
    """A bfloat16 instruction has twice the depth of a tf32 one, and takes as long."""
    counts = {}
    for precision, loop in (("fp32", Mainloop.SPLIT_MMA), ("tf32", Mainloop.MMA)):
        with forced_gemm(dataclasses.replace(SMALL, mainloop=loop)):
            session = InferenceSession(MATMUL, "emulator", precision)
            session.run(None, {"a": random(32, 64), "b": random(64, 32)})
        counts[precision] = counters_of(session).tensor_core_instructions
    assert counts["fp32"] == 2 * counts["tf32"] > 0


def test_ieee_keeps_all_24_bits_of_each_product(ptx_device):
    a, b = np.eye(256, dtype=np.float32)[::-1].copy(), random(256, 256)
    for precision, bound in (("ieee", 0), ("fp32", 2**-19)):
        session = InferenceSession(MATMUL, ptx_device, precision)
        np.testing.assert_allclose(session.run(None, {"a": a, "b": b})[0], b[::-1], rtol=bound)
        assert (WORDS in last_schedules(session)) == (precision == "fp32")


def default_call(model, arch, **shapes):
    feeds = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
    return calls_of(*planned(model, feeds, arch=arch))[-1]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_90a"])
@pytest.mark.slow
def test_large_products_convolutions_and_attention_split_by_default_and_do_not_spill(arch):
    convolution = parse(
        "g (float[32, 64, 56, 56] x) => (float[32, 128, 56, 56] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }",
        w=random(128, 64, 3, 3),
    )
    heads = dict.fromkeys("qkv", (2, 4096, 64))
    for call in (
        default_call(MATMUL, arch, a=(2048, 2048), b=(2048, 2048)),
        default_call(convolution, arch, x=(32, 64, 56, 56)),
        default_call(attention("float", 64, 64), arch, **heads, bias=(4096, 4096)),
    ):
        compiled = compile_cuda(call.source, arch)
        types = re.findall(r"mma(?:_async)?\.sync\S+\.f32\.(\w+)\.", compiled.ptx)
        assert types.count("tf32") == types.count("bf16") > 0
        assert compiled.spill_bytes == 0


@pytest.mark.parametrize(
    ("arch", "rows", "depth", "columns"),
    [
        ("sm_80", 1, 4096, 4096),
        ("sm_80", 37, 24, 19),
        ("sm_75", 2048, 2048, 2048),
        ("sm_120", 2048, 2048, 2048),
    ],
    ids=["bound by memory", "bound by the launch", "no tf32", "slow tensor cores"],
)
def test_multiply_adds_stay_where_they_are_as_fast(arch, rows, depth, columns):
    model, _ = product("float", transposed_b=True)
    call = default_call(model, arch, a=(rows, depth), b=(columns, depth), c=(columns,))
    assert "float arithmetic" in call.schedule
