"""MatMulNBits at accuracy_level=4 on a GPU, where many rows are rounded to int8 for the tensor cores."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._graph.io.load import load_model
from onnxfuse._plan.passes.int8_activations import _LEAST_ROWS as ROWS
from onnxfuse._targets.cuda.codegen.gemm.config import INT8_BLOCKS_CONFIGS as TILINGS
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.shortcuts import without_shortcuts
from tests.kernels.inspection import forced_gemm, last_calls, last_schedules, shown, weights_of
from tests.kernels.test_cpu_int8_blocks import model_of, product, rounding_reference
from tests.support import assert_matches_reference, parse, random


def assert_rounds(model, device, **options):
    session = assert_matches_reference(model, device, reference=rounding_reference(model), **options)
    gemm = last_calls(session)[-1]
    assert gemm.arithmetic == "8-bit" and "scaled in blocks" in gemm.schedule
    return session


@pytest.mark.parametrize(
    "config", [pytest.param(x, marks=pytest.mark.slow) for x in TILINGS[1:]] + [TILINGS[0]], ids=shown
)
def test_every_config_handles_ragged_edges(ptx_device, config):
    k = 128 * (config.stages + 1) + 32
    model = model_of(k, product("a", "x", k, config.tile_n + 7, 4, 32, "packed"))
    with forced_gemm(config):
        assert_rounds(model, ptx_device, launches=2, M=max(config.tile_m, ROWS) + 3)


@pytest.mark.parametrize(("bits", "block", "k"), [(4, 256, 256), (8, 64, 192)])
def test_longer_blocks_and_wider_codes(ptx_device, bits, block, k):
    assert_rounds(model_of(k, product("a", "x", k, 40, bits, block)), ptx_device, launches=2, M=ROWS)


def test_split_k(ptx_device):
    model = model_of(768, product("a", "x", 768, 24, 4, 128))
    with forced_gemm(TILINGS[-3], split=True):
        assert "split-K" in last_schedules(assert_rounds(model, ptx_device, M=ROWS))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a"])
def test_siblings_share_the_rounding_and_the_launch(arch):
    products = (product(name, "x", 192, n, 4, 64, "packed") for name, n in {"a": 40, "b": 40, "c": 9}.items())
    model = model_of(192, *products, last="y = Mul(a, b)", outputs="float[M, 40] y, float[M, 9] c")
    assert_rounds(model, "emulator", arch=arch, launches=2, M=ROWS + 1)


def test_a_prologue_over_batches_and_heads_is_rounded_with_its_rows(ptx_device):
    text, own = product("y", "merged", 96, 16, 4, 32)
    model = parse(
        f"""g (float[B, 2, S, 48] x) => (float[B, S, 16] y) {{
            t = Transpose<perm = [0, 2, 1, 3]>(x)
            merged = Reshape(t, shape)
            {text}
        }}""",
        shape=np.int64([0, 0, 96]),
        **own,
    )
    assert_rounds(model, ptx_device, B=3, S=ROWS // 2)


def test_special_values_stay_in_their_rows(ptx_device):
    model, x = model_of(64, product("a", "x", 64, 8, 4, 32)), random(ROWS, 64)
    x[0], x[1, 3], x[2, 40] = 0, np.nan, np.inf
    x[3] *= 1e-30
    (y,), (expected,) = (
        InferenceSession(model, ptx_device).run(None, {"x": x}),
        rounding_reference(model)(x=x),
    )
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
    np.testing.assert_allclose(y[3:5], expected[3:5], rtol=1e-3)


def test_a_prompt_and_a_decode_step_share_their_weights():
    session = InferenceSession(model_of(128, product("a", "x", 128, 32, 4, 32, "packed")), "emulator")
    session.run(None, {"x": random(ROWS, 128)})
    before = weights_of(session)
    session.run(None, {"x": random(1, 128)})
    assert session.stats.launches == 1 and weights_of(session) == before


@pytest.mark.parametrize(
    ("rows", "bits", "block", "zeros", "precision"),
    [
        (ROWS - 1, 4, 32, "none", "fp32"),
        (ROWS, 4, 16, "none", "fp32"),
        (ROWS, 8, 32, "packed", "fp32"),
        (ROWS, 4, 32, "none", "tf32"),
    ],
    ids=["few rows", "short blocks", "8 bits with zero points", "tf32"],
)
def test_what_keeps_its_activations(rows, bits, block, zeros, precision):
    model = model_of(64, product("a", "x", 64, 16, bits, block, zeros))
    exact = without_shortcuts(load_model(model))[0]
    assert_matches_reference(
        model,
        precision=precision,
        reference=lambda x: list(outputs_of(exact, {"x": x}).values()),
        launches=1,
        M=rows,
    )


def test_a_norm_over_heads_stays_in_the_epilogue(ptx_device):
    last = "heads = Reshape(a, shape) y = Softmax(heads)"
    text, own = product("a", "x", 64, 256, 4, 32)
    model = model_of(
        64, (text, own | {"shape": np.int64([0, 2, 128])}), last=last, outputs="float[M, 2, 128] y"
    )
    assert "groups reduced" in last_schedules(assert_rounds(model, ptx_device, launches=2, M=ROWS))
