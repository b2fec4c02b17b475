"""Files that earlier releases wrote from the golden models. They are never written again."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse import InferenceSession, optimize
from onnxfuse._cli import main
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import last_calls

RELEASED = Path(__file__).with_name("released")
MODELS = Path(__file__).parents[2] / "models"


@pytest.mark.parametrize(
    ("name", "folder", "has_fallbacks"),
    [
        ("encoder-1", "encoder", False),
        ("cnn-1.1", "cnn", True),  # from --inline --fallback pool
        ("if-1.1", "traps/if_captures_intermediate", False),  # from --precision fp16
    ],
)
def test_a_fused_model_gives_its_golden_outputs(device, name, folder, has_fallbacks):
    verification = verify_model(RELEASED / f"{name}.onnx", data=MODELS / folder, device=device)
    assert verification.passed
    assert all(run.launches and bool(run.fallback_nodes) == has_fallbacks for run in verification.runs)


@pytest.mark.parametrize(("name", "words"), [("encoder-1", "2 attention"), ("cnn-1.1", "MaxPool")])
@pytest.mark.parametrize("suffix", [".onnx", ".report.json"])
def test_it_and_its_report_can_be_shown(capsys, name, words, suffix):
    assert main(["report", str(RELEASED / f"{name}{suffix}")]) == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("name", ["encoder-1", "cnn-1.1", "if-1.1"])
def test_its_report_is_still_met_as_a_baseline(name):
    assert (
        main(["report", str(RELEASED / f"{name}.onnx"), "--baseline", str(RELEASED / f"{name}.report.json")])
        == 0
    )


@pytest.mark.parametrize(
    ("name", "precision"), [("encoder-1", "fp32"), ("cnn-1.1", "fp32"), ("if-1.1", "fp16")]
)
def test_a_recorded_precision_holds_unless_it_was_the_default_of_its_time(name, precision):
    path = RELEASED / f"{name}.onnx"
    assert InferenceSession(path, "emulator").precision == precision
    assert InferenceSession(optimize(path).model, "emulator").precision == precision
    assert InferenceSession(path, "emulator", "tf32").precision == "tf32"


def test_a_new_file_has_the_newest_version_and_keeps_a_choice_of_tf32():
    fused = optimize(onnx.load(MODELS / "cnn" / "model.onnx"), "tf32").model
    assert {x.key: x.value for x in fused.metadata_props}["onnxfuse.format_version"] == "1.2"
    assert InferenceSession(fused, "emulator").precision == "tf32"


@pytest.mark.parametrize(
    ("name", "precision"), [("encoder-1.tuning.json", "tf32"), ("encoder-1.fp32.tuning.json", None)]
)
def test_a_tuning_file_of_format_1_is_used_whole(caplog, name, precision):
    session = InferenceSession(RELEASED / "encoder-1.onnx", "emulator", precision, tuning=RELEASED / name)
    session.run(None, {x.name: np.ones((2, 32), np.int64) for x in session.get_inputs()})
    used = [call.settings for call in last_calls(session) if call.settings]
    stored = [x["settings"] for x in json.loads((RELEASED / name).read_text())["schedules"]]
    assert stored and all(x in used for x in stored) and not caplog.records
