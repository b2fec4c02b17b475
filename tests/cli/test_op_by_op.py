"""A model that amplifies any rounding is judged op by op, which still fails whatever is wrong."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from onnxfuse._graph.passes import simplify
from tests.kernels.inspection import planted
from tests.support import parse, random

WRONG_TANH = "tanhf(", "1.001f * tanhf("
LAYERS = 8
BODY = " ".join(
    f"p{n} = MatMul(x{n}, w{n}) t{n} = Tanh(p{n}) q{n} = QuantizeLinear(t{n}, s, z) "
    f"x{n + 1} = DequantizeLinear(q{n}, s, z)"
    for n in range(LAYERS)
)
WEIGHTS = {f"w{n}": random(64, 64, seed=n) for n in range(LAYERS)} | {
    "s": np.float32(1 / 30000),
    "z": np.int16(0),
}
# With 16-bit codes some are always near a tie, and each layer magnifies those that turn.
QUANTIZED = f"g (float[200, 64] x0) => (float[200, 64] y) {{ {BODY} y = Mul(x{LAYERS}, k) }}"
IN_A_BRANCH = f"""g (float[200, 64] x0, bool c) => (float[200, 64] y) {{
    y = If(c) <then_branch = a () => (float[200, 64] x{LAYERS}) {{ {BODY} }},
        else_branch = b () => (float[200, 64] n) {{ n = Neg(x0) }}>
}}"""
IN_A_LOOP = f"""g (float[200, 64] x) => (float[200, 64] y) <int64 trips = {{{LAYERS}}}> {{
    y = Loop(trips, , x) <body = b (int64 i, bool go, float[200, 64] v) => (bool on, float[200, 64] r) {{
        on = Identity(go) p = MatMul(v, w7) t = Tanh(p)
        q = QuantizeLinear(t, s, z) r = DequantizeLinear(q, s, z)
    }}>
}}"""


def save(text=QUANTIZED):
    onnx.save(parse(text, opset=21, k=np.float32(2), **WEIGHTS), "model.onnx")


def verified(cli, *options, model="model.onnx"):
    outcome = cli("verify", model, *options, "--json", "results.json")
    return outcome, json.loads(Path("results.json").read_text())["models"][0]


def change_golden(change):
    path = "golden/test_data_set_0/output_0.pb"
    onnx.save_tensor(
        numpy_helper.from_array(change(numpy_helper.to_array(onnx.load_tensor(path)).copy())), path
    )


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_it_passes_and_says_how_and_why(cli, device):
    save()
    for options in (["--record", "golden"], ["--data", "golden"]):
        outcome, found = verified(cli, *options, "--device", device, "-q")
        assert outcome.status == 0 and outcome.stdout.splitlines()[0].endswith("at fp32, judged op by op")
        assert "ONNX Runtime's own y moves by" in outcome.stdout and found["runs"][0]["is_excused"]


def test_a_given_tolerance_is_binding(cli):
    save()
    outcome, found = verified(cli, "--rtol", "1e-3")
    assert (outcome.status, found["diagnosis"]["cause"]) == (1, "rounding")
    Path("data.json").write_text('{"atol": 1e-4}')
    assert verified(cli)[0].status == 1


@pytest.mark.parametrize("text", [QUANTIZED, IN_A_BRANCH, IN_A_LOOP], ids=["plain", "If", "Loop"])
def test_a_kernel_that_is_a_little_wrong_fails(cli, text):
    save(text)
    assert "judged op by op" in cli("verify", "model.onnx", "--record", "golden").stdout
    with planted(*WRONG_TANH):
        outcome, found = verified(cli, "--data", "golden")
    assert (outcome.status, found["diagnosis"]["cause"]) == (1, "kernel")


@pytest.mark.parametrize("text", [QUANTIZED, IN_A_BRANCH], ids=["plain", "If"])
@pytest.mark.parametrize(("factor", "status"), [(1 + 2**-23, 0), (1.002, 1)])
def test_a_rewrite_may_round_otherwise_but_not_be_wrong(cli, monkeypatch, text, factor, status):
    def scale_a_weight(model, graph):
        value = model.graph.initializers["w0"]
        if is_new := not value.meta.get("is_scaled"):
            value.meta["is_scaled"] = True
            value.const_value = ir.tensor(value.const_value.numpy() * np.float32(factor), name="w0")
        return is_new

    save(text)
    monkeypatch.setattr(simplify, "_SIMPLIFICATIONS", [("a weight scaled", scale_a_weight)])
    cli("optimize", "model.onnx")
    for outcome, found in (verified(cli), verified(cli, "--against", "model.onnx", model="model.fused.onnx")):
        assert outcome.status == status, outcome.stdout
        assert not status or "not what the original's own nodes make" in found["diagnosis"]["finding"]
        assert not status or "MatMul" in [x["op_type"] for x in found["diagnosis"]["nodes"]]


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y[::-1].copy(),
        lambda y: y * np.float32(1.005),
        lambda y: y + np.float32(0.005),
        np.zeros_like,
    ],
    ids=["other rows", "a gain", "an offset", "zeros"],
)
def test_wrong_golden_data_fails(cli, change):
    save()
    cli("verify", "model.onnx", "--record", "golden", "--device", "cpu")
    change_golden(change)
    outcome, found = verified(cli, "--data", "golden", "--device", "cpu")
    assert (outcome.status, found["diagnosis"]["cause"]) == (1, "data")


def test_golden_data_that_was_rounded_otherwise_passes_and_is_called_so(cli):
    save()
    np.save("x0.npy", random(200, 64))
    cli("run", "model.onnx", "--data", "x0.npy", "--device", "emulator", "-o", "out.npz")
    np.savez("golden.npz", x0=np.load("x0.npy"), y=np.load("out.npz")["y"])
    outcome, _ = verified(cli, "--data", "golden.npz", "--device", "cpu")
    assert outcome.status == 0 and "only as near to ONNX Runtime's" in outcome.stdout
    assert "rounding would hide a small error" in outcome.stdout


def test_golden_data_is_wrong_if_our_outputs_and_the_references_agree_against_it(cli):
    """Every input is a tie, which both round alike and a probe turns."""
    text = (
        "g (float[200, 64] x) => (float[200, 64] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    )
    onnx.save(parse(text, s=np.float32(0.5)), "model.onnx")
    x = np.abs(random(200, 64, dtype=int)).astype(np.float32) + np.float32(0.25)
    y = np.rint(x * 2) / 2
    np.savez("golden.npz", x=x, y=y)
    assert verified(cli, "--data", "golden.npz")[0].status == 0
    y[5, 7] += 0.5
    np.savez("golden.npz", x=x, y=y)
    outcome, found = verified(cli, "--data", "golden.npz")
    assert (outcome.status, found["diagnosis"]["cause"]) == (1, "data")


def test_an_output_that_is_only_noise_blames_no_kernel(cli):
    text = """g (float[M, 64] x) => (float[M, 64] y, float[M, 1] mean) <int64[1] last = {1}> {
        y = LayerNormalization(x, gain)
        mean = ReduceMean(y, last)
    }"""
    onnx.save(parse(text, gain=np.ones(64, np.float32)), "model.onnx")
    assert verified(cli)[0].status == 0
    text = "g (float[M, 64] x) => (float[M, 64] y) { far = Sub(x, b) y = Gelu(far) }"
    onnx.save(parse(text, 20, b=np.float32(7)), "model.onnx")
    outcome, found = verified(cli)
    assert outcome.status == 0 or found["diagnosis"]["cause"] == "rounding"


def test_a_reference_that_rounds_activations_to_int8_is_judged_without_that(cli):
    model = parse(
        """g (float[M, 64] x) => (float[M, 32] y) {
            p = com.microsoft.MatMulNBits<K = 64, N = 32, bits = 4, block_size = 32, accuracy_level = 4>(
                x, w, s)
            y = Tanh(p)
        }""",
        w=np.random.default_rng(0).integers(0, 256, (32, 2, 16), np.uint8),
        s=np.full(64, 0.03, np.float32),
    )
    onnx.save(model, "model.onnx")
    outcome, _ = verified(cli)
    assert outcome.status == 0 and "accuracy_level" in outcome.stdout
    with planted(*WRONG_TANH):
        assert verified(cli)[1]["diagnosis"]["cause"] == "kernel"


def test_tiny_outputs_are_judged_by_their_own_size(cli):
    text = "g (float[M, 32] x) => (float[M, 32] y) { t = Tanh(x) p = Sub(t, b) y = Sigmoid(p) }"
    onnx.save(parse(text, b=np.float32(13)), "model.onnx")
    outcome, _ = verified(cli)
    assert outcome.status == 0 and "judged op by op" in outcome.stdout
    with planted("tanhf(", "1.01f * tanhf("):
        assert verified(cli)[0].status == 1


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_an_angle_that_is_rounded_fails_at_far_positions_whatever_the_precision(cli, precision):
    text = "g (int64[B, S, 1] p) => (float[B, S, 32] y)"
    text += "{ f = Cast<to = 1>(p) a = Mul(f, w) c = Cos(a) y = MatMul(c, v) }"
    onnx.save(parse(text, w=np.float32(1e4 ** -np.linspace(0, 1, 32)), v=random(32, 32)), "model.onnx")
    assert verified(cli, "--precision", precision)[0].status == 0
    with planted("cosf(", "cosf(1.0001f * "):
        outcome, found = verified(cli, "--precision", precision, "--shape", "p=1x1x1")
    near, far = found["runs"]
    assert outcome.status == 1 and far["comparisons"][0]["mismatch"] and not far["is_excused"]
    assert not near["comparisons"][0]["mismatch"]
