"""No precision rounds what an angle, a coordinate or an index is made from, and all else is still rounded."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.kernels.inspection import last_calls, planned
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

every_precision = pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
PLAIN, SPLIT, ROUNDED = "ieee", "fp32", "fp16"
# Whole numbers, so that float32 makes no error at all, and any rounding shows.
WEIGHTS = {f"w{i}": np.float32(random(32, 32, dtype=int, seed=i) // 7) for i in range(3)}
FAR = {"x": np.float32(8001 + 97 * random(24, 32, dtype=int))}


def model_of(body, result="float[24, 32] y", **weights):
    return parse(f"g (float[24, 32] x) => ({result}) {{ {body} }}", 20, **WEIGHTS, **weights)


def assert_exact(model, device, precision, feeds=FAR):
    session = InferenceSession(model, device, precision)
    assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    return session


@every_precision
def test_an_angle_from_a_chain_of_products(ptx_device, precision):
    model = model_of("a = MatMul(x, w0)  b = Neg(a)  angle = MatMul(b, w1)  y = Cos(angle)")
    session = assert_exact(model, ptx_device, precision)
    assert all("float arithmetic" in call.schedule for call in last_calls(session))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(
    "model",
    [
        model_of("a = MatMul(x, w0)  b = Relu(a)  angle = MatMul(b, w1)  y = Sin(angle)"),
        model_of(
            "a = MatMul(x, w0)  i = Cast<to = 7>(a)  j = Mod(i, rows)  y = Gather(table, j)",
            rows=np.int64(101),
            table=random(101),
        ),
        model_of(
            "a = MatMul(x, w0)  v, i = TopK(a, k)  y = Sin(v)",
            k=np.int64([32]),
        ),
        model_of(
            """
            a = MatMul(x, w0)
            angle = Loop(trips, , a) <body = body (int64 i, bool go, float[24, 32] carried)
                                                => (bool on, float[24, 32] next) {
                on = Identity(go)
                step = MatMul(x, w1)
                next = Add(carried, step)
            }>
            y = Sin(angle)""",
            trips=np.int64(2),
        ),
        model_of(
            """
            a = MatMul(x, w0)
            top = ReduceMax<keepdims = 0>(x)
            is_far = Greater(top, zero)
            y = If(is_far) <then_branch = far () => (float[24, 32] s) { s = Sin(a) },
                            else_branch = near () => (float[24, 32] n) { n = Neg(a) }>""",
            zero=np.float32(0),
        ),
        model_of(
            """
            a = MatMul(x, w0)
            b = Div(a, half_width)
            grid = Reshape(b, pairs)
            y = GridSample<mode = "nearest">(image, grid)""",
            "float[1, 1, 24, 16] y",
            half_width=np.float32(2**16),
            pairs=np.int64([1, 24, 16, 2]),
            image=random(1, 1, 2, 2**14),
        ),
        model_of("a = MatMul(x, w0)  y = Mod<fmod = 1>(a, width)", width=np.float32(640)),
        model_of("a = MatMul(x, w0)  y = Round(a)"),
        model_of("a = MatMul(x, w0)  y = Cast<to = 5>(a)", "int16[24, 32] y"),
        model_of(
            "a = MatMul(x, w0)  y = Less(frames, a)",
            "bool[4000, 24, 32] y",
            frames=np.arange(6000, 10000, dtype=np.float32).reshape(-1, 1, 1),
        ),
    ],
    ids=[
        *("behind an activation", "index", "through a fallback", "out of a Loop", "into an If", "coordinate"),
        *("a column", "a pixel", "a sample", "a mask"),
    ],
)
def test_a_position_is_followed_wherever_it_goes(ptx_device, model, precision):
    assert_exact(model, ptx_device, precision)


@every_precision
def test_a_product_with_a_few_terms_is_never_rounded(ptx_device, precision):
    model = parse("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=random(4, 4))
    assert_exact(model, ptx_device, precision, {"x": 4000 * random(300, 4)})


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_nor_is_it_where_the_few_terms_or_columns_show_only_at_run_time(ptx_device, precision):
    model = parse("g (float[M, K] a, float[K, N] b) => (float[M, N] y) { y = MatMul(a, b) }")
    session = InferenceSession(model, ptx_device, precision)
    for depth, columns, is_rounded in [(32, 32, True), (4, 32, False), (256, 2, False), (9, 5, True)]:
        feeds = random_feeds(model, M=40, K=depth, N=columns)
        assert_close(
            session.run(None, feeds), reference_outputs(model, feeds), precision if is_rounded else "fp32"
        )
        assert ("float arithmetic" in last_calls(session)[0].schedule) != is_rounded


def test_nor_is_a_pointwise_convolution_that_takes_the_mean_of_a_box_edge(ptx_device):
    model = parse(
        "g (float[1, 16, 4, 100] x) => (float[1, 1, 4, 100] y) { p = Softmax<axis = 1>(x)  y = Conv(p, w) }",
        w=np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1),
    )
    assert_exact(model, ptx_device, "bf16", random_feeds(model))


def test_a_position_is_stored_wide_though_a_product_rounds_it_too(ptx_device):
    model = model_of(
        "a = MatMul(x, w0)  z = MatMul(a, w1)  b = CumSum(a, axis)  y = Sin(b)",
        "float[24, 32] y, float[24, 32] z",
        axis=np.int64(0),
    )
    y, _ = InferenceSession(model, ptx_device, "bf16").run(None, FAR)
    assert_close(y, reference_outputs(model, FAR)[0])


def precisions(model):
    """Of each product, by its node's name, at fp16."""
    partition, _ = planned(model, random_feeds(model), precision=ROUNDED)
    products = (x for x in partition.graph.steps if x.kernel.gemm_flops != 0)
    return {node.name: x.kernel.precision for x in products for node in x.nodes if node.op_type == "MatMul"}


@pytest.mark.parametrize(
    ("body", "result", "expected"),
    [
        ("a = MatMul(x, w0)  s = Sin(a)  y = MatMul(s, w1)", "float", {"a": PLAIN, "y": ROUNDED}),
        ("a = MatMul(x, w0)  r = Tanh(a)  b = MatMul(r, w1)  y = Sin(b)", "float", {"a": SPLIT, "b": PLAIN}),
        (
            "a = MatMul(x, w0)  s = Sigmoid(a)  r = Mul(a, s)  b = MatMul(r, w1)  y = ArgMax<axis = 1>(b)",
            "int64",
            {"a": ROUNDED, "b": PLAIN},
        ),
        (
            "a = MatMul(x, w0)  n = Size(a)  f = Cast<to = 1>(n)  s = Sin(f)  y = Mul(a, s)",
            "float",
            {"a": ROUNDED},
        ),
        (
            "a = MatMul(x, w0)  r = Relu(a)  b = MatMul(r, w1)  c = Round(b)  y = Cast<to = 2>(c)",
            "uint8",
            {"a": ROUNDED, "b": PLAIN},
        ),
        (
            "a = MatMul(x, w0)  r = Relu(a)  b = MatMul(r, w1)  y = Cast<to = 7>(b)",
            "int64",
            {"a": PLAIN, "b": PLAIN},
        ),
        (
            "a = MatMul(x, w0)  z = Constant<value_float = 0.0>()  c = Greater(a, z)  y = Where(c, a, z)",
            "float",
            {"a": ROUNDED},
        ),
    ],
    ids=[
        "what uses it",
        "behind an activation",
        "a class",
        "only its shape",
        "pixels",
        "whole numbers",
        "a threshold",
    ],
)
def test_the_rest_keeps_the_precision_that_was_asked_for(body, result, expected):
    assert precisions(model_of(body, f"{result}[?, ?] y")) == expected
