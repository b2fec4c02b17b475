"""The ranks' models compute what the original does. NumPy or MPI plays the collectives."""

import math
import re

import onnx
import pytest
from onnx import numpy_helper

import onnxfuse
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import to_proto
from onnxfuse._sharding.sharder import Sharder
from tests.distributed.layers import CONSTANTS, HEADS, JOIN, SPELLINGS, layer
from tests.distributed.ranks import ROOT
from tests.distributed.support import expected_outputs, run_rank
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

MODELS = ROOT / "models"


def split(model, size, sequence=False):
    sharder = Sharder(load_model(model), size, sequence)
    return [to_proto(sharder.model_of(rank)) for rank in range(size)]


def matrix_elements(model):
    return sum(math.prod(x.dims) for x in model.graph.initializer if len(x.dims) == 2)


def tensors(folder, kind):
    return {x.name: numpy_helper.to_array(x) for x in map(onnx.load_tensor, folder.glob(f"{kind}_*.pb"))}


@pytest.mark.parametrize("windows", ["never", "always"])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(
    ("name", "device"), [("encoder", "cpu"), ("decoder", "cpu"), ("decoder", "emulator")]
)
@pytest.mark.slow
def test_a_split_model_gives_the_golden_outputs(ranks, name, device, sequence, windows):
    models, folders = split(MODELS / name / "model.onnx", 2, sequence), sorted((MODELS / name).glob("test_*"))
    fused = [onnxfuse.optimize(x, windows=windows).model for x in models]
    found = ranks(2).results(run_rank, fused, [[tensors(x, "input")] * 2 for x in folders], device)
    for runs in found:
        for folder, ((outputs, _), _, _) in zip(folders, runs, strict=True):
            assert_close(outputs, [tensors(folder, "output")[x.name] for x in models[0].graph.output])
        assert any("exchange" in transfers for *_, transfers in runs) == (windows == "always")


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


def test_an_attention_with_a_dynamic_number_of_key_heads_stays_replicated():
    body = f"""q = MatMul(x, wq) {HEADS.format("q")} c = Attention(hq, k, k) {JOIN} {FEED_FORWARD("o")}"""
    weights = {name: CONSTANTS[name] for name in ("wq", "wo", "heads", "joined")}
    signature = "(float[B, S, 24] x, float[B, H, S, 4] k) => (float[B, S, 24] o3)"
    models = split(model := parse(f"g {signature} {{ {body} }}", 23, **weights), 2)
    feeds = random_feeds(model, B=2, S=5, H=3)
    for outputs in expected_outputs(models, [feeds] * 2):
        assert_close(outputs, reference_outputs(model, feeds))


def test_weights_that_are_also_inputs_are_split_all_the_same():
    model = layer(SPELLINGS["separate"])
    model.graph.input.append(onnx.helper.make_tensor_value_info("wq", onnx.TensorProto.FLOAT, [24, 24]))
    assert matrix_elements(split(model, 2)[0]) == matrix_elements(model) // 2
