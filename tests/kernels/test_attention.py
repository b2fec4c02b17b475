"""The attention template, at every schedule, arithmetic and head size."""

import dataclasses
import itertools

import numpy as np
import pytest

import onnxfuse
from onnxfuse._lowering.attention.lower import LARGEST_HEAD
from onnxfuse._optimize import describe
from onnxfuse._targets.cuda.arch import ARCHITECTURES, arch_named
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.attention.config import ATTENTION_CONFIGS, choose
from onnxfuse._targets.cuda.codegen.attention.problem import AttentionProblem
from onnxfuse._toolchain import compile_cuda
from tests.kernels.inspection import ARITHMETICS, IllegalSchedule, counters_of, forced_attention
from tests.support import assert_matches_reference, parse, random, random_feeds


def attention(element, head_dim=32, v_head_dim=32):
    return parse(f"""
        g ({element}[2, S, {head_dim}] q, {element}[2, T, {head_dim}] k, {element}[2, T, {v_head_dim}] v,
           {element}[S, T] bias) => ({element}[2, S, {v_head_dim}] y) {{
            turned = Transpose<perm = [0, 2, 1]>(k)
            product = MatMul(q, turned)
            scores = Add(product, bias)
            p = Softmax(scores)
            y = MatMul(p, v)
        }}""")


def reference(q, k, v, bias):
    """In double precision: ONNX Runtime has no bfloat16 products."""
    dtype, (q, k, v, bias) = q.dtype, (x.astype(np.float64) for x in (q, k, v, bias))
    scores = q @ k.swapaxes(1, 2) + bias
    with np.errstate(invalid="ignore"):
        power = np.exp(scores - scores.max(-1, keepdims=True))
    return [(power / power.sum(-1, keepdims=True) @ v).astype(dtype)]


def causal(shape):
    """The early queries see nothing of the later steps, and the last sees nothing at all."""
    bias = np.where(np.tri(*shape, shape[1] // 2), 0, -np.inf)
    bias[1:][-1:] = -np.inf
    return bias


def assert_attends(model, device, precision, **sizes):
    feeds = {"q": lambda shape: random(*shape) / np.sqrt(shape[-1]), "bias": causal}
    assert_matches_reference(model, device, precision, launches=1, feeds=feeds, reference=reference, **sizes)


@pytest.mark.parametrize("schedule", ATTENTION_CONFIGS[1:], ids=lambda x: str(dataclasses.astuple(x)))
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
@pytest.mark.slow
def test_every_schedule_handles_ragged_queries_and_keys(ptx_device, schedule, arithmetic):
    element, _, precision = ARITHMETICS[arithmetic]
    sizes = {"S": [schedule.queries + 3, 1], "T": [2 * schedule.keys + 5, 3]}
    if schedule.query_warps == 1:
        sizes = {"S": [*sizes["S"], 3], "T": [*sizes["T"], 33 * schedule.keys + 1]}
    with forced_attention(schedule):
        assert_attends(attention(element), ptx_device, precision, **sizes)


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
def test_the_largest_schedule_has_no_registers_for_a_bias_on_every_score(arithmetic):
    """It runs in test_causal_attention, whose mask is computed and not loaded."""
    with pytest.raises(IllegalSchedule):
        test_every_schedule_handles_ragged_queries_and_keys("emulator", ATTENTION_CONFIGS[0], arithmetic)


@pytest.mark.parametrize(
    ("head_dim", "v_head_dim"), [(7, 9), (8, 16), (20, 6), (64, 64), (80, 40), (128, 128), (256, 200)]
)
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16"])
@pytest.mark.slow
def test_heads_are_padded_to_whole_steps(device, head_dim, v_head_dim, arithmetic):
    element, _, precision = ARITHMETICS[arithmetic]
    assert_attends(attention(element, head_dim, v_head_dim), device, precision, S=19, T=70)


@pytest.mark.parametrize("target", list(map(arch_named, ARCHITECTURES)), ids=ARCHITECTURES)
def test_the_largest_head_has_a_schedule_on_every_architecture(target):
    for queries, (math, element_bytes) in itertools.product(
        [1, 4096], [(Math.TF32, 4), (Math.SPLIT_TF32, 4), (Math.SIMT, 4), (Math.HALF, 2)]
    ):
        problem = AttentionProblem(
            batch=64,
            queries=queries,
            head_dim=LARGEST_HEAD,
            v_head_dim=LARGEST_HEAD,
            fastest_math=math,
            element_bytes=element_bytes,
            loads_per_score=8,
        )
        assert problem.shared_bytes(choose(problem, target), target) <= target.shared_bytes


@pytest.mark.parametrize("queries", [1, 128])
@pytest.mark.parametrize(("arithmetic", "arch"), [("tf32", "sm_86"), ("fp16", "sm_90"), ("fp32", "sm_80")])
@pytest.mark.slow
def test_the_largest_head_does_not_spill(arithmetic, arch, queries):
    element, _, precision = ARITHMETICS[arithmetic]
    model = attention(element, LARGEST_HEAD, LARGEST_HEAD)
    (source,) = describe(model, arch, precision, {"bias": (queries, 1024)}).kernels.values()
    assert compile_cuda(source, arch).spill_bytes == 0


def test_bfloat16_attends_too(device):
    assert_attends(attention("bfloat16"), device, "fp32", S=19, T=70)


@pytest.mark.parametrize("slope", [4, -4], ids=["rising", "falling"])
def test_earlier_steps_are_rescaled_as_the_largest_score_moves(device, slope):
    feeds = {"q": np.zeros, "bias": lambda shape: np.broadcast_to(slope * np.arange(shape[1]), shape)}
    assert_matches_reference(attention("float"), device, launches=1, feeds=feeds, S=19, T=[131, 201])


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
def test_tensor_cores_take_operands_unsplit_only_at_the_precisions_that_allow_it(arithmetic):
    element, _, precision = ARITHMETICS[arithmetic]
    model = attention(element)
    with forced_attention(ATTENTION_CONFIGS[3]):
        session = onnxfuse.InferenceSession(model, "emulator", precision)
        session.run(None, random_feeds(model, S=19, T=3))
    count = counters_of(session).tensor_core_instructions
    assert (count > 0) == (arithmetic != "fp32")


def test_the_scores_never_reach_global_memory():
    model = attention("float")
    session = onnxfuse.InferenceSession(model, "emulator")
    (y,) = session.run(None, random_feeds(model, S=19, T=201))
    assert counters_of(session).store_sectors == y.nbytes // 32


@pytest.mark.parametrize(("keys", "splits"), [(100, 1), (2048, 16), (8192, 32), (32768, 64)])
def test_decoding_with_few_heads_is_split_as_far_as_the_fix_up_pays(keys, splits):
    report = describe(attention("float16"), "sm_90", "fp16", {"bias": (1, keys)}).report
    _, _, ways = report["fused_ops"][0]["schedule"].partition("split-KV ")
    assert int(ways.removesuffix(" ways") or 1) == splits
