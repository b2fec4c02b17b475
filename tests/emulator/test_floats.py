"""Floating-point instructions and conversions, following the PTX ISA's definitions."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.devices import apply_instruction, assert_same_bits

NAN, INF = math.nan, math.inf
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def singles(*values):
    return np.array(values, np.float32)


def words(*values):
    return np.array(values, np.uint32)


def rounded(exact, dtype, rounding):
    """A nonzero rational, rounded once to `dtype`."""
    exact, limits = Fraction(exact), ml_dtypes.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    magnitude = abs(ROUNDINGS[rounding](exact / step) * step)
    if magnitude > float(limits.max):
        magnitude = INF if rounding in ("rn", "rp" if exact > 0 else "rm") else float(limits.max)
    return math.copysign(magnitude, exact)


def scattered(dtype, exponents, count=200, seed=0):
    generator = np.random.default_rng(seed)
    return (generator.standard_normal(count) * 2.0 ** generator.integers(*exponents, count)).astype(dtype)


@pytest.mark.parametrize("name", ["f32", "f64"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_arithmetic_rounds_once_in_the_direction_asked(run, name, rounding):
    dtype = DTYPES[name]
    inputs = [scattered(dtype, (-20, 20), seed=seed) for seed in range(3)]
    for opcode, arity, exact in [
        ("add", 2, lambda a, b: a + b),
        ("sub", 2, lambda a, b: a - b),
        ("mul", 2, lambda a, b: a * b),
        ("div", 2, lambda a, b: a / b),
        ("rcp", 1, lambda a: 1 / a),
        ("fma", 3, lambda a, b, c: a * b + c),
    ]:
        text = f"{opcode}.{rounding}.{name} " + ", ".join(f"%{number}" for number in range(arity + 1))
        cases = zip(*(array.tolist() for array in inputs[:arity]), strict=True)
        expected = [rounded(exact(*map(Fraction, case)), dtype, rounding) for case in cases]
        assert_same_bits(apply_instruction(run, text, dtype, *inputs[:arity]), expected)


def test_fma_keeps_the_bits_that_a_separate_product_loses(run):
    inputs = singles(1 + 2**-12), singles(1 + 2**-12), singles(-1 - 2**-11)
    assert apply_instruction(run, "fma.rn.f32 %0, %1, %2, %3", np.float32, *inputs) == 2**-24
    separate = ".reg .f32 p; mul.rn.f32 p, %1, %2; add.rn.f32 %0, p, %3"
    assert apply_instruction(run, separate, np.float32, *inputs) == 0


def test_subnormals_are_flushed_only_on_request(run):
    left, right = singles(2**-130, -(2**-130), 2**-100, 3), singles(2**30, 2**30, 2**-30, 2)
    assert_same_bits(apply_instruction(run, "mul.rn.f32 %0, %1, %2", np.float32, left, right), left * right)
    assert_same_bits(
        apply_instruction(run, "mul.rn.ftz.f32 %0, %1, %2", np.float32, left, right), [0, -0.0, 0, 6]
    )


@pytest.mark.parametrize("text", ["add.rn.sat.f32 %0, %1, 0f00000000", "cvt.sat.f32.f32 %0, %1"])
def test_saturation_sends_nan_to_zero(run, text):
    assert apply_instruction(run, text, np.float32, singles(-2, 0.25, 7, NAN, INF)).tolist() == [
        0,
        0.25,
        1,
        0,
        1,
    ]


def test_single_precision_has_one_nan(run):
    result = apply_instruction(run, "mul.rn.f32 %0, %1, %2", np.uint32, singles(INF, -NAN), singles(0, 1))
    assert result.tolist() == [0x7FFFFFFF] * 2


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("min.f32", [1, 2, 3, NAN, -0.0, -0.0]),
        ("max.f32", [5, 2, 3, NAN, 0.0, 0.0]),
        ("min.f64", [1, 2, 3, NAN, -0.0, -0.0]),
        ("max.f64", [5, 2, 3, NAN, 0.0, 0.0]),
        ("min.NaN.f32", [1, NAN, NAN, NAN, -0.0, -0.0]),
        ("max.NaN.f32", [5, NAN, NAN, NAN, 0.0, 0.0]),
    ],
)
def test_min_and_max_with_nans_and_zeros(run, opcode, expected):
    dtype = DTYPES[opcode[-3:]]
    left, right = np.array([[1, NAN, 3, NAN, 0.0, -0.0], [5, 2, NAN, NAN, -0.0, 0.0]], dtype)
    assert_same_bits(apply_instruction(run, f"{opcode} %0, %1, %2", dtype, left, right), expected)


def test_copysign_takes_the_sign_of_its_first_operand(run):
    result = apply_instruction(run, "copysign.f32 %0, %1, %2", np.float32, singles(-1, 0), singles(5, -7))
    assert result.tolist() == [-5, 7]


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_ordered_and_unordered_comparisons(run, name):
    a, b = np.array(list(itertools.product([-1, -0.0, 0, 2, INF, NAN], repeat=2)), DTYPES[name]).T.copy()
    unordered = np.isnan(a) | np.isnan(b)
    truths = {"eq": a == b, "ne": (a < b) | (a > b), "lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b}
    truths |= {f"{relation}u": truth | unordered for relation, truth in truths.items()}
    truths |= {"num": ~unordered, "nan": unordered}
    tests = [f"setp.{relation}.{name} p, %1, %2" for relation in truths]
    truths |= {"finite": np.isfinite(a), "infinite": np.isinf(a), "notanumber": np.isnan(a)}
    tests += [f"testp.{kind}.{name} p, %1" for kind in ("finite", "infinite", "notanumber")]
    steps = "".join(f"{test}; @p or.b32 r, r, {1 << bit}; " for bit, test in enumerate(tests))
    result = apply_instruction(
        run, f".reg .pred p; .reg .u32 r; mov.u32 r, 0; {steps} mov.u32 %0, r", "u4", a, b
    )
    assert result.tolist() == sum(truth << bit for bit, truth in enumerate(truths.values())).tolist()


@pytest.mark.parametrize(
    ("rounding", "arch", "expected"),
    [
        ("rna", "sm_80", [0x3F800000, 0x3F802000, 0x3F804000, 0xBF802000, 0x40000000, 0x7F800000]),
        ("rn", "sm_90", [0x3F800000, 0x3F800000, 0x3F804000, 0xBF800000, 0x40000000, 0x7F800000]),
        ("rz", "sm_90", [0x3F800000, 0x3F800000, 0x3F802000, 0xBF800000, 0x3FFFE000, 0x7F800000]),
    ],
)
def test_tf32_rounding_at_and_beside_ties(run, rounding, arch, expected):
    inputs = words(0x3F800FFF, 0x3F801000, 0x3F803000, 0xBF801000, 0x3FFFFFFF, 0x7F800000, 0x7FFFFFFF)
    result = apply_instruction(run, f"cvt.{rounding}.tf32.f32 %0, %1", np.uint32, inputs, arch=arch)
    result &= 0xFFFFE000  # Tensor cores ignore the rest, and the ISA leaves it open.
    assert result[:-1].tolist() == expected
    assert np.isnan(result.view(np.float32)[-1])


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_16_bit_value_widens_exactly(run, name):
    values = np.arange(2**16, dtype=np.uint16).view(DTYPES[name])
    assert_same_bits(
        apply_instruction(run, f"cvt.f32.{name} %0, %1", np.float32, values, arch="sm_90"),
        values.astype(np.float32),
    )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_narrowing_rounds_every_tie_to_even(run, name):
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.arange(2**16, dtype=np.uint16).view(DTYPES[name]).astype(np.float64)
        ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
        values = np.concatenate([ties, np.nextafter(ties, INF), np.nextafter(ties, -INF)])
        values = np.concatenate([values, singles(65519.996, 65520, 3.4e38, -1e30, 1e-40, -0.0, NAN)])
        expected = values.astype(DTYPES[name])
    assert_same_bits(apply_instruction(run, f"cvt.rn.{name}.f32 %0, %1", DTYPES[name], values), expected)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_a_pair_has_its_first_operand_in_the_upper_half(run, name):
    pair = apply_instruction(run, f"cvt.rn.{name}x2.f32 %0, %1, %2", np.uint32, singles(1.5), singles(-2))
    assert pair.view(DTYPES[name]).tolist() == [-2, 1.5]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("result", "exponents"), [("f16", (-28, 19)), ("bf16", (-137, 131)), ("f32", (-152, 131))]
)
def test_doubles_are_narrowed_in_one_rounding(run, result, exponents, rounding):
    dtype = DTYPES[result]
    just_past_a_tie = 1 + 2.0 ** -(ml_dtypes.finfo(dtype).nmant + 1) + 2.0**-50
    values = np.append(scattered(np.float64, exponents, 600), just_past_a_tie)
    narrowed = apply_instruction(run, f"cvt.{rounding}.{result}.f64 %0, %1", dtype, values, arch="sm_90")
    assert_same_bits(narrowed, [rounded(value, dtype, rounding) for value in values.tolist()])


def test_narrowing_may_stay_finite(run):
    result = apply_instruction(run, "cvt.rn.satfinite.f16.f32 %0, %1", np.float16, singles(1e9, -INF, 2, NAN))
    assert_same_bits(result, [65504, -65504, 2, NAN])


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_integers_are_converted_in_one_rounding(run, rounding):
    values = [1, -5, 2**24 + 1, -(2**24) - 3, 2**60 + 2**36 + 1, 2**63 - 1, -(2**63)]
    for name in ("f32", "f64"):
        result = apply_instruction(run, f"cvt.{rounding}.{name}.s64 %0, %1", DTYPES[name], np.array(values))
        assert result.tolist() == [rounded(value, DTYPES[name], rounding) for value in values]
    result = apply_instruction(run, f"cvt.{rounding}.f32.u32 %0, %1", np.float32, words(2**32 - 1))
    assert result.tolist() == [rounded(2**32 - 1, np.float32, rounding)]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_conversion_to_an_integer_rounds_and_saturates(run, rounding):
    values = singles(0.5, 1.5, 2.5, -0.5, -1.5, 2.7, -2.7, 300, 7e4, 2**31, -(2**31), 2**63, -1e30, 1e30)
    whole = [ROUNDINGS[rounding](value) for value in values.tolist()]
    for name, dtype in {"s16": "i2", "s32": "i4", "u32": "u4", "s64": "i8", "u64": "u8"}.items():
        limits = np.iinfo(dtype)
        result = apply_instruction(run, f"cvt.{rounding}i.{name}.f32 %0, %1", dtype, values)
        assert result.tolist() == [max(limits.min, min(value, limits.max)) for value in whole]
    assert apply_instruction(run, f"cvt.{rounding}i.f32.f32 %0, %1", np.float32, values).tolist() == whole


@pytest.mark.parametrize(
    ("types", "dtype", "expected"),
    [("s32.f32", "i4", 0), ("s32.f64", "i4", -(2**31)), ("s64.f32", "i8", -(2**63))],
)
def test_what_nan_becomes_as_an_integer(run, types, dtype, expected):
    assert (
        apply_instruction(run, f"cvt.rzi.{types} %0, %1", dtype, np.array([NAN], DTYPES[types[4:]]))
        == expected
    )


@pytest.mark.parametrize(
    ("opcode", "reference", "tolerance"),
    [
        ("ex2", np.exp2, 1e-6),
        ("lg2", np.log2, 1e-6),
        ("rcp", np.reciprocal, 1e-6),
        ("sqrt", np.sqrt, 1e-6),
        ("rsqrt", lambda x: x**-0.5, 1e-6),
        ("sin", np.sin, 2e-6),
        ("cos", np.cos, 2e-6),
        ("tanh", np.tanh, 1e-3),
    ],
)
def test_approximate_instructions(run, opcode, reference, tolerance):
    values = np.linspace(0.1, 3, 64, dtype=np.float32)
    result = apply_instruction(run, f"{opcode}.approx.f32 %0, %1", np.float32, values)
    np.testing.assert_allclose(result, reference(values.astype(np.float64)), rtol=tolerance, atol=tolerance)


FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("source", ["f32", "f16x2"])
def test_pairs_round_to_fp8_and_stay_finite(run, name, source):
    halves = np.arange(0, 2**16, 16, dtype=np.uint16).view(np.float16)
    values = halves.astype(np.float32)
    if source == "f32":
        with np.errstate(invalid="ignore"):
            values = np.concatenate([values, np.nextafter(values, INF), np.nextafter(values, -INF)])
    inputs = [values[1::2].copy(), values[::2].copy()] if source == "f32" else [halves.view(np.uint32)]
    text = f"cvt.rn.satfinite.{name}x2.{source} %0, %1" + ", %2" * (source == "f32")
    result = apply_instruction(run, text, np.uint16, *inputs, arch="sm_89").view(FP8[name])
    largest = float(ml_dtypes.finfo(FP8[name]).max)
    assert_same_bits(result, values.clip(-largest, largest).astype(FP8[name]))


@pytest.mark.parametrize("name", FP8)
def test_pairs_of_fp8_widen_exactly(run, name):
    codes = np.arange(256, dtype=np.uint8)
    text = f"cvt.rn.f16x2.{name}x2 %0, %1"
    result = apply_instruction(run, text, np.uint32, codes.view(np.uint16), arch="sm_89")
    assert_same_bits(result.view(np.float16), codes.view(FP8[name]).astype(np.float32))


@pytest.mark.parametrize(("name", "function"), [("add", np.add), ("sub", np.subtract), ("mul", np.multiply)])
def test_arithmetic_on_pairs_of_halves(run, name, function):
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 4096), np.uint32)
    result = apply_instruction(run, f"{name}.rn.f16x2 %0, %1, %2", np.uint32, a, b)
    with np.errstate(all="ignore"):
        exact = function(*(x.view(np.float16).astype(np.float64) for x in (a, b)))
        assert_same_bits(result.view(np.float16), exact.astype(np.float16))
