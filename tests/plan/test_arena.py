"""Buffers share the arena, but never while both are needed."""

import itertools
import random

import pytest

from onnxfuse._plan.passes.memory import lay_out_arena


@pytest.mark.parametrize("seed", range(4))
def test_slots_are_aligned_and_never_overlap_while_live(seed):
    generator = random.Random(seed)
    for _ in range(100):
        sizes = {name: generator.choice([0, 1, 255, 256, 257, 1000, 5000]) for name in range(24)}
        uses = [generator.choices(range(step, step + 5), k=3) for step in range(20)]
        first = generator.sample(range(24), 2)
        kept = generator.sample(sorted(set(itertools.chain(*uses))), 2)
        offsets, total = lay_out_arena(sizes, uses, first, kept)

        timeline = [first, *uses, kept]
        assert offsets.keys() == set(itertools.chain(*timeline))
        for name, offset in offsets.items():
            assert offset % 256 == 0
            assert offset + sizes[name] <= total
        for step in range(len(timeline)):
            live = set(itertools.chain(*timeline[: step + 1])) & set(itertools.chain(*timeline[step:]))
            spans = sorted((offsets[x], offsets[x] + sizes[x]) for x in live if sizes[x])
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def test_a_long_chain_needs_room_for_its_input_and_two_more():
    uses = [[step, step + 1] for step in range(50)]
    _, total = lay_out_arena(dict.fromkeys(range(51), 1024), uses, [0], [50])
    assert total == 3 * 1024
