import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from tests.support import parse, random


def test_golden_data_is_found_beside_the_model(cli, write_model):
    outcome = cli("verify", write_model(x=[1, -1], y=[2, 0]), "--device", "emulator")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.stdout.splitlines() == [
        "PASS model.onnx on emulator at fp32",
        "  compared with golden data",
        "  test_data_set_0: 1 launch, 0 fallback nodes",
        "    y  largest error 0.0e+00 (0.0e+00 of scale 2), cosine 1.000000, top-1 100%",
    ]


@pytest.mark.parametrize("data", ["other", "other/test_data_set_0"])
def test_a_wrong_value_fails_and_is_shown(cli, write_model, data):
    write_model("other/model.onnx", x=[1, -1], y=[2, 7])
    outcome = cli("verify", write_model(x=[1], y=[2]), "--data", data)
    assert outcome.status == 1
    assert "at [1] got 0.0, expected 7.0" in outcome.stdout


def test_the_tolerance_follows_the_precision(cli, write_model):
    model = write_model(x=[1, -1], y=[2, 0.004])
    assert [cli("verify", model, "--precision", precision).status for precision in ("tf32", "fp32")] == [0, 1]


@pytest.mark.parametrize(
    ("x", "y"), [([], []), ([1], None), ([float("nan")], [float("nan")]), ([0, 0], [0, 0])]
)
def test_a_comparison_that_shows_nothing_is_not_a_pass(cli, write_model, x, y):
    outcome = cli("verify", write_model(body="y = Add(x, x)", x=x, y=y))
    assert outcome.status == 1
    assert "Nothing was compared" in outcome.stdout


def test_against_tells_the_original_from_another_model(cli, write_model):
    cli("optimize", write_model())
    assert cli("verify", "model.fused.onnx", "--against", "model.onnx").status == 0
    assert (
        cli("verify", "model.fused.onnx", "--against", write_model("other.onnx", "y = Add(x, x)")).status == 1
    )


def test_with_nothing_to_compare_with_it_says_what_it_used(cli, write_model):
    cli("optimize", write_model())
    outcome = cli("verify", "model.fused.onnx")
    assert outcome.status == 0
    assert "its own function bodies" in outcome.stdout


def test_a_machine_without_a_compiler_cannot_verify(cli, write_model, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    outcome = cli("verify", write_model(x=[1], y=[2]), "--device", "cpu", "--junit", "results.xml")
    assert (outcome.status, outcome.stdout) == (3, "") and "no C compiler" in outcome.stderr
    assert ElementTree.parse("results.xml").getroot().get("errors") == "1"


def test_a_run_without_a_generated_kernel_is_no_pass(cli, write_model):
    cli("optimize", write_model(), "--fallback", "pointwise")
    for model in ("model.fused.onnx", write_model("unique.onnx", "y = Unique(x)")):
        outcome = cli("verify", model, "--junit", "results.xml")
        assert outcome.status == 1 and "no generated kernel ran" in outcome.stdout
        assert ElementTree.parse("results.xml").getroot().get("failures") == "1"


def test_a_stated_tolerance_is_not_widened_for_the_precision(cli, write_model):
    Path("data.json").write_text('{"rtol": 0, "atol": 0.001}')
    assert cli("verify", write_model(x=[1, -1], y=[2, 0.004]), "--precision", "tf32").status == 1


def test_one_bad_model_in_a_tree_does_not_hide_the_others(cli, write_model):
    write_model("tree/b/model.onnx", x=[1], y=[3])
    write_model("tree/c/d/model.onnx", x=[1], y=[2])
    assert cli("verify", "tree").status == 1
    Path("tree/a.onnx").touch()
    outcome = cli("verify", "tree")
    assert outcome.status == 2
    assert "a.onnx" in outcome.stderr
    assert outcome.stdout.endswith("3 models: 1 passed, 1 failed, 1 could not be run\n")
    assert cli("verify", "tree", "--data", "tree/b").is_refusal("one model")


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("y = Sub(x, x)", "is constant"),
        ("t = Sub(x, x) y = Div(t, t)", "is all NaN"),
        (
            "s = Shape(x) n = Cast<to = 1>(s) a = Constant<value_floats = [1.0, 2.0]>() y = Add(a, n)",
            "whatever the inputs hold",
        ),
    ],
)
def test_generated_inputs_that_show_nothing_say_why(cli, write_model, body, why):
    outcome = cli("verify", write_model(body=body))
    assert outcome.status == 1 and why in outcome.stdout


def test_generated_inputs_are_seeded_and_stated(cli, write_model):
    model = write_model(body="y = Exp(x)")
    first, again, other = (
        cli("verify", model, "--seed", seed, "--shape", "x=99").stdout for seed in (1, 1, 2)
    )
    assert "seed 1" in first and "x: 99, standard normal" in first
    assert first == again != other.replace("seed 2", "seed 1")


def test_random_ops_draw_the_same_numbers_on_both_sides(cli, write_model):
    model = write_model(body="a = RandomNormalLike(x) b = RandomNormalLike(x) t = Sub(a, b) y = Mul(t, x)")
    cli("optimize", model)
    assert cli("verify", "model.fused.onnx", "--against", model).status == 0


@pytest.mark.parametrize(
    ("stored", "flags", "status"),
    [
        ({}, [], 1),
        ({}, ["--atol", "0.2"], 0),
        ({}, ["--atol", "y=0.2", "--atol", "0"], 0),
        ({}, ["--rtol", "y=0.1"], 0),
        ({"outputs": {"y": {"atol": 0.2}}, "atol": 0}, [], 0),
        ({"outputs": {"y": {"atol": 0.2}}}, ["--atol", "0.095", "--rtol", "0"], 1),
        ({"outputs": {"z": {"atol": 0.2}}}, [], 2),
        ({"outputs": {"y": 0.2}}, [], 2),
        ({}, ["--atol", "z=1"], 2),
        ({}, ["--atol", "-1"], 2),
    ],
)
def test_tolerances_by_flag_and_in_the_folder(cli, write_model, stored, flags, status):
    Path("data.json").write_text(json.dumps(stored))
    assert cli("verify", write_model(x=[1, -1], y=[2.1, 0]), *flags).status == status


def test_numpy_files_hold_inputs_and_perhaps_outputs(cli, write_model):
    model, x = write_model(), np.float32([1, -1])
    np.savez("right.npz", x=x, y=np.float32([2, 0]))
    np.savez_compressed("wrong.npz", x=x, y=np.float32([2, 1]))
    np.savez("unnamed.npz", x)
    np.save("anything.npy", x.astype(">f4"))
    Path("folder").mkdir()
    np.save("folder/input_0.npy", x)
    np.save("folder/y.npy", np.float32([3, 0]))
    places = ["right.npz", "wrong.npz", "unnamed.npz", "anything.npy", "folder"]
    assert [cli("verify", model, "--data", x).status for x in places] == [0, 1, 0, 0, 1]


def test_numpy_files_that_will_not_do_are_named(cli, write_model):
    model, x = write_model(), np.float32([1, -1])
    np.savez("other.npz", x=x, z=x)
    np.savez("pickled.npz", x=np.array([{}]))
    np.savez("double.npz", x=np.float64(x))
    Path("short.npz").write_bytes(Path("other.npz").read_bytes()[:60])
    for name, words in {
        "other": "array 'z'",
        "pickled": "Python objects",
        "double": "double",
        "short": "damaged",
        "absent": "not exist",
    }.items():
        assert cli("verify", model, "--data", f"{name}.npz").is_refusal(words)


def test_recorded_data_tells_a_changed_model_and_is_never_overwritten(cli, write_model):
    for seed in range(2):
        outcome = cli("verify", write_model(), "--record", "golden", "--seed", seed, "--shape", "x=9")
        assert outcome.status == 0 and f"Recorded golden/test_data_set_{seed}" in outcome.stdout
    assert sorted(x.name for x in Path("golden").iterdir()) == ["test_data_set_0", "test_data_set_1"]
    assert cli("verify", "model.onnx", "--data", "golden").status == 0
    assert cli("verify", write_model(body="y = Relu(x)"), "--data", "golden").status == 1
    cli("optimize", "model.onnx")
    assert cli("verify", "model.fused.onnx", "--record", "golden").is_refusal("--against")


def test_two_models_may_name_their_inputs_and_outputs_differently(cli, write_model):
    for name, body in (("same", "x = Add(a, a) b = Relu(x)"), ("other", "b = Relu(a)")):
        onnx.save(parse(f"g (float[N] a) => (float[N] b) {{ {body} }}"), f"{name}.onnx")
    outcome = cli("verify", write_model(), "--against", "same.onnx", "--shape", "x=9")
    assert outcome.status == 0 and "taking its a for x, b for y" in outcome.stdout
    assert cli("verify", "model.onnx", "--against", "other.onnx", "--shape", "x=9").status == 1


def test_junit_and_json_tell_a_pass_a_mismatch_and_an_error_apart(cli, write_model):
    write_model("tree/b/model.onnx", x=[1, 2], y=[3, float("inf")])
    write_model("tree/c/model.onnx", x=[1], y=[2])
    Path("tree/a.onnx").touch()
    outcome = cli("verify", "tree", "--junit", "results.xml", "--json", "-")
    root, models = ElementTree.parse("results.xml").getroot(), json.loads(outcome.stdout)["models"]
    assert [root.get(x) for x in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [case[0].tag for case in root.iter("testcase")] == ["error", "failure", "system-out"]
    assert [x["status"] for x in models] == [2, 1, 0]
    (comparison,) = models[1]["runs"][0]["comparisons"]
    assert (comparison["largest_error"], comparison["non_finite"]) == ("inf", 1)


@pytest.mark.parametrize("victim", ["model.onnx", "test_data_set_0/input_0.pb"])
@pytest.mark.parametrize("option", ["--junit", "--json"])
def test_results_never_overwrite_an_input(cli, write_model, option, victim):
    assert cli("verify", write_model(x=[1], y=[2]), option, victim).is_refusal("it is an input")


def test_no_given_data_is_left_out(cli, write_model):
    model, x = write_model(), np.float32([1, -1, 2])
    Path("data").mkdir()
    np.save("data/x.npy", x)
    np.savez("data/wrong.npz", x=x, y=x)
    assert cli("verify", model, "--data", "data").status == 1
    assert cli("verify", model, "--data", "data/wrong.npz", "--record", "golden").is_refusal("holds outputs")
    Path("data.json").write_text('{"url": "", "atoll": 1e-9}')
    assert cli("verify", model).is_refusal("should be 'atol'")


@pytest.mark.parametrize("wrong", ["wrong.npz", "WRONG.NPZ", "more/wrong.npz", "test_data_set_0/wrong.npz"])
def test_numpy_files_among_test_data_sets_are_read(cli, write_model, wrong):
    model, x = write_model("data/model.onnx", x=[1, -1], y=[2, 0]), np.float32([1, -1])
    Path("data", wrong).parent.mkdir(exist_ok=True)
    with Path("data", wrong).open("wb") as file:
        np.savez(file, x=x, y=x)
    assert cli("verify", model, "--data", "data").status == 1
    assert cli("verify", model).status == (0 if wrong.startswith("more") else 1)


def test_other_arrays_beside_a_model_are_named_and_not_read(cli, write_model):
    np.savez("voices.npz", alto=np.ones(3))
    outcome = cli("verify", write_model(x=[1, -1], y=[2, 0]), "-q")
    assert outcome.status == 0 and "voices.npz, which holds no input" in outcome.stdout


def test_every_file_of_a_data_set_counts(cli, write_model):
    model, folder = write_model(x=[1, -1], y=[2, 7]), Path("test_data_set_0")
    wrong = (folder / "output_0.pb").rename(folder / "Output_0.PB")
    assert "expected 7.0" in cli("verify", model).stdout
    wrong = wrong.rename(folder / "outputs_0.pb")
    assert cli("verify", model).is_refusal("outputs_0.pb would not be read")
    wrong.unlink()
    np.save(folder / "output_0.npy", np.float32([2, 8]))
    assert "expected 8.0" in cli("verify", model).stdout
    assert "in the place of the stored outputs" in cli("verify", model, "--against", model).stdout


def test_a_tolerance_may_be_for_another_model_of_the_folder(cli, write_model):
    write_model("first.onnx")
    onnx.save(parse("g (float[N] x) => (float[N] logits) { logits = Tanh(x) }"), "second.onnx")
    Path("data.json").write_text('{"outputs": {"logits": {"atol": 0.05}}}')
    assert cli("verify", ".", "--rtol", "logits=0.1").status == cli("verify", "first.onnx").status == 0
    assert "'logit'" in cli("verify", ".", "--rtol", "logit=0.1").stderr


def test_generated_inputs_fit_a_static_export_too(cli):
    for name, shape in (("static", "1, T"), ("original", "N, T")):
        onnx.save(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Tanh(x) }}"), f"{name}.onnx")
    assert cli("verify", "static.onnx", "--against", "original.onnx").status == 0


def test_quiet_still_tells_of_an_output_that_was_not_compared(cli, write_model):
    onnx.save(parse("g (float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Tanh(x) }"), "more.onnx")
    assert (
        "not compared" in cli("verify", "more.onnx", "--against", write_model(body="y = Neg(x)"), "-q").stdout
    )


@pytest.mark.parametrize(
    "command",
    [
        "report model.onnx --schema -o",
        "report model.onnx -o",
        "optimize model.onnx -o",
        "run model.onnx --device cpu --data in.npy -o",
        "verify model.onnx --junit",
        "bench model.onnx --device cpu --json",
    ],
)
@pytest.mark.parametrize("victim", ["weights", "test_data_set_0/output_0.pb"])
def test_no_command_writes_over_weights_or_golden_data(cli, write_model, command, victim):
    write_model(x=[1], y=[2])
    model = parse("g (float[N] x) => (float[N] y) { y = Add(x, w) }", w=random(1))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.save("in.npy", random(1))
    before = Path(victim).read_bytes()
    assert cli(*command.split(), victim).is_refusal("will not overwrite")
    assert Path(victim).read_bytes() == before


def test_what_was_recorded_is_not_written_over(cli, write_model):
    cli("verify", model := write_model(), "--record", "golden")
    junit = "golden/test_data_set_0/output_0.pb"
    assert cli("verify", model, "--record", "golden", "--junit", junit).is_refusal("will not overwrite")
