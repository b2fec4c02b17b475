"""Guessed example shapes are ones that the model can run, and are exact only then."""

import numpy as np
import pytest

import onnxfuse
from tests.support import parse, random, reference_outputs

ZERO, ONE = np.int64(0), np.int64(1)
GATHERED_MASK = parse(
    """
    g (float[B, S] new, float[B, P] past, float[B, T] mask) => (float[B, ?] y) {
        all = Concat<axis = 1>(past, new)
        shape = Shape(all)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        kept = Gather<axis = 1>(mask, places)
        y = Mul(all, kept)
    }""",
    zero=ZERO,
    one=ONE,
)
SHORT_TABLE = parse(
    """
    g (float[B, S] x) => (float[B, S] y) {
        shape = Shape(x)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        rows = Gather(table, places)
        y = Add(x, rows)
    }""",
    zero=ZERO,
    one=ONE,
    table=random(77),
)
PACKED_ATTENTION = parse(
    """
    g (float[B, S, 64] x, int64[B, T] mask, float[B, 1, P, H] k, float[B, 1, P, H] v) => (float[B, S, 32] y) {
        shape = Shape(mask)
        length = Gather(shape, one)
        total = Cast<to = 6>(length)
        count = ReduceSum<keepdims = 0>(mask, axes)
        last = Sub(count, one)
        ends = Cast<to = 6>(last)
        a, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            x, "", "", k, v, ends, total)
        y = Relu(a)
    }""",
    one=ONE,
    axes=np.int64([1]),
)
WIDE_WINDOW = parse(
    "g (float[B, 1, H, W] x) => (float[B, 1, ?, ?] y) { y = Conv(x, w) }", w=random(1, 1, 200, 300)
)
CLASSIFIER = parse(
    """
    g (float[B, C, H, W] x) => (float[B, 4] y) {
        patches = Conv<strides = [32, 32]>(x, w)
        row = Flatten(patches)
        y = MatMul(row, v)
    }""",
    w=random(2, 3, 32, 32),
    v=random(2 * 7 * 7, 4),
)
BRANCHES = parse(
    """
    g (float[?, 1, ?] x, float[2, ?, 4] state, bool wide) => (float[2, ?, 4] y) {
        y = If(wide) <
            then_branch = a () => (float[2, ?, 4] p) {
                c = Conv(x, long)
                m = ReduceMean<keepdims = 0>(c, axes)
                p = Add(m, state)
            },
            else_branch = b () => (float[2, ?, 4] q) { q = Relu(state) }>
    }""",
    long=random(4, 1, 200),
    axes=np.int64([2]),
)
RECURRENT = parse(
    "g (float[S, B, F] x, float[1, ?, 4] h) => (float[S, 1, B, 4] y) "
    '{ y = GRU<hidden_size = 4>(x, w, r, "", "", h) }',
    w=random(1, 12, 6),
    r=random(1, 12, 4),
)
FAR_COLUMN = parse("g (float[B, N] x) => (float[B] y) { y = Gather<axis = 1>(x, i) }", i=np.int64(200))
MANY = parse(
    "g (float[B, N] x) => (float[B, 300] y, int64[B, 300] i) { y, i = TopK(x, k) }", k=np.int64([300])
)


@pytest.mark.parametrize(
    ("model", "stated", "expected"),
    [
        (GATHERED_MASK, {}, {"mask": [1, 256]}),
        (GATHERED_MASK, {"new": [2, 1]}, {"past": [2, 128], "mask": [2, 129]}),
        (GATHERED_MASK, {"new": [1, 1], "mask": [1, 1000]}, {"past": [1, 999]}),
        (SHORT_TABLE, {}, {"x": [1, 64]}),
        (PACKED_ATTENTION, {}, {"mask": [1, 256], "k": [1, 1, 128, 16]}),
        (WIDE_WINDOW, {}, {"x": [1, 1, 256, 512]}),
        (CLASSIFIER, {}, {"x": [1, 3, 224, 224]}),
        (BRANCHES, {}, {"x": [1, 1, 256], "state": [2, 1, 4]}),
        (RECURRENT, {}, {"x": [1, 128, 6], "h": [1, 128, 4]}),
        (MANY, {}, {"x": [1, 512]}),
        (FAR_COLUMN, {}, {"x": [1, 256]}),
    ],
)
def test_made_up_sizes_are_ones_that_the_model_runs(model, stated, expected):
    assumed = onnxfuse.optimize(model, shapes=stated).report["assumptions"]
    assert {name: assumed["shapes"][name] for name in expected} == expected
    assert assumed["exact"] == (model is not BRANCHES)
    types = {1: np.float32, 7: np.int64, 9: bool}
    feeds = {
        x.name: np.ones(assumed["shapes"][x.name], types[x.type.tensor_type.elem_type])
        for x in model.graph.input
    }
    assert reference_outputs(model, feeds)[0].size


@pytest.mark.parametrize(
    ("model", "stated"),
    [
        (GATHERED_MASK, {"new": [1, 8], "past": [1, 8], "mask": [1, 8]}),
        (SHORT_TABLE, {"x": [1, 78]}),
        (WIDE_WINDOW, {"x": [1, 1, 8, 8]}),
        (MANY, {"x": [1, 8]}),
    ],
)
def test_stated_sizes_that_the_model_cannot_run_are_kept_but_not_exact(model, stated):
    assumed = onnxfuse.optimize(model, shapes=stated).report["assumptions"]
    assert (assumed["shapes"], assumed["exact"]) == (stated, False)


def test_nodes_behind_a_transform_of_a_plain_signal_are_fused():
    model = parse(
        """
        g (float[1, N] x) => (float[1, ?, ?, 2] y) {
            spectrum = STFT(x, step, window)
            square = Mul(spectrum, spectrum)
            y = Sqrt(square)
        }""",
        step=np.int64(160),
        window=random(1511),  # a long prime, which no kernel takes
    )
    report = onnxfuse.optimize(model).report
    (output,) = reference_outputs(model, {"x": random(*report["assumptions"]["shapes"]["x"])})
    assert [(len(x["nodes"]), x["bytes"]) for x in report["fused_ops"]] == [(2, 2 * output.nbytes)]
