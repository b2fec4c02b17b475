"""The cpu device's short cuts with 8-bit values, which must all be exact."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.kernels.inspection import last_calls
from tests.ops.codes import INT4, codes
from tests.support import assert_matches_reference, parse, random


def test_quantizing_rounds_as_a_division_does_next_to_every_tie(instructions):
    scales = np.float32([1, 0.1, 3, 0.016325941, np.nextafter(np.float32(2), 0), 7e-18, 1e-30])
    zeros = [np.uint8(0), np.int8(-3), np.uint8(255), np.uint8(125), np.int8(127), np.uint8(1), np.int8(0)]
    numbers = range(len(scales))
    model = parse(
        f"""g ({", ".join(f"float[N] x{i}" for i in numbers)})
           => ({", ".join(f"{zeros[i].dtype}[N] y{i}" for i in numbers)}) {{
            {" ".join(f"y{i} = QuantizeLinear(x{i}, s{i}, z{i})" for i in numbers)}
        }}""",
        **{f"s{i}": scales[i] for i in numbers},
        **{f"z{i}": zeros[i] for i in numbers},
    )
    ties = np.arange(-260, 260, dtype=np.float32) + np.float32(0.5)
    near = ((ties * scale).view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32) for scale in scales)
    inputs = [np.append(x.view(np.float32), np.float32([np.inf, -np.inf, 3e38, 1e-45, -0.0])) for x in near]
    results = InferenceSession(model, "cpu").run(None, {f"x{i}": inputs[i] for i in numbers})
    for x, scale, zero, y in zip(inputs, scales, zeros, results, strict=True):
        with np.errstate(over="ignore"):
            steps, limits = np.rint(x / scale) + zero, np.iinfo(zero.dtype)
        np.testing.assert_array_equal(y, steps.clip(limits.min, limits.max), err_msg=str(scale))


@pytest.mark.parametrize(
    ("weight", "attributes"),
    [((5, 3, 7, 7), "pads = [3, 3, 3, 2], strides = [2, 2]"), ((20, 470, 3, 3), "pads = [1, 0, 2, 1]")],
    ids=["several taps to a run", "runs across blocks of k"],
)
def test_a_convolution_copies_runs_of_pixels_and_pads_with_the_zero_point(weight, attributes):
    model = parse(
        f"""g (float[2, 1, H, W] x) => (int32[2, {weight[0]}, ?, ?] y) {{
            first = Conv(x, v) q = QuantizeLinear(first, scale, zero)
            y = ConvInteger<{attributes}>(q, w, zero)
        }}""",
        v=random(weight[1], 1, 1, 1),
        scale=np.float32(0.02),
        zero=np.uint8(77),
        w=codes(np.uint8, *weight),
    )
    source = last_calls(assert_matches_reference(model, "cpu", H=[2, 5], W=[2, 19]))[-1].source
    assert "if (high - low ==" in source and "#define B_HAS_SUMS 1" in source


def test_rows_with_their_own_scales_and_zero_points_are_multiplied_as_bytes():
    model = parse(
        """g (uint8[M, 70] q, uint8[M, 1] z, float[M, 1] step) => (float[M, 33] y) {
            steps = DequantizeLinear(q, one) zero = DequantizeLinear(z, one) centered = Sub(steps, zero)
            x = Mul(centered, step) w = DequantizeLinear(codes, scales) y = MatMul(x, w)
        }""",
        one=np.float32(1),
        codes=codes(np.int8, 70, 33),
        scales=random(33),
    )
    feeds = dict.fromkeys("qz", lambda shape: codes(np.uint8, *shape))
    (call,) = last_calls(assert_matches_reference(model, "cpu", feeds=feeds, M=[1, 14]))
    assert call.arithmetic == "8-bit"


@pytest.mark.parametrize("is_fed", [False, True], ids=["weight", "input"])
def test_the_pairs_of_weights_that_could_saturate_are_exact_among_those_that_cannot(instructions, is_fed):
    pairs = np.int8(
        [[64, 64], [64, 65], [-128, 0], [-128, -1], [127, 127], [-128, -128], [127, -128], [1, 127]]
    )
    choices = np.random.default_rng(0).integers(0, 20 * len(pairs), (2150, 37))
    b = (
        np.where((choices < len(pairs))[..., None], pairs[choices % len(pairs)], 3)
        .swapaxes(1, 2)
        .reshape(-1, 37)
    )
    model = parse(
        "g (uint8[M, 4300] a, int8[4300, 37] b) => (int32[M, 37] y) { y = MatMulInteger(a, b, zero) }",
        zero=np.uint8(9),
        **({} if is_fed else {"b": b}),
    )
    session = InferenceSession(model, "cpu")
    for rows in (9, 10, 47):
        a = 255 - codes(np.uint8, rows, 4300) // 200
        (y,) = session.run(None, {"a": a, **({"b": b} if is_fed else {})})
        np.testing.assert_array_equal(y, (a.astype(int) - 9) @ b.astype(int))


def test_a_product_is_given_the_codes_of_tokens_that_are_quantized_on_the_fly():
    model = parse(
        """g (float[M, 70] x) => (float[M, 33] y) {
            low = ReduceMin(x, last) high = ReduceMax(x, last) span = Sub(high, low) step = Div(span, most)
            offset = Div(low, step) below = Neg(offset) z = QuantizeLinear(below, one)
            zero = DequantizeLinear(z, one) scaled = Div(x, step) shifted = Add(scaled, zero)
            q = QuantizeLinear(shifted, one) steps = DequantizeLinear(q, one) centered = Sub(steps, zero)
            rounded = Mul(centered, step) w = DequantizeLinear(codes, scales) y = MatMul(rounded, w)
        }""",
        last=np.int64([-1]),
        one=np.float32(1),
        most=np.float32(255),
        codes=codes(np.int8, 70, 33),
        scales=random(33),
    )
    calls = last_calls(assert_matches_reference(model, "cpu", M=[1, 14]))
    assert [(x.kind, x.arithmetic) for x in calls] == [("reduce", None), ("gemm", "8-bit")]


@pytest.mark.parametrize("columns", [192, 77], ids=["whole panels", "ragged"])
@pytest.mark.parametrize("dtype", [np.int8, INT4], ids=["int8", "int4"])
def test_a_few_rows_scale_the_sums_of_their_products_with_codes(instructions, dtype, columns):
    attributes, shape = (
        ("axis = 0, block_size = 32", (34, columns)) if dtype is INT4 else ("axis = 1", (columns,))
    )
    model = parse(
        f"""g (float[M, 1088] x) => (float[M, {columns}] y) {{
            w = DequantizeLinear<{attributes}>(codes, scales) y = MatMul(x, w)
        }}""",
        opset=21,
        codes=codes(dtype, 1088, columns),
        scales=random(*shape),
    )
    (call,) = last_calls(assert_matches_reference(model, "cpu", M=[1, 3, 4]))
    assert "multiply_add((CHAINS" in call.source


def test_an_epilogue_in_several_loops_keeps_what_the_later_ones_need(instructions):
    model = parse(
        """g (int8[M, 70] q, float[M, 33] r) => (float[M, 33] gate, float[M, 33] y, float[M, 21] z) {
            x = DequantizeLinear(q, step) u = DequantizeLinear(a, step) v = DequantizeLinear(b, step)
            w = DequantizeLinear(c, step) first = MatMul(x, u) gate = Add(first, r) up = MatMul(x, v)
            s = Sigmoid(gate) silu = Mul(gate, s) t = Tanh(up) both = Mul(silu, t) y = Add(both, r)
            third = MatMul(x, w) z = Erf(third)
        }""",
        step=np.float32(0.005),
        a=codes(np.int8, 70, 33),
        b=codes(np.int8, 33, 70).T,
        c=codes(np.int8, 70, 21),
    )
    feeds = {"q": lambda shape: codes(np.int8, *shape)}
    (call,) = last_calls(assert_matches_reference(model, "cpu", feeds=feeds, M=[1, 29]))
    assert "kept1" in call.source


@pytest.mark.parametrize(
    ("pair", "gemm_type"), [((127, 1), "U8S7"), ((127, -128), "U8S7"), ((-127, -2), "U8S8")]
)
def test_only_weights_with_no_pair_that_could_saturate_skip_the_search_for_one(pair, gemm_type):
    b = np.full((9, 70), 64, np.int8)
    b[6:8, -1], b[8] = pair, 127
    model = parse("g (uint8[2, 9] a) => (int32[2, 70] y) { y = MatMulInteger(a, b) }", b=b)
    session, a = InferenceSession(model, "cpu"), np.full((2, 9), 255, np.uint8)
    np.testing.assert_array_equal(session.run(None, {"a": a})[0], a.astype(int) @ b)
    assert f"#define GEMM_TYPE GEMM_{gemm_type}" in last_calls(session)[0].source
