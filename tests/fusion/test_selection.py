"""Requesting and rejecting fusions, and regions that a user forces."""

import onnx
import pytest

import onnxfuse
from tests.support import assert_close, parse, random, random_feeds, reference_outputs, refusals, regions

GEMM, SECOND, NORM = ("gemm", ["MatMul", "Relu"]), ("gemm", ["MatMul", "Exp"]), ("reduce", ["Softmax", "Neg"])


def network():
    return parse(
        """
        g (float[9, 16] x) => (float[9, 16] y) {
            p = MatMul(x, w)
            active = Relu(p)
            q = MatMul(active, w)
            power = Exp(q)
            shares = Softmax<axis = 0>(power)
            y = Neg(shares)
        }""",
        w=random(16, 16) / 4,
    )


def run(model, **options):
    """The counts of a session, which must agree with the report and give the original's results."""
    result, feeds = onnxfuse.optimize(model, "fp32", **options), random_feeds(model)
    onnx.checker.check_model(result.model, full_check=True)
    session, expected = onnxfuse.InferenceSession(result.model, "emulator"), reference_outputs(model, feeds)
    assert_close(session.run(None, feeds), expected)
    assert_close(reference_outputs(result.model, feeds), expected)
    counts = session.stats.launches, session.stats.fallback_nodes
    assert counts == (result.report["summary"]["kernels_after"], result.report["summary"]["fallback_nodes"])
    return counts


def first_id():
    return onnxfuse.optimize(network()).report["fused_ops"][0]["id"]


def test_a_skipped_kind_is_left_as_single_op_kernels():
    assert regions(network(), skip="reduce") == [
        GEMM,
        SECOND,
        ("reduce", ["Softmax"]),
        ("pointwise", ["Neg"]),
    ]
    assert "reduce not fused at shares: it was skipped on request (reduce)" in refusals(
        network(), skip="reduce"
    )
    assert run(network(), skip="reduce") == (4, 0)


def test_one_fusion_is_skipped_by_its_id_and_the_others_keep_theirs():
    before, after = (onnxfuse.optimize(network(), skip=x).report["fused_ops"] for x in ([], [first_id()]))
    assert [len(op["nodes"]) for op in after] == [1, 1, 2, 2]
    assert [op["id"] for op in after[2:]] == [op["id"] for op in before[1:]]


def test_only_the_requested_kinds_are_fused():
    assert [len(op_types) for _, op_types in regions(network(), only=["reduce"])] == [1, 1, 1, 1, 2]
    assert "gemm not fused at p: only reduce was asked for" in refusals(network(), only=["reduce"])
    assert run(network(), only=["reduce"]) == (5, 0)


def test_a_fusion_can_be_left_to_onnx_runtime():
    assert run(network(), fallback=first_id()) == (2, 2)
    assert run(network(), fallback="gemm") == (1, 4)
    assert run(network(), only="reduce", fallback="gemm") == (1, 4)
    (fallback, *_) = onnxfuse.optimize(network(), fallback="gemm").report["fallbacks"]
    assert fallback["reason"] == "it was left to ONNX Runtime on request (gemm)"


@pytest.mark.parametrize("option", ["only", "skip", "fallback"])
def test_a_name_that_is_neither_a_kind_nor_an_id_is_an_error(option):
    with pytest.raises(onnxfuse.InputError, match=f"{option}: 'gemm_000000'.*attention, conv, gemm"):
        onnxfuse.optimize(network(), **{option: ["gemm_000000"]})


def test_a_type_that_no_kernel_takes_is_refused_with_those_that_one_does():
    model = parse("g (string[3] x) => (string[3, 1] y) <int64[1] last = {1}> { y = Unsqueeze(x, last) }")
    (fallback,) = onnxfuse.optimize(model).report["fallbacks"]
    assert fallback["reason"].startswith("no kernel reads string; kernels take bfloat16, bool, double, float")


def test_an_inlined_file_has_no_functions_and_runs_as_fused_here():
    result = onnxfuse.optimize(network(), inline=True)
    assert not result.model.functions
    assert [opset.domain for opset in result.model.opset_import] == [""]
    assert result.report == onnxfuse.optimize(network()).report
    assert run(network(), inline=True) == (3, 0)
    assert run(network(), inline=True, fallback="reduce") == (2, 2)
    assert regions(result.model) == [GEMM, SECOND, NORM]


def chain_of(*op_types, check=None):
    pattern = pytest.importorskip("onnx_graphsurgeon").GraphPattern()
    value = pattern.variable()
    for op_type in op_types:
        inputs = [value, pattern.constant()] if op_type == "MatMul" else [value]
        value = pattern.add(op_type, op_type, check, inputs)
    pattern.set_output_tensors([value])
    return pattern


def test_a_pattern_forces_a_region_that_the_planner_would_not_choose():
    patterns = [chain_of("Exp", "Softmax")]
    assert regions(network(), patterns=patterns) == [
        GEMM,
        ("gemm", ["MatMul"]),
        ("reduce", ["Exp", "Softmax", "Neg"]),
    ]
    assert run(network(), patterns=patterns) == (3, 0)


def test_a_pattern_may_test_attributes_and_prints_nothing(capfd):
    for axis, fused in ((0, ("gemm", ["MatMul"])), (1, SECOND)):
        pattern = chain_of(
            "Exp", "Softmax", check=lambda node, axis=axis: node.attrs.get("axis", axis) == axis
        )
        assert regions(network(), patterns=pattern)[1] == fused
    assert capfd.readouterr() == ("", "")


def test_a_pattern_that_does_not_lower_or_does_not_match_is_refused_with_the_reason():
    patterns = {"two layers": chain_of("Softmax", "MatMul"), "absent": chain_of("Erf")}
    model = parse(
        "g (float[9, 16] x) => (float[9, 16] y) { s = Softmax(x) y = MatMul(s, w) }", w=random(16, 16)
    )
    found = [line for line in refusals(model, patterns=patterns) if line.startswith("pattern")]
    assert found == [
        "pattern not fused at s: two layers: a GEMM needs whole rows of the reduction before it",
        "pattern not fused at absent: it matches no nodes",
    ]
    assert run(model, patterns=patterns) == (2, 0)


def test_something_that_is_not_a_pattern_is_an_error():
    pytest.importorskip("onnx_graphsurgeon")
    with pytest.raises(onnxfuse.InputError, match="'pattern 1' is not a graphsurgeon GraphPattern"):
        onnxfuse.optimize(network(), patterns=["Relu"])


def left_nodes(result):
    return [x["node"] for x in result.report["fallbacks"]]


@pytest.mark.parametrize("inline", [False, True])
def test_fusing_again_keeps_a_fallback_until_none_is_asked_for(inline):
    fused = onnxfuse.optimize(network(), fallback=first_id(), inline=inline).model
    assert run(fused) == (2, 2)
    assert left_nodes(onnxfuse.optimize(fused, skip="gemm")) == ["p", "active"]
    assert left_nodes(onnxfuse.optimize(fused, fallback="reduce")) == ["p", "active", "shares", "y"]
    assert left_nodes(onnxfuse.optimize(fused, fallback=["none", "reduce"])) == ["shares", "y"]
    assert left_nodes(onnxfuse.optimize(fused, fallback="none")) == []


def test_a_fallback_follows_its_node_into_a_larger_fusion():
    product = onnxfuse.optimize(network(), skip="gemm").report["fused_ops"][0]["id"]
    apart = onnxfuse.optimize(network(), skip="gemm", fallback=product)
    assert left_nodes(apart) == ["p"]
    assert left_nodes(onnxfuse.optimize(apart.model)) == ["p", "active"]
