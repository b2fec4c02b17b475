"""onnxfuse run and onnxfuse doctor"""

from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse._toolchain import nvrtc
from tests.support import parse


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_outputs_are_written_by_name(cli, write_model, device):
    np.savez("in.npz", x=np.float32([1, -1]))
    assert cli("run", write_model(), "--data", "in.npz", "-o", "out", "--device", device).status == 0
    assert {name: x.tolist() for name, x in np.load("out").items()} == {"y": [2, 0]}


def test_types_and_names_that_numpy_makes_hard(cli):
    model = parse("""
        g (bfloat16[2] x, string[1] s) => (bfloat16[2] file, string[1] t, seq(float[2]) both) {
            file = Neg(x) t = Identity(s) f = Cast<to = 1>(x) both = SequenceConstruct(f, f)
        }""")
    onnx.save(model, "model.onnx")
    np.savez("in.npz", x=np.float32([1, 2.5]), s=np.array(["\u00e9"]))
    assert cli("run", "model.onnx", "--data", "in.npz", "--device", "emulator").status == 0
    found = {name: x.tolist() for name, x in np.load("model.outputs.npz").items()}
    assert found == {"file": [-1, -2.5], "t": ["\u00e9"], "both[0]": [1, 2.5], "both[1]": [1, 2.5]}


def test_a_run_that_cannot_be_made_writes_nothing(cli, write_model):
    np.savez("in.npz", x=np.int64([1]))
    model, before = write_model(), Path("in.npz").read_bytes()
    for options, words in (
        ([], "--data: x"),
        (["--data", "in.npz"], "float32"),
        (["--data", "in.npz", "-o", "in.npz"], "an input"),
    ):
        assert cli("run", model, "--device", "emulator", *options).is_refusal(words)
    assert Path("in.npz").read_bytes() == before and not Path("model.outputs.npz").exists()


def test_doctor_finds_a_working_emulator_and_gpu(cli, driver):
    rows = [line.split()[:2] for line in cli("doctor").stdout.splitlines()]
    assert ["emulator", "ready"] in rows and ["cuda", "ready"] in rows


def test_doctor_names_a_misspelt_setting(cli, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_DISTRUST", "cluster")
    output = cli("doctor").stdout
    assert ["emulator", "ready"] not in [line.split()[:2] for line in output.splitlines()]
    assert "unset ONNXFUSE_DISTRUST" in output


def test_doctor_gives_the_command_for_what_is_missing(cli, monkeypatch):
    def absent():
        raise nvrtc.UnavailableError("NVRTC is not installed")

    monkeypatch.setattr(nvrtc, "_nvrtc", absent)
    monkeypatch.setenv("CC", "no-such-compiler")
    outcome = cli("doctor", "--quiet")
    assert outcome.status == 0 and "Installed" not in outcome.stdout
    assert all(
        x in outcome.stdout for x in ("pip install", "nvidia-cuda-nvrtc", "no-such-compiler", "unset CC")
    )
