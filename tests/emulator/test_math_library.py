"""CUDA's math library, as NVRTC inlines it, against NumPy in extended precision."""

import math

import numpy as np
import pytest

from tests.emulator.devices import assert_same_bits, kernel

TYPES = [
    pytest.param("float", "f", np.float32, id="float"),
    pytest.param("double", "", np.float64, id="double"),
]

UNARY = {
    **{
        name: getattr(np, name)
        for name in ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt"]
    },
    **{
        name: getattr(np, name)
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "rint", "floor", "ceil", "trunc"]
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]},
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY = {"pow": np.power, "fmod": np.fmod, "atan2": np.arctan2, "hypot": np.hypot}

# The loosest bound that the CUDA programming guide gives for any of these is four units.
UNITS_IN_THE_LAST_PLACE = 5


def arguments(dtype, seed):
    """From subnormal to huge, so that lanes of one warp take different paths, slow ones included."""
    generator, limits = np.random.default_rng(seed), np.finfo(dtype)
    values = [
        generator.uniform(-1, 1, 150),
        generator.uniform(-30, 30, 150),
        generator.integers(-5, 6, 52),
        generator.uniform(-1, 1, 150) * 2.0 ** generator.integers(limits.minexp - 10, limits.maxexp, 150),
        [0, -0.0, 1, -1, 0.5, 2.5, math.inf, -math.inf, math.nan, limits.max / 2],
    ]
    return generator.permutation(np.concatenate(values)).astype(dtype)


def assert_accurate(name, actual, exact):
    expected = exact.astype(actual.dtype)
    special = ~np.isfinite(expected)
    np.testing.assert_array_equal(actual[special], expected[special], name)
    unit = np.spacing(np.abs(expected[~special]))
    error = np.abs(actual[~special] - exact[~special]) / unit
    assert error.max() <= UNITS_IN_THE_LAST_PLACE, name


@pytest.mark.parametrize(("c_type", "suffix", "dtype"), TYPES)
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])  # NVRTC spells its PTX differently for each.
def test_functions(run, c_type, suffix, dtype, arch):
    x, y = arguments(dtype, 0), arguments(dtype, 1)
    calls = [f"{name}{suffix}(x[t])" for name in UNARY] + [f"{name}{suffix}(x[t], y[t])" for name in BINARY]
    body = "".join(f"results[{row * x.size} + t] = {call};" for row, call in enumerate(calls))
    results = np.zeros((len(calls), x.size), dtype)
    source = kernel(f"const {c_type}* x, const {c_type}* y, {c_type}* results", body)
    run(
        source.replace("void k", "void __launch_bounds__(512) k"),
        x,
        y,
        results,
        block=(x.size, 1, 1),
        arch=arch,
    )
    wide = x.astype(np.longdouble), y.astype(np.longdouble)
    with np.errstate(all="ignore"):
        for result, (name, reference) in zip(results, (UNARY | BINARY).items(), strict=True):
            assert_accurate(name, result, reference(*wide[: 1 + (name in BINARY)]))


@pytest.mark.parametrize(("c_type", "suffix", "dtype"), TYPES)
def test_division_and_square_root_are_correctly_rounded(run, c_type, suffix, dtype):
    x, y = arguments(dtype, 0), arguments(dtype, 1)
    with np.errstate(all="ignore"):
        quotients, roots = x / y, np.sqrt(y)
    source = kernel(f"{c_type}* x, {c_type}* y", f"x[t] /= y[t]; y[t] = sqrt{suffix}(y[t]);")
    run(source, x, y, block=(x.size, 1, 1))
    assert_same_bits(x, quotients)
    assert_same_bits(y, roots)


def test_64_bit_division_takes_both_its_paths(run):
    generator = np.random.default_rng(0)
    x, y = (generator.integers(-(2**62), 2**62, 256) >> generator.integers(0, 60, 256) | 1 for _ in range(2))
    remainders = np.fmod(x, y)
    quotients = (x - remainders) // y
    body = "long long quotient = x[t] / y[t]; y[t] = x[t] % y[t]; x[t] = quotient;"
    run(kernel("long long* x, long long* y", body), x, y, block=(256, 1, 1))
    assert (x.tolist(), y.tolist()) == (quotients.tolist(), remainders.tolist())
