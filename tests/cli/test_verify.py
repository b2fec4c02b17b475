from pathlib import Path

import pytest


def test_golden_data_is_found_beside_the_model(cli, write_model):
    outcome = cli("verify", write_model(x=[1, -1], y=[2, 0]), "--device", "emulator")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.stdout.splitlines() == [
        "PASS model.onnx on emulator at tf32",
        "  compared with golden data",
        "  test_data_set_0: 1 launch, 0 fallback nodes",
        "    y  largest error 0.0e+00 (0.0e+00 of scale 2)",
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


@pytest.mark.parametrize(("x", "y"), [([], []), ([1], None), ([float("nan")], [float("nan")])])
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


def test_it_says_when_no_kernel_of_ours_ran(cli, write_model):
    outcome = cli("verify", write_model(x=[1], y=[2]), "--device", "cpu")
    assert "No onnxfuse kernel ran" in outcome.stdout
    assert outcome.stderr.startswith("warning: ")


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
