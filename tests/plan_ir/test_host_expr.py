"""Host expressions give what the same formula gives on ints."""

import random

import pytest

from onnxfuse._plan_ir.host_expr import Evaluator, ceil_div, evaluate, gcd, host, maximum, minimum, round_up
from onnxfuse._symbolic.expression import Symbol

A, B = Symbol(0), Symbol(1)
FORMULAS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // maximum(b, 1),
    lambda a, b: a % maximum(b, 1),
    lambda a, b: ceil_div(a, maximum(b, 1)),
    lambda a, b: round_up(a, maximum(b, 1)),
    minimum,
    maximum,
    lambda a, b: gcd(maximum(a, 1), 8),
]


@pytest.mark.parametrize("seed", range(5))
def test_a_random_formula_is_the_same_on_symbols_and_on_ints(seed):
    generator = random.Random(seed)
    for _ in range(40):
        sizes = {A: generator.randint(1, 99), B: generator.randint(1, 99)}
        pairs = [(host(x.expr), size) for x, size in sizes.items()] + [(x, x) for x in (-3, 0, 1, 8)]
        for formula in generator.choices(FORMULAS, k=12):
            (a, x), (b, y) = generator.choices(pairs, k=2)
            pairs.append((formula(a, b), formula(x, y)))
        expressions, expected = zip(*pairs, strict=True)
        assert Evaluator(expressions)(sizes) == list(expected)


def test_a_size_of_the_index_algebra_keeps_its_value():
    size = (3 * A.expr * B.expr - 7) // (B.expr + 2) - (A.expr - 50) % 6
    assert evaluate(host(size), {A: 11, B: 5}) == (3 * 11 * 5 - 7) // 7 - (11 - 50) % 6


def test_a_deep_expression_needs_no_recursion():
    x = host(A.expr)
    for number in range(5000):
        x = maximum(x, number) + 1
    assert evaluate(x, {A: 3}) == 5003


def test_a_generator_cannot_branch_on_a_size_without_a_guard():
    with pytest.raises(TypeError, match="guard"):
        bool(host(A.expr))
