"""Temporaries share a workspace, but never while both are needed, whatever the sizes turn out to be."""

import itertools
import random

import pytest

from onnxfuse._plan.passes.memory import plan_memory
from onnxfuse._plan_ir.host_expr import Evaluator
from onnxfuse._symbolic.expression import Symbol, evaluate

A, B = Symbol(0), Symbol(1)
SIZES = [0, 1, 255, 256, 257, 5000, A.expr, 4 * A.expr * B.expr, 1000 * B.expr, A.expr * A.expr + 3]


@pytest.mark.parametrize("seed", range(4))
def test_buffers_are_aligned_and_never_overlap_while_live_at_any_size(seed):
    generator = random.Random(seed)
    for _ in range(30):
        uses = [generator.choices(range(step, step + 5), k=3) for step in range(20)]
        nbytes = {name: generator.choice(SIZES) for name in itertools.chain(*uses)}
        offsets, total = plan_memory(nbytes, uses, lambda x: evaluate(x, {A: 7, B: 2}))
        assert offsets.keys() == nbytes.keys()
        for sizes in ({A: 7, B: 2}, {A: 1, B: 1}, {A: 900, B: 1}, {A: 2, B: 3000}):
            end, *starts = Evaluator([total, *offsets.values()])(sizes)
            spans = {
                x: (start, start + evaluate(nbytes[x], sizes))
                for x, start in zip(offsets, starts, strict=True)
            }
            assert all(start % 256 == 0 and stop <= end for start, stop in spans.values())
            for step in range(len(uses)):
                live = set(itertools.chain(*uses[: step + 1])) & set(itertools.chain(*uses[step:]))
                in_order = sorted(spans[x] for x in live)
                assert all(stop <= start for (_, stop), (start, _) in itertools.pairwise(in_order))


def test_a_long_chain_needs_room_for_two_at_every_size():
    uses = [[step, step + 1] for step in range(50)]
    _, total = plan_memory(dict.fromkeys(range(51), 1024 * A.expr), uses, lambda x: evaluate(x, {A: 1}))
    assert [Evaluator([total])({A: size})[0] for size in (1, 77)] == [2 * 1024, 2 * 1024 * 77]
