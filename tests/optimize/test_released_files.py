"""Files that an earlier release wrote from models/encoder. They are never written again."""

import json
from pathlib import Path

import numpy as np

from onnxfuse import InferenceSession
from onnxfuse._cli import main
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import last_calls

RELEASED = Path(__file__).with_name("released")


def test_a_fused_model_of_format_1_gives_its_golden_outputs(device):
    data = Path(__file__).parents[2] / "models" / "encoder"
    verification = verify_model(RELEASED / "encoder-1.onnx", data=data, device=device)
    assert verification.passed
    assert all(run.launches and not run.fallback_nodes for run in verification.runs)


def test_it_and_its_report_can_be_shown(capsys):
    for name in ("encoder-1.onnx", "encoder-1.report.json"):
        assert main(["report", str(RELEASED / name)]) == 0
        assert "2 attention" in capsys.readouterr().out


def test_a_tuning_file_of_format_1_is_used_whole(caplog):
    path = RELEASED / "encoder-1.tuning.json"
    session = InferenceSession(RELEASED / "encoder-1.onnx", "emulator", "tf32", tuning=path)
    session.run(None, {x.name: np.ones((2, 32), np.int64) for x in session.get_inputs()})
    used = [call.choice.settings() for call in last_calls(session) if call.choice]
    stored = [x["settings"] for x in json.loads(path.read_text())["schedules"]]
    assert stored and all(x in used for x in stored) and not caplog.records
