import numpy as np
import pytest

from tests.graph.models import checked, ops, parse, random, rewritten

NORM = "BatchNormalization(c, scale, shift, mean, variance)"
UNFOLDED = ["Conv", "BatchNormalization"]


def network(body=f"c = Conv(x, w, b)  y = {NORM}", *, inputs="", outputs="", half=False, opset=21, **changes):
    weights = {
        "w": random(6, 4, 3, seed=1),
        "b": random(6, seed=2),
        "scale": random(6, seed=3),
        "shift": random(6, seed=4),
        "mean": random(6, seed=5),
        "variance": np.abs(random(6, seed=6)) + 0.5,
    } | changes
    name, dtype = ("float16", np.float16) if half else ("float", np.float32)
    text = f"g ({name}[N, 4, L] x{inputs}) => ({name}[N, 6, K] y{outputs}) {{ {body} }}"
    return parse(text, opset=opset, **{key: array.astype(dtype) for key, array in weights.items()})


def remaining(proto, **feeds):
    return ops(checked(proto, tolerance=1e-5, x=random(2, 4, 7), **feeds))


@pytest.mark.parametrize(
    ("convolution", "shape"),
    [
        ("Conv(x, w, b)", (6, 4, 3)),
        ("Conv<pads = [1, 2]>(x, w)", (6, 4, 3)),
        ('Conv<group = 2>(x, w, "")', (6, 2, 3)),
        ("ConvTranspose<strides = [2]>(x, w, b)", (4, 6, 3)),
        ("ConvTranspose<group = 2>(x, w)", (4, 3, 3)),
    ],
)
def test_a_norm_folds(convolution, shape):
    body = f"c = {convolution}  y = BatchNormalization<epsilon = 0.3>(c, scale, shift, mean, variance)"
    assert len(remaining(network(body, w=random(*shape)))) == 1


def test_two_norms_in_a_row_fold_and_leave_two_initializers():
    proto = network(f"a = Conv(x, w)  c = BatchNormalization(a, scale, b, mean, variance)  y = {NORM}")
    assert remaining(proto) == ["Conv"]
    assert len(rewritten(proto)[0].graph.initializers) == 2


def test_another_reader_of_the_weights_keeps_the_old_ones():
    body = f"c = Conv(x, w, b)  n = {NORM}  r = Relu(x)  d = Conv(r, w, b)  y = Add(n, d)"
    assert remaining(network(body)) == ["Conv", "Relu", "Conv", "Add"]


def test_an_intermediate_that_is_an_output_blocks_the_fold():
    assert remaining(network(outputs=", float[N, 6, K] c")) == UNFOLDED


def test_an_intermediate_that_a_branch_reads_blocks_the_fold():
    body = f"""c = Conv(x, w, b)  n = {NORM}
        y = If(raw) <then_branch = t () => (float[N, 6, K] p) {{ p = Neg(c) }},
                     else_branch = e () => (float[N, 6, K] q) {{ q = Neg(n) }}>"""
    assert remaining(network(body, inputs=", bool raw"), raw=np.array(True)) == [*UNFOLDED, "If"]


@pytest.mark.parametrize("default", ["float[6, 4, 3] w", "float[6] b", "float[6] mean"])
def test_a_default_blocks_the_fold(default):
    assert remaining(network(inputs=f", {default}")) == UNFOLDED


@pytest.mark.parametrize(
    ("norm", "opset"),
    [
        ("y, m, v = BatchNormalization<training_mode = 1>", 21),
        ("y, m, v, sm, sv = BatchNormalization", 9),
        ("y = BatchNormalization", 6),
    ],
)
def test_a_norm_in_training_stays(norm, opset):
    proto = network(f"c = Conv(x, w)  {norm}(c, scale, shift, mean, variance)", opset=opset)
    assert ops(rewritten(proto)[0]) == UNFOLDED


def test_a_negative_variance_stays():
    assert remaining(network(variance=np.full(6, -1))) == UNFOLDED


def test_half_precision_weights_fold():
    assert ops(checked(network(half=True), tolerance=1e-2, x=random(2, 4, 7, dtype=np.float16))) == ["Conv"]


@pytest.mark.parametrize(
    "changes",
    [
        {"scale": np.full(6, 6e4), "b": np.zeros(6), "mean": np.zeros(6)},
        {"scale": np.full(6, 1e-6)},
        {"mean": np.full(6, 500)},
    ],
    ids=["overflow", "underflow", "cancellation"],
)
def test_half_precision_weights_that_would_suffer_stay(changes):
    assert ops(rewritten(network(half=True, **changes))[0]) == UNFOLDED
    assert ops(rewritten(network(**changes))[0]) == ["Conv"]
