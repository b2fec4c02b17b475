"""Bodies of If and Loop are fused like any graph, and the session drives the control flow."""

import numpy as np
import onnx
import pytest

import onnxfuse
from tests.support import assert_close, assert_matches_reference, parse, random, reference_outputs, regions


def branching():
    return parse(
        """
        g (bool flag, float[M, 16] x) => (float[M, 16] y) {
            shared = Tanh(x)
            chosen = If(flag) <
                then_branch = yes () => (float[M, 16] a) {
                    p = MatMul(shared, w)
                    a = Relu(p)
                },
                else_branch = no () => (float[M, 16] b) {
                    doubled = Add(shared, shared)
                    q = Softmax(doubled)
                    r = MatMul(q, w)
                    b = Sigmoid(r)
                }>
            y = Exp(chosen)
        }""",
        w=random(16, 16),
    )


@pytest.mark.parametrize(("flag", "launches"), [(True, 3), (False, 4)])
def test_each_branch_of_an_if_is_fused_and_only_the_chosen_one_runs(device, flag, launches):
    assert_matches_reference(branching(), device, launches=launches, feeds={"flag": np.array(flag)}, M=[1, 9])


def test_the_report_lists_both_branches_and_says_that_its_count_is_a_guess():
    assert sorted(regions(branching())) == [
        ("gemm", ["MatMul", "Relu"]),
        ("gemm", ["MatMul", "Sigmoid"]),
        ("pointwise", ["Exp"]),
        ("pointwise", ["Tanh"]),
        ("reduce", ["Add", "Softmax"]),
    ]
    report = onnxfuse.optimize(branching()).report
    assert all(op["kernels"] for op in report["fused_ops"])
    assert (report["summary"]["kernels_after"], report["assumptions"]["exact"]) == (3, False)


def test_a_branch_that_the_shapes_decide_is_counted_exactly():
    model = parse("""
        g (float[M, 8] x) => (float[M, 8] y) <int64[1] one = {1}> {
            rows = Shape<end = 1>(x)
            is_single = Equal(rows, one)
            y = If(is_single) <
                then_branch = yes () => (float[M, 8] a) { a = Exp(x) },
                else_branch = no () => (float[M, 8] b) {
                    s = Softmax<axis = 0>(x)
                    b = Softmax<axis = 1>(s)
                }>
        }""")
    for rows, launches in ((1, 1), (5, 2)):
        report = onnxfuse.optimize(model, shapes={"x": (rows, 8)}).report
        assert (report["summary"]["kernels_after"], report["assumptions"]["exact"]) == (launches, True)
        assert_matches_reference(model, launches=launches, M=rows)


def test_a_merged_decoder_keeps_its_attention_in_both_branches(device):
    def attention(name, keys):
        return f"""
            {name}_turned = Transpose<perm = [0, 2, 1]>({keys})
            {name}_scores = MatMul(x, {name}_turned)
            {name}_p = Softmax({name}_scores)
            {name} = MatMul({name}_p, {keys})"""

    model = parse(f"""
        g (bool[1] use_cache, float[2, S, 16] x, float[2, P, 16] past)
          => (float[2, S, 16] y, float[2, T, 16] present) {{
            y, present = If(use_cache) <
                then_branch = later () => (float[2, S, 16] a, float[2, T, 16] longer) {{
                    longer = Concat<axis = 1>(past, x)
                    {attention("a", "longer")}
                }},
                else_branch = first () => (float[2, S, 16] b, float[2, T, 16] fresh) {{
                    fresh = Identity(x)
                    {attention("b", "fresh")}
                }}>
        }}""")
    assert [kind for kind, _ in regions(model)].count("attention") == 2
    assert_matches_reference(model, device, launches=1, feeds={"use_cache": np.array([False])}, S=9, P=0)
    assert_matches_reference(model, device, launches=2, feeds={"use_cache": np.array([True])}, S=1, P=[9, 10])


def looping(trips="trips", condition=""):
    return parse(
        f"""
        g (int64 trips, float[M, 8] x) => (float[M, 8] last, float[N, M] sums)
          <bool true = {{1}}, int64[1] axis = {{1}}, int64 three = {{3}}> {{
            last, sums = Loop({trips}, true, x) <
                body = step (int64 number, bool going, float[M, 8] state)
                  => (bool still, float[M, 8] next, float[M] sum) {{
                    p = MatMul(state, w)
                    offset = Cast<to = 1>(number)
                    moved = Add(p, offset)
                    next = Tanh(moved)
                    sum = ReduceL1<keepdims = 0>(state, axis)
                    {condition or "still = Identity(going)"}
                }}>
        }}""",
        w=random(8, 8),
    )


@pytest.mark.parametrize("trips", [1, 4])
def test_a_loop_carries_and_scans_through_its_fused_body(device, trips):
    assert ("gemm", ["MatMul", "Cast", "Add", "Tanh"]) in regions(looping())
    feeds = {"trips": np.array(trips)}
    session = assert_matches_reference(looping(), device, launches=2 * trips, feeds=feeds, M=5)
    assert session.stats.kernels == 2


def test_a_loop_of_no_iteration_hands_on_what_it_was_given():
    x = random(5, 8)
    last, sums = onnxfuse.InferenceSession(looping(), "emulator").run(None, {"trips": np.array(0), "x": x})
    assert_close(last, x)
    assert last is not x
    assert sums.shape[0] == 0


def test_a_loop_stops_when_its_body_says_so(device):
    model = looping(condition="still = Less(number, three)")
    assert_matches_reference(model, device, feeds={"trips": np.array(100)}, M=5)


def test_a_loop_with_a_fixed_count_is_counted_exactly():
    report = onnxfuse.optimize(looping(trips="three")).report
    assert (report["summary"]["kernels_after"], report["assumptions"]["exact"]) == (6, True)


def test_a_carried_tensor_that_grows_compiles_nothing_as_it_does():
    model = parse("""
        g (int64 trips, float[1, 8] x) => (float[N, 8] y) <bool true = {1}> {
            y = Loop(trips, true, x) <
                body = step (int64 number, bool going, float[K, 8] state) => (bool still, float[L, 8] next) {
                    still = Identity(going)
                    wave = Sin(state)
                    next = Concat<axis = 0>(wave, x)
                }>
        }""")
    session = assert_matches_reference(model, launches=9, feeds={"trips": np.array(9)})
    loaded = session.stats.kernels
    session.run(None, {"trips": np.array(30), "x": random(1, 8)})
    assert session.stats.kernels == loaded


def test_an_if_inside_a_loop_reads_from_both_graphs_around_it(device):
    model = parse("""
        g (float[4] x) => (float[4] y) <bool true = {1}, int64 four = {4}, int64 two = {2}> {
            outer = Cos(x)
            y = Loop(four, true, x) <
                body = step (int64 number, bool going, float[4] state) => (bool still, float[4] next) {
                    still = Identity(going)
                    early = Less(number, two)
                    next = If(early) <
                        then_branch = yes () => (float[4] a) { a = Mul(state, outer) },
                        else_branch = no () => (float[4] b) { b = Sub(state, x) }>
                }>
        }""")
    assert_matches_reference(model, device)


def test_an_op_without_a_kernel_in_a_branch_is_a_fallback_of_its_own():
    model = parse("""
        g (bool flag, float[3, 3] x) => (float y) {
            y = If(flag) <
                then_branch = yes () => (float a) { t = Tanh(x) a = Det(t) },
                else_branch = no () => (float b) { b = ReduceMax<keepdims = 0>(x) }>
        }""")
    assert_matches_reference(model, launches=1, fallback_nodes=1, feeds={"flag": np.array(True)})
    assert_matches_reference(model, launches=1, fallback_nodes=0, feeds={"flag": np.array(False)})


def test_a_loop_over_a_sequence_is_left_to_onnx_runtime_with_the_reason():
    model = parse("""
        g (float[4] x) => (float[N] y) <bool true = {1}, int64 two = {2}> {
            empty = SequenceEmpty<dtype = 1>()
            parts = Loop(two, true, empty) <
                body = step (int64 number, bool going, seq(float[4]) some)
                  => (bool still, seq(float[4]) more) {
                    still = Identity(going)
                    more = SequenceInsert(some, x)
                }>
            y = ConcatFromSequence<axis = 0>(parts)
        }""")
    reasons = {x["op_type"]: x["reason"] for x in onnxfuse.optimize(model).report["fallbacks"]}
    assert "no sequence or optional" in reasons["Loop"]
    assert_matches_reference(model, launches=0, fallback_nodes=3)


def test_a_fused_model_with_bodies_can_be_fused_again():
    again = onnxfuse.optimize(onnxfuse.optimize(branching()).model)
    onnx.checker.check_model(again.model, full_check=True)
    assert len(again.report["fused_ops"]) == 5
    feeds = {"flag": np.array(False), "x": random(3, 16)}
    assert_close(reference_outputs(again.model, feeds), reference_outputs(branching(), feeds))


def test_a_loop_over_the_rows_of_its_input_has_no_fallback_at_one_row_either():
    model = parse("""
        g (float[M, 8] x) => (float[M, 8] y) <bool true = {1}, int64 zero = {0}> {
            shape = Shape(x)
            rows = Gather(shape, zero)
            y = Loop(rows, true) <
                body = step (int64 number, bool going) => (bool still, float[8] result) {
                    still = Identity(going)
                    row = Gather(x, number)
                    result = Softmax(row)
                }>
        }""")
    assert onnxfuse.optimize(model).report["fallbacks"] == []
    assert_matches_reference(model, M=[1, 4])
