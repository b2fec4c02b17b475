import numpy as np
import pytest

import onnxfuse
from tests.support import parse

MODEL = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")


def negated(session, value, length=50_000):
    return session.run(None, {"x": np.full(length, value, np.float32)})[0]


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y[7:][::2], memoryview], ids=["array", "view", "buffer"]
)
def test_an_output_that_is_still_held_is_never_written_again(keep):
    session = onnxfuse.InferenceSession(MODEL, "cpu")
    held = keep(negated(session, 1))
    for value in (2, 3):
        assert (negated(session, value) == -value).all()
    assert (np.asarray(held) == -1).all()


def test_a_dropped_output_serves_a_slightly_longer_one():
    session = onnxfuse.InferenceSession(MODEL, "cpu")
    address = negated(session, 1).ctypes.data
    taken = np.empty(50_000, np.float32)  # as the allocator would give out a block that was freed
    assert negated(session, 2, 50_010).ctypes.data == address != taken.ctypes.data
