"""A new size evaluates expressions. A generator runs again only for a variant that is new."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest

import onnxfuse
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._plan import specializer
from onnxfuse._plan_ir.conditions import Condition, Matcher
from onnxfuse._plan_ir.host_expr import host
from onnxfuse._symbolic.expression import Symbol
from tests import support
from tests.kernels.inspection import calls_of, last_calls

LAYER = support.parse(
    """
    g (float[B, S, 64] q, float[B, 64, T] k, float[B, T, 64] v) => (float[B, S, 64] y) {
        s = MatMul(q, k)
        p = Softmax(s)
        o = MatMul(p, v)
        h = MatMul(o, w)
        y = Softmax<axis = 1>(h)
    }""",
    w=support.random(64, 64) / 8,
)


def planned(device):
    session = onnxfuse.InferenceSession(LAYER, device)
    feeds = session._inputs.checked(support.random_feeds(LAYER, B=2, S=3, T=5))
    partition, _ = session._engine.first_partition(feeds)

    def sizes_for(batch, queries, keys):
        shapes = {"q": (batch, queries, 64), "k": (batch, 64, keys), "v": (batch, keys, 64)}
        return partition.plan.sizes_for([(x.dtype, shapes[x.name], None) for x in partition.plan.inputs])

    return partition, sizes_for


def test_a_growing_cache_needs_only_a_few_rules_and_variants(device):
    partition, sizes_for = planned(device)
    for keys in range(1, 1500):
        partition.plan_at(sizes_for(2, 1, keys))
    # Three classes of alignment, with and without split-KV.
    assert max(len(x.dispatch.rules) for x in partition.specializers) <= 6


def test_a_run_at_a_new_size_that_the_rules_cover_asks_no_generator(device):
    session = support.assert_matches_reference(LAYER, device, B=2, S=3, T=5)
    with mock.patch.object(specializer.Specializer, "variant_at", side_effect=AssertionError):
        for keys in (6, 7, 21):
            feeds = support.random_feeds(LAYER, B=2, S=3, T=keys)
            support.assert_close(session.run(None, feeds), support.reference_outputs(LAYER, feeds))


def test_what_is_launched_never_depends_on_the_sizes_that_came_before(device, monkeypatch):
    monkeypatch.setattr(specializer, "_MOST_RULES", 20)
    generator = random.Random(0)
    shapes = [
        (generator.randint(1, 4), generator.randint(1, 700), generator.randint(1, 900)) for _ in range(50)
    ]
    launched = []
    for order in (shapes, shapes[::-1]):
        partition, sizes_for = planned(device)
        launched.append({shape: calls_of(partition, sizes_for(*shape)) for shape in order})
        assert max(len(x.dispatch.rules) for x in partition.specializers) <= 20
    assert launched[0] == launched[1]


@pytest.mark.parametrize(("factor", "granule"), [(1, 1), (1, 16), (197, 16), (12544, 16)])
def test_a_bound_is_near_its_size_and_holds_wherever_its_condition_does(factor, granule):
    symbol, bounds = Symbol(0), {}
    for size in range(1, 1200):
        guards = SizeGuards({symbol: size})
        bound = guards.upper_bound(symbol.expr * factor, granule)
        assert size * factor <= bound < max(size * factor * 17 / 16, size * factor + granule)
        assert bounds.setdefault(guards.conditions, bound) == bound
        assert Matcher(list(bounds)).first({symbol: size}) == len(bounds) - 1
    assert len(bounds) < 130


def test_a_matcher_finds_the_first_list_whose_conditions_all_hold():
    generator, symbols = random.Random(0), [Symbol(0), Symbol(1)]

    def condition():
        symbol, low = generator.choice(symbols), generator.randint(1, 9)
        return symbol, generator.choice([low, low, None]), generator.choice([low, low + 1, None])

    lists = [[condition() for _ in range(3)] for _ in range(80)]
    written = [[Condition(host(x.expr), low, high) for x, low, high in one] for one in lists]
    grown = list(itertools.accumulate(written, Matcher.followed_by, initial=Matcher()))
    for values in itertools.product(range(1, 12), repeat=2):
        sizes = dict(zip(symbols, values, strict=True))
        holds = [all((low or 0) <= sizes[x] <= (high or 99) for x, low, high in one) for one in lists]
        for count in (0, 1, 7, 80):
            expected = holds.index(True) if any(holds[:count]) else None
            assert grown[count].first(sizes) == Matcher(written[:count]).first(sizes) == expected


def test_each_fused_op_has_a_precision_of_its_own(ptx_device):
    model = support.parse(
        "g (float[32, 32] x) => (float[32, 32] a, float[32, 32] b, float[32, 32] c)"
        "{ a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) }",
        w=np.eye(32, dtype=np.float32),
    )
    session = onnxfuse.InferenceSession(model, ptx_device, "ieee")
    _, second, third = session._engine.fused_ops
    second.precision, third.precision = "fp16", "bf16"
    outputs = session.run(None, {"x": np.full((32, 32), 1 + 2**-9 + 2**-20, np.float32)})
    assert [set(x.flat) for x in outputs] == [{1 + 2**-9 + 2**-20}, {1 + 2**-9}, {1}]
    assert len({call.name for call in last_calls(session)}) == 3
