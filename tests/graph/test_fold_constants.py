import numpy as np
import pytest

from tests.graph.models import checked, ops, parse, random, rewritten


def test_a_chain_of_constants_becomes_one_initializer():
    text = "g (float[N, 3] x) => (float[N, 2] y) { t = Transpose(w)  s = Mul(t, two)  y = MatMul(x, s) }"
    model = checked(parse(text, w=random(2, 3), two=np.float32(2)), x=random(4, 3))
    assert (ops(model), list(model.graph.initializers)) == (["MatMul"], ["s"])


def test_an_output_can_be_folded():
    assert ops(checked(parse("g () => (float[K] y) { y = Neg(w) }", w=random(2)))) == []


def test_a_default_is_not_a_constant():
    proto = parse("g (float[2] w) => (float[2] y) { y = Neg(w) }", w=random(2))
    assert ops(checked(proto, w=random(2, seed=1))) == ["Neg"]


def test_a_recorded_shape_is_not_trusted():
    proto = parse("g (float[N] x) => (int64[1] y) <float[1] a> { a = Relu(x)  y = Shape(a) }")
    assert ops(checked(proto, x=random(5))) == ["Relu", "Shape"]


def test_a_branch_reads_the_folded_value():
    text = """g (bool c) => (float[2] y) {
        a = Neg(w)
        y = If(c) <then_branch = t () => (float[2] p) { p = Exp(a) },
                   else_branch = e () => (float[2] q) { q = Exp(w) }>
    }"""
    for choice in (True, False):
        assert ops(checked(parse(text, w=random(2)), c=np.array(choice))) == ["If"]


@pytest.mark.parametrize(
    "node",
    [
        "Exp(w)",
        "Pow(w, scale)",
        "MatMul(w, w)",
        "ReduceSum(w)",
        "DequantizeLinear(q, scale)",
        "RandomNormalLike(w)",
    ],
)
def test_what_is_inexact_quantized_or_random_stays(node):
    text = f"g () => (float[M, N] y) {{ y = {node} }}"
    model, _ = rewritten(parse(text, w=random(2, 2), q=np.ones((2, 2), np.int8), scale=np.float32(2)))
    assert ops(model) == [node.partition("(")[0]]


@pytest.mark.parametrize(
    ("size", "source", "target", "left"),
    [
        (8, np.float16, "float", []),
        (50_000, np.float16, "float", ["Cast"]),
        (50_000, np.float32, "float16", []),
    ],
)
def test_only_a_cast_that_widens_large_weights_stays(size, source, target, left):
    text = f"g () => ({target}[N] y) {{ y = Cast<to = {1 if target == 'float' else 10}>(w) }}"
    assert ops(checked(parse(text, w=random(size, dtype=source)))) == left


@pytest.mark.parametrize(
    "node", ["ConstantOfShape(shape)", "Expand(one, shape)", "Tile(one, shape)", "Add(row, column)"]
)
def test_a_huge_result_is_not_computed(node):
    row = np.ones((1, 200_000), np.float32)
    text = f"g () => (float[M, N] y) {{ y = {node} }}"
    assert (
        len(rewritten(parse(text, shape=[2**20, 2**20], one=row[:, :1], row=row, column=row.T))[0].graph) == 1
    )


def test_growth_does_not_compound():
    chain = " ".join(f"v{index + 1} = Concat<axis = 0>(v{index}, v{index})" for index in range(40))
    model, _ = rewritten(parse(f"g () => (float[N] v40) {{ {chain} }}", v0=random(1)))
    assert [value.const_value.nbytes for value in model.graph.initializers.values()] == [16 * 1024]


@pytest.mark.parametrize(("other", "left"), [("x", ["Neg"]), ("w", ["Transpose", "Neg"])])
def test_a_large_weight_is_transposed_unless_that_would_store_it_twice(other, left):
    text = f"g (float[A, B] x) => (float[M, N] y, float[A, B] z) {{ y = Transpose(w)  z = Neg({other}) }}"
    assert ops(checked(parse(text, w=random(100, 200)), x=random(1, 1))) == left
