"""bf16 arithmetic on the cpu device. Operands that are rounded beforehand must give float32's results."""

import ml_dtypes
import numpy as np
import pytest
from onnx_ir import DataType

from onnxfuse import InferenceSession
from onnxfuse._targets.cpu.arch import FAMILIES, arch_with
from onnxfuse._targets.cpu.target import CpuTarget
from tests.kernels.inspection import last_calls
from tests.kernels.test_attention import assert_attends, attention
from tests.kernels.test_gemm import product
from tests.ops.codes import codes
from tests.plan.test_positions import assert_exact
from tests.support import assert_close, assert_matches_reference, parse, random, reference_outputs

needs_bf16 = pytest.mark.skipif(not CpuTarget.of_host().arch.has_bf16, reason="needs AMD's AVX-512 BF16")


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def multiplies_pairs(session):
    return ["#define GEMM_TYPE GEMM_PAIRS" in x.source for x in last_calls(session)]


@needs_bf16
@pytest.mark.parametrize(("transposed", "is_weight"), [(False, False), (True, False), (False, True)])
def test_both_operands_are_rounded_to_nearest_even(transposed, is_weight):
    k, n = 2115, 37
    b = random(n, k) if transposed else random(k, n)
    b[0] = 1 + np.arange(b.shape[1]) % 4 * 2.0**-8  # ties
    model, _ = product("float", transposed, transposed, **({"b": b} if is_weight else {}))
    session = InferenceSession(model, "cpu", "bf16")
    for m in (5, 43):
        a, c = random(k, m) if transposed else random(m, k), random(n)
        (y,) = session.run(None, {"a": a, "c": c} | ({} if is_weight else {"b": b}))
        left, right = (rounded(x.T if transposed else x).astype(float) for x in (a, b))
        assert_close(y, (left @ right + c).astype(np.float32))
        assert multiplies_pairs(session) == [True]


@needs_bf16
@pytest.mark.parametrize(("channels", "widths"), [(3, [5]), (18, [2, 150])])
def test_convolutions_of_planar_and_of_stored_pixels(channels, widths):
    model = parse(
        """g (float[1, 3, 4, W] x) => (float[1, 9, ?, ?] y) {
            first = Conv<pads = [1, 1, 1, 1], strides = [1, 2]>(x, v) seen = Relu(first)
            y = Conv<pads = [1, 1, 0, 2]>(seen, w)
        }""",
        v=np.sign(random(channels, 3, 3, 3)),
        w=rounded(random(9, channels, 3, 3)),
    )
    session = InferenceSession(model, "cpu", "bf16")
    for width in widths:
        # Small whole numbers, so that the first layer's results are not rounded either.
        feeds = {"x": random(1, 3, 4, width, dtype=np.int8).astype(np.float32)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert multiplies_pairs(session) == [True, True]


@needs_bf16
def test_dequantized_weights_are_rounded_only_for_many_rows():
    model = parse(
        "g (float[M, 48] x) => (float[M, 21] y) { w = DequantizeLinear(q, scale) y = MatMul(x, w) }",
        q=codes(np.int8, 48, 21),
        scale=random(21),
    )
    assert multiplies_pairs(assert_matches_reference(model, "cpu", "bf16", M=9)) == [True]
    assert multiplies_pairs(assert_matches_reference(model, "cpu", "bf16", M=2)) == [False]


@needs_bf16
def test_special_values_and_subnormals():
    model = parse("g (float[4, 9] x) => (float[4, 9] y) { y = MatMul(x, w) }", w=np.ones((9, 9), "f"))
    x = np.zeros((4, 9), np.float32)
    x[:, 8] = [np.uint32(0x7F800001).view(np.float32), -np.inf, 1e-39, 2**-126]
    (y,) = InferenceSession(model, "cpu", "bf16").run(None, {"x": x})
    np.testing.assert_array_equal(y[:, 0], [np.nan, -np.inf, 0, 2**-126])


@needs_bf16
def test_attention_with_odd_sizes_and_masked_rows():
    model = attention("float", 21, 37)
    assert_attends(model, "cpu", "bf16", S=[13, 30], T=[601, 30])
    assert multiplies_pairs(assert_matches_reference(model, "cpu", "bf16", S=13, T=1)) == [True]


@needs_bf16
def test_an_angle_is_not_rounded():
    model = parse(
        "g (float[6, 16] x) => (float[6, 16] y) { angle = MatMul(x, w) y = Sin(angle) }",
        w=np.eye(16, dtype=np.float32),
    )
    assert_exact(model, "cpu", "bf16", {"x": random(6, 16) * 1000})


@pytest.mark.parametrize(("family", "speedup"), [("AMD AVX-512", 2), ("AVX-512", 1)])
def test_it_is_offered_where_it_is_faster_and_a_report_remembers_that(family, speedup):
    target = CpuTarget(arch_with(FAMILIES[family] | {"__AVX512BF16__", "__AVX512VNNI__"}, 2**20, 2))
    assert ("bf16" in target.precisions) == (speedup > 1)
    assert CpuTarget.of_machine(target.machine) == target
    rates = [target.cost_model_for(x).gemm_flops_per_ns for x in (DataType.BFLOAT16, DataType.UINT8)]
    assert rates == [x * target.cost_model.gemm_flops_per_ns for x in (speedup, 4)]
