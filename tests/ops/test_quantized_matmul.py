import numpy as np
import pytest

from tests.ops.codes import any_codes, codes, scales
from tests.ops.tables import Table, ops_without_a_case
from tests.support import random

# On some processors ONNX Runtime's unsigned times signed bytes saturate, unless the weights have 7 bits.
BYTES = {
    "w": codes(np.int8, 20, 6) // 2,
    "u": codes(np.uint8, 20, 6),
    "zero": np.uint8(121),
    "w_zero": np.int8(0),
    "u_zeros": codes(np.uint8, 6),
    "scales": scales(6),
}
NBITS = "K=40, N=6, block_size=16"

TABLES = {
    "matrices": Table(
        "uint8[2, 5, 20] a, uint8[2, 20, 3] b, uint8 a_zero, float[5, 20] x",
        [
            "MatMulInteger(a, w)",
            "MatMulInteger(a, u, a_zero, u_zeros)",
            "MatMulInteger(a, b, a_zero, zero)",
            "QLinearMatMul(a, 0.02, zero, u, scales, u_zeros, 0.31, zero)",
            "ms.MatMulIntegerToFloat(a, w, 0.02, scales, a_zero, None, scales)",
            "ms.DynamicQuantizeMatMul(x, u, scales, u_zeros, scales)",
        ],
        feeds={"a": any_codes(np.uint8), "b": any_codes(np.uint8)},
        weights=BYTES,
    ),
    "gemm": Table(
        "uint8[20, 5] a",
        [
            "ms.QGemm(a, 0.02, zero, w, 0.01, w_zero, transA=1, alpha=0.7)",
            "ms.QGemm(a, 0.02, zero, Transpose(u), scales, u_zeros, bias, 0.31, zero, transA=1, transB=1)",
        ],
        feeds={"a": any_codes(np.uint8)},
        weights=BYTES | {"bias": random(6, dtype=np.int32) * 1000},
    ),
    "convolutions": Table(
        "uint8[2, 4, 6, 5] x, uint8 x_zero",
        [
            "ConvInteger(x, w)",
            "ConvInteger(x, w, x_zero, zero, pads=[1, 2, 1, 0], strides=[2, 1])",
            "QLinearConv(x, 0.02, zero, w, scales, zero, 0.71, zero, bias, pads=[1, 1, 1, 1])",
            "QLinearConv(x, 0.02, zero, depthwise, 0.01, zero, 0.13, zero, group=4, pads=[1, 1, 1, 1])",
        ],
        feeds={"x": any_codes(np.uint8)},
        weights={
            "w": codes(np.uint8, 6, 4, 3, 3),
            "depthwise": codes(np.uint8, 4, 1, 3, 3),
            "bias": random(6, dtype=np.int32) * 1000,
            "zero": np.uint8(121),
            "scales": scales(6),
        },
    ),
    "fields of bytes": Table(
        "float[2, 5, 40] x, uint8[6, 3, 8] fed",
        [
            f"ms.MatMulNBits(x, four, scales, {NBITS})",
            f"ms.MatMulNBits(x, fed, scales, packed_zeros, None, bias, {NBITS})",
            f"ms.MatMulNBits(Relu(x), four, scales, real_zeros, {NBITS})",
            f"ms.MatMulNBits(Neg(x), eight, scales, byte_zeros, bits=8, {NBITS})",
            f"ms.MatMulNBits(Tanh(x), two, scales, bits=2, {NBITS})",
        ],
        feeds={"fed": any_codes(np.uint8)},
        weights={
            "two": codes(np.uint8, 6, 3, 4),
            "four": codes(np.uint8, 6, 3, 8),
            "eight": codes(np.uint8, 6, 3, 16),
            "scales": scales(6, 3),
            "packed_zeros": codes(np.uint8, 6, 2),
            "byte_zeros": codes(np.uint8, 6, 3),
            "real_zeros": 8 + random(6, 3),
            "bias": random(6),
        },
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("quantized_matmul", TABLES)
