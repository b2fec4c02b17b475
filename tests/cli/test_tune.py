"""onnxfuse tune, on a stand-in GPU whose clock counts instructions, and the sessions that load its file."""

import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._targets.cuda.codegen.gemm import config as gemm_config
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.gemm.template import GemmTemplate
from onnxfuse._targets.cuda.runtime import device
from onnxfuse._tuning import tune
from tests.kernels.inspection import last_calls
from tests.support import assert_close, parse, random, reference_outputs

MODEL = parse("g (float[M, 64] x) => (float[M, 64] y) { p = MatMul(x, w) y = Relu(p) }", w=random(64, 64))
FEEDS = {"x": random(64, 64)}
TUNE = ("tune", "model.onnx", "--shape", "x=64x64")
# The estimate prefers the first, and a clock that counts instructions the second.
SMALL, LARGE = (
    GemmConfig(tile_m=32, tile_n=32, warps_m=2, warps_n=2, stages=8),
    GemmConfig(tile_m=64, tile_n=64, warps_m=2, warps_n=2, stages=3),
)


@pytest.fixture(autouse=True)
def small_search(cli, monkeypatch):
    onnx.save(MODEL, "model.onnx")
    monkeypatch.setattr(device, "_TIMED_RUNS", 1)
    monkeypatch.setattr(tune, "cuda_provider_works", lambda: False)
    monkeypatch.setattr(gemm_config, "GEMM_CONFIGS", (LARGE, SMALL))
    gemm_config.choose.cache_clear()
    yield
    gemm_config.choose.cache_clear()


def stored():
    return json.loads(Path("model.tuning.json").read_text())


def schedule_with(tuning, **options):
    session = InferenceSession("model.onnx", "emulator", tuning=tuning, **options)
    assert_close(session.run(None, FEEDS), reference_outputs(MODEL, FEEDS), "tf32")
    return last_calls(session)[0].settings


def test_the_faster_schedule_is_written_and_a_session_uses_it(cli, driver):
    outcome = cli(*TUNE)
    assert (outcome.status, outcome.stderr) == (0, "")
    assert "Wrote model.tuning.json" in outcome.stdout and "CUDA provider is not active" in outcome.stdout
    assert schedule_with(None)["rows"] == SMALL.tile_m
    assert schedule_with("model.tuning.json")["rows"] > SMALL.tile_m
    verified = cli("verify", "model.onnx", "--tuning", "model.tuning.json")
    assert verified.status == 0 and "1 of 1 tuned schedule ran" in verified.stdout
    assert (
        "0 of 1 tuned"
        in cli("verify", "model.onnx", "--tuning", "model.tuning.json", "--shape", "x=5x64").stdout
    )


@pytest.mark.parametrize("fault", ["return;", "if (threadIdx.x > 0) return; out0[0] = 1; return;"])
def test_a_faster_schedule_that_is_wrong_is_dropped(cli, driver, monkeypatch, fault):
    write = GemmTemplate._write

    def broken(self, builder, config, **rest):
        function = write(self, builder, config=config, **rest)
        source = function.source.source.replace("  const Index M =", f"{fault}\n  const Index M =")
        is_default = config == SMALL.for_k_tiles(2)
        return function if is_default else replace(function, source=replace(function.source, source=source))

    monkeypatch.setattr(GemmTemplate, "_write", broken)
    outcome = cli(*TUNE)
    assert outcome.status == 0 and "dropped for its wrong results" in outcome.stderr
    assert stored()["schedules"] == []


def test_nothing_is_tried_past_the_budget_and_nothing_is_lost(cli, driver):
    cli(*TUNE)
    earlier = stored()
    assert "Tried 0 of" in cli(*TUNE, "--budget", "1e-9").stdout
    assert stored() == earlier


def test_another_shape_is_added_and_another_precision_refused(cli, driver):
    cli(*TUNE)
    cli("tune", "model.onnx", "--shape", "x=128x64")
    earlier = stored()
    assert [x["extents"][1] for x in earlier["schedules"]] == [64, 128]
    assert cli(*TUNE, "--precision", "fp16").is_refusal("name another file with -o")
    assert stored() == earlier


@pytest.mark.parametrize(("factor", "kept"), [(0.5, 1), (2, 0)])
def test_an_anchor_is_left_to_onnx_runtime_only_if_that_is_faster(cli, driver, monkeypatch, factor, kept):
    def clock(runs, seconds):
        for run in runs:
            run()
        return [[factor**run.func.__self__.stats.fallback_nodes] for run in runs]

    monkeypatch.setattr(tune, "cuda_provider_works", lambda: True)
    monkeypatch.setattr(tune, "interleaved_microseconds", clock)
    assert f"Tried 1 of 1 anchor in ONNX Runtime, which keeps {kept}" in cli(*TUNE).stdout
    session = InferenceSession("model.onnx", "emulator", tuning="model.tuning.json")
    assert_close(session.run(None, FEEDS), reference_outputs(MODEL, FEEDS), "tf32")
    assert (session.stats.fallback_nodes, session.stats.launches) == (2 * kept, 1 - kept)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file.update(arch="sm_90"), "it is for 'sm_90' at 'fp32'"),
        (lambda file: file.update(precision="fp16"), "it is for 'sm_80' at 'fp16'"),
        (lambda file: file["schedules"][0].update(function="gemm_000000"), "none of this model's fused ops"),
        (lambda file: file["schedules"][0]["settings"].update(rows=48), "tune the model again"),
        (lambda file: file["schedules"][0]["settings"].update(loop=["*/"]), "tune the model again"),
    ],
)
def test_a_file_that_does_not_fit_costs_only_a_warning(cli, driver, caplog, change, words):
    cli(*TUNE)
    change(file := stored())
    Path("changed.json").write_text(json.dumps(file), encoding="utf-16")
    assert schedule_with("changed.json") == SMALL.for_k_tiles(2).settings() | {"splits": 1}
    assert words in caplog.text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not valid JSON"),
        ('{"format_version": 2}', "upgrade onnxfuse"),
        ('{"format_version": 1, "gpu": 3}', "damaged tuning file: tuning.arch is missing"),
    ],
)
def test_a_damaged_file_is_refused_and_never_overwritten(cli, driver, content, words):
    Path("model.tuning.json").write_text(content)
    with pytest.raises(InputError, match=words):
        InferenceSession("model.onnx", "emulator", tuning="model.tuning.json")
    assert cli(*TUNE).is_refusal(words)
    assert Path("model.tuning.json").read_text() == content


def test_the_model_is_never_overwritten(cli, driver):
    assert cli(*TUNE, "-o", "model.onnx").is_refusal("it is an input")


@pytest.mark.parametrize("budget", ["0", "nan", "inf"])
def test_a_budget_must_be_a_time(cli, budget):
    assert cli(*TUNE, "--budget", budget).is_refusal("--budget")
