"""Generated inputs must be ones that the model accepts and that can show a fault."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._support.errors import InputError
from onnxfuse._verify.data.generated_data import GeneratedData
from onnxfuse._verify.reference import Reference
from tests.support import parse, random

MODELS = Path(__file__).parents[2] / "models"


def generated(path, **shapes):
    return GeneratedData(Reference(load_model(path), path), shapes)


@pytest.fixture
def inputs_of(tmp_path):
    def of_each_data_set(model, **shapes):
        onnx.save(model, tmp_path / "model.onnx")
        return [x.inputs for x in generated(tmp_path / "model.onnx", **shapes)]

    return of_each_data_set


@pytest.fixture
def generate(tmp_path):
    def from_text(text):
        header = '<ir_version: 9, opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")
        return generated(tmp_path / "model.onnx").first

    return from_text


def test_an_encoder_gets_odd_sizes_varied_indices_and_padding():
    inputs = generated(MODELS / "encoder" / "model.onnx").first.inputs
    assert inputs["input_ids"].shape == (3, 37)
    assert len(np.unique(inputs["input_ids"])) > 50
    assert set(np.unique(inputs["token_type_ids"])) == {0, 1}
    assert inputs["attention_mask"][:, [0, -1]].tolist() == [[1, 0], [0, 1], [1, 1]]
    np.testing.assert_equal(generated(MODELS / "encoder" / "model.onnx").first.inputs, inputs)


def test_positions_that_an_encoder_counts_itself_reach_the_end_of_their_table():
    sets = generated(MODELS / "encoder" / "model.onnx")
    assert [x.inputs["input_ids"].shape for x in sets] == [(3, 37), (1, 128)] and not sets.unreached
    sets = generated(MODELS / "encoder" / "model.onnx", input_ids=(2, 9))
    assert len(list(sets)) == 1 and "Positions from 9 on" in sets.unreached[0]


def lengths(inputs):
    """Of the cache, the new tokens and the mask, and the first position."""
    shapes = (inputs[x].shape for x in ("past_key_values.1.value", "input_ids", "attention_mask"))
    return *(x[axis] for x, axis in zip(shapes, (2, 1, 1), strict=True)), inputs["position_ids"][0, 0]


def test_a_decoder_gets_a_filled_cache_a_far_step_and_an_empty_cache():
    sets = generated(MODELS / "decoder" / "model.onnx")
    assert [lengths(x.inputs) for x in sets] == [(19, 11, 30, 19), (19, 1, 20, 8191), (0, 5, 5, 0)]


@pytest.mark.parametrize("shapes", [{}, {"x": (2, 3, 4)}])
def test_a_cache_holds_what_the_model_puts_there(inputs_of, shapes):
    model = parse("""
        g (float[B, S, 4] x, float[B, P, 4] past) => (float[B, T, 4] present) {
            e = Exp(x) present = Concat<axis = 1>(past, e)
        }""")
    past = inputs_of(model, **shapes)[0]["past"]
    assert past.shape[1] > 1 and past.min() > 0


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"input_ids": (2, 5)}, (19, 5, 24, 19)),
        ({"input_ids": (1, 8), "attention_mask": (1, 64)}, (56, 8, 64, 56)),
        ({"past_key_values.0.key": (1, 2, 64, 32), "position_ids": (1, 8)}, (64, 8, 72, 64)),
        ({"past_key_values.0.key": (1, 2, 60, 32), "attention_mask": (1, 64)}, (60, 4, 64, 60)),
    ],
)
def test_a_decoders_other_inputs_follow_the_stated_ones(shapes, expected):
    assert lengths(generated(MODELS / "decoder" / "model.onnx", **shapes).first.inputs) == expected


def test_a_grouped_attention_gets_its_own_head_size_a_counted_mask_and_a_long_cache(inputs_of):
    model = parse(
        """
        g (float[B, S, 64] x, int64[B, T] keep, float[B, 1, P, D] k, float[B, 1, P, D] v)
            => (float[B, S, 32] y, float[B, 1, T, D] keys, float[B, 1, T, D] values) <int64 one = {1}> {
            axes = Constant<value_ints = [1]>() count = ReduceSum<keepdims = 0>(keep, axes)
            last = Sub(count, one) lasts = Cast<to = 6>(last)
            shape = Shape(keep) length = Gather(shape, one) total = Cast<to = 6>(length)
            packed = MatMul(x, w)
            y, keys, values = com.microsoft.GroupQueryAttention<
                num_heads = 2, kv_num_heads = 1, do_rotary = 1>(packed, , , k, v, lasts, total, cos, sin)
        }""",
        w=random(64, 64),
        cos=random(2000, 8),
        sin=random(2000, 8),
    )
    sets = inputs_of(model)
    assert [(x["k"].shape[2:], x["x"].shape[1]) for x in sets] == [
        ((19, 16), 11),
        ((1999, 16), 1),
        ((0, 16), 5),
    ]
    assert all(x["keep"].all() and x["keep"].shape[1] == x["k"].shape[2] + x["x"].shape[1] for x in sets)


@pytest.mark.parametrize(
    ("declared", "body", "low", "high"),
    [
        ("int64[B, S]", "f = Cast<to = 1>(p) a = Mul(f, s) y = Cos(a)", 8191, 8191),
        ("float[B, 1]", "a = Gemm(p, w) y = Sin(a)", 100, 1000),
        ("float[50, 2]", "a = MatMul(p, v) b = Mul(a, s) y = Sin(b)", 900, 1000),
        ("float[B, 32]", "a = MatMul(p, u) y = Sin(a)", 0, 5),
        ("int64[B, S]", "i = Add(p, two) y = Gather(u, i)", 29, 29),
    ],
)
def test_what_feeds_an_angle_or_a_table_goes_far(inputs_of, declared, body, low, high):
    constants = {
        "s": np.float32(0.3),
        "two": np.int64(2),
        "w": random(1, 8),
        "v": random(2, 8),
        "u": random(32, 8),
    }
    sets = inputs_of(parse(f"g ({declared} p) => (y) {{ {body} }}", **constants))
    assert low <= max(x["p"].max() for x in sets) <= high


def test_stated_shapes_get_far_positions_too(inputs_of):
    model = parse("g (int64[B, S] p) => (float[B, S] y) { f = Cast<to = 1>(p) y = Cos(f) }")
    assert [x["p"][0, [0, -1]].tolist() for x in inputs_of(model, p=(1, 4096))] == [[0, 4095], [4096, 8191]]


def test_lengths_pad_the_later_rows(inputs_of):
    model = parse("""
        g (float[B, S] x, int64[B] n) => (float[B, S] y)
            <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
            shape = Shape(x) s = Gather(shape, one) places = Range(zero, s, one)
            column = Unsqueeze(n, last) keep = Less(places, column) k = Cast<to = 1>(keep) y = Mul(x, k)
        }""")
    assert inputs_of(model)[0]["n"].tolist() == [37, 25, 13]


def test_each_branch_gets_inputs_of_sizes_that_it_takes(inputs_of):
    model = parse("""
        g (float[?, ?] x, float[2, ?, 4] state, int64 rate) => (float[?, ?] y, float[2, ?, 4] next)
            <int64 fast = {16000}, int64[2] wide = {0, 512}, float zero = {0}> {
            next = Tanh(state) is_fast = Equal(rate, fast)
            y = If(is_fast) <
                then_branch = a () => (float[?, ?] t) {
                    least = ReduceMin<keepdims = 0>(x) is_positive = Greater(least, zero)
                    t = If(is_positive) <then_branch = c () => (float[?, ?] l) { l = Log(x) },
                        else_branch = d () => (float[?, ?] n) { n = Neg(x) }> },
                else_branch = b () => (float[?, ?] e) { e = Reshape(x, wide) }>
        }""")
    found = [(x["rate"], x["x"].shape, x["state"].shape[1], x["x"].min() > 0) for x in inputs_of(model)]
    assert found == [(16000, (3, 37), 3, False), (8000, (3, 512), 3, False), (16000, (3, 37), 3, True)]


def test_a_table_is_found_through_a_function_call(generate):
    data_set = generate("""
        g (int64[N, M] i, float[9] table) => (float[N, M] y) { y = local.look(table, i) }
        <domain: "local", opset_import: ["" : 18]>
        look (t, j) => (r) { k = Identity(j) r = Gather(t, k) }""")
    assert set(np.unique(data_set.inputs["i"])) == set(range(9))


def test_dimensions_that_must_agree_despite_their_names_are_made_to(generate):
    data_set = generate("g (float[B, N] a, float[B, M] b) => (float[B, N] y) { y = Add(a, b) }")
    assert data_set.outputs["y"].shape == (3, 7)


def test_inputs_turn_positive_if_the_answer_would_be_all_nan(generate):
    data_set = generate("g (float[4, 50] x) => (float[1, 1] y) { r = Sqrt(x) y = ReduceSum(r) }")
    assert np.isfinite(data_set.outputs["y"]).all()


def test_a_model_that_accepts_no_guess_asks_for_data(generate):
    with pytest.raises(InputError, match="--data"):
        generate("g (float[3] x, int64[N] n) => (y) <int64 s = {9}> { i = Mul(n, s) y = Gather(x, i) }")


def test_a_mask_is_known_by_its_place_beside_the_tokens(generate):
    data_set = generate("""
        g (int64[B, S] ids, int64[B, S] keep, float[9] table) => (float[B, S] y) {
            x = Gather(table, ids) k = Cast<to = 1>(keep) y = Mul(x, k)
        }""")
    assert data_set.inputs["keep"][:, [0, -1]].tolist() == [[1, 0], [0, 1], [1, 1]]
    assert data_set.contents["ids"] == "3x37, indices from 0 to 8"


def test_the_tables_of_a_fused_embedding_are_found(generate):
    data_set = generate("""
        g (int32[B, S] ids, int32[B, S] segments, int32[B, S] keep, int32[B, S] places, float[9, 4] words,
           float[40, 4] positions, float[2, 4] kinds, float[4] gain) => (float[B, S, 4] y) {
            y, lengths = com.microsoft.EmbedLayerNormalization(
                ids, segments, words, positions, kinds, gain, gain, keep, places)
        }""")
    found = [data_set.contents[name] for name in ("ids", "segments", "places")]
    assert found == [f"3x37, indices from 0 to {last}" for last in (8, 1, 39)]
    assert data_set.inputs["keep"][:, [0, -1]].tolist() == [[1, 0], [0, 1], [1, 1]]


def test_a_quantized_table_is_found(generate):
    data_set = generate("""
        g (int64[B, S] ids, uint8[9, 16] codes, float[9, 1] scales) => (float[B, S, 16] y) {
            y = com.microsoft.GatherBlockQuantized<bits = 8, block_size = 16>(codes, ids, scales)
        }""")
    assert data_set.contents["ids"] == "3x37, indices from 0 to 8"
