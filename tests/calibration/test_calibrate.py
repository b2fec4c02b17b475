"""What `optimize(precision="auto")` promises."""

import jsonschema
import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse._report.storage import report_schema
from tests.calibration.models import TOKENS, WIDTH, cosine, layers, weight, write_sets
from tests.support import parse, random, reference_outputs


def auto(model, data, **tolerance):
    return onnxfuse.optimize(model, "auto", device="cpu", data=data, **(tolerance or {"min_cosine": 0.999}))


def formats(result):
    return {x["nodes"][0]: x["format"] for x in result.report["calibration"]["regions"]}


def run(model, x):
    return onnxfuse.InferenceSession(model, "cpu").run(None, {"x": x})[0]


def assert_unchanged(result, model, words):
    assert words in result.report["calibration"]["reason"]
    assert set(formats(result).values()) <= {"float32"}
    assert (
        result.model.graph
        == onnxfuse.optimize(model, shapes=result.report["assumptions"]["shapes"]).model.graph
    )


@pytest.mark.parametrize("opset", [11, 18])
def test_the_result_is_standard_qdq_and_meets_the_cosine_on_new_inputs_of_any_size(data, opset):
    result = auto(model := layers(opset), data)
    onnx.checker.check_model(result.model, full_check=True)
    jsonschema.validate(result.report, report_schema())
    assert {x.op_type for f in result.model.functions for x in f.node} >= {
        "QuantizeLinear",
        "DequantizeLinear",
    }
    assert [x["arithmetic"] for x in result.report["fused_ops"] if x["flops"]] == ["8-bit"] * 2
    for rows in (7, 300):
        (expected,) = reference_outputs(model, {"x": (x := random(rows, WIDTH, seed=99))})
        assert 0.999 < cosine(run(result.model, x), expected) < 1 - 1e-6
        assert cosine(reference_outputs(result.model, {"x": x})[0], expected) > 0.999
    record = result.report["calibration"]
    assert (record["calibration_sets"], record["held_out_sets"]) == (8, 8) and record["cosine"] > 0.999
    assert sum(x["error_share"] for x in record["regions"]) == pytest.approx(1, abs=1e-3)


def test_elements_keep_to_rtol_and_atol(data):
    result = auto(model := layers(), data, rtol=0.01, atol=0.1)
    assert "int8" in formats(result).values()
    (expected,) = reference_outputs(model, {"x": (x := random(TOKENS, WIDTH, seed=1))})
    np.testing.assert_allclose(run(result.model, x), expected, rtol=0.01, atol=0.1)


def test_the_region_that_would_break_the_tolerance_is_the_one_that_is_spared(data):
    text = f"""g (float[M, {WIDTH}] x) => (float[M, {WIDTH}] y) {{
        t = Tanh(x)  calm = MatMul(t, a)  touchy = MatMul(x, b)  s = Softmax(touchy)  y = Add(calm, s)
    }}"""
    model = parse(text, a=weight(WIDTH, WIDTH) / 20, b=500 * weight(WIDTH, WIDTH, seed=1))
    result = auto(model, data)
    assert formats(result) == {"calm": "int8", "touchy": "float32"}
    assert any("the tolerance" in x.get("reason", "") for x in result.report["calibration"]["regions"])


def test_outlier_channels_are_smoothed(tmp_path):
    gains = np.where(np.arange(WIDTH) % 50, 1, 300).astype(np.float32)
    text = f"g (float[M, {WIDTH}] x) => (float[M, 1024] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=weight(WIDTH, 1024) / gains[:, None])
    result = auto(model, write_sets(tmp_path, lambda seed: gains * (3 + random(TOKENS, WIDTH, seed=seed))))
    assert formats(result) == {"y": "int8"} and result.report["calibration"]["cosine"] > 0.9999


def test_tokens_of_very_different_sizes_get_scales_of_their_own(tmp_path):
    text = f"""g (float[M, {WIDTH}] x) => (float[M, 2048] y) {{
        p = MatMul(x, w)  y = LayerNormalization<epsilon = 1e-20>(p, gamma)
    }}"""
    model, sizes = (
        parse(text, w=weight(WIDTH, 2048), gamma=np.ones(2048, "f")),
        np.logspace(-3, 1, TOKENS, dtype="f"),
    )
    result = auto(model, write_sets(tmp_path, lambda seed: sizes[:, None] * random(TOKENS, WIDTH, seed=seed)))
    assert formats(result)["p"] in ("int8 per token", "bf16")
    (expected,) = reference_outputs(model, {"x": (x := sizes[:, None] * random(TOKENS, WIDTH, seed=77))})
    assert cosine(run(result.model, x), expected) > 0.999


def test_a_product_that_memory_limits_gets_narrow_weights(tmp_path):
    model = parse("g (float[1, 1024] x) => (float[1, 2048] y) { y = MatMul(x, w) }", w=weight(1024, 2048))
    data = write_sets(tmp_path, lambda seed: random(1, 1024, seed=seed))
    result = auto(model, data)
    assert formats(result)["y"] in ("int8 weights", "int8 per token")
    assert result.model.ByteSize() < 0.27 * model.ByteSize()


def test_a_tolerance_that_no_narrow_format_meets_leaves_float32_and_says_why(data):
    assert_unchanged(
        auto(model := layers(), data, rtol=0, atol=1e-4), model, "no narrow format meets the tolerance"
    )


def test_inputs_that_only_the_held_out_sets_have_fail_the_proof(tmp_path):
    """Every other set is held out. These have their signal in channels that calibration saw at rest."""

    def make(seed):
        return random(TOKENS, WIDTH, seed=seed) * np.where(np.arange(WIDTH) < 8, 1, seed % 2 * 1e-4).astype(
            "f"
        )

    gains = np.where(np.arange(WIDTH) < 8, 1e-4, 1e4).astype("f")[:, None]
    model = parse(
        f"g (float[M, {WIDTH}] x) => (float[M, 512] y) {{ y = MatMul(x, w) }}", w=gains * weight(WIDTH, 512)
    )
    result = auto(model, write_sets(tmp_path, make))
    for seed in range(16):
        assert cosine(run(result.model, make(seed)), reference_outputs(model, {"x": make(seed)})[0]) > 0.999


def test_an_integer_output_must_not_change(data):
    text = f"""g (float[M, {WIDTH}] x) => (float[M, 512] y, int64[M, 1] label) {{
        p = MatMul(x, w)  t = Tanh(p)  y = MatMul(t, v)  label = ArgMax<axis = 1>(y)
    }}"""
    assert_unchanged(
        auto(model := parse(text, w=weight(WIDTH, 512), v=weight(512, 512)), data), model, "an integer"
    )


def test_a_choice_that_is_timed_slower_is_dropped(data, timed_speed_up):
    timed_speed_up(0.8)
    assert_unchanged(auto(model := layers(), data), model, "timed slower")


def test_a_model_without_products_stays_as_it_is(data):
    model = parse(f"g (float[M, {WIDTH}] x) => (float[M, {WIDTH}] y) {{ y = Tanh(x) }}")
    assert_unchanged(auto(model, data), model, "no GEMM")


def test_an_angle_is_never_narrowed(data):
    text = f"g (float[M, {WIDTH}] x) => (float[M, 512] y) {{ p = MatMul(x, w)  y = Sin(p) }}"
    (region,) = auto(parse(text, w=weight(WIDTH, 512)), data).report["calibration"]["regions"]
    assert region["format"] == "float32" and "an angle" in region["reason"]


def test_the_same_data_gives_the_same_file_and_fusing_it_again_keeps_its_record(data):
    first, second = (auto(layers(), data) for _ in range(2))
    assert first.model.SerializeToString() == second.model.SerializeToString()
    again = onnxfuse.optimize(first.model, device="cpu")
    assert formats(again) == formats(first)
    x = random(9, WIDTH)
    np.testing.assert_array_equal(run(again.model, x), run(first.model, x))
    with pytest.raises(onnxfuse.InputError, match="has been calibrated"):
        onnxfuse.optimize(first.model, "fp16")
    with pytest.raises(onnxfuse.InputError, match="takes the original"):
        auto(first.model, data)


@pytest.mark.parametrize(
    ("count", "make", "words"),
    [
        (15, lambda seed: random(4, WIDTH, seed=seed), "15 data sets, which is too little"),
        (40, lambda seed: random(4, WIDTH, seed=seed % 3), "3 different data sets"),
        (16, lambda seed: random(4, 5, seed=seed), "x"),
    ],
)
def test_too_little_or_wrong_data_is_refused(tmp_path, count, make, words):
    with pytest.raises(onnxfuse.InputError, match=words):
        auto(layers(), write_sets(tmp_path, make, count))


@pytest.mark.parametrize(
    "tolerance", [{"min_cosine": 1}, {"min_cosine": np.nan}, {"rtol": -1}, {"atol": "1"}]
)
def test_a_tolerance_that_means_nothing_is_refused(data, tolerance):
    with pytest.raises(onnxfuse.InputError, match="must"):
        auto(layers(), data, **tolerance)


def test_an_atol_alone_has_no_rtol_added(tmp_path):
    text = f"g (float[M, {WIDTH}] x) => (float[M, 512] y) {{ p = MatMul(x, w)  y = Add(p, level) }}"
    model = parse(text, w=weight(WIDTH, 512), level=np.float32(300))
    assert_unchanged(auto(model, write_sets(tmp_path), atol=1e-3), model, "no narrow format meets")


def test_each_example_of_a_batch_meets_the_cosine(tmp_path):
    sizes = np.logspace(-3, 0, TOKENS, dtype="f")[:, None]
    model = parse(
        f"g (float[M, {WIDTH}] x) => (float[M, 2048] y) {{ y = MatMul(x, w) }}", w=weight(WIDTH, 2048)
    )
    result = auto(model, write_sets(tmp_path, lambda seed: sizes * random(TOKENS, WIDTH, seed=seed)))
    (expected,) = reference_outputs(model, {"x": (x := sizes * random(TOKENS, WIDTH, seed=77))})
    assert formats(result)["y"] != "float32" and min(map(cosine, run(result.model, x), expected)) > 0.999


def test_winograd_tiles_that_were_proved_on_a_cpu_round_nothing_on_a_gpu(tmp_path):
    text = "g (float[1, 64, 32, 32] x) => (float[1, 64, 32, 32] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    model, x = parse(text, w=random(64, 64, 3, 3) / 24), random(1, 64, 32, 32, seed=50)
    result = auto(model, write_sets(tmp_path, lambda seed: random(*x.shape, seed=seed)), rtol=1e-4, atol=1e-4)
    assert (
        formats(result) == {"y": "winograd"} and result.report["fused_ops"][0]["arithmetic"] == "Winograd 4x4"
    )
    (ours,) = onnxfuse.InferenceSession(result.model, "emulator").run(None, {"x": x})
    np.testing.assert_allclose(ours, reference_outputs(model, {"x": x})[0], rtol=1e-4, atol=1e-4)


def test_a_channel_that_was_quiet_in_calibration_is_not_clipped(tmp_path):
    gains = np.where(np.arange(WIDTH) % 16, 1, 0.02).astype(np.float32)
    model = parse(
        f"g (float[M, {WIDTH}] x) => (float[M, 512] y) {{ y = MatMul(x, w) }}", w=weight(WIDTH, 512)
    )
    data = write_sets(tmp_path, lambda seed: gains * random(TOKENS, WIDTH, seed=seed))
    result, x = auto(model, data, min_cosine=0.99), random(TOKENS, WIDTH, seed=60)
    assert formats(result) == {"y": "int8"}
    assert cosine(run(result.model, x), reference_outputs(model, {"x": x})[0]) > 0.99
