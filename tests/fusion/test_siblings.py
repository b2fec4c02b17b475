"""Products that share an operand run as one."""

import numpy as np
import pytest

from onnxfuse._targets.cuda.codegen.gemm.config import GEMM_CONFIGS
from tests.kernels.inspection import forced_gemm
from tests.support import assert_matches_reference, parse, random, refusals, regions

SHAPES = {"u": (72, 40), "v": (72, 40), "w": (72, 13)}
WEIGHTS = {name: random(*shape, seed=seed) / 8 for seed, (name, shape) in enumerate(SHAPES.items())}
INPUTS = "float[M, 72] x, float[72, 40] u, float[72, 40] v, float[72, 13] w"
weights_or_inputs = pytest.mark.parametrize("weights", [WEIGHTS, {}], ids=["weights", "inputs"])


def projections(**weights):
    return parse(
        f"""
        g ({INPUTS}, float[40] bias) => (float[M, 40] q, float[40, M] k, float[M, 13] value) {{
            p = MatMul(x, u)
            q = Add(p, bias)
            keys = MatMul(x, v)
            k = Transpose(keys)
            value = MatMul(x, w)
        }}""",
        **weights,
    )


def gated(**weights):
    return parse(
        f"""
        g ({INPUTS}) => (float[M, 40] y) {{
            gate = MatMul(x, u)
            share = Sigmoid(gate)
            active = Mul(gate, share)
            up = MatMul(x, v)
            y = Mul(active, up)
        }}""",
        **weights,
    )


@weights_or_inputs
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_projections_of_different_widths_keep_their_own_epilogues(device, weights, precision):
    assert [kind for kind, _ in regions(projections(**weights))] == ["gemm"]
    assert_matches_reference(projections(**weights), device, precision, launches=1, M=[1, 77])


@weights_or_inputs
def test_gate_and_up_meet_in_the_epilogue(device, weights):
    assert regions(gated(**weights)) == [("gemm", ["MatMul", "Sigmoid", "Mul", "MatMul", "Mul"])]
    assert_matches_reference(gated(**weights), device, launches=1, M=[1, 77])


@pytest.mark.parametrize("config", GEMM_CONFIGS[1::2], ids=str)
@pytest.mark.parametrize("model", [gated(**WEIGHTS), projections(**WEIGHTS)], ids=["gated", "projections"])
def test_tiles_of_every_shape_straddle_the_siblings(ptx_device, model, config):
    with forced_gemm(config, split=True):
        assert_matches_reference(model, ptx_device, "tf32", launches=1, M=config.tile_m + 3)


def test_the_halves_of_one_product_meet_in_the_epilogue(device):
    model = parse(
        """
        g (float[M, 72] x) => (float[M, 20] y) {
            both = MatMul(x, u)
            gate, up = Split<axis = 1, num_outputs = 2>(both)
            share = Sigmoid(gate)
            y = Mul(share, up)
        }""",
        u=WEIGHTS["u"],
    )
    assert_matches_reference(model, device, launches=1, M=[1, 77])


def test_a_weight_that_is_overridden_replaces_its_part_of_the_joined_one(device):
    model = gated()
    model.graph.initializer.extend(gated(**WEIGHTS).graph.initializer)
    assert_matches_reference(model, device, launches=1, M=5)
    assert_matches_reference(model, device, launches=1, feeds={"v": np.ones((72, 40), np.float32)}, M=5)


def test_convolutions_of_one_image_with_one_window_run_as_one(device):
    model = parse(
        """
        g (float[N, 8, 5, 6] x) => (float[N, 4, 5, 6] a, float[N, 12, 5, 6] b) {
            a = Conv<pads = [1, 1, 1, 1]>(x, v)
            b = Conv<pads = [1, 1, 1, 1]>(x, w)
        }""",
        v=random(4, 8, 3, 3),
        w=random(12, 8, 3, 3),
    )
    assert_matches_reference(model, device, launches=1, N=[1, 3])


def test_products_that_read_one_tensor_differently_are_refused():
    model = parse("""
        g (float[16, 16] x, float[16, 8] v, float[16, 8] w) => (float[16, 8] a, float[16, 8] b) {
            a = Gemm(x, v)
            b = Gemm<transA = 1>(x, w)
        }""")
    assert refusals(model) == [
        "gemm | gemm not fused at b: GEMMs share a kernel only if they share an operand"
    ]
    assert_matches_reference(model, launches=2)


def test_siblings_of_varying_width_are_refused():
    model = parse("""
        g (float[9, 16] x, float[16, N] v, float[16, 8] w) => (float[9, N] a, float[9, 8] b) {
            a = MatMul(x, v)
            b = MatMul(x, w)
        }""")
    assert refusals(model) == [
        "gemm | gemm not fused at b: GEMMs share a kernel only if each N is a constant"
    ]
    assert_matches_reference(model, launches=2, N=[3, 50])
