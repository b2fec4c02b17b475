"""The functions that take the hardware's exponential stay within the errors that the docs state."""

import math

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.support import parse

LARGE = np.geomspace(1e-30, 3e38, 500)
X = np.concatenate(
    [np.linspace(-9, 9, 20001), np.linspace(-87, 87, 2001), LARGE, -LARGE, [np.inf, -np.inf, np.nan]]
)
X = X.astype(np.float32)
WIDE = X.astype(np.float64)


def run(device, body, x=X):
    model = parse(f"g (float[N] x) => (float[N] y) <float one = {{1}}, float two = {{2}}> {{ {body} }}")
    return InferenceSession(model, device).run(None, {"x": x})[0]


@pytest.mark.parametrize(("inner", "divisor"), [("Identity(x)", 1), ("Div(x, two)", 2)])
def test_one_plus_erf(device, inner, divisor):
    expected = np.vectorize(math.erfc)(-WIDE / divisor)
    np.testing.assert_allclose(
        run(device, f"t = {inner} e = Erf(t) y = Add(one, e)"), expected, rtol=0, atol=4e-7
    )


def test_erf_alone_keeps_its_relative_accuracy(device):
    np.testing.assert_allclose(run(device, "y = Erf(x)"), np.vectorize(math.erf)(WIDE), rtol=4e-7)


def test_sigmoid(device):
    with np.errstate(over="ignore"):
        ours, expected = run(device, "y = Sigmoid(x)"), 1 / (1 + np.exp(-WIDE))
    np.testing.assert_allclose(ours, expected, rtol=0, atol=3e-7)
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=2**-126)


def test_softmax_keeps_its_smallest_results(device):
    x = np.float32([0, -0.5, -3, -20, -80, -95, -np.inf])
    ours, powers = run(device, "y = Softmax(x)", x), np.exp(x.astype(np.float64))
    np.testing.assert_allclose(ours, powers / powers.sum(), rtol=0, atol=4e-7)
    np.testing.assert_allclose(ours, powers / powers.sum(), rtol=1e-5, atol=2**-148)
