"""Generated inputs must be ones that the model accepts and that can show a fault."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse._errors import InputError
from onnxfuse._graph.load import load_model
from onnxfuse._verify.reference import Reference

MODELS = Path(__file__).parents[2] / "models"


def reference_of(path):
    return Reference(load_model(path), path)


@pytest.fixture
def generate(tmp_path):
    def from_text(text):
        header = '<ir_version: 9, opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")
        return reference_of(tmp_path / "model.onnx").on_generated_inputs({})

    return from_text


def test_an_encoder_gets_odd_sizes_varied_indices_and_padding():
    reference = reference_of(MODELS / "encoder" / "model.onnx")
    inputs = reference.on_generated_inputs({}).inputs
    assert inputs["input_ids"].shape == (3, 37)
    assert len(np.unique(inputs["input_ids"])) > 50
    assert set(np.unique(inputs["token_type_ids"])) == {0, 1}
    assert inputs["attention_mask"][:, [0, -1]].tolist() == [[1, 0], [0, 1], [1, 1]]
    np.testing.assert_equal(reference.on_generated_inputs({}).inputs, inputs)


def test_a_decoders_mask_covers_its_cache_and_its_new_tokens():
    inputs = reference_of(MODELS / "decoder" / "model.onnx").on_generated_inputs({"input_ids": (2, 5)}).inputs
    assert inputs["position_ids"].shape == (2, 5)
    assert inputs["attention_mask"].shape == (2, 5 + inputs["past_key_values.0.key"].shape[2])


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
        generate("g (float[N] x) => (float[1001] y) <int64[1] s = {1001}> { y = Reshape(x, s) }")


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
