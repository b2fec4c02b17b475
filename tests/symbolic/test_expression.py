"""Seeded random index expressions, against plain integer arithmetic at every point."""

import gc
import itertools
import operator
import random
import weakref

import pytest

from onnxfuse._symbolic.expression import (
    Lookup,
    Symbol,
    Variable,
    divide_exactly,
    evaluate,
    is_nonnegative,
    is_within,
    substitute,
    value_range,
)
from onnxfuse._symbolic.lanes import Lanes

S, T = Symbol(0), Symbol(1)
ROW, COLUMN = Variable("row", S.expr), Variable("column", 8)
POSITIVE = [1, 2, 3, 4, 8, 16, S.expr, T.expr, 4 * S.expr, 8 * T.expr, S.expr * T.expr, T.expr + 1]
LEAVES = [-5, -1, 0, 7, *POSITIVE, *[ROW.expr, COLUMN.expr, 8 * ROW.expr + COLUMN.expr] * 6]
every_seed = pytest.mark.parametrize("seed", range(4))


def points(sizes=(1, 2, 3)):
    for s, t in itertools.product(sizes, repeat=2):
        for row, column in itertools.product(range(s), range(8)):
            yield {S: s, T: t, ROW: row, COLUMN: column}


def random_tree(generator, depth):
    if depth == 0 or generator.random() < 0.1:
        return generator.choice(LEAVES)
    left, size = random_tree(generator, depth - 1), generator.choice(POSITIVE)
    if generator.random() < 0.4:
        return (
            generator.choice([operator.add, operator.sub, operator.mul]),
            left,
            random_tree(generator, depth - 1),
        )
    if generator.random() < 0.2:  # digits put back together, as a reshape does, though not always rightly
        high = (operator.mul, (operator.floordiv, left, size), generator.choice([size, size, 4]))
        return operator.add, high, (operator.mod, left, size)
    return generator.choice([operator.mul, operator.floordiv, operator.mod]), left, size


def computed(tree, leaf=lambda x: x):
    return (
        tree[0](computed(tree[1], leaf), computed(tree[2], leaf)) if isinstance(tree, tuple) else leaf(tree)
    )


def brute_force(tree, point):
    return computed(tree, lambda x: evaluate(x, point))


def expressions(seed, count=100):
    generator = random.Random(seed)
    trees = (random_tree(generator, generator.randint(1, 4)) for _ in range(count))
    return [(tree, computed(tree)) for tree in trees]


@every_seed
def test_simplifying_never_changes_a_value(seed):
    for (tree, x), point in itertools.product(expressions(seed), points()):
        assert evaluate(x, point) == brute_force(tree, point), (tree, point)


@every_seed
def test_substituting_is_evaluating_somewhere_else(seed):
    for tree, x in expressions(seed):
        mirrored = substitute(x, {COLUMN: 7 - COLUMN.expr, T: T.expr + 1})
        for point in points((1, 3)):
            elsewhere = {**point, COLUMN: 7 - point[COLUMN], T: point[T] + 1}
            assert evaluate(mirrored, point) == brute_force(tree, elsewhere), (tree, point)


@every_seed
def test_every_value_lies_in_its_range(seed):
    bounded = [(x, bounds) for _, x in expressions(seed) if (bounds := value_range(x))]
    assert len(bounded) > 70
    for (x, (low, high)), point in itertools.product(bounded, points()):
        assert evaluate(low, point) <= evaluate(x, point) <= evaluate(high, point), (x, point)


@every_seed
def test_what_is_shown_to_be_in_bounds_is_in_bounds(seed):
    found = [x for _, x in expressions(seed)]
    nonnegative = [x for x in found if is_nonnegative(x)]
    within = [(x, extent) for x in found for extent in (8, S.expr, 8 * S.expr) if is_within(x, extent)]
    assert min(len(nonnegative), len(within)) > 30
    for point in points((1, 2, 5)):
        assert [x for x in nonnegative if evaluate(x, point) < 0] == []
        assert [x for x, extent in within if not 0 <= evaluate(x, point) < evaluate(extent, point)] == []


@every_seed
@pytest.mark.parametrize("width", [2, 4])
def test_lanes_behave_as_their_analysis_says(seed, width):
    lanes = Lanes(COLUMN, width, {T: 4}, lambda lookup: False)
    starts = [{**point, T: 4 * point[T]} for point in points((1, 3)) if point[COLUMN] % width == 0]
    found = [x for _, x in expressions(seed, 200)]
    assert min(sum(map(test, found)) for test in (lanes.is_contiguous, lanes.is_multiple)) > 3
    for x, start in itertools.product(found, starts):
        values = [evaluate(x, {**start, COLUMN: start[COLUMN] + lane}) for lane in range(width)]
        steps = {after - before for before, after in itertools.pairwise(values)}
        assert lanes.step(x) is None or steps == {lanes.step(x)}, (x, start)
        assert not lanes.is_contiguous(x) or (steps, values[0] % width) == ({1}, 0), (x, start)
        assert not lanes.is_multiple(x) or (steps, values[0] % width) == ({0}, 0), (x, start)
        assert not lanes.agree_on_sign(x) or len({value >= 0 for value in values}) == 1, (x, start)


def test_digits_come_apart_and_go_back_together():
    position = 8 * ROW.expr + COLUMN.expr
    assert (position // 8, position % 8) == (ROW.expr, COLUMN.expr)
    assert substitute(position // T.expr * T.expr + position % T.expr, {}) == position


def test_exact_division_leaves_nothing_over():
    assert divide_exactly((S.expr + 1) * (2 * T.expr + 3), S.expr + 1) == 2 * T.expr + 3
    assert divide_exactly(S.expr * T.expr + 1, S.expr) is None
    assert divide_exactly(6 * S.expr, 4) is None


def test_equal_expressions_are_one_object():
    assert (S.expr + 1) * (S.expr - 1) is S.expr * S.expr - 1


def test_cached_arithmetic_does_not_keep_the_source_of_a_lookup_alive():
    class Source:
        variables = frozenset([ROW])

    alive = weakref.ref(source := Source())
    index = (Lookup(0, source, 100, (), 1).expr * 3 + ROW.expr) // 7 % 5
    assert is_within(index, 5)
    del source, index
    gc.collect()
    assert alive() is None
