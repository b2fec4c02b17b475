"""Layers share their kernels, without ever sharing too much."""

import numpy as np
import pytest

from tests.kernels.inspection import planned
from tests.support import assert_matches_reference, parse, random


def two_layers(first, second):
    return parse(
        f"""
        g (float[M, 16] x, int64[M] i, int64[M] j) => (float[M, 16] y) {{
            p = MatMul(x, v)
            {first}
            q = MatMul(h, w)
            {second}
        }}""",
        v=random(16, 16) / 4,
        w=random(16, 16, seed=1) / 4,
        table=random(9, 16),
    )


def generators(model):
    partition, _ = planned(
        model, {"x": random(5, 16), "i": np.zeros(5, np.int64), "j": np.zeros(5, np.int64)}
    )
    return len(partition.plan.dispatches)


def test_layers_that_differ_only_in_their_weights_share_a_generator(device):
    model = two_layers("h = Relu(p)", "y = Relu(q)")
    assert generators(model) == 1
    assert_matches_reference(model, device, launches=2, M=[5, 40])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("h = LeakyRelu<alpha = 0.1>(p)", "y = LeakyRelu<alpha = 0.2>(q)"),
        ("h = Sub(p, x)", "y = Sub(q, x)"),
        ("a = Gather(table, i) h = Add(p, a)", "b = Gather(table, j) y = Add(q, b)"),
    ],
)
def test_layers_that_differ_in_anything_else_keep_their_own_results(device, first, second):
    assert_matches_reference(two_layers(first, second), device, M=[5, 40])
