import numpy as np
import pytest

import onnxfuse
from tests.support import assert_matches_reference, parse


def spelled_out(top="ReduceMax(x, one)", total="ReduceSum(e, one)", last="Sub(d, l)"):
    body = f"m = {top} d = Sub(x, m) e = Exp(d) s = {total} l = Log(s) y = {last}"
    return parse(f"g (float[3, 3] x, float[3, 3] z) => (float[3, 3] y) {{ {body} }}", one=[1], zero=[0])


def test_the_log_of_a_probability_near_one_is_kept():
    x = np.float32([[0, -30, -30], [5, 5, -np.inf], [np.nan, 0, 0]])
    session = onnxfuse.InferenceSession(spelled_out(), "emulator")
    expected = [[-2 * np.exp(-30), -30, -30], [-np.log(2), -np.log(2), -np.inf], [np.nan] * 3]
    np.testing.assert_allclose(session.run(None, {"x": x, "z": x})[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"top": "ReduceMax(z, one)"},
        {"top": "ReduceMax(x, zero)"},
        {"total": "ReduceSum<keepdims = 0>(e, one)"},
        {"total": "ReduceSum(e)"},
        {"last": "Sub(x, l)"},
    ],
    ids=str,
)
def test_what_only_looks_like_it_is_left(change):
    model = spelled_out(**change)
    assert "spelled-out LogSoftmax joined" not in onnxfuse.optimize(model).report["simplifications"]
    assert_matches_reference(model)
