"""MatMulNBits at accuracy_level=4, where the cpu device rounds activations to int8."""

import ml_dtypes
import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._graph.io.load import load_model
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.shortcuts import with_int8_activations, without_shortcuts
from tests.kernels.inspection import last_calls, weights_of
from tests.ops.codes import codes
from tests.support import assert_matches_reference, parse, random


def weights(name, k, n, bits, block, zeros="none"):
    blocks = -(-k // block)
    found = {f"{name}_codes": codes(np.uint8, n, blocks, block * bits // 8)}
    found[f"{name}_scales"] = random(n * blocks) / 2**bits
    if zeros == "packed":
        found[f"{name}_zeros"] = codes(np.uint8, n * -(-blocks * bits // 8))
    elif zeros == "real":
        found[f"{name}_zeros"] = random(n * blocks) + 2 ** (bits - 1)
    return found


def product(name, x, k, n, bits, block, zeros="none", level=4):
    own = weights(name, k, n, bits, block, zeros)
    attributes = f"K = {k}, N = {n}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    return f"{name} = com.microsoft.MatMulNBits<{attributes}>({x}, {', '.join(own)})", own


def model_of(k, *products, last="y = Identity(a)", outputs="float[M, ?] y"):
    nodes = " ".join(text for text, _ in products)
    constants = {name: x for _, own in products for name, x in own.items()}
    return parse(f"g (float[M, {k}] x) => ({outputs}) {{ {nodes} {last} }}", **constants)


def rounding_reference(model):
    rounding = with_int8_activations(load_model(model))
    return lambda **feeds: list(outputs_of(rounding, feeds).values())


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, "none"), (8, 256, "packed")])
def test_every_height_and_several_blocks_of_k(instructions, bits, block, zeros):
    model = model_of(1280, product("a", "x", 1280, 70, bits, block, zeros))
    session = assert_matches_reference(
        model, "cpu", reference=rounding_reference(model), M=[*range(1, 14), 131]
    )
    assert f"GEMM_BLOCKS{bits}" in last_calls(session)[0].source.partition("KERNEL_ARGS")[2]
    assert sum(x.nbytes for x in weights_of(session)) < 1280 * 96 * (bits + 1.1) / 8


@pytest.mark.parametrize(("block", "zeros"), [(16, "packed"), (64, "packed")])
def test_siblings_with_zero_points(block, zeros):
    products = (product(name, "x", 192, n, 4, block, zeros) for name, n in {"a": 40, "b": 40, "c": 9}.items())
    model = model_of(192, *products, last="y = Mul(a, b)", outputs="float[M, 40] y, float[M, 9] c")
    assert_matches_reference(model, "cpu", reference=rounding_reference(model), launches=1, M=[1, 20])


@pytest.mark.parametrize(("bits", "block", "zeros"), [(8, 32, "none"), (4, 64, "none"), (4, 32, "real")])
def test_a_sibling_of_another_kind_changes_neither_s_arithmetic(bits, block, zeros):
    products = product("a", "x", 128, 40, 4, 32), product("c", "x", 128, 24, bits, block, zeros)
    model = model_of(128, *products, outputs="float[M, 40] y, float[M, 24] c")
    assert_matches_reference(model, "cpu", reference=rounding_reference(model), launches=2, M=[3])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_scales_that_16_bits_hold_are_stored_in_them(half):
    text, own = product("a", "x", 1280, 64, 4, 32)
    own["a_scales"] = own["a_scales"].astype(half).astype(np.float32)
    model = model_of(1280, (text, own))
    session = assert_matches_reference(model, "cpu", reference=rounding_reference(model), M=[1, 7])
    assert sum(x.nbytes for x in weights_of(session)) == own["a_codes"].nbytes + 2 * own["a_scales"].size


@pytest.mark.parametrize(("bits", "block"), [(8, 256), (4, 256), (4, 32)])
def test_the_largest_codes_do_not_saturate(instructions, bits, block):
    text, own = product("a", "x", 256, 16, bits, block)
    own["a_codes"][:] = 255
    model = model_of(256, (text, own))
    feeds = {"x": lambda shape: np.ones(shape) * [[1], [-1]]}
    assert_matches_reference(model, "cpu", feeds=feeds, reference=rounding_reference(model), M=2)


def test_special_values_stay_in_their_rows():
    model = model_of(64, product("a", "x", 64, 8, 4, 32))
    x = random(5, 64)
    x[0], x[1, 3], x[2, 40] = 0, np.nan, np.inf
    x[3] *= 1e-30
    (y,), (expected,) = InferenceSession(model, "cpu").run(None, {"x": x}), rounding_reference(model)(x=x)
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
    np.testing.assert_allclose(y[3:], expected[3:], rtol=1e-3)


@pytest.mark.parametrize(("k", "level"), [(64, 0), (64, 3), (72, 4)])
def test_other_levels_and_ragged_blocks_keep_their_activations(k, level):
    model = model_of(k, product("a", "x", k, 8, 4, 32, level=level))
    exact = without_shortcuts(load_model(model))[0]
    assert_matches_reference(
        model, "cpu", reference=lambda x: list(outputs_of(exact, {"x": x}).values()), M=3
    )
