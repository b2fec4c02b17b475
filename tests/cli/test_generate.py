import collections
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from onnxfuse import InferenceSession
from onnxfuse._generate.decoder import Decoder
from onnxfuse._generate.sampling import Sampler
from tests.support import assert_close, parse, random, reference_outputs

DECODER = Path(__file__).parents[2] / "models/decoder/model.onnx"
WORDS = ["zero", "one", "two", "\x1b[2J", "four", "five"]


def write_tokenizer(words, path="tokenizer.json"):
    tokenizer = Tokenizer(models.WordLevel({x: number for number, x in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))


@pytest.fixture
def counter(cli):
    """A model with no cache, which counts upwards. It lies where a hub's repository has it."""
    text = "g (int64[1, S] input_ids) => (float[1, S, 6] logits) { logits = Gather(table, input_ids) }"
    Path("onnx").mkdir()
    onnx.save(parse(text, table=np.roll(np.eye(6, dtype=np.float32), 1, axis=1)), "onnx/model.onnx")
    write_tokenizer(WORDS)
    return lambda *options: cli("generate", "onnx/model.onnx", "--device", "cpu", "--prompt", *options)


def test_a_cache_gives_the_tokens_that_the_whole_text_does(cli):
    model = onnx.load(shutil.copy(DECODER, "model.onnx"))
    place = [x.name for x in model.graph.output].index("logits")
    write_tokenizer(
        [f"w{x}" for x in range(model.graph.output[place].type.tensor_type.shape.dim[-1].dim_value)]
    )
    empty = {
        x.name: np.zeros([1, dims[1].dim_value, 0, dims[3].dim_value], np.float32)
        for x in model.graph.input
        if len(dims := x.type.tensor_type.shape.dim) == 4
    }
    tokens = [3, 9, 4]
    for _ in range(6):
        ids = np.array([tokens])
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        tokens.append(reference_outputs(model, feeds | empty)[place][0, -1].argmax())
    outcome = cli("generate", "model.onnx", "--prompt", "w3 w9 w4", "--max-tokens", 6, "--device", "cpu")
    assert outcome.stdout.split() == [f"w{x}" for x in tokens[3:]]
    assert "6 tokens on cpu" in outcome.stderr and "tokens a second" in outcome.stderr


def test_a_cache_that_is_updated_in_place_outgrows_its_room(tmp_path):
    model = parse(
        """g (int64[1, S] input_ids, int64[1, T] attention_mask, float[1, 1, P, 16] past_key_values_k,
              float[1, 1, P, 16] past_key_values_v)
            => (float[1, S, 32] logits, float[1, 1, T, 16] present_k, float[1, 1, T, 16] present_v) {
            qkv = Gather(table, input_ids)  size = Size(attention_mask)  total = Cast<to = 6>(size)
            lasts = Sub(total, one)
            logits, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                qkv, "", "", past_key_values_k, past_key_values_v, lasts, total)
        }""",
        table=random(9, 64),
        one=np.int32([1]),
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    decoder, ids = Decoder(path, InferenceSession(path, "cpu")), random(1, 260, dtype=np.uint8).astype(int)
    steps = [decoder.step(ids[0, :100].tolist()), *(decoder.step([x]) for x in ids[0, 100:])]
    empty = dict.fromkeys(["past_key_values_k", "past_key_values_v"], np.zeros((1, 1, 0, 16), np.float32))
    whole = reference_outputs(model, {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty})[0]
    assert len(decoder._in_place) == 2
    assert_close(np.array(steps), whole[0, 99:])


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("generation_config.json", {"eos_token_id": [5, 0]}),
        ("genai_config.json", {"model": {"eos_token_id": 5}}),
    ],
)
def test_it_stops_at_a_stop_token_and_spells_out_control_characters(counter, file, content):
    Path(file).write_text(json.dumps(content), encoding="utf-8-sig")
    assert counter("zero one").stdout == " two \\x1b[2J four\n"


def test_a_seed_repeats_the_text(counter):
    first, again, other = (counter("one", "--temperature", 2, "--seed", x).stdout for x in (1, 1, 2))
    assert first == again != other


def test_samples_follow_the_nucleus():
    logits, sample = 2 * np.log([0.05, 0.3, 0.5, 0.15]), Sampler(temperature=2, top_p=0.7, seed=0)
    counts = collections.Counter(sample(logits) for _ in range(4000))
    assert {x: count / 4000 for x, count in counts.items()} == pytest.approx({1: 3 / 8, 2: 5 / 8}, abs=0.03)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([""], "no tokens"),
        (["one", "--temperature", "nan"], "finite"),
        (["one", "--tokenizer", "onnx/model.onnx"], "cannot load the tokenizer"),
    ],
)
def test_bad_usage_gets_one_line(counter, options, words):
    assert counter(*options).is_refusal(words)


def test_the_end_of_the_context_is_named(cli):
    text = """g (int64[1, S] input_ids, int64[1, S] position_ids) => (float[1, S, 6] logits) {
        logits = Gather(table, position_ids) }"""
    onnx.save(parse(text, table=np.eye(6, dtype=np.float32)[:3]), "model.onnx")
    write_tokenizer(WORDS)
    outcome = cli("generate", "model.onnx", "--device", "cpu", "--prompt", "one two")
    assert outcome.status == 2 and "2 tokens on cpu" in outcome.stderr
    assert "does not take token 4, so its context is probably full" in outcome.stderr
    outcome = cli("generate", "model.onnx", "--device", "cpu", "--prompt", "one two one two")
    assert outcome.is_refusal("more than its context holds")


def test_another_model_s_tokenizer_is_named(counter):
    write_tokenizer(WORDS[:2])
    assert counter("one").is_refusal("has no token 2")


def test_what_is_missing_is_named(cli, write_model):
    command = "generate", write_model("a/b/model.onnx"), "--prompt", "one"
    assert cli(*command).is_refusal("no tokenizer.json")
    write_tokenizer(WORDS, "a/b/tokenizer.json")
    assert cli(*command).is_refusal("not a decoder-only language model: it needs 'x'")
