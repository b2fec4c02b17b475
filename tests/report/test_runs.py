"""The report's figures are a session's. test_golden_models.py holds every model in models/ to that too."""

from pathlib import Path

import numpy as np
import pytest

import onnxfuse
from onnxfuse._optimize import describe
from onnxfuse._optimize.platform import platform_of
from onnxfuse._report.baseline import compare_reports
from onnxfuse._report.commands import Commands
from onnxfuse._report.digest import facts
from onnxfuse._report.explain import explanation
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import plain_text
from tests.support import parse, random, random_feeds

MODELS = Path(__file__).parents[2] / "models"
TOP = parse(
    "g (float[4, 8] x) => (float[4, 2] y, int64[4, 2] i) { y, i = TopK<sorted = 0>(x, k) }", k=np.int64([2])
)


def report_of_a_run(model, feeds, device="cpu"):
    shapes = {name: x.shape for name, x in feeds.items()}
    result = onnxfuse.optimize(model, device=device, shapes=shapes)
    session = onnxfuse.InferenceSession(result.model, device)
    session.run(None, feeds)
    summary, stats = result.report["summary"], session.stats
    assert (summary["kernels_after"], summary["fallback_nodes"]) == (stats.launches, stats.fallback_nodes)
    return result.report


BEHIND = {
    "an op of another domain": "t = com.microsoft.Inverse(x)",
    "a sequence": "items = SplitToSequence(x) t = SequenceAt(items, one)",
    "a shape that is data": """
        real = Cast<to = 1>(size)
        power = Exp(real)
        sign = Sign(power)
        ones = Cast<to = 7>(sign)
        target = Mul(size, ones)
        t = Reshape(x, target)""",
    "a shape that is fed": "t = Reshape(x, size)",
    "a loop over a sequence": """
        empty = SequenceEmpty()
        items = Loop(one, "", empty) <body = b (int64 i, bool c, seq(float) old) => (bool d, seq(float) new) {
            d = Identity(c)
            new = SequenceInsert(old, x)
        }>
        t = ConcatFromSequence<axis = 0>(items)""",
}


@pytest.mark.parametrize("what", BEHIND)
def test_nodes_behind_an_unknown_shape_are_counted_on_kernels(what):
    model = parse(
        f"""
        g (float[4, 4] x, int64[2] size) => (float[?, ?] y) {{
            {BEHIND[what]}
            shape = Shape(t)
            active = Sin(t)
            same = Reshape(active, shape)
            y = Softmax(same)
        }}""",
        one=np.int64(1),
    )
    report = report_of_a_run(model, {"x": random(4, 4), "size": np.int64([2, 8])})
    assert not {"shape", "active", "same", "y"} & {x["node"] for x in report["fallbacks"]}
    assert report["summary"]["kernels_before"] >= report["summary"]["kernels_after"] > 0
    assert not report["assumptions"]["exact"]


def test_a_fallback_is_a_launch_neither_before_nor_after():
    report = report_of_a_run(TOP, random_feeds(TOP))
    assert report["summary"]["kernels_before"] == 0
    assert facts(report)["Fallbacks"] == "1 node left to ONNX Runtime: 1 TopK"


def test_a_fallback_in_a_branch_that_is_not_taken_is_named_but_not_counted():
    model = parse(
        """
        g (float[N] x) => (float[N] y) {
            size = Size(x)
            is_long = Greater(size, few)
            y = If(is_long) <
                then_branch = a () => (float[N] p) { p = Relu(x) },
                else_branch = b () => (float[N] q) { q = RandomUniformLike(x) }>
        }""",
        few=np.int64(4),
    )
    report = report_of_a_run(model, {"x": random(9)})
    assert facts(report)["Fallbacks"] == "none; in other branches 1 RandomUniformLike"


def test_a_node_that_is_never_launched_is_not_said_to_run():
    model = parse("""
        g (float[N, 3] x) => (int64[1] y) {
            sums = ReduceSum(x)
            flat = Flatten<axis = 0>(x)
            wide = Concat<axis = 1>(flat, sums)
            y = Shape<start = 1>(wide)
        }""")
    report = report_of_a_run(model, {"x": random(5, 3)})
    assert all(
        "no launch" in plain_text(explanation(Profile(report), Commands.of(report), x))
        for x in ("sums", "wide")
    )


def test_the_device_changes_the_report_and_not_the_model():
    path = MODELS / "encoder" / "model.onnx"
    gpu, cpu = (onnxfuse.optimize(path, "fp16", device=x) for x in ("emulator", "cpu"))
    assert gpu.model.SerializeToString() == cpu.model.SerializeToString()
    assert facts(gpu.report)["Target"] == "emulator, sm_80, fp16"
    assert facts(cpu.report)["Target"].startswith("cpu, ")
    assert "sm_80" not in str(cpu.report) and "fp16" not in str(cpu.report)
    for result in (gpu, cpu):
        again = describe(result.model, platform_of(result.report["assumptions"])).report
        assert again | {"model": "model.onnx"} == result.report


def test_the_cuda_device_is_counted_as_the_gpu_that_is_there(driver):
    assumed = onnxfuse.optimize(TOP, device="cuda").report["assumptions"]
    assert platform_of(assumed).target == onnxfuse.InferenceSession(TOP, "cuda")._device.target


@pytest.mark.parametrize("damage", [{"cores": 0}, {"memory": 0}, {"name": "abacus"}])
def test_damaged_hardware_is_refused(damage):
    assumed = onnxfuse.optimize(TOP, device="cpu").report["assumptions"]
    with pytest.raises(onnxfuse.InputError, match="hardware"):
        platform_of(assumed | {"hardware": assumed["hardware"] | damage})


def test_work_that_leaves_onnx_runtime_is_no_regression():
    model = parse("g (float[8] x) => (float[8] y) { t = Sin(x) y = Exp(t) }")
    fused, left = (onnxfuse.optimize(model, fallback=x).report for x in ((), "pointwise"))
    assert compare_reports(fused, left, "left").passed
    assert not compare_reports(left, fused, "fused").passed
