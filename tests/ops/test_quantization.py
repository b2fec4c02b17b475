import ml_dtypes
import numpy as np
import pytest

import onnxfuse
from tests.ops.codes import E4M3, E5M2, INT4, UINT4, any_codes, codes, scales
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random

# Scales whose sums never land on a tie, which ONNX Runtime's kernels round in their own ways.
X, Y, OUT = "x, 0.0213, x_zero", "y, 0.0371, y_zero", "0.0433, out_zero"

TABLES = {
    "per tensor and per axis": Table(
        "float[4, 3] x, int8[4, 3] q, int32[4, 3] wide",
        [
            "QuantizeLinear(x, 0.01)",
            "QuantizeLinear(x, scales, zeros)",
            "QuantizeLinear(x, 0.0001, output_dtype=5)",
            "DequantizeLinear(q, scales, zeros, axis=-1)",
            "DequantizeLinear(q, scales, equal_zeros)",
            "DequantizeLinear(wide, 0.5)",
            "ms.QuantizeLinear(x, scales, zeros, axis=1)",
            "ms.DequantizeLinear(q, scales, zeros, axis=1)",
        ],
        weights={
            "scales": np.float32([0.5, 0.01, 0.1]),
            "zeros": np.int8([-128, 0, 100]),
            "equal_zeros": np.int8([5, 5, 5]),
        },
    ),
    "blocks, the last of them short": Table(
        "float[7, 5] x, int4[7, 5] q, uint4[7, 5] u",
        [
            "QuantizeLinear(x, down, bytes, axis=0, block_size=3)",
            "QuantizeLinear(Mul(x, 0.1), down, signed, axis=0, block_size=3)",
            "QuantizeLinear(Mul(x, 0.1), across, unsigned, axis=-1, block_size=4)",
            "DequantizeLinear(q, down, signed, axis=0, block_size=3)",
            "DequantizeLinear(Transpose(Transpose(u)), across, unsigned, block_size=4)",
            "Cast(q, to=1)",
        ],
        feeds={"q": any_codes(INT4), "u": any_codes(UINT4)},
        weights={
            "down": scales(3, 5),
            "across": scales(7, 2),
            "bytes": codes(np.uint8, 3, 5),
            "signed": codes(INT4, 3, 5),
            "unsigned": codes(UINT4, 7, 2),
        },
    ),
    "float8": Table(
        "float[8, 9] x, float8e4m3fn[8, 9] q",
        [
            "QuantizeLinear(x, 0.003, e4m3)",
            "QuantizeLinear(x, 0.00002, e5m2)",
            "DequantizeLinear(q, 0.5, e4m3)",
            "DequantizeLinear(QuantizeLinear(x, 0.1, e5m2), 0.1)",
        ],
        feeds={"q": any_codes(E4M3)},
        weights={"e4m3": np.zeros((), E4M3), "e5m2": np.zeros((), E5M2)},
    ),
    "halves": Table(
        "float16[8, 9] x, int8[8, 9] q",
        ["QuantizeLinear(x, scale, zero)", "DequantizeLinear(q, scale, zero)"],
        weights={"scale": np.float16(0.021), "zero": np.int8(3)},
    ),
    "dynamic": Table(
        "float[N, 9] x",
        [f"DynamicQuantizeLinear({x}, outputs=3)" for x in ("x", "Abs(x)", "Neg(Abs(x))", "Mul(x, 0.0)")],
        sizes={"N": 7},
    ),
    "between codes": Table(
        "uint8[2, 3, 5, 7] x, uint8[7] y",
        [
            f"ms.QLinearAdd({X}, {Y}, {OUT})",
            f"ms.QLinearMul({X}, {Y}, {OUT})",
            f"ms.QLinearConcat({OUT}, {X}, x, {OUT}, axis=1)",
            f"ms.QLinearSigmoid({X}, 0.004, None)",
            f"ms.QLinearLeakyRelu({X}, {OUT}, alpha=0.3)",
            f"ms.QLinearGlobalAveragePool({X}, {OUT})",
            f"ms.QLinearGlobalAveragePool({X}, {OUT}, channels_last=1)",
            f"ms.QLinearAveragePool({X}, {OUT}, kernel_shape=[3, 3], pads=[1, 1, 1, 1])",
        ],
        feeds={"x": any_codes(np.uint8), "y": any_codes(np.uint8)},
        weights={"x_zero": np.uint8(120), "y_zero": np.uint8(140), "out_zero": np.uint8(100)},
    ),
    "a counted window that overhangs the padding": Table(
        "uint8[1, 2, 6, 6] x",
        [
            "ms.QLinearAveragePool(x, 0.1, zero, 0.1, zero, kernel_shape=[3, 3], strides=[2, 2], "
            "pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1)"
        ],
        feeds={"x": any_codes(np.uint8)},
        weights={"zero": np.uint8(3)},
        fallback_nodes=1,
    ),
    "quantized tables": Table(
        "int64[2, 3] ids",
        [
            "ms.GatherBlockQuantized(nibbles, ids, scales, zeros, block_size=16)",
            "ms.GatherBlockQuantized(nibbles, ids, scales, block_size=16, gather_axis=1)",
            "ms.GatherBlockQuantized(bytes, ids, scales, block_size=16)",
            "ms.GatherBlockQuantized(bytes, ids, scales, packed_zeros, block_size=16)",
        ],
        feeds={"ids": np.int64([[0, 8, -1], [3, -9, 3]])},
        weights={
            "nibbles": codes(INT4, 9, 40),
            "zeros": codes(INT4, 9, 3),
            "bytes": codes(np.uint8, 9, 24),
            "packed_zeros": codes(np.uint8, 9, 2),
            "scales": scales(9, 3),
        },
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("quantization", TABLES)


@pytest.mark.parametrize(("name", "dtype", "to"), [("float8e4m3fn", E4M3, 17), ("float8e5m2", E5M2, 19)])
def test_casts_to_float8_round_to_even_and_saturate_unless_told_not_to(device, name, dtype, to):
    model = parse(
        f"""
        g (float[N] x, {name}[256] q) => ({name}[N] saturated, {name}[N] overflowed, float[256] wide) {{
            saturated = Cast<to = {to}>(x)
            overflowed = Cast<to = {to}, saturate = 0>(x)
            wide = Cast<to = 1>(q)
        }}""",
        opset=21,
    )
    q, largest = np.arange(256, dtype=np.uint8).view(dtype), float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore", over="ignore"):
        x = np.arange(0, 2**16, 32, dtype=np.uint16).view(np.float16).astype(np.float32)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
        expected = [x.clip(-largest, largest).astype(dtype), x.astype(dtype), q]
    outputs = onnxfuse.InferenceSession(model, device).run(None, {"x": x, "q": q})
    assert [output.dtype for output in outputs] == [dtype, dtype, np.float32]
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(ours.astype(np.float32), theirs.astype(np.float32))


def test_a_stated_precision_rounds_the_quotient(device):
    model = parse(
        "g (float[512] x) => (int16[512] y) { y = QuantizeLinear<precision = 10>(x, scale, zero) }",
        opset=23,
        scale=np.float32(0.001),
        zero=np.int16(0),
    )

    def reference(x):
        return [np.rint(x.astype(np.float16) / np.float16(0.001)).astype(np.int16)]

    assert_matches_reference(model, device, reference=reference)


def test_a_row_outside_a_quantized_table_is_zeros(device):
    model = parse(
        """g (int64[3] ids) => (float[3, 16] y) {
            y = com.microsoft.GatherBlockQuantized<block_size = 16>(table, ids, scales)
        }""",
        opset=21,
        table=np.ones((5, 16), INT4),
        scales=np.ones((5, 1), np.float32),
    )
    (y,) = onnxfuse.InferenceSession(model, device).run(None, {"ids": np.int64([5, 4, -6])})
    assert y.tolist() == [[0] * 16, [1] * 16, [0] * 16]


@pytest.mark.parametrize(
    ("output", "node", "reason"),
    [
        ("int4", "Cast<to = 22>(x)", "runtimes disagree on how a cast to four bits rounds and overflows"),
        (
            "float8e4m3fnuz",
            "QuantizeLinear<output_dtype = 18>(x, scale)",
            "no kernel quantizes to float8e4m3fnuz",
        ),
    ],
)
def test_other_narrow_conversions_are_left_to_onnx_runtime(output, node, reason):
    model = parse(f"g (float[2, 3] x) => ({output}[2, 3] y) {{ y = {node} }}", 21, scale=random())
    assert [fallback["reason"] for fallback in onnxfuse.optimize(model).report["fallbacks"]] == [reason]
