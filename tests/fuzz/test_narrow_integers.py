"""Bytes and shorts share registers, which is where compilers go wrong. NumPy says what wrapping gives."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import onnxfuse
from tests.fuzz.budget import fuzzing
from tests.support import parse

DTYPES = [np.dtype(x) for x in ("int8", "int8", "uint8", "int16", "int16", "uint16")]
# Each is of a, the last result, and b, an earlier one.
STEPS = {
    "{y} = Add({a}, {b})": np.add,
    "{y} = Sub({a}, {b})": np.subtract,
    "{y} = Mul({a}, {b})": np.multiply,
    "{y} = Max({a}, {b})": np.maximum,
    "{y} = Min({a}, {b})": np.minimum,
    "{y} = BitwiseAnd({a}, {b})": np.bitwise_and,
    "{y} = BitwiseXor({a}, {b})": np.bitwise_xor,
    "{y} = BitwiseNot({a})": lambda a, b: ~a,
    "{y} = Abs({a})": lambda a, b: abs(a),
    "{y} = Sign({a})": lambda a, b: np.sign(a),
    "{y} = Max({a}, zero)": lambda a, b: np.maximum(a, 0),
    "{y} = Div({a}, four)": lambda a, b: np.trunc(a / 4),
    "{y} = Mod({a}, four)": lambda a, b: a % 4,
    "{y} = Mod<fmod = 1>({a}, four)": lambda a, b: np.fmod(a, 4),
    "n{y} = Sub(zero, {a}) {y} = Max({a}, n{y})": lambda a, b: np.maximum(a, 0 - a),
    "c{y} = Less({a}, {b}) {y} = Where(c{y}, {b}, zero)": lambda a, b: np.where(a < b, b, 0),
    "c{y} = Less({a}, zero) n{y} = Sub(zero, {a}) {y} = Where(c{y}, n{y}, {a})": lambda a, b: abs(a),
    "c{y} = Less({a}, zero) {y} = CastLike(c{y}, {a})": lambda a, b: a < 0,
    "w{y} = Cast<to = 7>({a}) m{y} = Abs(w{y}) {y} = CastLike(m{y}, {a})": lambda a, b: abs(a),
    "w{y} = Cast<to = 5>({a}) m{y} = Mul(w{y}, w{y}) {y} = CastLike(m{y}, {a})": lambda a, b: a * a,
    "w{y} = Cast<to = 3>({a}) m{y} = Abs(w{y}) {y} = CastLike(m{y}, {a})": lambda a, b: abs(a.astype("i1")),
    "w{y} = Cast<to = 1>({a}) {y} = CastLike(w{y}, {a})": lambda a, b: a,
    "w{y} = Cast<to = 11>({a}) {y} = CastLike(w{y}, {a})": lambda a, b: a,
    "w{y} = Cast<to = 6>({a}) m{y} = ReduceMax(w{y}) n{y} = CastLike(m{y}, {a}) {y} = Sub({a}, n{y})": (
        lambda a, b: a - a.max()
    ),
    "w{y} = Cast<to = 6>({a}) m{y} = Abs(w{y}) {y} = CastLike(m{y}, {a})": lambda a, b: abs(a),
}


def assert_wraps_as_numpy_does(dtype, steps):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    values = list(random.integers(limits.min, limits.max + 1, (2, 515)).astype(dtype))
    lines = []
    for text, other in steps:
        last, other = len(values) - 1, other % len(values)
        lines.append(text.format(a=f"t{last}", b=f"t{other}", y=f"t{last + 1}"))
        values.append(STEPS[text](values[last], values[other]).astype(dtype))
    kind = f"{dtype}[515]"
    text = f"g ({kind} t0, {kind} t1) => ({kind} t{len(values) - 1}) {{ {' '.join(lines)} }}"
    for device in ("emulator", "cpu"):
        session = onnxfuse.InferenceSession(parse(text, zero=dtype.type(0), four=dtype.type(4)), device)
        (result,) = session.run(None, {"t0": values[0], "t1": values[1]})
        np.testing.assert_array_equal(result, values[-1], f"on {device}: {text}")
        assert not session.stats.fallback_nodes


def test_the_absolute_value_of_a_sum_of_bytes():
    steps = [("{y} = Add({a}, {b})", 0), *[("{y} = Abs({a})", 0)] * 3]
    assert_wraps_as_numpy_does(np.dtype(np.int8), steps)


def test_a_short_that_is_widened_and_narrowed_again():
    assert_wraps_as_numpy_does(np.dtype(np.int16), [("{y} = Div({a}, four)", 0), (list(STEPS)[-1], 0)])


@fuzzing(40)
@given(st.sampled_from(DTYPES), st.randoms(use_true_random=True))
def test_any_chain(dtype, random):
    steps = [(random.choice(list(STEPS)), random.randrange(8)) for _ in range(random.randint(2, 6))]
    assert_wraps_as_numpy_does(dtype, steps)
