"""Pointwise work after a product or a convolution runs in that kernel, which may store several results."""

import pytest

from tests.support import assert_matches_reference, parse, random, refusals, regions


def test_bias_activation_and_residual_follow_a_product():
    model = parse(
        """
        g (float[M, 32] x, float[M, 48] residual) => (float[M, 48] y) {
            p = MatMul(x, w)
            biased = Add(b, p)
            active = Gelu(biased)
            y = Add(active, residual)
        }""",
        opset=20,
        w=random(32, 48),
        b=random(48),
    )
    assert regions(model) == [("gemm", ["MatMul", "Add", "Gelu", "Add"])]
    assert_matches_reference(model, M=[1, 77], launches=1)


def test_an_epilogue_may_branch_and_join_again():
    model = parse("""
        g (float[9, 32] x, float[32, 48] w) => (float[9, 48] y) <float one = {1}, float root = {1.4142135}> {
            p = MatMul(x, w)
            scaled = Div(p, root)
            error = Erf(scaled)
            shifted = Add(error, one)
            y = Mul(p, shifted)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Div", "Erf", "Add", "Mul"])]
    assert_matches_reference(model, launches=1)


def test_epilogue_operands_broadcast_along_any_axis_and_the_result_may_change_type():
    model = parse("""
        g (float[3, 9, 32] x, float[32, 20] w, float[3, 1, 1] a, float[9, 1] b) => (float16[3, 9, 20] y) {
            p = MatMul(x, w)
            scaled = Mul(p, a)
            shifted = Sub(b, scaled)
            y = Cast<to = 10>(shifted)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Mul", "Sub", "Cast"])]
    assert_matches_reference(model, launches=1)


def test_an_epilogue_reaches_across_reshapes_and_transposes():
    model = parse("""
        g (float[2, S, 32] x, float[32, 48] w, float[4, 1, 12] b) => (float[2, 4, S, 12] y)
          <int64[4] heads = {0, 0, 4, 12}> {
            p = MatMul(x, w)
            split = Reshape(p, heads)
            turned = Transpose<perm = [0, 2, 1, 3]>(split)
            y = Add(turned, b)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Reshape", "Transpose", "Add"])]
    assert_matches_reference(model, S=[1, 19], launches=1)


def test_gemm_keeps_its_factors_and_transposes_under_an_epilogue():
    model = parse("""
        g (float[24, 9] x, float[20, 24] w, float[9, 1] c) => (float[9, 20] y) {
            p = Gemm<alpha = 0.5, beta = -2.0, transA = 1, transB = 1>(x, w, c)
            y = LeakyRelu(p)
        }""")
    assert regions(model) == [("gemm", ["Gemm", "LeakyRelu"])]
    assert_matches_reference(model, launches=1)


@pytest.mark.parametrize("anchor", ["Conv", "ConvTranspose"])
def test_a_residual_and_an_activation_follow_a_convolution(anchor):
    model = parse(
        f"""
        g (float[N, 8, 7, 6] x) => (float[N, 8, 7, 6] y) {{
            c = {anchor}<pads = [1, 1, 1, 1]>(x, w, b)
            sum = Add(c, x)
            y = Relu(sum)
        }}""",
        w=random(8, 8, 3, 3),
        b=random(8),
    )
    assert regions(model) == [("conv", [anchor, "Add", "Relu"])]
    assert_matches_reference(model, N=[1, 3], launches=1)


def test_an_epilogue_that_mixes_elements_of_the_product_is_refused():
    model = parse("""
        g (float[16, 32] x, float[32, 16] w) => (float[16, 16] y) {
            p = MatMul(x, w)
            turned = Transpose(p)
            y = Add(p, turned)
        }""")
    assert refusals(model) == [
        "gemm + pointwise not fused at y: an epilogue sees only its own row of a GEMM's result"
    ]
    assert_matches_reference(model, launches=2)


def test_an_epilogue_that_is_larger_than_the_product_is_refused():
    model = parse("""
        g (float[16, 32] x, float[32, 16] w, float[3, 16, 16] z) => (float[3, 16, 16] y) {
            p = MatMul(x, w)
            y = Add(p, z)
        }""")
    (refusal,) = refusals(model)
    assert refusal.startswith("gemm + pointwise not fused at y")
    assert "an epilogue stores one value per element of its anchor" in refusal
    assert_matches_reference(model, launches=2)


def test_a_product_that_is_also_an_output_is_stored_by_the_same_kernel():
    model = parse("""
        g (float[M, 32] x, float[32, 48] w) => (float[M, 48] p, float[M, 48] y) {
            p = MatMul(x, w)
            y = Relu(p)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Relu"])]
    assert_matches_reference(model, M=[1, 77], launches=1)


def test_an_inner_value_that_another_kernel_reads_is_stored_too():
    model = parse("""
        g (float[9, 32] x, float[32, 32] w) => (float[9, 32] y, float[9, 32] z) {
            p = MatMul(x, w)
            inner = Relu(p)
            y = Tanh(inner)
            z = MatMul(inner, w)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Relu", "Tanh"]), ("gemm", ["MatMul"])]
    assert_matches_reference(model, launches=2)


def test_one_kernel_stores_results_of_different_types_and_orders():
    model = parse("""
        g (float[9, 32] x, float[32, 20] w, float[20] limit) => (bool[9, 20] over, float[20, 9] turned) {
            p = MatMul(x, w)
            over = Greater(p, limit)
            turned = Transpose(p)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Greater", "Transpose"])]
    assert_matches_reference(model, launches=1)


def test_a_merge_that_would_make_a_cycle_is_refused():
    model = parse("""
        g (float[9, 32] x, float[32, 32] w) => (float[9, 32] y) {
            p = MatMul(x, w)
            middle = MatMul(p, w)
            last = MatMul(middle, w)
            y = Add(p, last)
        }""")
    assert regions(model) == [("gemm", ["MatMul"]), ("gemm", ["MatMul"]), ("gemm", ["MatMul", "Add"])]
    assert "gemm + gemm not fused at y: it would make a cycle through middle" in refusals(model)
    assert_matches_reference(model, launches=3)


def test_a_kernel_never_closes_around_a_fallback():
    model = parse("""
        g (float[4, 32] x, float[32, 4] w) => (float[4, 4] y) {
            p = MatMul(x, w)
            determinant = Det(p)
            y = Mul(p, determinant)
        }""")
    assert regions(model) == [("gemm", ["MatMul"]), ("pointwise", ["Mul"])]
    assert_matches_reference(model, launches=2, fallback_nodes=1)
