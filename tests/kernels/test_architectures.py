"""Hopper's own kernels, Turing's, and the limits of every architecture."""

import numpy as np
import pytest

from onnxfuse._emulator.targets import SHARED_KIB_PER_BLOCK
from onnxfuse._targets.cuda.arch import ARCHITECTURES
from onnxfuse._targets.cuda.codegen.attention.config import WGMMA_ATTENTION_CONFIGS
from onnxfuse._targets.cuda.codegen.gemm.config import (
    GEMM_CONFIGS,
    GEMV_TILE_M,
    GEMV_TILE_N,
    PERSISTENT_GEMM_CONFIGS,
    WGMMA_GEMM_CONFIGS,
    gemv_config,
)
from onnxfuse._targets.cuda.codegen.gemm.problem import K_TILE_BYTES
from onnxfuse._toolchain import compile_cuda, nvrtc
from tests.fusion.test_quantized_gemms import integer_product
from tests.kernels.inspection import (
    ARITHMETICS,
    calls_of,
    forced_attention,
    forced_gemm,
    last_calls,
    last_schedules,
    planned,
    shown,
)
from tests.kernels.test_attention import assert_attends, attention
from tests.kernels.test_gemm import product
from tests.kernels.test_gemv import four_bit_siblings
from tests.kernels.test_source import every_template
from tests.ops.codes import E4M3, any_codes, codes
from tests.support import assert_matches_reference, parse, random

SMALL_WGMMA = WGMMA_GEMM_CONFIGS[-2]


@pytest.mark.parametrize("config", WGMMA_GEMM_CONFIGS, ids=shown)
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16"])
def test_every_wgmma_config_is_fed_by_tma_past_ragged_edges(hopper, config, arithmetic):
    element, dtype, precision = ARITHMETICS[arithmetic]
    model, reference = product(element, transposed_b=True)
    depth = K_TILE_BYTES // np.dtype(dtype).itemsize * (2 * config.stages + 1) + 8
    checks = {"launches": 1, "reference": reference, "arch": "sm_90a"}
    with forced_gemm(config):
        sizes = {"M": [config.tile_m + 3, 9], "N": [config.tile_n + 8, 8], "K": [depth, 16]}
        session = assert_matches_reference(model, hopper, precision, **checks, **sizes)
    assert "wgmma fed by TMA" in last_schedules(session)
    with forced_gemm(config, split=True):
        assert_matches_reference(model, hopper, precision, **checks, M=19, N=24, K=depth)


@pytest.mark.parametrize("depth", [200, 71], ids=["aligned", "odd"])
@pytest.mark.parametrize("transposed_a", [False, True])
@pytest.mark.parametrize(("arithmetic", "right"), [("tf32", "weight"), ("fp16", "weight"), ("bf16", "input")])
def test_threads_copy_for_wgmma_what_tma_cannot(hopper, arithmetic, right, transposed_a, depth):
    element, dtype, precision = ARITHMETICS[arithmetic]
    weights = {"b": random(depth, 72, dtype=dtype), "c": random(72, dtype=dtype)} if right == "weight" else {}
    model, reference = product(element, transposed_a, **weights)
    with forced_gemm(SMALL_WGMMA):
        assert_matches_reference(
            model, hopper, precision, 1, reference=reference, arch="sm_90a", M=72, N=72, K=depth
        )


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_wgmma_takes_convolutions_batches_and_computed_operands(hopper, precision):
    model = parse(
        """
        g (float[2, 16, 9, 8] image, float[3, 2, 40, 32] a, float[2, 24, 32] b)
          => (float[2, 40, 9, 8] y, float[3, 2, 40, 24] z) {
            y = Conv<pads = [1, 1, 1, 1]>(image, filters)
            turned = Transpose<perm = [0, 2, 1]>(b)
            z = MatMul(a, turned)
        }""",
        filters=random(40, 16, 3, 3),
    )
    with forced_gemm(SMALL_WGMMA):
        assert_matches_reference(model, hopper, precision, 2, arch="sm_90a")
        assert_matches_reference(four_bit_siblings("MatMulNBits"), hopper, precision, 1, arch="sm_90a", M=70)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, E4M3])
def test_wgmma_multiplies_codes(hopper, dtype):
    weight, element = (
        codes(dtype if dtype == E4M3 else np.int8, 400, 72),
        np.dtype(dtype).name.replace("_", ""),
    )
    model = parse(
        f"""
        g ({element}[M, 400] a) => (float[M, 72] y) <float scale = {{0.125}}> {{
            left = DequantizeLinear(a, scale)
            right = DequantizeLinear(w, scale)
            y = MatMul(left, right)
        }}""",
        21,
        w=weight,
    )

    def reference(a):
        return [a.astype(np.float32) @ weight.astype(np.float32) / 64]

    with forced_gemm(SMALL_WGMMA):
        checks = {"feeds": {"a": any_codes(dtype)}, "reference": reference, "arch": "sm_90a"}
        assert_matches_reference(model, hopper, "tf32", 1, **checks, M=70)


@pytest.mark.parametrize("schedule", WGMMA_ATTENTION_CONFIGS, ids=shown)
@pytest.mark.parametrize(
    ("element", "depth", "width"),
    [
        ("float16", 64, 64),
        ("float16", 128, 128),
        ("float16", 24, 9),
        ("float16", 32, 32),
        ("float16", 80, 40),
        ("bfloat16", 96, 96),
    ],
)
def test_attention_on_wgmma(hopper, schedule, element, depth, width):
    sizes = {"S": [schedule.queries + 3, 1], "T": [3 * schedule.keys + 5, 3]}
    with forced_attention(schedule):
        assert_attends(attention(element, depth, width), hopper, "tf32", arch="sm_90a", **sizes)


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16"])
def test_ptxas_finds_no_reason_to_serialize_wgmma(arithmetic):
    """It does so, and says so, if anything touches the registers of a product that is still running."""
    element, dtype, precision = ARITHMETICS[arithmetic]
    feeds = {"image": np.zeros((32, 8, 33, 33), dtype), "tokens": np.zeros((32, 1024), np.int64)}
    with forced_gemm(SMALL_WGMMA):
        calls = calls_of(
            *planned(every_template(element, dtype, 64), feeds, arch="sm_90a", precision=precision)
        )
    sources = {x.source for x in calls if "wgmma.mma_async" in x.source}
    assert len(sources) >= 2
    for source in sources:
        *_, log = nvrtc._run_nvrtc(source, ["-arch=sm_90a", *nvrtc._OPTIONS])
        assert "registers" in log and "serialized" not in log


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.slow
def test_every_template_runs_on_every_architecture(arch, arithmetic):
    element, dtype, precision = ARITHMETICS[arithmetic]
    assert_matches_reference(
        every_template(element, dtype, 64), "emulator", precision, arch=arch, N=1, H=12, S=70
    )


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_no_candidate_asks_for_more_shared_memory_than_the_architecture_has(arch):
    feeds = {"image": np.zeros((32, 8, 33, 33), np.float32), "tokens": np.zeros((32, 1024), np.int64)}
    partition, sizes = planned(every_template(head=128), feeds, arch=arch)
    dispatches = [
        x.forced(sizes, one) for x in partition.specializers for one in x.generator.candidates(sizes)
    ]
    calls = [call for x in dispatches for call in x.select(sizes).launches]
    most = 1024 * SHARED_KIB_PER_BLOCK[arch.removesuffix("a")]
    assert most / 4 < max(call.shared_bytes for call in calls) <= most


@pytest.mark.parametrize(
    ("config", "rows", "load"),
    [
        (GEMM_CONFIGS[-1], 40, "cp.async.cg"),
        (SMALL_WGMMA, 40, "cp.async.bulk.tensor"),
        (PERSISTENT_GEMM_CONFIGS[4], 40, "cp.async.bulk.tensor"),
        (gemv_config(GEMV_TILE_M, GEMV_TILE_N, 4), 1, "prefetch.global.L2"),
    ],
    ids=["mma", "wgmma", "persistent", "GEMV"],
)
def test_a_weight_is_on_its_way_before_the_wait_for_the_previous_kernel(hopper, config, rows, load):
    weights = {"b": random(200, 40, dtype=np.float16), "c": random(40, dtype=np.float16)}
    model, reference = product("float16", **weights)
    with forced_gemm(config):
        session = assert_matches_reference(
            model, hopper, reference=reference, arch="sm_90a", M=rows, K=200, N=40
        )
    ptx = compile_cuda(last_calls(session)[0].source, "sm_90a").ptx
    assert ptx.index(load) < ptx.rindex("griddepcontrol.wait")


def test_rows_that_an_input_picks_are_located_after_the_wait(hopper):
    model = parse(
        "g (int64[40] ids, float[9, 64] x) => (float[40, 24] y) { a = Gather(x, ids) y = MatMul(a, w) }",
        w=random(64, 24),
    )
    assert_matches_reference(model, hopper, launches=1, feeds={"ids": np.arange(40) % 9}, arch="sm_90a")


@pytest.mark.parametrize("rows", [1, 37])
def test_turing_takes_every_type(rows):
    model, checks = integer_product()
    assert "8 tensor cores" in last_schedules(assert_matches_reference(model, arch="sm_75", M=rows, **checks))
    model, reference = product("bfloat16", transposed_b=True)
    assert_matches_reference(model, reference=reference, arch="sm_75", M=rows, N=40, K=200)
    assert_matches_reference(four_bit_siblings("MatMulNBits", "float16"), arch="sm_75", M=rows)
    assert_attends(attention("bfloat16"), "emulator", "fp32", arch="sm_75", S=rows, T=70)
