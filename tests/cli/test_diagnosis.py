"""On a mismatch, verify names the cause, and blames nothing that is right."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse import InferenceSession
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes import simplify
from onnxfuse._runtime.debug.observation import RunLog
from onnxfuse._verify.data import golden_data
from onnxfuse._verify.data.data_sets import DataSets
from onnxfuse._verify.diagnosis.rounding import Probes
from onnxfuse._verify.diagnosis.wrong_kernel import check_kernels
from onnxfuse._verify.reference import input_signature
from tests.kernels.inspection import planted
from tests.support import parse, random

MODELS = Path(__file__).parents[2] / "models"
WRONG_TANH = "tanhf(", "0.9f * tanhf("
LAYERS = parse(
    """
    g (float[M, 32] x) => (float[M, 32] y) {
        p = MatMul(x, u) a = Relu(p)
        q = MatMul(a, v) b = Tanh(q)
        r = MatMul(b, w) y = Softplus(r)
    }""",
    **{name: random(32, 32, seed=seed) / 5 for seed, name in enumerate("uvw")},
)
NORMED = parse(
    """
    g (float[N, 4, 5, 5] x) => (float[N, 4, 5, 5] y) {
        c = Conv(x, w) n = BatchNormalization(c, gain, shift, mean, variance) y = Relu(n)
    }""",
    w=random(4, 4, 1, 1),
    **{
        name: 1 + random(4, seed=seed) ** 2 for seed, name in enumerate(["gain", "shift", "mean", "variance"])
    },
)
AGAINST = ("verify", "model.fused.onnx", "--against", "model.onnx")


def diagnosis(cli, *arguments, status=1):
    outcome = cli(*arguments, "--json", "-")
    assert outcome.status == status, outcome
    return json.loads(outcome.stdout)["models"][0]["diagnosis"]


def is_excused(cli, *arguments):
    outcome = cli(*arguments, "--json", "-")
    assert outcome.status == 0, outcome
    return json.loads(outcome.stdout)["models"][0]["runs"][0]["is_excused"]


def optimized(cli, model, *options):
    onnx.save(model, "model.onnx")
    cli("optimize", "model.onnx", *options)
    return json.loads(Path("model.fused.report.json").read_text())["fused_ops"]


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_the_wrong_kernel_is_named_reproduced_and_avoided(cli, precision):
    _, wrong, _ = optimized(cli, LAYERS, "--precision", precision)
    with planted(*WRONG_TANH):
        found = diagnosis(cli, *AGAINST)
        assert (found["cause"], found["fused_op"]) == ("kernel", wrong["id"])
        assert [x["name"] for x in found["nodes"]] == ["q", "b"]
        reproduce, avoid = (shlex.split(found[key])[1:] for key in ("reproducer", "remedy"))
        assert diagnosis(cli, *reproduce)["fused_op"] == wrong["id"]
        assert len(onnx.load(Path(reproduce[1], "model.onnx")).graph.node) == 2
        assert cli(*avoid, "--verify").status == 0
    assert cli(*reproduce).status == 0


def test_a_kernel_that_is_wrong_only_between_its_neighbours_is_reproduced_with_them(cli):
    optimized(cli, LAYERS, "--precision", "fp16")
    with planted(*WRONG_TANH, also="f16* __restrict__ out0"):
        reproduce = shlex.split(diagnosis(cli, *AGAINST)["reproducer"])[1:]
        assert cli(*reproduce).status == 1


def test_a_reproducer_is_replaced_and_left_out_of_its_folders_models(cli):
    onnx.save(LAYERS, "model.onnx")
    with planted(*WRONG_TANH):
        for _ in range(2):
            text = cli("verify", ".").stdout
            assert text.count("FAIL") == 1 and "To reproduce" in text and "--fallback gemm_" in text
        assert len(list(Path("onnxfuse-reproducers").iterdir())) == 1
        assert "fused op" not in cli("verify", ".", "--no-diagnose").stdout


def test_a_fault_that_an_outlier_hides_is_found_and_reproduced(cli):
    """Until the second product leaves the outlier out."""
    v, w = random(32, 32) / 5, random(32, 32, seed=1)
    shift, w[0] = np.float32([30] + [0] * 31), 0
    text = "g (float[M, 32] x) => (float[M, 32] y)"
    text += "{ p = MatMul(x, v) t = Tanh(p) a = Add(t, shift) y = MatMul(a, w) }"
    wrong, _ = optimized(cli, parse(text, v=v, w=w, shift=shift), "--precision", "tf32")
    with planted("tanhf(", "0.95f * tanhf("):
        found = diagnosis(cli, *AGAINST)
        assert found["fused_op"] == wrong["id"] and "typical error" in found["details"][0]
        assert cli(*shlex.split(found["reproducer"])[1:]).status == 1
    assert cli(*shlex.split(found["reproducer"])[1:]).status == 0


def test_a_kernel_inside_an_if_is_named_itself(cli):
    model = parse("""
        g (float[9] x) => (float[9] y) {
            e = Exp(x) top = ReduceMax<keepdims = 0>(e) c = Cast<to = 9>(top)
            y = If(c) <then_branch = a () => (float[9] t) { t = Tanh(e) },
                else_branch = b () => (float[9] n) { n = Neg(e) }>
        }""")
    onnx.save(model, "model.onnx")
    with planted(*WRONG_TANH):
        found = diagnosis(cli, "verify", "model.onnx")
        assert (found["cause"], [x["op_type"] for x in found["nodes"]]) == ("kernel", ["Tanh"])
        assert cli(*shlex.split(found["remedy"])[1:], "--verify").status == 0


def test_the_wrong_simplification_is_named(cli, monkeypatch):
    def forget_the_relu(model, graph):
        found = [node for node in graph if node.op_type == "Relu"]
        for node in found:
            node.op_type = "Abs"
        return len(found)

    steps = [
        (name, forget_the_relu if name.startswith("Pad") else x) for name, x in simplify._SIMPLIFICATIONS
    ]
    monkeypatch.setattr(simplify, "_SIMPLIFICATIONS", steps)
    optimized(cli, NORMED)
    for arguments in (AGAINST, ("verify", "model.onnx")):
        assert diagnosis(cli, *arguments)["simplification"] == "Pad folded into a convolution"


def test_a_folded_weight_that_is_wrong_in_the_file_is_traced_to_its_op_and_its_fold(cli):
    (fused_op,) = optimized(cli, NORMED)
    fused = onnx.load("model.fused.onnx")
    tensor = fused.graph.initializer[0]
    tensor.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(tensor), tensor.name))
    onnx.save(fused, "model.fused.onnx")
    found = diagnosis(cli, *AGAINST)
    assert (found["cause"], found["fused_op"]) == ("models", fused_op["id"])
    assert "BatchNormalization folded" in " ".join(found["details"])


def test_golden_data_of_another_model_is_not_blamed_on_a_kernel(cli, write_model):
    assert diagnosis(cli, "verify", write_model(x=[1, -1], y=[2, 7]))["cause"] == "data"


def test_a_lower_precisions_rounding_is_excused_only_on_made_up_inputs_and_default_tolerances(cli):
    """The inverse magnifies what the first product rounded."""
    w = random(64, 64)
    model = parse(
        "g (float[M, 64] x) => (float[M, 64] y) { p = MatMul(x, w) y = MatMul(p, inverse) }",
        w=w,
        inverse=np.linalg.inv(w),
    )
    onnx.save(model, "model.onnx")
    arguments = "verify", "model.onnx", "--precision", "tf32"
    assert is_excused(cli, *arguments, "--record", "golden")
    for options in (["--data", "golden"], ["--rtol", "1e-3"]):
        assert diagnosis(cli, *arguments, *options)["cause"] == "rounding"


def test_on_the_processor_a_failure_is_not_blamed_on_fp16(cli):
    optimized(cli, LAYERS, "--precision", "fp16")
    outcome = cli(*AGAINST, "--device", "cpu", "--atol", "0", "--rtol", "0")
    assert outcome.status == 1 and "a wider tolerance" in outcome.stdout and "fp16" not in outcome.stdout


def test_the_verdict_is_printed_before_the_cause_is_sought(cli, write_model, monkeypatch, capfd):
    printed = []

    def interrupt(*_):
        printed.append(capfd.readouterr().out)
        raise KeyboardInterrupt

    monkeypatch.setattr("onnxfuse._verify.trial.check_kernels", interrupt)
    cli("verify", write_model(x=[1, -1], y=[2, 7]))
    assert printed[0].startswith("FAIL")


def test_an_overflow_of_float16_is_told_from_a_wrong_kernel(cli):
    weights = {"v": random(32, 32) * 3e3, "w": random(32, 32) / 1e3}
    onnx.save(
        parse(
            "g (float[M, 32] x) => (float[M, 32] y) { e = Exp(x) p = MatMul(e, v) y = MatMul(p, w) }",
            **weights,
        ),
        "model.onnx",
    )
    assert "bf16" in diagnosis(cli, "verify", "model.onnx", "--precision", "fp16")["remedy"]


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("folder", sorted(x.parent for x in MODELS.rglob("model.onnx")), ids=lambda x: x.name)
@pytest.mark.slow
def test_no_right_kernel_is_blamed(folder, precision):
    session = InferenceSession(folder / "model.onnx", "emulator", precision)
    checked = 0
    for data_set in golden_data.data_sets_named(folder):
        feeds = golden_data.read_values(data_set, "input", input_signature(session))
        log = RunLog(session._engine)
        session.run(None, feeds)
        found = check_kernels(log.observations(), precision)
        assert (list(found.wrong.values()), found.unchecked) == ([], set())
        checked += len(found.checked)
    assert checked


def jumping(tail, result, columns=100, **constants):
    text = f"g (float[M, 256] x) => ({result}[M, {columns}] y) {{ p = MatMul(x, w) {tail} }}"
    onnx.save(parse(text, w=random(256, columns) / 16, **constants), "model.onnx")


JUMPS = {
    "a comparison": ("t = Tanh(p) y = Greater(t, s)", "bool", {"s": np.float32(0.2)}),
    "a comparison as floats": (
        "t = Tanh(p) b = Less(t, s) y = Cast<to = 1>(b)",
        "float",
        {"s": np.float32(0.2)},
    ),
    "rounding": ("t = Tanh(p) m = Mul(t, s) y = Round(m)", "float", {"s": np.float32(3)}),
    "a cast": ("t = Tanh(p) m = Mul(t, s) y = Cast<to = 7>(m)", "int64", {"s": np.float32(20)}),
    "a quantizer": (
        "t = Tanh(p) y = QuantizeLinear(t, s, z)",
        "uint8",
        {"s": np.float32(1 / 127), "z": np.uint8(128)},
    ),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_value_may_jump_only_where_it_was_close(cli, name):
    tail, result, constants = JUMPS[name]
    jumping(tail, result, **constants)
    arguments = "verify", "model.onnx", "--shape", "x=400x256", "--precision", "tf32"
    # What makes an index or is rounded is computed in float32, where no decision turns.
    assert is_excused(cli, *arguments) == (name not in ("rounding", "a cast"))
    # One thread's values, which are fewer than eight times those that rounding turns.
    with planted("tanhf(", "(blockIdx.x + blockIdx.y + threadIdx.x == 0 ? -1.0f : 1.0f) * tanhf("):
        assert diagnosis(cli, *arguments)["cause"] == "kernel"


def test_one_close_decision_in_a_small_output_is_not_blamed(cli):
    jumping("y = Greater(p, s)", "bool", s=np.float32(0))
    found = [is_excused(cli, "verify", "model.onnx", "--seed", x, "--precision", "tf32") for x in range(25)]
    assert any(found)


def test_an_excuse_does_not_cover_a_later_data_set(cli, monkeypatch):
    tail, result, constants = JUMPS["a quantizer"]
    jumping(tail, result, 256, **constants)

    def two_sizes(self, *_):
        return ((self._generated({"x": (rows, 256)}).first, False) for rows in (16, 1024))

    monkeypatch.setattr(DataSets, "each", two_sizes)
    arguments = "verify", "model.onnx", "--precision", "tf32"
    assert is_excused(cli, *arguments)
    with planted("tanhf(", "(gridDim.x * gridDim.y * gridDim.z > 40 ? -1.0f : 1.0f) * tanhf("):
        assert diagnosis(cli, *arguments, "--junit", "results.xml")["cause"] == "kernel"
    assert 'tests="2" failures="1"' in Path("results.xml").read_text()


def test_an_infinity_from_small_values_is_no_overflow(cli):
    onnx.save(LAYERS, "model.onnx")
    with planted("tanhf(", "1.0f / 0.0f * tanhf("):
        assert "--fallback" in diagnosis(cli, "verify", "model.onnx", "--precision", "fp16")["remedy"]


def test_a_kernel_that_faults_is_named_with_the_flag_that_avoids_it(cli):
    _, wrong, _ = optimized(cli, LAYERS)
    with planted("tanhf(", "*(volatile float*)8 * tanhf("):
        outcome = cli(*AGAINST)
    assert outcome.status == 3 and f"--fallback {wrong['id']}" in outcome.stderr


def test_a_reproducer_with_a_file_of_the_users_is_kept(cli):
    onnx.save(LAYERS, "model.onnx")
    with planted(*WRONG_TANH):
        notes = Path(shlex.split(diagnosis(cli, "verify", "model.onnx")["reproducer"])[2], "notes.txt")
        notes.write_text("mine")
        assert "notes.txt was added" in cli("verify", "model.onnx").stderr
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_clamped_codes_do_not_excuse_a_quantizer_that_rounds_down(cli, precision):
    text = "g (uint8[1, 16, 12, 12] x) => (uint8[1, 32, 10, 10] y)"
    text += "{ y = QLinearConv(x, s, z, w, s, wz, ys, yz, b) }"
    codes = {"z": np.uint8(128), "wz": np.int8(0), "yz": np.uint8(0), "b": np.full(32, -4000, np.int32)}
    w = random(32, 16, 3, 3, dtype=np.int8)
    onnx.save(parse(text, w=w, s=np.float32(0.02), ys=np.float32(0.0313), **codes), "model.onnx")
    np.save("x.npy", np.random.default_rng(0).integers(0, 256, (1, 16, 12, 12), np.uint8))
    with planted("rintf(", "floorf("):
        assert (
            diagnosis(cli, "verify", "model.onnx", "--data", "x.npy", "--precision", precision)["cause"]
            == "kernel"
        )


def test_of_near_ties_only_the_rivals_are_excused():
    model = load_model(parse("g (float[9] x) => (int64[1] y) { y = ArgMax(x) }"))
    probes = Probes(model, {"x": np.float32([1.5, *[-5] * 7, 1.499999])}, "fp32")
    assert [probes.settled({"y": np.int64([x])}, {"y": np.int64([0])})["y"] for x in (8, 4)] == [0, 4]
