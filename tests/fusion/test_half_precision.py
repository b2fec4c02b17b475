"""At half precision, what is stored in half width and what must stay float32."""

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import last_calls, weights_of
from tests.support import assert_matches_reference, parse, random

HALVES = {"fp16": "f16", "bf16": "bf16"}
each_half = pytest.mark.parametrize("precision", HALVES)


def stored_types(session):
    """The element type of each launch's first output."""
    sources = (call.source for call in last_calls(session))
    return [source[: source.index("* __restrict__ out0")].split()[-1] for source in sources]


def two_layers(first=1.0):
    return parse(
        """
        g (float[M, 32] x) => (float[M, 32] y) {
            p = MatMul(x, v)
            hidden = Relu(p)
            y = MatMul(hidden, w)
        }""",
        v=random(32, 64) * np.float32(first),
        w=random(64, 32),
    )


@each_half
def test_a_tensor_between_products_and_their_weights_are_held_in_half_width(ptx_device, precision):
    session = assert_matches_reference(two_layers(), ptx_device, precision, launches=2, M=[1, 33])
    assert stored_types(session) == [HALVES[precision], "float"]
    assert [weight.nbytes for weight in weights_of(session)] == [64 * 128, 32 * 128]


def test_the_report_counts_the_narrower_traffic():
    wide, narrow = (
        onnxfuse.optimize(two_layers(), x).report["summary"]["bytes_after"] for x in ("tf32", "fp16")
    )
    assert narrow < 0.6 * wide


@each_half
def test_a_residual_sum_beyond_float16_stays_float32_on_its_way_to_a_norm(ptx_device, precision):
    model = parse(
        """
        g (float[M, 40] x, float[M, 40] residual) => (float[M, 40] y) {
            p = MatMul(x, w)
            total = Add(p, residual)
            normed = RMSNormalization(total, gain)
            y = MatMul(normed, w)
        }""",
        23,
        w=random(40, 40),
        gain=random(40),
    )
    feeds = {"residual": lambda shape: random(*shape) * 1e6}
    session = assert_matches_reference(model, ptx_device, precision, launches=3, feeds=feeds, M=9)
    assert stored_types(session) == ["float", HALVES[precision], "float"]


@each_half
@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -1e9])
def test_a_stored_mask_stays_float32(device, precision, fill):
    model = parse(
        """
        g (float[2, 20, 16] x, bool[2, 20, 20] hidden) => (float[2, 20, 16] y, float[2, 20, 20] mask) {
            mask = Where(hidden, fill, zero)
            turned = Transpose<perm = [0, 2, 1]>(x)
            product = MatMul(x, turned)
            scores = Add(product, mask)
            p = Softmax(scores)
            y = MatMul(p, x)
        }""",
        fill=np.float32(fill),
        zero=np.float32(0),
    )
    hidden = random(2, 20, 20, dtype=bool)
    hidden[0, 3] = True  # in float16 this row's fill would be minus infinity, and its result NaN
    feeds = {"hidden": hidden, "x": lambda shape: random(*shape) / 2}
    assert_matches_reference(model, device, precision, feeds=feeds)


@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_a_product_whose_weights_do_not_fit_float16_keeps_tf32(size):
    model = parse(
        "g (float[9, 32] x) => (float[9, 8] y) { y = MatMul(x, w) }", w=random(32, 8) * np.float32(size)
    )
    (call,) = last_calls(assert_matches_reference(model, precision="fp16", launches=1))
    assert "tf32 tensor cores, as its weights do not fit fp16" in call.schedule


@pytest.mark.parametrize(("first", "passes"), [(1, True), (1e4, False)])
def test_verify_measures_the_headroom(tmp_path, ptx_device, first, passes):
    onnx.save(two_layers(first), tmp_path / "model.onnx")
    verification = verify_model(tmp_path / "model.onnx", device=ptx_device, precision="fp16")
    assert verification.headroom.name == "hidden"
    assert verification.passed == passes == (verification.headroom.factor > 1)
    assert verify_model(tmp_path / "model.onnx", device=ptx_device, precision="bf16").passed


@pytest.mark.parametrize("scale", [1e-10, 1e4])
def test_a_product_whose_weights_are_dequantized_out_of_range_keeps_tf32(scale):
    model = parse(
        "g (float[9, 32] x) => (float[9, 8] y) { w = DequantizeLinear(codes, scale) y = MatMul(x, w) }",
        codes=random(32, 8, dtype=np.int8) * np.int8(15),
        scale=np.float32(scale),
    )
    assert_matches_reference(model, precision="fp16", launches=1)


@pytest.mark.parametrize("width", [32, 200], ids=["norm in the epilogue", "norm apart"])
def test_a_residual_that_is_an_operand_too_stays_float32(width):
    model = parse(
        f"""
        g (float[9, 16] x) => (float[9, {width}] y) <float offset = {{3000}}> {{
            p = MatMul(x, v)
            residual = Add(p, offset)
            q = MatMul(residual, w)
            total = Add(q, residual)
            y = LayerNormalization(total, gain)
        }}""",
        v=random(16, width),
        w=random(width, width) / np.float32(1e4),
        gain=random(width),
    )
    assert stored_types(assert_matches_reference(model, precision="fp16"))[0] == "float"


@pytest.mark.parametrize(
    ("last", "size", "stored"), [("Log", 1e-4, "float"), ("Log", 100, "float"), ("Neg", 1, "f16")]
)
def test_a_products_result_is_narrow_only_if_what_follows_keeps_its_size(last, size, stored):
    model = parse(
        f"""
        g (float[1, 16, 64] x) => (float[1, 16, 8] y) {{
            bands = Conv(x, w)
            power = Mul(bands, bands)
            pooled = AveragePool<kernel_shape = [8], strides = [8]>(power)
            level = {last}(pooled)
            y = Conv(level, w)
        }}""",
        w=random(16, 16, 1),
    )
    session = assert_matches_reference(
        model, precision="fp16", feeds={"x": lambda shape: random(*shape) * size}
    )
    assert stored_types(session)[0] == stored


def test_statistics_that_start_in_an_epilogue_stay_float32():
    model = parse(
        """
        g (float[2, 8, 9, 7] x) => (float[2, 64, 7, 5] y) {
            features = Conv(x, v, offset)
            normed = InstanceNormalization(features, gain, gain)
            active = Relu(normed)
            y = Conv(active, w)
        }""",
        v=random(64, 8, 1, 1),
        offset=np.full(64, 300, np.float32),
        gain=random(64),
        w=random(64, 64, 3, 3),
    )
    first, *_ = last_calls(assert_matches_reference(model, precision="fp16", launches=3))
    assert "groups reduced across tiles" in first.schedule
    assert "f16* __restrict__ out" not in first.source
