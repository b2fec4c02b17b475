"""Row-major index arithmetic, against NumPy."""

import itertools

import numpy as np
import pytest

from onnxfuse._symbolic.expression import Symbol, evaluate, lone_atom
from onnxfuse._symbolic.indexing import dense_strides, loop_index, offset_of, reshape_index

SIZE = Symbol(0)
S = SIZE.expr
SHAPES = [(S, 24), (2, S, 12), (S, 4, 1, 6), (3, 8 * S), (24 * S,), (6, 2, 2 * S, 1)]


def test_a_reshaped_index_names_the_element_that_numpy_does():
    for (source, target), size in itertools.product(itertools.permutations(SHAPES, 2), (1, 5)):
        index = loop_index("i", source)
        moved = reshape_index(index, source, target)
        before, after = ([evaluate(dim, {SIZE: size}) for dim in shape] for shape in (source, target))
        for position, place in enumerate(np.ndindex(*before)):
            point = {SIZE: size, **dict(zip(map(lone_atom, index), place, strict=True))}
            assert tuple(evaluate(x, point) for x in moved) == np.unravel_index(position, after)


@pytest.mark.parametrize("target", SHAPES[1:], ids=str)
def test_a_reshape_leaves_no_division_in_a_dense_offset(target):
    source = SHAPES[0]
    index = loop_index("i", source)
    moved = reshape_index(index, source, target)
    assert offset_of(moved, dense_strides(target)) == offset_of(index, dense_strides(source))


@pytest.mark.parametrize("target", SHAPES[1:], ids=str)
def test_a_reshape_and_its_inverse_cancel(target):
    source = SHAPES[0]
    index = loop_index("i", source)
    assert reshape_index(reshape_index(index, source, target), target, source) == index


def test_strides_follow_the_order_of_storage():
    assert dense_strides((2, 3, S, 5)) == (15 * S, 5 * S, 5, 1)
    assert dense_strides((2, 3, S, 5), order=[0, 2, 3, 1]) == (15 * S, 1, 15, 3)
