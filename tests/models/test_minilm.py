"""A trained sentence encoder, exactly as its publisher exported it."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._runtime.debug.observation import RunLog
from onnxfuse._targets.cuda.runtime.emulated import EmulatedDevice
from onnxfuse._verify.diagnosis.rounding import Probes
from onnxfuse._verify.diagnosis.wrong_kernel import check_kernels
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import planted

pytestmark = pytest.mark.download

ASSUMED_SHAPE = (2, 128)
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# The batch and length, and the part of the last row that is padding.
SAMPLES = {
    "right padding": (ASSUMED_SHAPE, slice(17, None)),
    "left padding": (ASSUMED_SHAPE, slice(None, 75)),
    "batch 3, length 37": ((3, 37), slice(30, None)),
}


@pytest.fixture(scope="module")
def original():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"MiniLM cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def result(original):
    return onnxfuse.optimize(original, shapes=dict.fromkeys(INPUTS, ASSUMED_SHAPE))


@pytest.fixture(scope="module")
def samples(original):
    """The feeds and the expected output of each sample."""
    reference = open_session(original, optimize=False)
    random = np.random.default_rng(0)
    made = {}
    for name, (shape, padding) in SAMPLES.items():
        mask = np.ones(shape, np.int64)
        mask[-1, padding] = 0
        values = random.integers(1000, 30000, shape) * mask, mask, random.integers(2, size=shape)
        feeds = dict(zip(INPUTS, values, strict=True))
        made[name] = feeds, reference.run(None, feeds)[0]
    return made


def share_of_largest(ours, expected):
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    return np.abs(ours - expected).max() / np.abs(expected).max()


def test_every_attention_block_is_fused_and_nothing_falls_back(result):
    summary = result.report["summary"]
    assert (summary["fusions"]["attention"], summary["fallback_nodes"]) == (6, 0)


def test_it_matches_onnx_runtime_in_few_launches(original, samples, device):
    result = onnxfuse.optimize(original, device=device)
    session = onnxfuse.InferenceSession(result.model, device=device)
    for name, (feeds, expected) in samples.items():
        assert share_of_largest(session.run(None, feeds)[0], expected) < 2e-4, name
        assert session.stats.fallback_nodes == 0
        assert session.stats.launches <= 60
        if expected.shape[:2] == ASSUMED_SHAPE:
            assert session.stats.launches == result.report["summary"]["kernels_after"]


@pytest.mark.slow
def test_at_tf32_it_matches_wherever_onnx_runtime_matches_itself(original, result, samples, ptx_device):
    """Rounding the weights to tf32 moves the rows of padding by up to 5e-3, so only ops are checked there."""
    session = onnxfuse.InferenceSession(result.model, device=ptx_device, precision="tf32")
    for name, (feeds, expected) in samples.items():
        log, is_token = RunLog(session._engine), feeds["attention_mask"][..., None] == 1
        (moved,) = next(Probes(load_model(original), feeds, "tf32").pair(0, 1)).values()
        ours = session.run(None, feeds)[0]
        own, error = (share_of_largest(np.where(is_token, x, expected), expected) for x in (moved, ours))
        assert own < 3e-3 / 2 and error < 3e-3, name
        assert session.stats.fallback_nodes == 0 and session.stats.launches <= 60
        found = check_kernels(log.observations(), "tf32")
        assert found.checked and not found.wrong and not found.unchecked, name


def test_the_fused_file_is_ordinary_onnx(result, samples):
    onnx.checker.check_model(result.model, full_check=True)
    session = open_session(result.model, optimize=True)
    for name, (feeds, expected) in samples.items():
        assert share_of_largest(session.run(None, feeds)[0], expected) < 2e-5, name


def test_one_session_serves_every_length_with_few_kernels(result, device, monkeypatch):
    # Only planning and loading count here, so the emulator need not run anything.
    monkeypatch.setattr(EmulatedDevice, "command_list", mock.Mock())
    monkeypatch.setattr(
        EmulatedDevice,
        "read",
        lambda _, arrays, to_host: [np.zeros(shape, dtype) for _, dtype, shape in arrays],
    )
    session = onnxfuse.InferenceSession(result.model, device=device)
    for length in range(1, 129):
        session.run(None, dict.fromkeys(INPUTS, np.ones((1, length), np.int64)))
        assert session.stats.fallback_nodes == 0
    assert 0 < session.stats.kernels <= 48


@pytest.mark.slow
def test_verify_fails_a_model_whose_mask_is_cut_off(original, tmp_path):
    model = onnx.load(original)
    for node in (x for x in model.graph.node if "attention_mask" in x.input):
        node.input[list(node.input).index("attention_mask")] = "ones"
    ones = [
        onnx.helper.make_node("Equal", ["input_ids"] * 2, ["same"]),
        onnx.helper.make_node("Cast", ["same"], ["ones"], to=7),
    ]
    model.graph.node.extend(ones)
    onnx.save(model, tmp_path / "cut.onnx")
    verification = verify_model(tmp_path / "cut.onnx", against=original, device="emulator")
    assert not verification.passed and verification.diagnosis.cause == "models"


@pytest.mark.slow
def test_verify_names_a_wrong_kernel_and_its_reproducer_fails_too(result, original, tmp_path):
    result.save(tmp_path / "fused.onnx")
    first = next(x for x in result.report["fused_ops"] if any(y["op_type"] == "Erf" for y in x["nodes"]))
    with planted("one_plus_erf(v", "one_plus_erf(1.1f * v"):
        found = verify_model(
            tmp_path / "fused.onnx", against=original, device="emulator", reproducers=tmp_path
        )
        assert (found.passed, found.diagnosis.fused_op) == (False, first["id"])
        (small,) = tmp_path.glob("*/model.onnx")
        assert small.stat().st_size < 3e6 and not verify_model(small, device="emulator").passed
    assert verify_model(small, device="emulator").passed
