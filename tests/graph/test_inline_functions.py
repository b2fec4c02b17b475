import numpy as np
import pytest

from onnxfuse._support.errors import InputError
from tests.graph.models import checked, ops, parse, random, rewritten, run

HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'
X = np.float32([-1, 2])


def with_functions(graph, *functions):
    return parse("\n".join([graph, *(f"{HEADER} {function}" for function in functions)]), domains=["local"])


def test_attributes_defaults_and_nested_calls():
    proto = with_functions(
        """g (float[2] x) => (float[2] y) {
            t = local.Outer<slope = 0.5>(x)  u = local.Outer(t)  y = local.Inner(u) }""",
        "Outer <slope: float = 3.0> (x) => (y) { t = local.Inner<leak: float = @slope>(x)  y = Add(t, x) }",
        "Inner <leak> (x) => (y) { y = LeakyRelu<alpha: float = @leak>(x) }",
    )
    model = checked(proto, x=X)
    assert ops(model) == ["LeakyRelu", "Add", "LeakyRelu", "Add", "LeakyRelu"]
    assert (dict(model.functions), model.opset_imports) == ({}, {"": 21})
    assert len({node.name for node in model.graph}) == 5


def test_a_fused_file_loses_its_domain():
    text = """g (float[2] x) => (float[2] y) { y = ai.onnxfuse.pointwise_1(x) }
        <domain: "ai.onnxfuse", opset_import: ["": 21]> pointwise_1 (a) => (b) { t = Exp(a)  b = Neg(t) }"""
    assert checked(parse(text, domains=["ai.onnxfuse"]), x=X).opset_imports == {"": 21}


def test_a_domain_that_other_nodes_use_keeps_its_import():
    proto = with_functions(
        "g (float[2] x) => (float[2] y) { t = local.F(x)  y = local.Native(t) }",
        "F (a) => (b) { b = Neg(a) }",
    )
    assert rewritten(proto)[0].opset_imports == {"": 21, "local": 1}


def test_omitted_inputs_and_outputs():
    proto = with_functions(
        'g (float[2] x, float h) => (float[2] y) { t = local.F(x, "", h)  "", y = local.F(t) }',
        "F (a, low, high) => (b, c) { b = Clip(a, low, high)  c = Neg(b) }",
    )
    assert run(rewritten(proto)[0], x=X, h=np.float32(1))[0].tolist() == [1, -1]


def test_a_function_that_returns_its_input_does_not_rename_it():
    proto = with_functions(
        "g (float[2] x) => (float[2] y, float[2] z) { y, z = local.F(x) }", "F (a) => (a, b) { b = Neg(a) }"
    )
    assert [result.tolist() for result in run(rewritten(proto)[0], x=X)] == [[-1, 2], [1, -2]]


def test_calls_in_branches_and_branches_in_functions_keep_their_names_apart():
    proto = with_functions(
        """g (float[2] x, bool c) => (float[2] y) {
            p = Exp(x)
            t = local.Choose(p, c)
            y = If(c) <then_branch = a () => (float[2] q) { q = local.Choose(t, c) },
                       else_branch = b () => (float[2] q) { q = Add(t, p) }>
        }""",
        """Choose (v, c) => (r) {
            t = Neg(v)
            r = If(c) <then_branch = a () => (float[2] y) { p = Sin(t)  y = Add(p, v) },
                       else_branch = b () => (float[2] y) { y = Cos(t) }>
        }""",
    )
    for choice in (True, False):
        assert not checked(proto, x=random(2), c=np.array(choice)).functions


def test_a_graph_passed_as_an_attribute_still_reads_the_callers_values():
    proto = with_functions(
        """g (float[2] x, bool c) => (float[2] y) {
            y = local.F<branch = b () => (float[2] q) { q = Neg(x) }>(c) }""",
        "F <branch> (c) => (x) { x = If(c) <then_branch: graph = @branch, else_branch: graph = @branch> }",
    )
    assert run(rewritten(proto)[0], x=X, c=np.array(True))[0].tolist() == [1, -2]


def test_a_tensor_attribute_used_twice_gives_two_constants():
    proto = with_functions(
        "g (float[2] x) => (float[2] y) { t = local.F(x)  y = local.F(t) }",
        "F <k: tensor = float[1] {3}> (a) => (b) { c = Constant<value: tensor = @k>()  b = Mul(a, c) }",
    )
    assert run(rewritten(proto)[0], x=X)[0].tolist() == [-9, 18]


def test_a_function_may_have_another_opset_only_where_its_ops_mean_the_same():
    text = """g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": OPSET]> F (a) => (b) { b = Softmax(a) }"""
    assert ops(rewritten(parse(text.replace("OPSET", "13"), domains=["local"]))[0]) == ["Softmax"]
    with pytest.raises(InputError, match="uses Softmax of opset 11"):
        rewritten(parse(text.replace("OPSET", "11"), domains=["local"]))
