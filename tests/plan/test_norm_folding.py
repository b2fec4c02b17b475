"""Norms that are folded into the GEMMs before and after them."""

from unittest import mock

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse._report.commands import Commands
from onnxfuse._report.requirements import unmet_requirements
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig, Mainloop
from onnxfuse._targets.cuda.target import CudaTarget
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import calls_of, forced_gemm, last_schedules, planned, planted
from tests.support import assert_matches_reference, parse, random

K = 160  # a shorter row that is a power of two is normalized inside one tile
LAYER_NORM = "y = LayerNormalization<epsilon = 1e-12>(x, gain, bias)"
MOMENTS = """mean = ReduceMean(x, last)  d = Sub(x, mean)  s = Pow(d, two)  v = ReduceMean(s, last)
    e = Add(v, tiny)  t = Sqrt(e)"""
SPELLINGS = {
    "layer norm": LAYER_NORM,
    "decomposed": f"{MOMENTS}  z = Div(d, t)  a = Mul(z, gain)  y = Add(a, bias)",
    "as in Keras": f"""{MOMENTS}  i = Reciprocal(t)  f = Mul(i, gain)
        a = Mul(x, f)  c = Mul(mean, f)  b = Sub(bias, c)  y = Add(a, b)""",
    "RMS norm": "y = RMSNormalization(x, gain)",
    "L2 norm": "n = ReduceL2(x, last)  c = Max(n, tiny)  y = Div(x, c)",
}


def model_of(norm=LAYER_NORM, after="o = MatMul(y, w)", outputs="float[M, 72] o", rows="M", **weights):
    text = f"""g (float[M, 64] h, float[M, {K}] r) => ({outputs}) {{
        p = MatMul(h, u)  x = Add(p, r)  {norm}  {after}
    }}"""
    weights = {
        "u": random(64, K) / 8,
        "gain": 1 + random(K) / 4,
        "bias": random(K, seed=1) / 4,
        "w": random(K, 72) / 8,
        "last": np.array([-1]),
        "two": np.float32(2),
        "tiny": np.float32(1e-5),
    } | weights
    return parse(text.replace("[M,", f"[{rows},"), opset=23, **weights)


def kinds(model, rows=8, **options):
    feeds = {"h": random(rows, 64), "r": random(rows, K)}
    return [call.kind for call in calls_of(*planned(model, feeds, **options))]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_norm_between_two_gemms_takes_no_launch(spelling):
    assert_matches_reference(model_of(SPELLINGS[spelling], rows="1, 1"), launches=2)


def test_skip_norms_move_their_sums_into_the_gemms_before_them():
    layers = """y, "", "", sum = com.microsoft.SkipLayerNormalization(x, r, gain, bias, gain)
        a = MatMul(y, w)  b = Relu(a)  c = MatMul(b, back)
        y2 = com.microsoft.SkipSimplifiedLayerNormalization(c, y, gain)  o = MatMul(y2, w)"""
    outputs = f"float[M, 72] o, float[M, {K}] sum"
    assert_matches_reference(model_of(layers, "", outputs, "1, 2", back=random(72, K) / 8), launches=4)


def test_post_norm_layers_are_chained_and_their_results_are_stored_for_the_residuals():
    after = """a = MatMul(y, square)  x2 = Add(a, y)  y2 = LayerNormalization(x2, gain, bias)"""
    layers = """a = MatMul(y, w)  b = Relu(a)  c = MatMul(b, back)  x2 = Add(c, y)
        y2 = LayerNormalization(x2, gain, bias)  e = MatMul(y2, square)  x3 = Relu(e)
        y3 = RMSNormalization(x3, gain)  o = MatMul(y3, w)"""
    weights = {"back": random(72, K) / 8, "square": random(K, K) / 12}
    model = model_of(after=layers, outputs=f"float[M, 72] o, float[M, {K}] y2", **weights)
    assert_matches_reference(model, launches=5, M=19)
    # Here the consumer would read the residual while its other blocks store it.
    assert "reduce" in kinds(model_of(after=f"{after}  o = MatMul(y2, w)", **weights))[:2]


@pytest.mark.parametrize(
    ("mainloop", "tile_m", "stages", "precision"),
    [(Mainloop.WGMMA, 64, 3, "fp16"), (Mainloop.SPLIT_WGMMA, 128, 5, "fp32")],
    ids=["wgmma", "persistent with split-K"],
)
def test_horizontally_fused_gemms_take_a_norm(mainloop, tile_m, stages, precision):
    config = GemmConfig(
        tile_m=tile_m, tile_n=64, warps_m=tile_m // 16, warps_n=1, stages=stages, mainloop=mainloop
    )
    after = "o = MatMul(y, w)  a = MatMul(y, gate)  b = MatMul(y, up)  c = Sigmoid(a)  q = Mul(c, b)"
    outputs = f"float[M, 72] o, float[M, 42] q, float[M, {K}] y"
    model = model_of(after=after, outputs=outputs, gate=random(K, 42) / 16, up=random(K, 42, seed=1) / 8)
    feeds = {
        "r": lambda shape: (
            random(*shape) * np.resize([1, 1, 1e13], (shape[0], 1)) + np.resize([0, 9], (shape[0], 1))
        )
    }
    with forced_gemm(config, split=config.is_persistent):
        session = assert_matches_reference(
            model, precision=precision, arch="sm_90a", launches=2, feeds=feeds, M=70
        )
    assert "norm folded in" in last_schedules(session)


def hard_rows():
    """Sixteen rows of each kind. The norm's gain all but removes the outlier channels."""
    normal, outliers = random(16, K), np.zeros(K)
    outliers[[3, 77]] = 3e3, -3e3
    rows = {
        "ordinary": normal,
        "moderate mean": normal + 0.9,
        "large mean": normal + 30,
        "huge mean": normal + 1e4,
        "outliers": normal + np.abs(outliers),
        "outliers that hide a large mean": normal + outliers + 100,
        "past float16": normal * 1e6,
        "below float16": normal * 1e-7,
        "squares near float32's limit": normal * 1e17,
    }
    return {name: x.astype(np.float32) for name, x in rows.items()}


def both_ways(model, rows, precision):
    """The outputs with the norm folded, and with it in a launch of its own."""
    feeds, found = {"h": np.zeros((len(rows), 64), np.float32), "r": rows}, []
    for folds, launches in ((True, 2), (False, 3)):
        with mock.patch.object(CudaTarget, "folds_norms", folds):
            session = onnxfuse.InferenceSession(model, "emulator", precision)
            found += session.run(None, feeds)
        assert session.stats.launches == launches
    return found


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_folding_costs_no_accuracy(precision):
    gain, w, rows = 1 + random(K) / 4, random(K, 72) / 8, hard_rows()
    gain[[3, 77]] = 1e-3
    x = np.concatenate(list(rows.values()))
    folded, apart = both_ways(model_of(gain=gain, bias=0 * gain), x, precision)
    centred = x - x.mean(1, np.float64, keepdims=True)
    exact = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-12) * gain @ w
    errors = (np.linalg.norm((y - exact).reshape(len(rows), -1), axis=1) for y in (folded, apart))
    for name, ours, before in zip(rows, *errors, strict=True):
        assert ours <= 2**0.5 * before, name


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_row_that_is_not_finite_or_is_constant_comes_out_as_without_folding(precision):
    rows = random(144, K)
    rows[1, 5], rows[2, 40], rows[3, 159], rows[4], rows[5] = np.inf, -np.inf, np.nan, 0, 7
    folded, apart = both_ways(model_of(), rows, precision)
    assert np.isnan(folded).any(1).tolist() == [False, True, True, True] + [False] * 140
    np.testing.assert_allclose(folded, apart, atol=1e-5 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize("spelling", ["layer norm", "decomposed", "as in Keras"])
def test_a_bias_that_can_cancel_the_result_keeps_the_norms_launch(spelling):
    row, gain = random(K), 1 + random(K) / 20
    row[7] = 1000  # a steady outlier, which the bias takes away again
    bias = -gain * (row - row.mean()) / row.std()
    for share, folds in ((0.5, True), (0.9, False), (1, False), (1.1, False), (3, True)):
        model = model_of(SPELLINGS[spelling], gain=gain, bias=np.float32(share) * bias)
        assert ("reduce" not in kinds(model)) == folds, share


def test_the_bound_on_cancellation_follows_the_norms_own_radius():
    l2_norm, unit = "n = ReduceL2(x, last)  z = Div(x, n)  y = Add(z, bias)", np.full(K, K**-0.5, np.float32)
    assert "reduce" in kinds(model_of(l2_norm, bias=unit))
    assert "reduce" not in kinds(model_of(l2_norm, bias=unit / 4))


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("options", [{"skip": "reduce"}, {"skip": "gemm"}, {"only": "gemm"}], ids=str)
def test_what_is_skipped_is_not_folded(options, inline, tmp_path):
    result = onnxfuse.optimize(model_of(rows="1, 1"), device="emulator", inline=inline, **options)
    assert not any("is_folded" in x for x in result.report["fused_ops"])
    result.save(path := tmp_path / "model.onnx")
    assert "reduce" in [
        x.kind for x in calls_of(*planned(path, {"h": random(1, 1, 64), "r": random(1, 1, K)}))
    ]


def test_an_infinite_weight_gives_the_same_infinities():
    w = random(K, 72) / 8
    w[9, 2] = np.inf
    assert_matches_reference(model_of(w=w, rows="1, 1"), launches=2)


def test_a_half_model_and_4_bit_weights_take_an_rms_norm():
    model = parse(
        f"""g (float16[M, 64] h) => (float16[M, 64] o) {{
            x = MatMul(h, u)
            y = RMSNormalization(x, gain)
            o = com.microsoft.MatMulNBits<K = {K}, N = 64, bits = 4, block_size = 32>(y, w, scales)
        }}""",
        opset=23,
        u=random(64, K, dtype=np.float16),
        gain=random(K, dtype=np.float16),
        w=np.random.default_rng(0).integers(0, 256, (64, K // 32, 16), np.uint8),
        scales=random(64, K // 32, dtype=np.float16) / 8,
    )
    # The second row is too small for the folded operand.
    feeds = {"h": lambda shape: random(*shape) * [[1], [1e-5]]}
    assert_matches_reference(model, launches=2, feeds=feeds, M=2)


@pytest.mark.parametrize(
    "model",
    [
        model_of("y = Softmax(x)"),
        model_of("n = LayerNormalization(x, gain, bias)  y = Tanh(n)"),
        model_of("n = RMSNormalization(x, gain)  c = Cast<to = 10>(n)  y = Cast<to = 1>(c)"),
        model_of("y = LayerNormalization<axis = 0>(x, gain, bias)"),
    ],
    ids=["softmax", "an activation", "a rounding", "all rows"],
)
def test_what_is_not_an_affine_function_of_its_row_keeps_its_launch(model):
    assert "norm folded in" not in str(onnxfuse.optimize(model, device="emulator").report)


def test_at_fp16_a_result_that_is_only_a_residual_stays_float32():
    after = "a = MatMul(y, w)  b = Relu(a)  c = MatMul(b, back)  o = Add(c, y)"
    model = model_of(after=after, outputs=f"float[M, {K}] o", back=random(72, K))
    partition, _ = planned(model, {"h": random(8, 64), "r": random(8, K)}, precision="fp16")
    assert [x.dtype.name for x in partition.plan.buffers if x.name == "y"] == ["FLOAT"]


def test_many_rows_get_a_plan_in_which_the_norm_keeps_its_launch():
    assert kinds(model_of(), rows=8) == ["gemm", "gemm"]
    assert kinds(model_of(), rows=2048) == ["gemm", "reduce", "gemm"]


def test_the_cpu_does_not_fold():
    assert_matches_reference(model_of(), "cpu", launches=3, M=1)


def test_the_report_says_where_the_norm_went_and_a_fallback_takes_it_back():
    options = {"device": "emulator", "shapes": {"h": [8, 64], "r": [8, K]}}
    report = onnxfuse.optimize(model_of(), **options).report
    _, norm, consumer = report["fused_ops"]
    assert (norm["kernels"], report["summary"]["kernels_after"]) == ([], 2)
    assert norm["schedule"] == "no launch: it is folded into the GEMMs before and after it"
    assert consumer["schedule"].endswith("norm folded in")
    assert not unmet_requirements(report, {"reduce": 1}, Commands.of(report)) and not report["refusals"]
    left = onnxfuse.optimize(model_of(), fallback=[norm["id"]], **options).report
    assert left["summary"]["fallback_nodes"] == 1 and "norm folded in" not in str(left)
    assert unmet_requirements(left, {"reduce": 1}, Commands.of(left))


def test_a_wrong_fold_is_blamed_on_the_gemm_and_its_norm(tmp_path):
    fused = onnxfuse.optimize(model_of(rows="1, 1"))
    _, norm, consumer = (x["id"] for x in fused.report["fused_ops"])
    onnx.save(fused.model, path := tmp_path / "model.onnx")
    with planted("sqrtf(", "(", also="apply_norm"):
        found = verify_model(path, device="emulator")
    assert found.diagnosis.fused_op == consumer
    assert f"It was checked together with {norm}." in found.diagnosis.details
