"""A decision taken on sample sizes is right wherever its guards hold."""

import itertools
import operator

import pytest

from onnxfuse._symbolic.expression import evaluate, lone_atom
from onnxfuse._symbolic.shape_env import ShapeEnv
from tests.kernels.inspection import guards_hold

DECISIONS = {"at_least": operator.ge, "equal": operator.eq, "minimum": min, "maximum": max}


@pytest.mark.parametrize("decision", DECISIONS)
@pytest.mark.parametrize("samples", [(2, 5), (3, 5), (6, 1)], ids=["less", "equal", "greater"])
def test_a_decision_holds_wherever_its_guards_do_and_serves_other_sizes(decision, samples):
    shape_env = ShapeEnv()
    a, b = shape_env.symbol("a", samples[0]), shape_env.symbol("b", samples[1])
    decided, allowed = getattr(shape_env, decision)(2 * a, b + 1), []
    for x, y in itertools.product(range(1, 9), repeat=2):
        if guards_hold(shape_env, sizes := {lone_atom(a): x, lone_atom(b): y}):
            assert evaluate(decided, sizes) == DECISIONS[decision](2 * x, y + 1)
            allowed.append((x, y))
    assert samples in allowed
    assert len(allowed) > 1


def test_sizes_found_equal_end_up_spelled_alike():
    shape_env = ShapeEnv()

    def build():
        a, b = shape_env.symbol("a", 4), shape_env.symbol("b", 4)
        shape_env.equal(a, b)
        return a, b

    a, b = shape_env.settle(build)
    assert a == b


def test_a_made_up_size_gives_way_to_what_the_model_needs():
    shape_env = ShapeEnv()
    assert shape_env.settle(lambda: shape_env.match(shape_env.symbol("a", 128, is_guess=True), 7))
    assert shape_env.symbol("a", 128) == 7


def test_an_empty_dimension_is_a_constant():
    shape_env = ShapeEnv()
    assert shape_env.symbol("a", 0) == 0
    assert shape_env.size(shape_env.symbol("b", 2) - 3) == 0
