"""onnxfuse shard. NumPy plays the collectives for the spellings, and MPI for the whole models."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxfuse
from onnxfuse._cli import main
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import to_proto
from onnxfuse._sharding.sharding import Sharding
from tests.distributed.ranks import ROOT
from tests.distributed.support import expected_outputs, run_rank
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

MODELS = ROOT / "models"


def split(model, size, sequence=False):
    sharding = Sharding(load_model(model), size, sequence)
    return [to_proto(sharding.model_of(rank)) for rank in range(size)]


def matrix_elements(model):
    return sum(math.prod(x.dims) for x in model.graph.initializer if len(x.dims) == 2)


def tensors(folder, kind):
    return {x.name: numpy_helper.to_array(x) for x in map(onnx.load_tensor, folder.glob(f"{kind}_*.pb"))}


@pytest.mark.parametrize("windows", ["never", "always"])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(
    ("name", "device"), [("encoder", "cpu"), ("decoder", "cpu"), ("decoder", "emulator")]
)
def test_a_split_model_gives_the_golden_outputs(ranks, name, device, sequence, windows):
    models, folders = split(MODELS / name / "model.onnx", 2, sequence), sorted((MODELS / name).glob("test_*"))
    fused = [onnxfuse.optimize(x, windows=windows).model for x in models]
    found = ranks(2).results(run_rank, fused, [[tensors(x, "input")] * 2 for x in folders], device)
    for runs in found:
        for folder, ((outputs, _), _, _) in zip(folders, runs, strict=True):
            assert_close(outputs, [tensors(folder, "output")[x.name] for x in models[0].graph.output])
        assert any("exchange" in transfers for *_, transfers in runs) == (windows == "always")


HEADS = "r{0} = Reshape({0}, heads) h{0} = Transpose<perm = [0, 2, 1, 3]>(r{0})"
QKV = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
SPLIT_HEADS = " ".join(map(HEADS.format, "qkv"))
SCORES = "kt = Transpose<perm = [0, 1, 3, 2]>(hk) s = MatMul(hq, kt)"
JOIN = "t = Transpose<perm = [0, 2, 1, 3]>(c) j = Reshape(t, joined) o = MatMul(j, wo)"
ATTEND = f"{SCORES} p = Softmax<axis = -1>(s) c = MatMul(p, hv) {JOIN}"
SPELLINGS = {
    "separate": f"{QKV} {SPLIT_HEADS} {ATTEND}",
    "a bias for each head": f"{QKV} {SPLIT_HEADS} {SCORES} b = Add(s, per_head) "
    f"p = Softmax<axis = -1>(b) c = MatMul(p, hv) {JOIN}",
    "merged, then Split": f"m = MatMul(x, wqkv) q, k, v = Split<axis = 2>(m, thirds) {SPLIT_HEADS} {ATTEND}",
    "merged, then Slice": "m = MatMul(x, wqkv) q = Slice(m, at0, at24, last) k = Slice(m, at24, at48, last) "
    f"v = Slice(m, at48, far, last) {SPLIT_HEADS} {ATTEND}",
    "merged, then Gather": "m = MatMul(x, wqkv) r = Reshape(m, packed) "
    "u = Transpose<perm = [2, 0, 3, 1, 4]>(r) "
    f"hq = Gather(u, zero) hk = Gather(u, one) hv = Gather(u, two) {ATTEND}",
    "merged head by head": "m = MatMul(x, wqkv) r = Reshape(m, interleaved) "
    f"u = Transpose<perm = [0, 2, 1, 3]>(r) hq, hk, hv = Split<axis = 3>(u, fours) {ATTEND}",
    "heads folded into the batch": f"{QKV} {SPLIT_HEADS} {SCORES} full = Shape(s) "
    "tokens = Slice(full, at2, far) target = Concat<axis = 0>(last, tokens) f = Reshape(s, target) "
    "wide = Expand(per_head, full) mask = Reshape(wide, target) b = Add(f, mask) "
    f"e = Softmax<axis = -1>(b) p = Reshape(e, full) c = MatMul(p, hv) {JOIN}",
    "the op, with key heads merged in": "m = MatMul(x, wgrouped) q, k, v = Split<axis = 2>(m, uneven) "
    "a = Attention<q_num_heads = 6, kv_num_heads = 3, is_causal = 1>(q, k, v) o = MatMul(a, wo)",
    "Gemm": "f = Reshape(x, flat) g = Gemm<transB = 1>(f, wq, bias) h = Tanh(g) "
    "d = Gemm<transB = 1>(h, wo, bias) full = Shape(x) o = Reshape(d, full)",
    "gate and up merged": "m = MatMul(x, wgrouped) g, u = Split<axis = -1, num_outputs = 2>(m) "
    "a = Sigmoid(g) h = Mul(a, u) o = MatMul(h, wo)",
    "quantized weights": "up = DequantizeLinear<axis = 1>(codes, bias) "
    "down = DequantizeLinear<axis = 1>(more, bias) g = MatMul(x, up) h = Tanh(g) o = MatMul(h, down)",
}
MATRICES = {"wq": 24, "wk": 24, "wv": 24, "wo": 24, "wqkv": 72, "wgrouped": 48}
CONSTANTS = {name: random(24, x, seed=n) / 5 for n, (name, x) in enumerate(MATRICES.items())} | {
    **{"bias": random(24) / 20, "per_head": random(1, 6, 1, 1), "gain": random(24, seed=1)},
    **{"codes": random(24, 24, dtype=np.int8), "more": random(24, 24, dtype=np.int8, seed=1)},
    **{"heads": [0, 0, 6, 4], "joined": [0, 0, -1], "packed": [0, 0, 3, 6, 4], "interleaved": [0, 0, 6, 12]},
    **{"thirds": [24] * 3, "fours": [4] * 3, "uneven": [24, 12, 12], "flat": [-1, 24]},
    **{"at0": [0], "at2": [2], "at24": [24], "at48": [48], "far": [2**40], "last": [-1]},
    **{"zero": 0, "one": 1, "two": 2},
}


def layer(body, outputs=""):
    text = f"""
        g (float[B, S, 24] x) => (float[B, S, 24] y {outputs}) {{
            {body} sum = Add(o, x) y = LayerNormalization(sum, gain)
        }}"""
    words = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
    return parse(text, 23, **{name: x for name, x in CONSTANTS.items() if name in words})


def assert_split_matches(model, models):
    for sizes in ({"B": 2, "S": 5}, {"B": 1, "S": 1}):
        feeds = random_feeds(model, **sizes)
        for outputs in expected_outputs(models, [feeds] * len(models)):
            assert_close(outputs, reference_outputs(model, feeds))


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_rank_holds_a_third_of_every_matrix(spelling, sequence):
    models = split(model := layer(SPELLINGS[spelling]), 3, sequence)
    onnx.checker.check_model(models[1], full_check=True)
    assert_split_matches(model, models)
    small = 8  # a table of indices
    assert all(0 <= matrix_elements(x) - matrix_elements(model) // 3 < small for x in models)
    collectives = [x.op_type for x in models[0].graph.node if x.domain]
    assert collectives == (["ReduceScatter", "AllGather"] if sequence else ["AllReduce"])


def test_a_result_that_is_also_an_output_is_gathered():
    model = layer(SPELLINGS["separate"], ", float[B, 6, S, S] p, float[B, S, 24] o")
    assert_split_matches(model, split(model, 2, sequence=True))


FEED_FORWARD = "{0}1 = MatMul({0}, wq) {0}2 = Tanh({0}1) {0}3 = MatMul({0}2, wo)".format


def split_and_run(ranks, inputs, body, sequence=True, **shapes):
    """Under MPI, since our session's own reading of the sizes matters too."""
    weights = {name: x for name, x in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    model = parse(f"g ({inputs}) => (float[?, ?, 24] y) {{ {body} }}", 23, **weights)
    feeds = {name: random(*shape, seed=len(name)) for name, shape in shapes.items()}
    for (((outputs, _), _, _),) in ranks(2).results(
        run_rank, split(model, 2, sequence), [[feeds] * 2], "cpu"
    ):
        assert_close(outputs, reference_outputs(model, feeds))


def test_a_dynamic_length_may_turn_out_to_be_one(ranks):
    inputs, body = "float[1, S, 24] x, float[1, T, 24] gate", f"{FEED_FORWARD('x')} y = Add(x3, gate)"
    split_and_run(ranks, inputs, body, x=(1, 5, 24), gate=(1, 1, 24))
    with pytest.raises(onnxfuse.InputError, match="sequence lengths must agree"):
        split_and_run(ranks, inputs, body, x=(1, 1, 24), gate=(1, 5, 24))


def test_a_mask_with_dynamic_heads_may_have_one(ranks):
    body = SPELLINGS["a bias for each head"].replace("per_head", "mask") + " y = Identity(o)"
    for heads in (1, 6):
        inputs = "float[1, S, 24] x, float[1, H, S, S] mask"
        split_and_run(ranks, inputs, body, False, x=(1, 5, 24), mask=(1, heads, 5, 5))


def test_two_lengths_that_look_alike_are_kept_apart(ranks):
    body = f"{FEED_FORWARD('x')} {FEED_FORWARD('other')} y = Concat<axis = 1>(x3, other3)"
    split_and_run(ranks, "float[1, S, 24] x, float[1, S, 24] other", body, x=(1, 5, 24), other=(1, 7, 24))


def test_a_bias_does_not_move_past_a_reshape_that_drops_an_axis():
    body = "x1 = MatMul(x, wq) x2 = Tanh(x1) x3 = Gemm(x2, wo, row) y = Reshape(x3, last)"
    weights = {name: CONSTANTS[name] for name in ("wq", "wo", "last")}
    model = parse(f"g (float[1, 24] x) => (float[24] y) {{ {body} }}", row=random(1, 24), **weights)
    assert_split_matches(model, split(model, 2, sequence=True))


def test_one_key_head_is_held_by_every_rank():
    model = layer(
        "q = MatMul(x, wq) k = Slice(x, at0, at2, last) "
        "a = Attention<q_num_heads = 12, kv_num_heads = 1>(q, k, k) o = MatMul(a, wo)"
    )
    assert_split_matches(model, split(model, 4))


def test_weights_that_are_also_inputs_are_split_all_the_same():
    model = layer(SPELLINGS["separate"])
    model.graph.input.append(onnx.helper.make_tensor_value_info("wq", onnx.TensorProto.FLOAT, [24, 24]))
    assert matrix_elements(split(model, 2)[0]) == matrix_elements(model) // 2


@pytest.mark.parametrize(
    ("body", "size", "words"),
    [
        (SPELLINGS["separate"], 4, "the attention that ends at 'o' has 6 heads. Counts that do: 2, 3, 6"),
        (SPELLINGS["the op, with key heads merged in"], 2, "has 6 heads, which share 3 key heads"),
        (SPELLINGS["Gemm"], 5, "the feed-forward block that ends at 'd' has a width of 24"),
        ("g = MatMul(x, wq) h = Softmax(g) o = MatMul(h, wo)", 2, "no attention or feed-forward block"),
        (SPELLINGS["Gemm"], 1, "--ranks must be from 2"),
    ],
)
def test_a_refusal_gives_the_reason_and_writes_nothing(tmp_path, capfd, body, size, words):
    onnx.save(layer(body), path := tmp_path / "model.onnx")
    assert main(["shard", str(path), "--ranks", str(size)]) == 2
    assert words in capfd.readouterr().err and list(tmp_path.iterdir()) == [path]


def test_the_files_of_one_model_share_a_name_that_no_other_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = []
    for seed in range(2):
        model = layer(SPELLINGS["separate"])
        model.graph.initializer[0].raw_data = random(24, 24, seed=seed).tobytes()
        Path("weights").unlink(missing_ok=True)
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
        assert main(["shard", "model.onnx", "--ranks", "2"]) == 0
        names += [load_model(f"model.rank{x}.onnx").metadata_props["onnxfuse.shard_set"] for x in range(2)]
    assert names[0] == names[1] != names[2] == names[3]
