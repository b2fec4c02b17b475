"""onnxfuse report --plan"""

import onnx
import pytest

from tests.support import parse


def plan_of(cli, text, *options):
    onnx.save(parse(text), "model.onnx")
    outcome = cli("report", "model.onnx", "--plan", *options)
    assert outcome.status == 0
    return outcome.stdout.splitlines()


@pytest.mark.parametrize(("device", "words"), [("cuda", " threads, "), ("cpu", "tasks (")])
def test_a_plan_is_symbolic_and_speaks_of_its_device(cli, device, words):
    lines = plan_of(cli, "g (float[N, 8] x) => (float[N, 8] y) { y = Softmax(x) }", "--device", device)
    assert '  input "x": float[s0, 8] in %0' in lines
    assert any(words in x for x in lines) and any("at any size" in x for x in lines)


def test_bodies_and_fallbacks_are_named_in_the_order_that_they_run(cli):
    lines = plan_of(
        cli,
        """
        g (bool flag, float[N] x) => (float[N] y) {
            [choice] z = If(flag) <then_branch = a () => (float[N] p) { p = Neg(x) },
                                   else_branch = b () => (float[N] q) { [top] q, i = Unique(x) }>
            y = Exp(z)
        }""",
        "--device",
        "cpu",
    )
    assert [
        x.strip().partition(" for ")[0] for x in lines if x.strip().startswith(("in ", "plan", "ONNX"))
    ] == [
        'in the then_branch of If "choice":',
        "plan",
        'in the else_branch of If "choice":',
        'ONNX Runtime runs Unique "top"',
        "in the main graph:",
        "plan",
    ]


def test_a_model_with_no_nodes_says_so(cli):
    (line,) = plan_of(cli, "g (float[N] x) => (float[N] x) {}")
    assert line.startswith("nothing is launched")
