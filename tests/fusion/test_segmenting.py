"""Which neighbours merge, who gets a node that two kernels want, and what is recomputed or dropped."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._fusion import estimates
from tests.support import assert_matches_reference, parse, refusals, regions


def chain(length):
    nodes = "\n".join(f"t{n + 1} = {('Sin', 'Tanh')[n % 2]}(t{n})" for n in range(length))
    return parse(f"g (float[50] t0) => (float[50] t{length}) {{ {nodes} }}")


def test_a_pointwise_graph_with_branches_is_one_kernel():
    model = parse("""
        g (float[M, 10] x, float[10] b) => (float[M, 10] y) {
            sum = Add(x, b)
            gate = Sigmoid(sum)
            wave = Sin(sum)
            y = Mul(gate, wave)
        }""")
    assert regions(model) == [("pointwise", ["Add", "Sigmoid", "Sin", "Mul"])]
    assert_matches_reference(model, M=[1, 33], launches=1)


def test_readers_of_one_tensor_share_the_pass_over_it():
    model = parse("g (float[7, 10] x) => (float[7, 10] a, float[7, 10] b) { a = Sin(x) b = Exp(x) }")
    assert regions(model) == [("pointwise", ["Sin", "Exp"])]
    assert_matches_reference(model, launches=1)


def test_results_of_different_shapes_share_a_launch():
    model = parse("""
        g (float[10] x, float[M, 10] z) => (float[10] small, float[M, 10] large) {
            small = Exp(x)
            large = Add(small, z)
        }""")
    assert regions(model) == [("pointwise", ["Exp", "Add"])]
    assert_matches_reference(model, M=[1, 7, 300], launches=1)


def test_a_merge_that_removes_a_tensor_comes_before_one_across_a_stored_tensor():
    model = parse("""
        g (float[9, 16] x, float[9, 16] z, float[16, 16] v, float[16, 16] w)
          => (float[9, 16] kept, float[9, 16] y) {
            kept = Gemm(z, v)
            inner = MatMul(x, w)
            y = Add(kept, inner)
        }""")
    assert regions(model) == [("gemm", ["Gemm"]), ("gemm", ["MatMul", "Add"])]
    assert_matches_reference(model, launches=2)


def test_a_chain_too_long_for_one_kernel_is_cut_with_a_reason():
    model = chain(100)
    assert [len(op_types) for _, op_types in regions(model)] == [64, 36]
    assert refusals(model) == ["pointwise + pointwise not fused at t65: a region holds at most 64 nodes"]
    assert_matches_reference(model, launches=2)


def test_the_work_of_planning_grows_in_step_with_the_graph(monkeypatch):
    lower, sizes = estimates.lower_in_steps, []

    def counting(outputs, boundary):
        kernels = lower(outputs, boundary)
        sizes.extend(len(kernel.scalars) for kernel in kernels)
        return kernels

    monkeypatch.setattr(estimates, "lower_in_steps", counting)
    onnxfuse.optimize(chain(128))
    short = sum(sizes)
    onnxfuse.optimize(chain(512))
    assert 0 < sum(sizes) - short < 5 * short


def test_a_product_takes_the_work_between_it_and_a_reduction():
    model = parse("""
        g (float[9, 16] x, float[16, 200] w) => (float[9, 200] y) {
            p = MatMul(x, w)
            active = Tanh(p)
            y = Softmax(active)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Tanh"]), ("reduce", ["Softmax"])]
    assert_matches_reference(model, launches=2)


def test_a_kernel_takes_its_consumer_and_then_that_consumers_producer():
    model = parse("""
        g (float[9, 16] x, float[16, 16] w) => (float[9, 16] y) {
            gate = Sigmoid(x)
            p = MatMul(x, w)
            y = Mul(p, gate)
        }""")
    assert regions(model) == [("gemm", ["Sigmoid", "MatMul", "Mul"])]
    assert_matches_reference(model, launches=1)


def two_readers_of(producer):
    return parse(f"""
        g (float[9, 16] x, float[16, 16] w, float[9, 16] z) => (float[9, 16] a, float[9, 16] b) {{
            {producer}
            p = MatMul(x, w)
            a = Add(p, shared)
            q = MatMul(a, w)
            b = Mul(q, shared)
        }}""")


@pytest.mark.parametrize(
    ("producer", "op_types"),
    [
        ("size = Abs(z) shared = Neg(size)", ["Abs", "Neg"]),
        ("shared = Trilu(z)", ["Trilu"]),
    ],
)
def test_cheap_work_on_an_input_is_repeated_in_each_reader_and_leaves_the_graph(producer, op_types):
    model = two_readers_of(producer)
    assert regions(model) == [("gemm", [*op_types, "MatMul", "Add"]), ("gemm", [*op_types, "MatMul", "Mul"])]
    assert [len(node.output) for node in onnxfuse.optimize(model).model.graph.node] == [1, 1]
    assert_matches_reference(model, launches=2)


def test_costly_work_on_an_input_is_done_once():
    model = two_readers_of("shared = Erf(z)")
    assert regions(model) == [("gemm", ["Erf", "MatMul", "Add"]), ("gemm", ["MatMul", "Mul"])]
    assert_matches_reference(model, launches=2)


def test_even_costly_work_on_a_scalar_is_repeated():
    model = parse("""
        g (float s, float[10] x, float[3, 7] z) => (float[10] a, float[3, 7] b) {
            scale = Exp(s)
            a = Mul(x, scale)
            b = Div(z, scale)
        }""")
    assert regions(model) == [("pointwise", ["Exp", "Mul"]), ("pointwise", ["Exp", "Div"])]
    assert_matches_reference(model, launches=2)


def test_a_costly_producer_is_not_recomputed_under_a_large_broadcast():
    model = parse("""
        g (float[N] x, float[M, N] z) => (float[M, N] y) {
            a = Sin(x)
            b = Erf(a)
            c = Exp(b)
            y = Mul(c, z)
        }""")
    assert refusals(model, shapes={"z": (4096, 4096)}) == [
        "pointwise + pointwise not fused at y: recomputing the producer would cost more than storing it"
    ]
    assert refusals(model, shapes={"z": (4, 16)}) == []
    assert_matches_reference(model, M=4, N=16, launches=1)


def test_a_view_of_a_computed_tensor_is_cloned_into_each_reader():
    model = parse("""
        g (float[9, 16] x, float[16, 16] w, float[9, 5] u, float[7, 16] v)
          => (float[16, 5] a, float[7, 9] b) {
            p = MatMul(x, w)
            turned = Transpose(p)
            a = MatMul(turned, u)
            b = MatMul(v, turned)
        }""")
    assert regions(model) == [("gemm", ["MatMul"]), *[("gemm", ["Transpose", "MatMul"])] * 2]
    assert_matches_reference(model, launches=3)


def test_a_fused_op_has_no_unused_input_or_output():
    model = parse("""
        g (float[4, 12] x, float[12] gain, float[4, 12] idle) => (float[4, 6] y) {
            unread = Add(x, idle)
            left, right = Split<axis = 1, num_outputs = 2>(x)
            y = Exp(right)
        }""")
    (call,) = onnxfuse.optimize(model).model.graph.node
    assert (call.input, call.output) == (["x"], ["y"])
    assert_matches_reference(model, launches=1)


def test_a_tensor_of_which_only_the_shape_is_used_is_never_computed():
    model = parse("""
        g (float[M, 16] x, float[16, 5] w) => (int64[2] shape) {
            p = MatMul(x, w)
            shape = Shape(p)
        }""")
    assert regions(model) == []
    assert_matches_reference(model, M=[1, 9], launches=0)


def test_views_that_keep_the_order_of_elements_cost_no_launch():
    model = parse(
        """
        g (float[M, 4, 6] x) => (float[1, M, 24] y) {
            flat = Flatten(x)
            y = Unsqueeze(flat, first)
        }""",
        first=np.int64([0]),
    )
    assert regions(model) == []
    assert_matches_reference(model, M=[1, 5], launches=0)


def test_a_view_that_moves_elements_into_an_output_costs_one():
    model = parse("g (float[M, 6] x) => (float[6, M] y) { y = Transpose(x) }")
    assert regions(model) == [("pointwise", ["Transpose"])]
    assert_matches_reference(model, M=5, launches=1)
