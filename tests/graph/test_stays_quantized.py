import numpy as np
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes.constants import constant_values
from tests.ops.codes import INT4, codes
from tests.support import parse, random


@pytest.mark.parametrize(
    ("body", "stays"),
    [
        ("d = DequantizeLinear(bytes, s)  y = MatMul(x, d)", True),
        ("d = DequantizeLinear(nibbles, s)  t = Transpose(d)  y = Gemm(t, x)", True),
        ("q = QuantizeLinear(reals, s)  d = DequantizeLinear(q, s)  y = MatMul(x, d)", True),
        ("d = DequantizeLinear(bytes, s)  i = Cast<to = 7>(x)  y = GatherElements(d, i)", False),
        ("d = DequantizeLinear(bytes, s)  y = Gemm(x, x, d)", False),
        ("d = DequantizeLinear(words, s)  y = MatMul(x, d)", False),
    ],
)
def test_only_the_narrow_weights_of_products_escape_folding(body, stays):
    model = parse(
        f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}",
        opset=21,
        bytes=codes(np.int8, 4, 4),
        nibbles=codes(INT4, 4, 4),
        words=codes(np.int32, 4, 4),
        reals=random(4, 4),
        s=np.float32(0.1),
    )
    assert ("d" not in {value.name for value in constant_values(load_model(model))}) == stays
