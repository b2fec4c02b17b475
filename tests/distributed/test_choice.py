"""When a collective gets a ring, and what the report says of it."""

import pytest

import onnxfuse
from tests.distributed.support import assert_ranks_match, rank_models, rings

DOWN = "g (float[S, 1024] x, float[1024, 8192] w) => (float[S, 8192] y) { p = MatMul(x, w) y = AllReduce(p) }"
SMALL = "g (float[S, 16] x) => (float[S, 8] y) { p = MatMul(x, w) y = AllReduce(p) }"


def report_at(tokens, **options):
    return onnxfuse.optimize(rank_models(DOWN, 8)[0], shapes={"x": [tokens, 1024]}, **options).report


def test_a_large_transfer_gets_windows_and_a_small_one_the_reason_why_not():
    (ring,) = report_at(8192)["fused_ops"]
    assert ring["kind"] == "windowed" and "chunks hide" in ring["schedule"]
    assert [x["op_type"] for x in ring["nodes"]] == ["MatMul", "AllReduce"]
    (refusal,) = (small := report_at(16))["refusals"]
    assert not rings(small) and refusal["kind"] == "windowed"
    assert refusal["reason"].startswith("it would not pay at these shapes on 8 ranks: by estimate")


@pytest.mark.parametrize("options", [{"windows": "never"}, {"skip": "windowed"}, {"only": "gemm"}])
def test_windows_can_be_switched_off(options):
    report = report_at(8192, **options)
    assert not rings(report) and report["summary"]["kernels_after"] == 2


def test_a_collective_cannot_be_left_to_onnx_runtime():
    with pytest.raises(onnxfuse.InputError, match="ONNX Runtime"):
        report_at(8192, fallback="windowed")


def test_optimizing_again_keeps_the_choice_unless_another_is_made():
    always = onnxfuse.optimize(rank_models(SMALL, 2, w=(16, 8))[0], windows="always")
    assert rings(onnxfuse.optimize(always.model).report) == rings(always.report) != []
    assert not rings(onnxfuse.optimize(always.model, windows="auto").report)


def test_a_small_run_blocks(ranks, host_device):
    assert_ranks_match(ranks, rank_models(SMALL, 2, w=(16, 8)), host_device, "auto", exchanges=0, S=[9])


def test_a_collective_with_no_product_says_so():
    model, _ = rank_models("g (float[4] x) => (float[4] y) { r = Relu(x) y = AllReduce(r) }", 2)
    (refusal,) = onnxfuse.optimize(model, windows="always").report["refusals"]
    assert refusal["reason"] == "no GEMM makes its operand"
