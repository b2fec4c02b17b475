"""Choosing a device and a precision. A device asked for by name is used or refused, never swapped."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse import InferenceSession, InputError, UnavailableError
from onnxfuse._targets.registry import cuda_available
from tests.support import assert_close, parse, random, reference_outputs

LINEAR = """
    g (float[8, 8] x, float[8, 8] w) => (float[8, 8] y) {
        p = MatMul(x, w)
        y = Relu(p)
    }"""


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_cpu_without_a_compiler_runs_the_model_in_onnx_runtime_and_says_so(caplog, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    model, feeds = parse(LINEAR, w=random(8, 8)), {"x": random(8, 8)}
    session = InferenceSession(model, "cpu")
    assert "ONNX Runtime runs the whole model" in caplog.text
    assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    assert (session.stats.launches, session.stats.fallback_nodes) == (0, 2)


def test_auto_is_cuda_only_where_there_is_a_gpu():
    assert InferenceSession(parse(LINEAR)).device == ("cuda" if cuda_available() else "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "unknown device 'tpu': choose one of auto, cuda, emulator, cpu"),
        ({"device": "emulator", "precision": "fp4"}, "unknown precision 'fp4'"),
        ({"device": "emulator", "threads": 0}, "threads must be a whole number"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        InferenceSession(parse(LINEAR), **options)


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ({"side_effect": RuntimeError("no driver")}, r"no CUDA GPU can be used \(no driver\)"),
        ({"return_value": {"major": 7, "minor": 0}}, "this GPU is sm_70"),
    ],
)
def test_cuda_without_a_usable_gpu_is_refused_with_the_reason(monkeypatch, gpu, message):
    monkeypatch.setitem(
        sys.modules,
        "cupy",
        mock.Mock(
            **{"cuda.runtime.getDeviceProperties": mock.Mock(**gpu), "cuda.runtime.driverGetVersion": int}
        ),
    )
    with pytest.raises(UnavailableError, match=message):
        InferenceSession(parse(LINEAR), "cuda")


WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["cupy", "cuda", "cuda.bindings"]))
import onnxfuse
result = onnxfuse.optimize(sys.argv[1])
print(result.report["summary"]["kernels_after"], onnxfuse.InferenceSession(result.model).device)
for device in ("cuda", "emulator"):
    try:
        onnxfuse.InferenceSession(result.model, device)
    except onnxfuse.UnavailableError as error:
        print(error)
"""


def test_without_the_extra_optimize_works_and_devices_name_it(tmp_path):
    onnx.save(parse(LINEAR), tmp_path / "model.onnx")
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, tmp_path / "model.onnx"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    summary, cuda, emulator = printed.splitlines()
    assert summary == "1 cpu"
    assert "CuPy" in cuda and "NVRTC" in emulator
    for advice in (cuda, emulator):
        # Outside a clone, "." is the user's own project.
        assert "[cuda13]" in advice and '".[' not in advice and "numpy" not in advice
        assert '"cupy-cuda13x>=14"' in advice and '"cupy-cuda12x>=14"' in advice


@pytest.mark.parametrize("in_file", ["fp32", "tf32"])
@pytest.mark.parametrize("asked", [None, "fp32", "tf32"])
def test_the_file_holds_a_default_precision_that_a_session_may_override(device, in_file, asked):
    deep_enough_for_tensor_cores = parse(LINEAR.replace("8", "32"), w=np.eye(32, dtype=np.float32))
    fused = onnxfuse.optimize(deep_enough_for_tensor_cores, in_file).model
    session = InferenceSession(fused, device, asked)
    (y,) = session.run(None, {"x": np.full((32, 32), 1 + 2**-13, np.float32)})
    assert session.precision == (asked or in_file)
    assert set(y.flat) == {1 if session.precision == "tf32" and device != "cpu" else 1 + 2**-13}


def test_the_emulator_refuses_a_tensor_on_a_gpu():
    class OnGpu:
        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(InputError, match="needs the cuda device"):
        InferenceSession(parse(LINEAR, w=random(8, 8)), "emulator").run(None, {"x": OnGpu()})
