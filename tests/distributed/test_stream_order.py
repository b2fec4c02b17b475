"""The emulator must notice a plan that lacks a wait."""

from unittest import mock

import numpy as np
import pytest

import onnxfuse
from onnxfuse._emulator.errors import SanitizerError
from onnxfuse._emulator.streams import Access, StreamOrder
from onnxfuse._lowering.collectives.ring import Stream
from onnxfuse._plan import emit
from tests.distributed.support import rank_feeds, rank_models

LOW, HIGH = Access(0, 8), Access(8, 8)


@pytest.mark.parametrize(
    ("reads", "writes", "words"),
    [([HIGH], [], "reads .* writing"), ([], [HIGH], "writes .* writing"), ([], [LOW], "writes .* reading")],
)
def test_a_transfers_buffers_are_its_own_until_it_is_waited_for(reads, writes, words):
    order = StreamOrder()
    too_early = order.mark(2)
    order.add("a transfer", 2, [LOW], [HIGH], is_transfer=True)
    order.add("a reader", 0, [LOW], [Access(16, 8)])
    order.wait(0, too_early)
    with pytest.raises(SanitizerError, match=words) as caught:
        order.check("a kernel", 0, reads, writes)
    assert caught.value.kind == "unfinished-transfer"
    order.wait(1, order.mark(2))
    order.wait(0, order.mark(1))
    order.add("a kernel", 0, reads, writes)


def test_windows_may_write_other_bytes_of_one_tensor():
    order, is_even = StreamOrder(), np.arange(8) % 2 == 0
    order.add("even", 0, [], [Access(0, 8, is_even)])
    order.add("odd", 1, [], [Access(0, 8, ~is_even)])
    with pytest.raises(SanitizerError) as caught:
        order.add("again", 1, [], [Access(2, 1)])
    assert caught.value.kind == "stream-race"


def run_without_waiting_for(rank, models, feeds, stream):
    def forgetful(uses):
        uses = list(uses)
        return (tuple(x for x in waits if uses[x].stream != stream) for waits in waits_of(uses))

    waits_of = emit.waits_of
    with mock.patch.object(emit, "waits_of", forgetful):
        return onnxfuse.InferenceSession(models[rank], "emulator", rank_timeout=30).run(None, feeds[rank])


@pytest.mark.parametrize(
    ("body", "stream", "words"),
    [
        ("a = AllGather<axis = 0>(x) y = MatMul(a, w)", Stream.TRANSFERS, "the transfer of AllGather"),
        ("p = MatMul(x, w) y = AllReduce(p)", Stream.TRANSFERS, "the transfer of AllReduce"),
        ("p = MatMul(x, w) y = ReduceScatter<axis = 0>(p)", Stream.SECOND, "kernel .*"),
    ],
)
def test_a_ring_without_its_waits_is_caught(ranks, body, stream, words):
    models = rank_models(f"g (float[8, 16] x) => (float[?, 8] y) {{ {body} }}", 2, w=(16, 8))
    fused = [onnxfuse.optimize(x, windows="always").model for x in models]
    for error in ranks(2).call(run_without_waiting_for, fused, rank_feeds(models), stream):
        with pytest.raises(onnxfuse.OnnxfuseError, match=f"which {words}.* may still be writing"):
            raise error
