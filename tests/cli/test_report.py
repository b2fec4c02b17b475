import json
from pathlib import Path

import pytest

from onnxfuse._toolchain import nvrtc


@pytest.mark.parametrize("source", [[], ["model.fused.report.json"], ["model.fused.onnx"], ["model.onnx"]])
def test_every_kind_of_source_tells_the_same_story(cli, write_model, source):
    cli("optimize", write_model())
    saved = json.loads(Path("model.fused.report.json").read_text())
    assert json.loads(cli("report", *source, "--format", "json").stdout)["summary"] == saved["summary"]
    assert "Add, Relu" in cli("report", *source).stdout


def test_a_dry_run_writes_only_what_it_is_asked_to(cli, write_model):
    outcome = cli("report", write_model(), "-o", "report.txt", "--arch", "sm_90")
    assert (outcome.status, outcome.stdout) == (0, "")
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "report.txt"}
    assert "sm_90" in Path("report.txt").read_text()


@pytest.mark.parametrize("source", ["model.fused.onnx", "model.fused.report.json"])
def test_kernels_are_written_as_files_that_compile_alone(cli, write_model, source):
    cli("optimize", write_model())
    report = json.loads(cli("report", source, "--kernels", "out/kernels", "--format", "json").stdout)
    (kernel,) = Path("out/kernels").iterdir()
    assert [kernel.name] == [f"{name}.cu" for name in report["fused_ops"][0]["kernels"]]
    assert nvrtc.compile_cuda(kernel.read_text(), "sm_80").cubin_path.stat().st_size > 0


def test_a_report_without_its_model_cannot_give_kernels(cli, write_model):
    cli("optimize", write_model())
    Path("model.fused.onnx").unlink()
    assert cli("report", "model.fused.report.json", "--kernels", "out").is_refusal("need a model")


def test_an_unknown_architecture_is_answered_with_the_known_ones(cli, write_model):
    assert cli("report", write_model(), "--arch", "sm_1").is_refusal("sm_80")


def test_a_saved_report_never_overwrites_its_model(cli, write_model):
    cli("optimize", write_model())
    assert cli("report", "model.fused.report.json", "-o", "model.fused.onnx").is_refusal("it is an input")


def test_asking_for_kernels_does_not_change_the_story(cli, write_model):
    cli("optimize", write_model())
    saved = json.loads(Path("model.fused.report.json").read_text())
    told = json.loads(cli("report", "model.fused.report.json", "--kernels", "out", "--format", "json").stdout)
    assert {**told, "model": saved["model"]} == saved


def test_a_json_file_gets_json(cli, write_model):
    assert cli("report", write_model(), "-o", "x.JSON").stderr == "Wrote x.JSON\n"
    assert "Add, Relu" in cli("report", "x.JSON").stdout


@pytest.mark.parametrize("source", ["Out.ONNX", "Out.report.json"])
def test_a_model_is_shown_on_the_device_of_its_report_unless_another_is_named(cli, write_model, source):
    cli("optimize", write_model(), "-o", "Out.ONNX", "--device", "cpu", "--precision", "fp16")
    shown = cli("report", source, "--kernels", "out").stdout
    assert " cpu, " in shown and "fp16" not in shown
    assert [x.suffix for x in Path("out").iterdir()] == [".c"]
    assert "cuda, sm_90, fp16" in cli("report", source, "--arch", "sm_90").stdout
    assert "emulator, sm_80, fp16" in cli("report", source, "--device", "emulator").stdout
    assert cli("report", source, "-o", "Out.ONNX").is_refusal("it is an input")


@pytest.mark.parametrize("options", [["--arch", "sm_90"], ["--gpu", "T4", "--format", "html"]])
def test_a_gpus_option_is_refused_for_the_cpu(cli, write_model, options):
    assert cli("report", write_model(), "--device", "cpu", *options).is_refusal("a GPU's")
