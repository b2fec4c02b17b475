import onnx
import pytest
from onnx import helper

import onnxfuse
from onnxfuse._graph.io import limits
from tests.graph.models import parse
from tests.support import assert_matches_reference


def calling(depth, calls):
    """Each function calls the next `calls` times."""
    text = "g (float[2] x) => (float[2] y) { y = local.F0(x) }"
    for level in range(depth):
        op = f"local.F{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"t{n + 1} = {op}(t{n})" for n in range(calls))
        text += (
            f'<domain: "local", opset_import: ["": 18, "local": 1]> F{level} (t0) => (t{calls}) {{ {body} }}'
        )
    return parse(text, domains=["local"])


def nested(depth):
    body = "t0 = Neg(x)"
    for level in range(depth):
        body = f"""t{level + 1} = If(c) <then_branch = a{level} () => (float[2] t{level}) {{ {body} }},
            else_branch = b{level} () => (float[2] e{level}) {{ e{level} = Abs(x) }}>"""
    return (
        f'<ir_version: 9, opset_import: ["": 18]> g (float[2] x, bool c) => (float[2] t{depth}) {{ {body} }}'
    )


def test_functions_that_double_are_refused_before_they_are_expanded():
    with pytest.raises(onnxfuse.InputError, match="1,000,000 nodes once its functions are expanded"):
        onnxfuse.optimize(calling(60, 2))


def test_calls_up_to_the_limit_are_inlined():
    assert onnxfuse.optimize(calling(limits.MOST_CALL_DEPTH, 1)).report["summary"]["kernels_after"] == 1
    with pytest.raises(onnxfuse.InputError, match="more than 100 deep"):
        onnxfuse.optimize(calling(limits.MOST_CALL_DEPTH + 1, 1))


def test_nesting_up_to_the_limit_runs():
    assert_matches_reference(
        onnx.parser.parse_model(nested(limits.MOST_NESTING)), feeds={"c": lambda _: True}
    )


@pytest.mark.parametrize("depth", [limits.MOST_NESTING + 1, 3000])
def test_deeper_nesting_is_refused(depth):
    with pytest.raises(onnxfuse.InputError, match="nested more than 24 deep"):
        onnxfuse.optimize(nested(depth).encode())


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 2)
    model = parse("g (float[2] x) => (float[2] y) { a = Neg(x) y = Abs(a) }")
    onnxfuse.optimize(model)
    model.graph.node.append(helper.make_node("Neg", ["y"], ["z"]))
    with pytest.raises(onnxfuse.InputError, match="more than 2 nodes"):
        onnxfuse.optimize(model)
