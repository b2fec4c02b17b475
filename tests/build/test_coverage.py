"""Which sizes a library runs, which go to the original nodes, and which are refused."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from onnxfuse._build import partitions
from tests.build.support import (
    assert_right,
    built,
    op_types,
    opened,
    options_for,
    partitions_on_original_nodes,
)
from tests.ops.test_group_query_attention import STEPS, feeds_for, layer
from tests.support import parse, random, random_feeds


@pytest.fixture(autouse=True)
def no_spare_nodes(monkeypatch):
    """Small models keep their nodes just in case, which would hide what happens to real ones."""
    monkeypatch.setattr(partitions, "_MOST_SPARE_BYTES", -1)


def padded(arithmetic, k):
    return parse(f"""g (float[S] x) => (float[?] y) <int64[1] k = {{{k}}}, int64[1] zero = {{0}}> {{
        s = Shape(x) {arithmetic} pads = Concat<axis = 0>(zero, p) n = Neg(x) y = Pad(n, pads) }}""")


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        (padded("p = Sub(k, s)", 200), (1, 128, 199, 200, 201)),
        (padded("r = Mod(s, k) d = Sub(k, r) p = Mod(d, k)", 7), (1, 7, 49, 128, 224)),
        (padded("p = Min(s, k)", 10_000), (1, 10_000, 10_001)),
        (
            parse("""g (float[S] x) => (float[?] y) <int64[1] one = {1}, int64[1] zero = {0}> {
                s = Shape(x) last = Sub(s, one) t = Slice(x, zero, last) y = Neg(t) }"""),
            (1, 2, 128),
        ),
        (
            parse("""g (float[S] x) => (float[?] y)
                <int64[1] back = {-1}, int64[1] least = {-9223372036854775808}, int64[1] zero = {0}> {
                t = Slice(x, back, least, zero, back) y = Neg(t) }"""),
            (1, 2, 128),
        ),
    ],
    ids=["to a length", "to a multiple", "a large bound", "all but the last", "reversed"],
)
def test_size_arithmetic_runs_on_the_kernels_on_each_side_of_its_guards(model, lengths, tmp_path):
    built(model, tmp_path)
    assert "If" not in op_types(tmp_path)
    session = opened(tmp_path)
    for length in lengths:
        assert_right(session, model, S=length)


def test_axes_with_their_own_names_may_broadcast(tmp_path):
    model = parse("g (float[B, S] x, float[C, T] mask) => (float[?, ?] y) { y = Add(x, mask) }")
    built(model, tmp_path)
    session = opened(tmp_path)
    for b, s, c, t in itertools.product((1, 3), (1, 5), repeat=2):
        assert_right(session, model, B=b, S=s, C=c, T=t)
        assert not partitions_on_original_nodes(tmp_path, random_feeds(model, B=b, S=s, C=c, T=t))


def test_sizes_that_no_plan_covers_get_an_error_that_names_the_input(tmp_path):
    model = parse("g (float[M, 8] x, float[M, 8] bias) => (float[M, 8] y) { y = Add(x, bias) }")
    built(model, tmp_path)
    assert_right(session := opened(tmp_path), model, M=3)
    with pytest.raises(Exception, match=r"input 'bias' of shape \[4, 8\]: axis 0 must be 3"):
        session.run(None, {"x": random(3, 8), "bias": random(4, 8)})


def test_sizes_that_floats_decide_keep_the_original_nodes_and_say_so_once(tmp_path, capfd):
    model = parse("""g (float[N] x) => (float[?] y) <float[1] share = {0.7}, int64[1] zero = {0}> {
        s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, share) r = Sqrt(m) n = Cast<to = 7>(r)
        cut = Slice(x, zero, n) y = Neg(cut) }""")
    built(model, tmp_path)
    assert not partitions_on_original_nodes(tmp_path, random_feeds(model, N=128))
    (options := options_for(tmp_path / "libmodel.so")).log_severity_level = 2
    session = opened(tmp_path, options)
    for length in (128, 1, 2, 10, 70, 5000, 123_456):
        assert_right(session, model, N=length)
    assert capfd.readouterr().err.count("Such sizes run on the original nodes") == 1


def test_sizes_that_only_lack_a_kernel_keep_the_original_nodes(tmp_path):
    model = parse(
        "g (float[1, 2, W] x) => (float[1, 2, ?] y) { y = MaxPool<kernel_shape = [3], strides = [2]>(x) }"
    )
    built(model, tmp_path)
    assert_right(opened(tmp_path), model, W=2)
    assert not partitions_on_original_nodes(tmp_path, random_feeds(model, W=9))


def test_a_detector_may_find_nothing_and_its_spare_weights_stay_on_disk(tmp_path):
    model = parse(
        """g (bool[N] found, float[N, 1024] x) => (float[?, 2048] y) <int64 first = {0}> {
            places = NonZero(found) rows = Gather(places, first) picked = Gather(x, rows)
            y = MatMul(picked, w) }""",
        w=random(1024, 2048) / 32,
    )
    built(model, tmp_path)
    session = opened(tmp_path)
    assert_right(session, model, {"found": np.ones(3, bool)}, N=3)
    mappings = Path("/proc/self/smaps").read_text().split(f"{tmp_path}/model.onnx.data\n")[1:]
    mapped, resident = (
        sum(int(x.partition(field)[2].split()[0]) for x in mappings) / 1024 for field in ("Size:", "Rss:")
    )
    # Had ONNX Runtime packed its 8 MiB, it would have unmapped them.
    assert mapped >= 16 and resident < 12
    assert_right(session, model, {"found": np.zeros(3, bool)}, N=3)


def test_branches_may_give_different_ranks(tmp_path):
    model = parse("""g (float[N, 4] x, bool c) => (float[?] y) <int64[1] flat = {-1}> {
        t = If(c) <then_branch = a () => (float[N, 4] u) { u = Identity(x) },
                   else_branch = b () => (float[?] v) { v = Reshape(x, flat) }>
        n = Neg(t) y = Reshape(n, flat) }""")
    built(model, tmp_path)
    for condition in (True, False):
        assert_right(opened(tmp_path), model, {"c": np.array(condition)}, N=3)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_cache_may_grow_or_have_a_fixed_size(is_declared, tmp_path):
    model = layer()
    for x in model.graph.input[-2:]:
        if is_declared:
            x.type.tensor_type.shape.dim[2].dim_value = 20
        else:  # as ONNX Runtime GenAI leaves it
            x.type.tensor_type.shape.dim[3].dim_param = "H"
    built(model, tmp_path)
    session = opened(tmp_path)
    for step in (x for x in STEPS if x[1] == 20 or not is_declared):
        given, sizes = feeds_for(step)
        sizes["H"] = 32
        assert_right(session, model, {"lasts": given["lasts"]}, **sizes)
        assert not partitions_on_original_nodes(
            tmp_path, random_feeds(model, {"lasts": given["lasts"]}, **sizes)
        )
