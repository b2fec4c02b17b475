"""A calibrated model, through the command line."""

import json
from pathlib import Path

import onnx
import pytest

from tests.calibration.models import TOKENS, WIDTH, layers, write_sets
from tests.support import random

AUTO = ("optimize", "model.onnx", "--device", "cpu", "--precision", "auto")
AGAINST = ("model.fused.onnx", "--against", "model.onnx", "--device", "cpu")


@pytest.fixture
def calibrated(cli, data):
    onnx.save(layers(), "model.onnx")
    outcome = cli(*AUTO, "--data", data, "--min-cosine", 0.999, "--verify")
    assert outcome.status == 0, outcome
    return outcome


def test_the_summary_and_the_report_show_the_formats_and_the_proof(cli, calibrated):
    assert all(x in calibrated.stdout for x in ("2 in int8", "on 8 others", "PASS", "calibrated to"))
    for form in ("text", "markdown"):
        lines = cli("report", "model.fused.onnx", "--format", form).stdout.splitlines()
        assert sum("int8" in x and x.count("%") == 2 for x in lines) == 2


def test_verify_holds_it_to_its_tolerance_on_real_inputs_only(cli, calibrated):
    assert cli("verify", *AGAINST).is_refusal("give some with --data")
    assert cli("verify", *AGAINST, "--data", "samples", "--min-cosine", 0.999999).status == 1
    write_sets(Path("loud"), lambda seed: 30 * random(TOKENS, WIDTH, seed=seed), count=1)
    outcome = cli("verify", *AGAINST, "--data", "loud")
    assert outcome.status == 1 and "formats that calibration chose" in outcome.stdout
    assert "PASS model.fused.onnx on cpu" in cli("verify", "model.fused.onnx").stdout


def test_bench_compares_its_outputs_on_real_inputs_only(cli, calibrated):
    outcome = cli("bench", *AGAINST, "--seconds", 0.01)
    assert outcome.status == 0 and "compared only on --data" in outcome.stderr
    assert cli("bench", *AGAINST, "--seconds", 0.01, "--data", "samples/03.npz").status == 0
    write_sets(Path("loud"), lambda seed: 30 * random(TOKENS, WIDTH, seed=seed), count=1)
    assert cli("bench", *AGAINST, "--seconds", 0.01, "--data", "loud").status == 1


def test_its_build_keeps_the_tolerance(cli, calibrated):
    assert cli("build", "model.fused.onnx", "-o", "deploy", "--target", "x86-64-v3", "--no-time").status == 0
    assert cli("verify", "deploy", "--against", "model.onnx", "--data", "samples").status == 0


def test_a_damaged_record_is_named(cli, calibrated):
    model = onnx.load("model.fused.onnx")
    (entry,) = (x for x in model.metadata_props if x.key == "onnxfuse.calibration")
    entry.value = json.dumps(json.loads(entry.value) | {"regions": [1]})
    onnx.save(model, "damaged.onnx")
    assert cli("report", "damaged.onnx").is_refusal("onnxfuse.calibration metadata is damaged")


def test_it_does_not_guess(cli, data):
    onnx.save(layers(), "model.onnx")
    assert cli(*AUTO, "--min-cosine", 0.999).is_refusal("needs real inputs")
    assert cli(*AUTO, "--data", data).is_refusal("needs a tolerance")
    assert cli("optimize", "model.onnx", "--min-cosine", 0.999).is_refusal("for --precision auto")
    assert cli("verify", "model.onnx", "--device", "cpu", "--record", "recorded").status == 0
    assert cli(*AUTO, "--data", "recorded", "--min-cosine", 0.999).is_refusal("generated inputs")
    assert not Path("model.fused.onnx").exists()
