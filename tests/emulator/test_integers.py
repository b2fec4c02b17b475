"""Integer instructions against Python's own integers, following the PTX ISA's definitions."""

import itertools
import random

import numpy as np
import pytest

from tests.emulator.devices import apply_instruction, kernel

TYPES = ["u16", "s16", "u32", "s32", "u64", "s64"]


def bits_of(name):
    return int(name[1:])


def dtype_of(name):
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{bits_of(name) // 8}")


def wrapped(value, name):
    half = 1 << bits_of(name) - 1 if name[0] == "s" else 0
    return (value + half) % (1 << bits_of(name)) - half


def samples(name):
    bits, generator = bits_of(name), random.Random(0)
    values = [0, 1, 2, 7, -1, -2, -7, 1 << bits - 1, (1 << bits - 1) - 1, 1 << bits // 2, 0x80, 0x17F]
    return [wrapped(value, name) for value in values + [generator.getrandbits(bits) for _ in range(4)]]


def check(run, text, result_type, operands, reference):
    """Each operand is a type, or a list of small counts. Cases whose reference is None are undefined."""
    choices = [samples(each) if isinstance(each, str) else each for each in operands]
    cases = [case for case in itertools.product(*choices) if reference(*case) is not None]
    inputs = [
        np.array(column, dtype_of(each) if isinstance(each, str) else np.uint32)
        for each, column in zip(operands, zip(*cases, strict=True), strict=True)
    ]
    if " " not in text:
        text += " " + ", ".join(f"%{number}" for number in range(1 + len(operands)))
    result = apply_instruction(run, text, dtype_of(result_type), *inputs)
    expected = {case: wrapped(reference(*case), result_type) for case in cases}
    assert dict(zip(cases, result.tolist(), strict=True)) == expected, text


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(run, name):
    bits = bits_of(name)

    def quotient(a, b):
        if b == 0 or (b == -1 and a == -(1 << bits - 1)):
            return None
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    for opcode, reference in {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": quotient,
        "rem": lambda a, b: None if quotient(a, b) is None else a - b * quotient(a, b),
        "min": min,
        "max": max,
    }.items():
        check(run, f"{opcode}.{name}", name, [name] * 2, reference)
    check(run, f"mad.lo.{name}", name, [name] * 3, lambda a, b, c: a * b + c)
    check(run, f"mad.hi.{name}", name, [name] * 3, lambda a, b, c: (a * b >> bits) + c)
    check(run, f"sad.{name}", name, [name] * 3, lambda a, b, c: abs(a - b) + c)
    if bits == 32:
        narrow = f"{name[0]}24"
        check(run, f"mul24.lo.{name}", name, [name] * 2, lambda a, b: wrapped(a, narrow) * wrapped(b, narrow))
    if name[0] == "s":
        check(run, f"abs.{name}", name, [name], abs)
        check(run, f"neg.{name}", name, [name], lambda a: -a)
    if bits < 64:
        wide = f"{name[0]}{2 * bits}"
        check(run, f"mul.wide.{name}", wide, [name] * 2, lambda a, b: a * b)
        check(run, f"mad.wide.{name}", wide, [name, name, wide], lambda a, b, c: a * b + c)


def test_saturating_addition(run):
    check(run, "add.sat.s32", "s32", ["s32"] * 2, lambda a, b: max(-(2**31), min(a + b, 2**31 - 1)))
    check(run, "sub.sat.s32", "s32", ["s32"] * 2, lambda a, b: max(-(2**31), min(a - b, 2**31 - 1)))


@pytest.mark.parametrize("name", TYPES)
def test_comparisons(run, name):
    relations = {
        "eq": "__eq__",
        "ne": "__ne__",
        "lt": "__lt__",
        "le": "__le__",
        "gt": "__gt__",
        "ge": "__ge__",
    }
    text = ".reg .pred p; .reg .u32 r; mov.u32 r, 0; "
    for bit, relation in enumerate(relations):
        text += f"setp.{relation}.{name} p, %1, %2; @p or.b32 r, r, {1 << bit}; "

    def reference(a, b):
        return sum(getattr(a, method)(b) << bit for bit, method in enumerate(relations.values()))

    check(run, text + "mov.u32 %0, r", "u32", [name] * 2, reference)


def test_a_comparison_may_be_combined_and_give_its_complement(run):
    text = (
        ".reg .pred p, q, c; .reg .u32 r; setp.ne.u32 c, %3, 0; setp.lt.and.s32 p|q, %1, %2, !c;"
        "selp.u32 r, 1, 0, p; @q add.u32 r, r, 2; mov.u32 %0, r"
    )
    check(run, text, "u32", ["s32", "s32", [0, 1]], lambda a, b, c: 0 if c else 1 if a < b else 2)
    check(run, "set.lt.u32.s32", "u32", ["s32"] * 2, lambda a, b: -(a < b))


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_shifts_past_the_width_are_clamped(run, bits):
    counts = [0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 1000]
    check(run, f"shl.b{bits}", f"u{bits}", [f"u{bits}", counts], lambda a, count: a << count)
    for name in (f"u{bits}", f"s{bits}"):
        check(run, f"shr.{name}", name, [name, counts], lambda a, count: a >> count)


@pytest.mark.parametrize(("mode", "limit"), [("wrap", lambda n: n % 32), ("clamp", lambda n: min(n, 32))])
def test_funnel_shifts(run, mode, limit):
    operands = ["u32", "u32", [0, 1, 13, 31, 32, 33, 64]]
    check(run, f"shf.l.{mode}.b32", "u32", operands, lambda a, b, n: (b << 32 | a) << limit(n) >> 32)
    check(run, f"shf.r.{mode}.b32", "u32", operands, lambda a, b, n: (b << 32 | a) >> limit(n))


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_counting_and_fields(run, bits):
    unsigned, signed, places = f"u{bits}", f"s{bits}", [0, 1, 8, 31, 32, 40, 63, 64, 70]
    check(run, f"popc.b{bits}", "u32", [unsigned], int.bit_count)
    check(run, f"clz.b{bits}", "u32", [unsigned], lambda a: bits - a.bit_length())
    check(run, f"brev.b{bits}", unsigned, [unsigned], lambda a: int(f"{a:0{bits}b}"[::-1], 2))
    for name in (unsigned, signed):
        check(run, f"bfind.{name}", "u32", [name], lambda a: max(a, ~a).bit_length() - 1)
    check(run, f"bfind.shiftamt.{unsigned}", "u32", [unsigned], lambda a: bits - a.bit_length() if a else -1)
    check(run, f"bfe.{unsigned}", unsigned, [unsigned, places, places], lambda a, at, n: (a >> at) % 2**n)
    check(
        run,
        f"bfe.{signed}",
        signed,
        [signed, places, places],
        lambda a, at, n: n and wrapped(a >> at, f"s{n}"),
    )

    def inserted(field, into, at, length):
        return into & ~(2**length - 1 << at) | field % 2**length << at

    check(run, f"bfi.b{bits}", unsigned, [unsigned, unsigned, places[::2], places], inserted)


def test_byte_permutation_replicates_signs_on_request(run):
    def permuted(low, high, selectors):
        source = (high << 32 | low).to_bytes(8, "little")
        nibbles = [selectors >> 4 * place & 15 for place in range(4)]
        picked = [source[nibble] if nibble < 8 else source[nibble - 8] // 128 * 255 for nibble in nibbles]
        return int.from_bytes(picked, "little")

    check(run, "prmt.b32", "u32", ["u32", "u32", [0x3210, 0x7531, 0x0123, 0x8880, 0xFB94]], permuted)


@pytest.mark.parametrize("types", ["u32.u32", "u32.s32", "s32.u32", "s32.s32"])
@pytest.mark.parametrize(
    ("opcode", "bits", "first_byte"), [("dp2a.lo", 16, 0), ("dp2a.hi", 16, 2), ("dp4a", 8, 0)]
)
def test_dot_products(run, opcode, bits, first_byte, types):
    def dot(a, b, c):
        left = [wrapped(a >> shift, f"{types[0]}{bits}") for shift in range(0, 32, bits)]
        right = [wrapped(b >> 8 * byte, f"{types[4]}8") for byte in range(first_byte, 4)]
        return c + sum(x * y for x, y in zip(left, right, strict=False))

    check(run, f"{opcode}.{types}", "u32", ["u32"] * 3, dot)


@pytest.mark.parametrize("function", [lambda a, b, c: a & b | c, lambda a, b, c: a ^ (b & ~c)])
def test_three_input_logic(run, function):
    check(run, f"lop3.b32 %0, %1, %2, %3, {function(0xF0, 0xCC, 0xAA) & 0xFF}", "u32", ["u32"] * 3, function)


@pytest.mark.parametrize(
    ("chain", "reference"),
    [
        ("add.cc.u32 a, a, c; addc.u32 b, b, d", lambda x, y: x + y),
        ("sub.cc.u32 a, a, c; subc.u32 b, b, d", lambda x, y: x - y),
        (
            "mad.lo.cc.u32 a, c, d, a; madc.hi.u32 b, c, d, b",
            lambda x, y: x + (y >> 32) * (y % 2**32),
        ),
        (
            "add.cc.u32 a, a, c; addc.cc.u32 b, b, d; addc.u32 a, 0, 0",
            lambda x, y: (x + y) >> 32 << 32 | (x + y) >> 64,
        ),
    ],
)
def test_carry_chains(run, chain, reference):
    text = f".reg .u32 a, b, c, d; mov.b64 {{a, b}}, %1; mov.b64 {{c, d}}, %2; {chain}; mov.b64 %0, {{a, b}}"
    check(run, text, "u64", ["u64"] * 2, reference)


def test_packing_and_unpacking(run):
    text = ".reg .b16 a, b, c, d; mov.b64 {a, b, c, d}, %1; mov.b64 %0, {d, a, b, c}"
    check(run, text, "u64", ["u64"], lambda x: x << 16 | x >> 48)
    text = ".reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %1; mov.b32 %0, {d, a, b, c}"
    check(run, text, "u32", ["u32"], lambda x: x << 8 | x >> 24)


@pytest.mark.parametrize("source", ["s16", "u32", "s32", "s64"])
def test_integer_conversions_wrap_and_extend(run, source):
    for result in ("u16", "s32", "u32", "s64", "u64"):
        check(run, f"cvt.{result}.{source}", result, [source], lambda a: a)
    check(run, f"cvt.sat.u8.{source}", "u32", [source], lambda a: max(0, min(a, 255)))
    check(run, f"cvt.sat.s8.{source}", "s32", [source], lambda a: max(-128, min(a, 127)))
    check(run, "cvt.s64.s8", "s64", [source], lambda a: wrapped(a, "s8"))


@pytest.mark.parametrize(
    ("c_type", "dtype"),
    [
        ("signed char", "i1"),
        ("unsigned char", "u1"),
        ("short", "i2"),
        ("unsigned short", "u2"),
        ("int", "i4"),
    ],
)
def test_narrow_loads_extend_and_narrow_stores_truncate(run, c_type, dtype):
    values = np.random.default_rng(0).integers(-(2**40), 2**40, 32).astype(dtype)
    original, wide = values.copy(), np.zeros(32, np.int64)
    source = kernel(f"{c_type}* x, long long* wide, {c_type} factor", "wide[t] = x[t]; x[t] *= factor;")
    factor = np.array(-3).astype(dtype)[()]
    run(source, values, wide, factor)
    assert wide.tolist() == original.tolist()
    assert values.tolist() == (original * factor).tolist()


def test_pairs_of_short_integers_are_added_without_a_carry_between_them(run):
    a, b = np.random.default_rng(0).integers(0, 2**16, (2, 128), np.uint16)
    pairs = a.view(np.uint32), b.view(np.uint32)
    result = apply_instruction(run, "add.s16x2 %0, %1, %2", np.uint32, *pairs, arch="sm_90")
    np.testing.assert_array_equal(result.view(np.uint16), a + b)
