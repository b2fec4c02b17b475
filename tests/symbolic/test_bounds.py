"""Bounds on expressions of sizes."""

import pytest

from onnxfuse._symbolic.bounds import constant_range
from onnxfuse._symbolic.expression import Symbol, evaluate

SIZE = Symbol(0)
n = SIZE.expr


@pytest.mark.parametrize(
    "x",
    [7, n % 5 - 2, (n + 1) // 3 * 3 - n, n - n // 4 * 4, -(((n + 2) // 3 * 3 + 4 - n) // 2)],
    ids=range(5),
)
def test_sizes_that_cancel_leave_a_constant_range(x):
    values = [evaluate(x, {SIZE: size}) for size in range(1, 100)]
    assert constant_range(x) == (min(values), max(values))


def test_sizes_that_do_not_cancel_leave_none():
    assert [constant_range(x) for x in (n, n // 2 * 3 - n, n // 2 * n, 9 % n)] == [None] * 4
