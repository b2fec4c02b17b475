import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.support import parse


@pytest.mark.parametrize("divisor", [3, 2**0.5, -7.3, 768, np.nextafter(np.float32(2), 0)])
def test_division_by_a_constant_is_rounded_exactly(device, divisor):
    """Every significand on a GPU; an even sample of them on the emulator."""
    significands = np.arange(0x3F800000, 0x40000000, 1 if device == "cuda" else 17, np.uint32).view(
        np.float32
    )
    x = np.concatenate([significands, np.float32([0, -0.0, np.inf, -np.inf, 3.4e38, -1e-25])])
    model = parse("g (float[N] x) => (float[N] y) { y = Div(x, divisor) }", divisor=np.float32(divisor))
    (y,) = InferenceSession(model, device).run(None, {"x": x})
    np.testing.assert_array_equal(y.view(np.uint32), (x / np.float32(divisor)).view(np.uint32))
