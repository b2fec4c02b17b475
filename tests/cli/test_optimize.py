import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse import UnavailableError
from onnxfuse._targets import registry
from onnxfuse._targets.cpu import target as cpu_target


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ([], {"model.fused.onnx", "model.fused.report.json"}),
        (["-o", "x.onnx"], {"x.onnx", "x.report.json"}),
        (["-o", "Out.ONNX"], {"Out.ONNX", "Out.report.json"}),
    ],
)
def test_the_model_and_its_report_are_written_and_named(cli, write_model, options, written):
    outcome = cli("optimize", write_model(), *options)
    assert (outcome.status, outcome.stderr) == (0, "")
    assert {path.name for path in Path().iterdir()} == {"model.onnx", *written}
    assert all(words in outcome.stdout for words in ["2 -> 1", *written])


def test_options_reach_the_report_and_the_verification(cli, write_model):
    outcome = cli("optimize", write_model(), "--shape", "x=77", "--precision", "fp32", "--verify")
    assumed = json.loads(Path("model.fused.report.json").read_text())["assumptions"]
    assert (assumed["shapes"], assumed["precision"]) == ({"x": [77]}, "fp32")
    assert outcome.status == 0
    assert "PASS model.fused.onnx" in outcome.stdout
    assert "at fp32" in outcome.stdout
    assert "1 launch, 0 fallback nodes\n    x: 77, " in outcome.stdout


@pytest.mark.parametrize("command", ["optimize", "report"])
@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("model.onnx", "input"),
        ("link.onnx", "input"),
        ("weights.bin", "input"),
        (".", "folder"),
        ("absent/x.onnx", "no folder"),
    ],
)
def test_a_bad_destination_changes_nothing(cli, write_model, command, output, words):
    model = onnx.load(write_model(body="y = Add(x, w)"))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(1, np.float32), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    Path("link.onnx").symlink_to("model.onnx")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cli(command, "model.onnx", "-o", output).is_refusal(words)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("options", "launches", "fallbacks"),
    [
        (["--skip", "pointwise"], 2, 0),
        (["--only", "gemm"], 2, 0),
        (["--fallback", "pointwise"], 0, 2),
        (["--inline"], 1, 0),
    ],
)
def test_a_choice_of_fusions_reaches_the_session(cli, write_model, options, launches, fallbacks):
    outcome = cli("optimize", write_model(body="t = Sin(x) y = Exp(t)"), *options, "--verify")
    assert outcome.status == (0 if launches else 1)  # a run with no kernel verifies nothing
    assert f"{2 - fallbacks} -> {launches}" in outcome.stdout
    assert f" {fallbacks} fallback nodes" in outcome.stdout
    assert bool(onnx.load("model.fused.onnx").functions) == (options != ["--inline"])


@pytest.mark.parametrize(
    "options",
    [
        ["--require", "pointwise=2"],
        ["--require", "attention"],
        ["--require", "pointwise=1", "--fallback", "pointwise"],
    ],
)
def test_an_unmet_requirement_fails_and_writes_nothing(cli, write_model, options):
    outcome = cli("optimize", write_model(), *options)
    assert outcome.status == 1
    assert "Required" in outcome.stdout
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]
    assert cli("optimize", "model.onnx", "--require", "pointwise=1").status == 0


@pytest.mark.parametrize(
    "options",
    [["--require", "gemm=many"], ["--require", "matmul=1"], ["--only", "matmul"], ["--skip", "matmul"]],
)
def test_an_unknown_kind_is_answered_with_the_known_ones(cli, write_model, options):
    assert cli("optimize", write_model(), *options).is_refusal("attention")


def lack(monkeypatch, *names):
    def missing():
        raise UnavailableError("it is not installed")

    monkeypatch.setattr(registry, "cuda_available", lambda: False)
    for name in names:
        monkeypatch.setattr(cpu_target if name == "predefined_macros" else registry, name, missing)


@pytest.mark.parametrize(
    ("options", "lacking", "device", "words"),
    [
        ([], [], "emulator", "No GPU can be used"),
        ([], ["nvrtc_version"], "cpu", "The CUDA extra is not installed"),
        (["--device", "cpu"], [], "cpu", "cpu, "),
    ],
)
def test_the_report_and_the_verification_share_a_device(
    cli, write_model, monkeypatch, options, lacking, device, words
):
    lack(monkeypatch, *lacking)
    outcome = cli("optimize", write_model(), *options, "--verify")
    summary, _, verdict = outcome.stdout.partition("PASS")
    assert outcome.status == 0 and words in summary and device in verdict
    assert json.loads(Path("model.fused.report.json").read_text())["assumptions"]["device"] == device
    assert ("sm_80" in outcome.stdout) == (device != "cpu")


@pytest.mark.parametrize("device", ["cuda", "emulator", "cpu"])
def test_a_device_is_counted_for_without_a_gpu_or_a_compiler(cli, write_model, monkeypatch, device):
    lack(monkeypatch, "nvrtc_version", "predefined_macros")
    outcome = cli("optimize", write_model(), "--device", device)
    assert outcome.status == 0 and "2 -> 1" in outcome.stdout and f" {device}, " in outcome.stdout
