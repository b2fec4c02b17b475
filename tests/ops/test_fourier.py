import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_close, assert_matches_reference, parse, random

TABLES = {
    "frames": Table(
        "float[B, N, 1] x, float[20] w",
        ["STFT(x, 5, w, 20)", "STFT(x, 3, None, 8, onesided=0)"],
        sizes={"B": [2, 1], "N": [47, 20]},
    ),
    "transforms": Table("float[3, 8, 2] z", ["DFT(z, inverse=1)"], opset=17),
    "left to ONNX Runtime": Table("float[1, N, 1] x", ["DFT(x)"], sizes={"N": [4, 5]}, fallback_nodes=1),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("fourier", TABLES)


@pytest.mark.parametrize(
    ("signal", "node", "launches"),
    [
        ("float[2, 700, 1]", "STFT(x, step, window)", 4),
        ("double[5, 2, 2]", "DFT(x, seven, first)", 2),
        ("float[1, 9, 1]", "DFT<onesided = 1>(x, seven)", 2),
        ("float[2, 6, 2]", "DFT<onesided = 1, inverse = 1>(x, seven)", 1),
        ("float[1, 145, 2]", "DFT<onesided = 1, inverse = 1>(x)", 2),
    ],
)
def test_matches_the_standard(signal, node, launches, device):
    """ONNX Runtime is too inexact to judge, unless the length is a power of two."""
    result = signal.partition("[")[0] + ("[?, ?, ?, ?]" if "STFT" in node else "[?, ?, ?]")
    constants = {"step": 160, "window": random(400), "seven": 7, "first": 0}
    model = parse(
        f"g ({signal} x) => ({result} y) {{ y = {node} }}",
        20,
        **{k: x for k, x in constants.items() if k in node},
    )
    standard = ReferenceEvaluator(model)
    assert_matches_reference(
        model, device, launches=launches, reference=lambda x: standard.run(None, {"x": x})
    )


def test_a_spectrum_is_never_rounded_and_its_real_bins_are_exactly_real():
    model = parse("g (float[4, 64, 1] x) => (float[4, 33, 2] y) { y = DFT<onesided = 1>(x) }", 20)
    x = random(4, 64, 1)
    (y,) = onnxfuse.InferenceSession(onnxfuse.optimize(model, "fp16").model, "emulator").run(None, {"x": x})
    assert_close(y, ReferenceEvaluator(model).run(None, {"x": x})[0])
    assert not y[:, [0, 32], 1].any()


@pytest.mark.parametrize("length", [20, 400])
def test_only_a_silent_frame_has_bins_without_a_phase(length, device):
    """Most bins of a constant frame cancel, as in a vocoder's unvoiced stretches."""
    model = parse(
        f"""g (float[3, {length}, 1] x) => (float[3, 1, ?, 1] phase, float[3, 1, ?, 2] z) {{
            z = STFT(x, length, "", length)
            real, imaginary = Split<axis = 3, num_outputs = 2>(z)
            ratio = Div(imaginary, real)
            phase = Atan(ratio)
        }}""",
        20,
        length=length,
    )
    x = np.repeat(np.float32([0.25, -(2.0**-20), 0]), length).reshape(3, length, 1)
    phase, z = onnxfuse.InferenceSession(model, device).run(None, {"x": x})
    assert np.isfinite(phase[:2]).all()
    assert (abs(z[:, 0, 1:]) <= 1e-5 * length * abs(x[:, :1])).all()
    assert np.isnan(phase[2]).all()


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_only_the_plain_sum_of_a_power_of_two_is_exactly_zero(kind, dtype, device):
    model = parse(f"g ({kind}[1, 4, 1] x) => ({kind}[1, 4, 2] y) {{ y = DFT(x) }}", 20)
    (y,) = onnxfuse.InferenceSession(model, device).run(None, {"x": dtype([1, -1, 1, -1]).reshape(1, 4, 1)})
    assert np.sign(y[0, :, 0]).tolist() == [0, 1, 1, 1]
    np.testing.assert_allclose(y[0, :, 0], [0, 0, 4, 0], atol=1e-7)


def test_a_long_prime_length_is_refused():
    model = parse("g (float[1, 1031, 2] x) => (float[1, 1031, 2] y) { y = DFT(x) }")
    (fallback,) = onnxfuse.optimize(model).report["fallbacks"]
    assert fallback["reason"] == "its length is too large, or has no small factors"
