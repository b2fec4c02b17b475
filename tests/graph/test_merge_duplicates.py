import numpy as np
import pytest

from tests.graph.models import checked, ops, parse, random, rewritten

CONSTANTS = {
    "zero": np.float32(0),
    "zero_again": np.float32(0),
    "minus_zero": np.float32(-0.0),
    "zero_vector": np.zeros(1, np.float32),
}


def pair(first, second, inputs="", **options):
    text = (
        f"g (float[4] x{inputs}) => (float[N] y) {{ a = {first}  b = {second}  y = Concat<axis = 0>(a, b) }}"
    )
    return parse(text, **CONSTANTS, **options)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Exp(x)", "Exp(x)"),
        ("Mul(x, zero)", "Mul(x, zero_again)"),
        ("Selu<alpha = 2.0, gamma = 3.0>(x)", "Selu<gamma = 3.0, alpha = 2.0>(x)"),
    ],
)
def test_equal_nodes_merge(first, second):
    assert len(checked(pair(first, second), x=random(4)).graph) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Mul(x, zero)", "Mul(x, minus_zero)"),
        ("Mul(x, zero)", "Mul(x, zero_vector)"),
        ("Sub(x, zero)", "Sub(zero, x)"),
        ("Clip(x, zero)", 'Clip(x, "", zero)'),
        ("LeakyRelu<alpha = 0.0>(x)", "LeakyRelu<alpha = -0.0>(x)"),
    ],
)
def test_nodes_that_differ_in_a_bit_a_shape_or_an_order_stay_apart(first, second):
    assert len(checked(pair(first, second), x=random(4)).graph) == 3


def test_a_default_is_not_equal_to_a_constant():
    proto = pair("Add(x, zero)", "Add(x, zero_again)", inputs=", float zero_again")
    assert len(checked(proto, x=random(4), zero_again=np.float32(2)).graph) == 3


@pytest.mark.parametrize(
    "node",
    [
        "RandomNormalLike(x)",
        "RandomUniform<shape = [4], seed = 1.0>()",
        "Bernoulli(x)",
        "Dropout(x, zero, yes)",
        "custom.Next(x)",
        """If(yes) <then_branch = t () => (float[4] p) { p = RandomNormalLike(x) },
                    else_branch = e () => (float[4] q) { q = Neg(x) }>""",
    ],
)
def test_nodes_that_may_differ_between_runs_stay_apart(node):
    assert len(rewritten(pair(node, node, domains=["custom"], yes=True))[0].graph) == 3


def test_splits_into_different_numbers_of_parts_stay_apart():
    text = "g (float[6] x) => (float[3] a, float[2] c) { a, b = Split(x)  c, d, e = Split(x) }"
    assert ops(checked(parse(text, opset=13), x=random(6))) == ["Split", "Split"]


def test_whole_chains_merge_and_every_output_keeps_its_name():
    proto = parse(
        "g (float[4] x) => (float[4] y, float[4] z) { a = Exp(x) y = Neg(a) b = Exp(x) z = Neg(b) }"
    )
    assert ops(checked(proto, x=random(4))) == ["Exp", "Neg", "Identity"]


def test_a_duplicate_that_is_an_output_lends_its_name_to_the_first():
    proto = parse("g (float[4] x) => (float[4] y, float[4] z) { a = Exp(x)  y = Neg(a)  z = Exp(x) }")
    assert ops(checked(proto, x=random(4))) == ["Exp", "Neg"]
