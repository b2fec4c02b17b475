import numpy as np
import onnx
import pytest

from onnxfuse import InferenceSession
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random


def each(names, arguments):
    return [f"{name}({arguments})" for name in names.split()]


def between(low, high):
    return lambda shape: np.random.default_rng(0).uniform(low, high, shape)


def every_pair(values, dtype):
    x, y = np.meshgrid(np.array(values, dtype), np.array(values, dtype))
    return {"x": x.ravel(), "y": y.ravel()}


def wrapping(name):
    limits = np.iinfo(name)
    values = [limits.min, limits.min + 1, limits.max // 2, limits.max, 0, 1, 7]
    cases = each("Add Sub Mul Equal Less Greater BitwiseAnd BitwiseOr BitwiseXor", "x, y")
    cases += [*each("Abs Sign BitwiseNot", "x"), *each("Div Mod", "x, three")]
    cases += [f"Cast(x, to={to})" for to in (1, 2, 3, 6, 7, 9, 11, 13)]
    return Table(
        f"{name}[49] x, {name}[49] y",
        cases,
        feeds=every_pair(values, name),
        weights={"three": np.array(3, name)},
    )


ACTIVATIONS = (
    "Relu LeakyRelu ThresholdedRelu Elu Celu Selu Sigmoid HardSigmoid HardSwish Softplus Softsign Mish"
)
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -2.5, 3.0]

TABLES = {
    "functions": Table(
        "float[3, 7] x, float[3, 7] unit, float[3, 7] large",
        [
            *each("Asinh Atan Cos Cosh Sin Sinh Tanh Erf Exp Floor Ceil Round Neg Abs Sign", "x"),
            *each("Acos Asin Atanh Tan", "unit"),
            *each("Acosh Log Sqrt Reciprocal", "large"),
        ],
        feeds={"unit": between(-0.95, 0.95), "large": between(1, 50)},
    ),
    "activations": Table(
        "float[3, 7] x, float[7] slope",
        [
            *each(f"{ACTIVATIONS} Gelu Swish", "x"),
            *each("LeakyRelu ThresholdedRelu Elu Celu Selu HardSigmoid Swish", "x, alpha=0.7"),
            "Gelu(x, approximate='tanh')",
            "PRelu(x, slope)",
        ],
        opset=24,
    ),
    "broadcasting": Table(
        "float[N, 1, 4] x, float[M, 1] y, bool[N, M, 1] p, bool[4] q",
        [
            *each("Add Sub Mul Div Equal Less LessOrEqual Greater GreaterOrEqual", "x, y"),
            *each("Sum Mean Max Min", "x, y, 0.25"),
            *each("And Or Xor", "p, Not(q)"),
            "Where(p, x, y)",
        ],
        sizes={"N": [3, 1, 0], "M": [5, 1, 2]},
    ),
    "a symbolic size of one broadcasts": Table(
        "float[N] x, float[M] y", ["Sub(x, y)"], sizes={"N": [5, 1, 5, 1, 0, 1], "M": [5, 5, 1, 1, 1, 0]}
    ),
    "powers and remainders": Table(
        "float[21] x, float[21] y, int32[21] i, int64[21] n",
        [
            *(f"Pow(x, {power})" for power in (0, 1.0, 2.0, 3, -1.0)),
            "Pow(Abs(x), y)",
            "Pow(x, n)",
            "Pow(Sign(x), 16777217)",
            "Pow(i, Abs(n))",
            "Mod(x, y, fmod=1)",
            "Mod(n, -3)",
            "Mod(n, 3)",
            "Mod(n, 3, fmod=1)",
            "Div(n, -3)",
        ],
    ),
    "special values": Table(
        "float[64] x, float[64] y",
        [
            *each("Add Mul Div Pow Max Min Equal Less LessOrEqual Greater GreaterOrEqual PRelu", "x, y"),
            *each("IsNaN IsInf Sign Round Floor Sqrt Log Exp Tanh Erf Reciprocal", "x"),
            *each(ACTIVATIONS, "x"),
            "IsInf(x, detect_negative=0)",
            "Clip(x, -1.0, 1.0)",
            "Clip(x, 0.0)",
            "Clip(x)",
            "Cast(x, to=9)",
        ],
        feeds=every_pair(SPECIAL, np.float32),
    ),
    "clipping": Table(
        "float[21] x, float low, int64[21] n",
        ["Clip(x)", "Clip(x, low)", "Clip(x, None, low)", "Clip(x, 1.0, -1.0)", "Clip(n, -2, 3)"],
    ),
    "clipping by attributes": Table(
        "float[21] x", ["Clip(x, min=-0.5)", "Clip(x, min=0.0, max=1.0)"], opset=9
    ),
    "casts from floats": Table(
        "float[21] x, double[21] d, float16[21] h",
        [
            *(f"Cast(Mul(x, 20.0), to={to})" for to in (3, 5, 6, 7, 10, 11, 16)),
            *(f"Cast({source}, to={to})" for source in "dh" for to in (1, 6, 9)),
            "CastLike(d, h)",
        ],
    ),
    "doubles": Table(
        "double[21] x, double[21] y",
        [*each("Add Div Max", "x, y"), *each("Exp Sin Tanh Sigmoid Floor", "x"), "Pow(Abs(x), y)"],
    ),
    "halves": Table("float16[3, 8] x, float16[8] y", [*each("Add Mul Max Less", "x, y"), "Tanh(x)"]),
    **{f"{name} wraps around": wrapping(name) for name in ("int8", "uint16", "int32", "int64", "uint64")},
    "batch normalization": Table(
        "float[2, 3, 5] x, float[3] scale, float[3] bias, float[3] mean, float[3] variance",
        ["BatchNormalization(x, scale, bias, mean, variance, epsilon=0.01)"],
        feeds={"variance": between(0.1, 2)},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert set(ops_without_a_case("pointwise", TABLES)) == {"Expm1", "Log1p"}  # which the next test has


@pytest.mark.skipif(not onnx.defs.has("Log1p"), reason="needs opset 29")
def test_log1p_and_expm1_keep_small_values(device):
    model = parse("g (float[5] x) => (float[5] a, float[5] b) { a = Log1p(x) b = Expm1(x) }", 29)
    x = np.float32([1e-8, -1e-20, 3, -0.5, np.inf])
    session = InferenceSession(model, device)
    np.testing.assert_allclose(session.run(None, {"x": x}), [np.log1p(x), np.expm1(x)], rtol=1e-6)
    assert not session.stats.fallback_nodes


def test_halves_are_compared_as_they_would_be_stored(device):
    model = parse(
        """g (float16[4, 64] x, float16[4, 64] square) => (bool[4, 64] same, bool[4, 64] overflows) {
            product = Mul(x, x)
            same = Equal(product, square)
            overflows = IsInf(product)
        }""",
        opset=21,
    )
    x = random(4, 64, dtype=np.float16) * 200
    with np.errstate(over="ignore"):
        feeds = {"x": x, "square": x * x}
    assert_matches_reference(
        model, device, feeds=feeds, reference=lambda x, square: [np.ones(x.shape, bool), np.isinf(square)]
    )


def test_a_cast_to_half_rounds_even_inside_a_kernel(device):
    model = parse("g (float[64] x) => (float[64] y) { h = Cast<to=10>(x)  y = Cast<to=1>(h) }")
    assert_matches_reference(
        model,
        device,
        launches=1,
        feeds={"x": random(64) * 4e4},
        reference=np.errstate(over="ignore")(lambda x: [x.astype(np.float16).astype(np.float32)]),
    )
