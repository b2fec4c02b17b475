"""onnxfuse bench. Only the form of its figures is checked, since a test's timings mean nothing."""

import json
from pathlib import Path

import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._bench import baselines, timing
from onnxfuse._graph.onnx_runtime import open_session

QUICKLY = ("--seconds", "0.01", "--json", "figures.json")


def figures():
    return json.loads(Path("figures.json").read_text())["runs"]


def test_without_a_gpu_the_cpu_device_is_timed(cli, write_model):
    cli("optimize", write_model(), "--shape", "x=77")
    outcome = cli("bench", "model.fused.onnx", "--against", "model.onnx", "--device", "cpu", *QUICKLY)
    assert outcome.status == 0 and "ONNX Runtime, CPU provider" in outcome.stdout
    (run,) = figures()
    assert (run["device"], run["shapes"], len(run["latencies"])) == ("cpu", {"x": [77]}, 2)
    for spread in (x[name] for x in run["latencies"] for name in ("microseconds", "over_ours")):
        assert 0 < spread["low"] <= spread["median"] <= spread["high"]


def test_on_a_gpu_each_kernel_gets_a_row(cli, write_model, driver, monkeypatch):
    monkeypatch.setattr(baselines, "cuda_provider_listed", lambda: False)
    outcome = cli(
        "bench",
        write_model(body="a = Constant<value_int = 0>() t = Softmax(x) y = CumSum(t, a)"),
        "--shape",
        "x=40",
        *QUICKLY,
    )
    assert outcome.status == 0 and "nothing to compare with" in outcome.stderr
    (run,) = figures()
    assert sum(x["launches"] for x in run["kernels"]) == run["launches"] >= 2
    assert all(x["microseconds"] > 0 and f"\n{x['node']} " in outcome.stdout for x in run["kernels"])


def test_outputs_that_differ_fail_the_run(cli, write_model):
    other = write_model("other.onnx", "y = Neg(x)")
    outcome = cli(
        "bench", write_model(x=[1, 2]), "--against", other, "--data", ".", "--device", "cpu", *QUICKLY
    )
    assert outcome.status == 1 and "Our outputs differ" in outcome.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--shape", "z=3"], "'z'"),
        (["--json", "model.onnx"], "it is an input"),
        (["--device", "emulator"], "--device"),
    ],
)
def test_bad_options_are_refused(cli, write_model, options, words):
    outcome = cli("bench", write_model(), *options)
    assert outcome.status == 2 and words in outcome.stderr


def test_a_bound_rival_fills_its_own_buffers(write_model):
    path, feeds = write_model(), {"x": np.float32([1, 9, -2, 9])[::2]}
    like, session = {"y": np.ones(2, np.float32)}, open_session(path, optimize=True)
    rival = baselines.bound_rival("bound", session, InferenceSession(path, "cpu"), feeds, like)
    assert (rival.outputs["y"].tolist(), like["y"].tolist()) == ([2, 0], [1, 1])


def test_the_sides_take_turns_and_each_goes_first_as_often():
    order = []
    times = timing.interleaved_microseconds([lambda name=name: order.append(name) for name in "abc"], 1e-12)
    assert [len(x) for x in times] == [15] * 3
    assert "".join(order[9:]) == "abcbcacab" * 5
