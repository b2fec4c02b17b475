"""Each cure is given for a model that really has its cause."""

import numpy as np
import pytest

from onnxfuse._optimize import describe
from onnxfuse._optimize.platform import platform_for
from onnxfuse._report import misses
from onnxfuse._report.advice import advice
from onnxfuse._report.commands import Commands
from onnxfuse._report.profile import Profile
from tests.support import parse, random

ATTENTION = "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)"


def cures(model, find):
    report = describe(model).report
    return [x.cure.words for x in find(Profile(report), Commands.of(report))]


@pytest.mark.parametrize(
    ("text", "opset", "words"),
    [
        ("g (float[9, 9] x) => (float[9, 9] y) { y = Hardmax(x) }", 18, "ops that have kernels"),
        ("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }", 18, "feed them as an input"),
        ("g (float[9] x) => (float[9] y) { y = Relu(x) }", 6, "opset 17"),
        ("g (string[9] x) => (string[18] y) { y = Concat<axis = 0>(x, x) }", 18, "Cast its input"),
        (
            "g (float[1, 1, 8] x) => (float[1, 1, 7] y, int64[1, 1, 7] i) "
            "{ y, i = MaxPool<kernel_shape = [2]>(x) }",
            18,
            "outputs that nothing needs",
        ),
    ],
)
def test_a_fallback_that_matters_has_a_cure(text, opset, words):
    (cure,) = cures(parse(text, opset), misses.left)
    assert words in cure


@pytest.mark.parametrize(
    ("head", "outputs", "words"),
    [
        (64, ", float[2, 512, 512] p", "no other use of the attention weights"),
        (512, "", "constant head size"),
    ],
)
def test_a_refused_attention_has_a_cure(head, outputs, words):
    inputs = f"float[2, 512, {head}] q, float[2, {head}, 512] k, float[2, 512, {head}] v"
    model = parse(f"g ({inputs}) => (float[2, 512, {head}] y{outputs}) {{ {ATTENTION} }}")
    first, *others = cures(model, misses.refused)
    assert words in first and all(x.startswith("Nothing is needed") for x in others)


def test_a_fallback_that_costs_little_needs_nothing_and_is_no_advice():
    text = """g (float[99999, 2048] x, float[2] s) => (float[99999, 2048] y, float[2] h) {
        y = MatMul(x, w)  h = Hardmax(s)
    }"""
    model = parse(text, w=np.ones((2048, 2048), np.float32))
    assert cures(model, misses.left) == ["Nothing is needed: it takes under 1% of the time."]
    report = describe(model).report
    assert ["auto" in x.command for x in advice(Profile(report), Commands.of(report))] == [True, False]


def test_a_cpu_is_not_told_of_float16_and_a_name_stays_one_argument():
    model = parse("g (float[512, 512] x) => (float[512, 512] y) { y = MatMul(x, w) }", w=random(512, 512))
    report = describe(model, platform_for("cpu")).report
    (only,) = advice(Profile(report), Commands.of(report, "a.onnx", "-b $(c).onnx"))
    assert only.command.startswith("onnxfuse optimize './-b $(c).onnx' -o a.auto.fused.onnx --precision auto")
