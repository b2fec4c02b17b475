"""float32 weights that the cpu device stores in 16 bits."""

import ml_dtypes
import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._targets.cpu import prepack
from tests.kernels.inspection import weights_of
from tests.support import assert_matches_reference, parse, random

K, N = 1101, 190
GATED = f"g (float[M, {K}] x) => (float[M, {N}] y) {{ a = MatMul(x, v)  b = MatMul(x, w)  y = Mul(a, b) }}"


def exact(dtype, seed):
    return (random(K, N, seed=seed) / 32).astype(dtype).astype(np.float32)


def bytes_for_each_weight(session):
    return round(sum(x.nbytes for x in weights_of(session)) / (2 * K * N))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_they_take_half_the_memory_and_give_the_same_bits(instructions, dtype, monkeypatch):
    model = parse(GATED, v=exact(dtype, 1), w=exact(dtype, 2))
    session = assert_matches_reference(model, "cpu", M=[*range(1, 14), 131])
    monkeypatch.setattr(prepack, "exact_half_type", lambda weights: None)
    wide = InferenceSession(model, "cpu")
    for x in (random(1, K), random(50, K)):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], wide.run(None, {"x": x})[0])
    assert (bytes_for_each_weight(session), bytes_for_each_weight(wide)) == (2, 4)


@pytest.mark.parametrize(
    ("dtype", "last"),
    [(np.float16, 1 + 2**-11), (np.float16, 2**-25), (np.float16, 65536), (ml_dtypes.bfloat16, 1 + 2**-23)],
)
def test_one_weight_that_would_be_rounded_keeps_them_all_in_float32(dtype, last):
    w = exact(dtype, 2)
    w[-1, -1] = last
    session = assert_matches_reference(parse(GATED, v=exact(dtype, 1), w=w), "cpu", M=2)
    assert bytes_for_each_weight(session) == 4
