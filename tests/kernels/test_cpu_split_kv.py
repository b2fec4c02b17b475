"""A decode step over a long cache, whose keys the cpu device splits among its tasks."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.kernels.inspection import last_calls, last_schedules
from tests.kernels.test_attention import attention, reference
from tests.kernels.test_causal_attention import SPELLINGS, causal
from tests.ops.test_group_query_attention import LAYERS
from tests.support import assert_matches_reference, random_feeds


def assert_splits(model, **options):
    assert "split-KV" in last_schedules(assert_matches_reference(model, "cpu", **options))


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(64, 64), (20, 6)])
def test_ragged_splits(instructions, head_dim, v_head_dim):
    model = attention("float", head_dim, v_head_dim)
    assert_splits(model, reference=reference, launches=[1, 2, 2], S=1, T=[512, 513, 1030])


@pytest.mark.parametrize("name", ["plain", "window"])
def test_sequences_that_end_in_different_splits(name):
    assert_splits(LAYERS[name], feeds={"lasts": np.int32([699, 300, 2])}, B=3, S=1, P=699, T=700)


@pytest.mark.parametrize("size", [1, 128], ids=["skipped", "outweighing the others"])
def test_masked_keys_with_a_finite_fill(size):
    earlier = "last = Sub(rows, back) seen = LessOrEqual(columns, last)"
    model = causal(SPELLINGS["where"].replace("seen = LessOrEqual(columns, rows)", earlier), -1e4, back=600)
    feeds = {"q": lambda shape: np.full(shape, size), "k": lambda shape: np.full(shape, -size)}
    session = assert_matches_reference(model, "cpu", feeds=feeds, S=1, T=900)
    assert "masked keys skipped, split-KV" in last_schedules(session)


def test_a_growing_cache_compiles_nothing_and_threads_change_no_bit():
    model = attention("float")
    one, two = (InferenceSession(model, "cpu", threads=x) for x in (1, 2))
    one.run(None, random_feeds(model, S=1, T=9))
    (short,), feeds = last_calls(one), random_feeds(model, S=1, T=2000)
    assert one.run(None, feeds)[0].tobytes() == two.run(None, feeds)[0].tobytes()
    assert {x.name for x in last_calls(one)} == {short.name}
