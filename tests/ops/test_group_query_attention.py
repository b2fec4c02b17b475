import numpy as np
import pytest

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random_feeds, regions

ANGLES = np.outer(np.arange(96), 0.7 ** np.arange(16)).astype(np.float32)
SEPARATE, PACKED = "q, k, v", 'qkv, "", ""'


def layer(attributes="", operands=SEPARATE, more="", pairs=16, type_="float"):
    """Four query heads of 32 channels share two key heads."""
    inputs = {
        "q": f"{type_}[B, S, 128] q, {type_}[B, S, 64] k, {type_}[B, S, 64] v",
        "qkv": f"{type_}[B, S, 256] qkv",
        "places": "int64[B, S] places",
        "bias": f"{type_}[1, 4, S, T] bias",
        "sinks": f"{type_}[4] sinks",
    }
    used = f"{operands}, {more}".split(", ")
    tables = {"cosines": np.cos(ANGLES[:, :pairs]), "sines": np.sin(ANGLES[:, :pairs])}
    dtype = np.float16 if type_ == "float16" else np.float32
    return parse(
        f"""g ({", ".join(x for name, x in inputs.items() if name in used)}, int32[B] lasts, bool[T] mask,
               {type_}[B, 2, P, 32] past_k, {type_}[B, 2, P, 32] past_v)
            => ({type_}[B, S, 128] y, {type_}[B, 2, ?, 32] keys, {type_}[B, 2, ?, 32] values) {{
            size = Size(mask) total = Cast<to = 6>(size)
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{attributes}>(
                {operands}, past_k, past_v, lasts, total{", " * bool(more)}{more})
        }}""",
        **{name: x.astype(dtype) for name, x in tables.items() if name in used},
    )


ROTARY = ", do_rotary = 1"
LAYERS = {
    "plain": layer(),
    "packed and rotary": layer(ROTARY, PACKED, "cosines, sines"),
    "half of each head, interleaved": layer(
        f"{ROTARY}, rotary_interleaved = 1", more="cosines, sines", pairs=8
    ),
    "window": layer(", local_window_size = 3, scale = 0.4"),
    "softcap": layer(", softcap = 2.0"),
    "positions and bias": layer(ROTARY, more="cosines, sines, places, bias"),
}
# The tokens, the cache's length, the total length, and each sequence's last position.
STEPS = [
    (9, 0, 9, [8, 1]),  # a first prompt with padding
    (1, 70, 71, [70, 4]),
    (5, 6, 11, [10]),  # a later prompt
    (4, 20, 4, [3, 2]),  # a cache of fixed size
    (1, 20, 8, [7, 0]),
]


def feeds_for(step):
    tokens, past, total, lasts = step
    places = lambda shape: np.random.default_rng(0).integers(0, 96, shape)  # noqa: E731
    return {"lasts": np.int32(lasts), "places": places}, {"B": len(lasts), "S": tokens, "P": past, "T": total}


@pytest.mark.parametrize("name", LAYERS)
def test_matches_onnx_runtime(name, device):
    for step in STEPS if device == "cpu" or name == "packed and rotary" else STEPS[:2]:
        given, sizes = feeds_for(step)
        given = {x.name: given[x.name] for x in LAYERS[name].graph.input if x.name in given}
        assert_matches_reference(LAYERS[name], device, feeds=given, **sizes)


TABLES = {
    "no cache": Table(
        "float[2, 5, 64] q, float[2, 5, 32] k, int32[2] lasts",
        [
            f"ms.GroupQueryAttention(q, k, k, None, None, lasts, total, num_heads=2, kv_num_heads=1, {x})"
            for x in ("outputs=3", "outputs=3, causal=0")
        ],
        feeds={"lasts": np.int32([4, 2])},
        weights={"total": np.array(5, np.int32)},
    )
}


def test_without_a_cache(device):
    TABLES["no cache"].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("group_query_attention", TABLES)


def test_a_window_with_a_softcap(device):
    """Without padding, whose rows ONNX Runtime fills otherwise when it has a softcap."""
    model = layer(", local_window_size = 3, softcap = 2.0")
    assert_matches_reference(model, device, feeds={"lasts": np.int32([10])}, B=1, S=[11, 5], P=[0, 6], T=11)


def test_infinities_in_the_padding_reach_no_real_token(device):
    feeds = random_feeds(model := LAYERS["plain"], {"lasts": np.int32([3, 1])}, B=2, S=4, P=0, T=4)
    (expected,) = (session := onnxfuse.InferenceSession(model, device)).run(["y"], feeds)
    feeds["k"][1, 2:] = feeds["v"][1, 2:] = np.inf
    np.testing.assert_array_equal(session.run(["y"], feeds)[0], expected)


def test_float16(device):
    model = layer(ROTARY, PACKED, "cosines, sines", type_="float16")
    assert_matches_reference(model, device, feeds={"lasts": np.int32([70, 4])}, B=2, S=1, P=70, T=71)


def test_its_two_products_are_one_kernel():
    assert "attention" in [kind for kind, _ in regions(LAYERS["packed and rotary"])]


@pytest.mark.parametrize("step", [(3, 0, 3, [3]), (3, 0, 3, [-1]), (2, 4, 6, [0]), (1, 4, 5, [5])], ids=str)
def test_a_length_that_does_not_fit_is_an_error(step, device):
    given, sizes = feeds_for(step)
    feeds = random_feeds(LAYERS["plain"], {"lasts": given["lasts"]}, **sizes)
    with pytest.raises(onnxfuse.InputError, match="a count of keys"):
        onnxfuse.InferenceSession(LAYERS["plain"], device).run(None, feeds)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (layer(", smooth_softmax = 1"), "smooth_softmax"),
        (layer(more='"", "", "", "", sinks'), "attention sinks"),
    ],
    ids=["smooth", "sinks"],
)
def test_what_no_kernel_takes_is_left_to_onnx_runtime(model, words):
    (fallback,) = onnxfuse.optimize(model).report["fallbacks"]
    assert words in fallback["reason"]
