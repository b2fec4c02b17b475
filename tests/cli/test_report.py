import json
import shlex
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


@pytest.fixture
def benched(cli, write_model):
    write_model(body='["/Add"] t = Add(x, x) ["/Hardmax"] h = Hardmax(t) ["/Softmax"] y = Softmax(h)')
    cli("optimize", "model.onnx")
    outcome = cli("bench", "model.fused.onnx", "--device", "cpu", "--seconds", 0.01, "--shape", "x=77")
    assert outcome.status == 0
    return outcome


@pytest.mark.parametrize("source", [[], ["model.fused.onnx"], ["model.fused.bench.report.json"]])
def test_after_bench_the_times_are_measured_at_its_shapes(cli, benched, source):
    assert all(f"\n{x} " in benched.stdout for x in ("/Add", "/Hardmax", "/Softmax"))
    shown = cli("report", *source).stdout
    assert "by their measured time" in shown and "x=77" in shown and "To measure" not in shown
    report = json.loads(cli("report", *source, "--format", "json").stdout)
    assert all(x["measured_nanoseconds"] > 0 for x in (*report["fused_ops"], *report["fallbacks"]))
    assert "#define KERNEL_ARGS" in cli("report", *source, "--format", "html").stdout


def test_times_are_not_shown_for_other_hardware_or_another_model(cli, benched, write_model):
    assert "estimated for the H100" in cli("report", "model.fused.onnx", "--gpu", "h100").stdout
    assert "estimated for the A100" in cli("report", "model.fused.onnx", "--device", "emulator").stdout
    cli("optimize", write_model())
    outcome = cli("report", "model.fused.onnx")
    assert "measured" not in outcome.stdout and "other kernels" in outcome.stderr


def test_a_loops_body_is_measured_and_counts_for_each_trip(cli, write_model):
    body = "b (int64 i, bool c, float[N] v) => (bool d, float[N] w) { d = Identity(c) w = Sin(v) }"
    write_model(body=f'n = Constant<value = int64 {{5}}>() y = Loop<body = {body}>(n, "", x)')
    assert cli("bench", "model.onnx", "--device", "cpu", "--seconds", 0.01).status == 0
    (op,) = json.loads(cli("report", "model.onnx", "--format", "json").stdout)["fused_ops"]
    assert op["runs"] == 5 and op["measured_nanoseconds"] > 0


@pytest.mark.parametrize("option", [("--fallback", "pointwise"), ("--skip", "pointwise")])
def test_the_first_advice_is_a_command_that_works(cli, write_model, option):
    cli("optimize", write_model("my model.onnx", "t = Erf(x) y = Tanh(t)"), *option)
    shown = cli("report", "my model.fused.onnx").stdout.splitlines()
    program, *arguments = shlex.split(next(x for x in shown if x.lstrip().startswith("onnxfuse ")))
    cured = cli(*arguments).stdout
    assert program == "onnxfuse" and "2 -> 1" in cured and "Fallbacks         none" in cured


@pytest.mark.parametrize("older", ["old.onnx", "old.report.json"])
@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_against_shows_what_changed(cli, write_model, older, form):
    cli("optimize", write_model(), "-o", "old.onnx")
    write_model(body="t = Add(x, x) u = Tanh(t) y = Relu(u)")
    outcome = cli("report", "model.onnx", "--against", older, "--format", form)
    assert outcome.status == 0 and "gains Tanh" in outcome.stdout
    assert cli("report", "model.onnx", "--against", older, "-o", "old.onnx").is_refusal("it is an input")
    assert cli("report", "model.onnx", "--against", "gone.json").is_refusal("gone.json")


def test_the_figures_before_fusion_follow_the_shapes_of_bench(cli, benched):
    measured = json.loads(cli("report", "model.fused.onnx", "--format", "json").stdout)["summary"]
    cli("optimize", "model.onnx", "--shape", "x=77", "--device", "cpu")
    assert measured == json.loads(Path("model.fused.report.json").read_text())["summary"]
    assert "measured" in cli("report", "model.fused.onnx").stdout


@pytest.mark.parametrize("older", ["model.fused.report.json", "model.onnx"])
def test_timing_one_side_changes_no_comparison(cli, benched, older):
    shown = cli("report", "model.fused.onnx", "--against", older).stdout
    assert "%" not in shown and "A100" in shown and "differ" not in shown


def test_bench_keeps_another_models_report(cli, write_model):
    cli("optimize", write_model(), "-o", "model.bench.onnx")
    before = Path("model.bench.report.json").read_bytes()
    outcome = cli("bench", "model.onnx", "--device", "cpu", "--seconds", 0.01)
    assert outcome.status == 0 and "not kept" in outcome.stderr
    assert Path("model.bench.report.json").read_bytes() == before
