import json
import re
import shlex
from pathlib import Path

import pytest

ENCODER = Path(__file__).parents[2] / "models" / "encoder" / "model.onnx"


@pytest.fixture(autouse=True)
def baseline(cli):
    cli("optimize", ENCODER, "-o", "base.onnx", "--shape", "input_ids=2x16")


@pytest.mark.parametrize("source", [ENCODER, "base.onnx", "base.report.json"])
def test_the_same_model_is_counted_at_the_baselines_shapes_and_passes(cli, source):
    outcome = cli("report", source, "--baseline", "base.report.json")
    assert outcome.status == 0 and "are the same" in outcome.stdout


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--skip", ["attention fusions  2 -> 0 (-2)  WORSE", "skipped on request"]),
        ("--fallback", ["now run by ONNX Runtime"]),
    ],
)
def test_a_lost_fusion_fails_and_is_shown(cli, option, words):
    cli("optimize", ENCODER, "-o", "worse.onnx", option, "attention")
    outcome = cli("verify", "worse.onnx", "--baseline", "base.report.json", "--junit", "results.xml")
    assert outcome.status == 1 and outcome.stdout.startswith("PASS worse.onnx")
    assert all(x in outcome.stdout for x in ["FAIL against the baseline", "Lost attention_", *words])
    assert 'failures="1"' in Path("results.xml").read_text()
    assert (
        "Worse than the baseline"
        in cli("report", "worse.onnx", "--baseline", "base.report.json", "--format", "markdown").stdout
    )


def test_a_gain_passes(cli):
    cli("optimize", ENCODER, "-o", "worse.onnx", "--skip", "attention")
    assert cli("report", "base.onnx", "--baseline", "worse.report.json").status == 0


@pytest.mark.parametrize("key", ["kernels_after", "bytes_after"])
def test_one_launch_or_byte_more_fails(cli, key):
    report = json.loads(Path("base.report.json").read_text())
    report["summary"][key] -= 1
    Path("tight.json").write_text(json.dumps(report))
    outcome = cli("report", "base.onnx", "--baseline", "tight.json")
    assert outcome.status == 1 and "(+1)  WORSE" in outcome.stdout


def test_a_baseline_of_another_model_is_refused(cli, write_model):
    assert cli("verify", write_model(), "--baseline", "base.report.json").is_refusal("does not fit the model")


def test_the_documented_workflow_runs(cli):
    Path("model.onnx").write_bytes(ENCODER.read_bytes())
    cli("verify", "model.onnx", "--record", "golden")
    cli("report", "model.onnx", "--format", "json", "-o", "baseline.report.json")
    workflow = (
        (ENCODER.parents[2] / "docs" / "github-workflow.yml").read_text().replace("$MODEL", "model.onnx")
    )
    commands = re.findall(r"onnxfuse ((?:optimize|report|verify) [^>\n]*)", workflow)
    assert [cli(*shlex.split(x)).status for x in commands] == [0] * 4
    assert Path("report.html").read_text().startswith("<!doctype html>")


def test_a_baseline_is_compared_on_its_own_device(cli):
    cli("optimize", ENCODER, "-o", "cpu.onnx", "--device", "cpu")
    assert (
        "are the same"
        in cli("report", "base.onnx", "--baseline", "cpu.report.json", "--device", "cuda").stdout
    )
    assert "are the same" in cli("report", "cpu.onnx", "--baseline", "base.report.json").stdout
    assert cli("report", "cpu.report.json", "--baseline", "base.report.json").is_refusal("another device")


def test_a_released_baseline_still_passes(cli):
    released = Path(__file__).parents[1] / "optimize" / "released" / "encoder-1.report.json"
    assert cli("report", ENCODER, "--device", "cpu", "--baseline", released).status == 0


def test_a_report_for_sm_90_is_a_baseline_for_the_same_gpu_at_sm_90a(cli):
    for arch in ("sm_90", "sm_90a"):
        cli("report", "base.onnx", "--arch", arch, "--format", "json", "-o", f"{arch}.json")
    assert cli("report", "sm_90a.json", "--baseline", "sm_90.json").status == 0
