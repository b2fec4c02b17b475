import numpy as np
import pytest

import onnxfuse
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes.simplify import normalize
from onnxfuse._graph.tracing.example_shapes import default_context, example_trace
from onnxfuse._ir.tensor import ShapeTensor
from tests.kernels.inspection import guards_hold
from tests.ops.tables import Table
from tests.support import assert_matches_reference, parse

ROWS, COLUMNS = "Gather(Shape(x), [0])", "Gather(Shape(x), [1])"


def traced(case, rows=6, columns=4):
    """The tensor of `case` over x of a symbolic shape, and a test of whether it serves another shape."""
    model = load_model(Table("float[N, M] x", [case], sizes={"N": rows, "M": columns}).model())
    normalize(model)
    trace = example_trace(model, default_context(model), {"x": [rows, columns]}).trace
    assert not trace.unsupported

    def serves(*shape):
        return guards_hold(trace.shape_env, dict(zip(trace.shape_env.hints, shape, strict=True)))

    return trace[model.graph.outputs[0]], trace[model.graph.inputs[0]].shape, serves


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("Size(x)", lambda n, m: [n * m]),
        ("ReduceProd(Shape(x))", lambda n, m: [n * m]),
        (f"Concat(Add({COLUMNS}, [1]), [-1], Mul({ROWS}, [2]), axis=0)", lambda n, m: [m + 1, -1, 2 * n]),
        ("Div(Shape(x), [2])", lambda n, m: [n // 2, m // 2]),
        ("Where(Equal(Shape(x), [-1]), [1], Shape(x))", lambda n, m: [n, m]),
        ("Shape(Reshape(Concat(x, x, axis=1), [-1, 2]))", lambda n, m: [n * m, 2]),
    ],
)
def test_shape_arithmetic_stays_symbolic_and_serves_every_size(case, expected):
    tensor, shape, serves = traced(case)
    assert isinstance(tensor, ShapeTensor)
    assert list(tensor.values) == expected(*shape)
    assert serves(1, 1) and serves(1000, 7)


@pytest.mark.parametrize(
    ("case", "served", "not_served"),
    [
        ("Slice(x, [0], [10])", (10, 9), (11, 4)),
        ("Slice(x, [3], [1000])", (4, 1), (3, 4)),
        (f"Max({ROWS}, {COLUMNS})", (9, 2), (2, 9)),
        ("Squeeze(x)", (2, 2), (6, 1)),
        ("Reshape(x, [3, 8])", (2, 12), (6, 5)),
        ("Gather(x, -5)", (5, 1), (4, 4)),
    ],
)
def test_a_decision_about_sizes_leaves_a_guard(case, served, not_served):
    _, _, serves = traced(case)
    assert serves(*served)
    assert not serves(*not_served)


def test_a_size_that_goes_through_a_float_stays_a_symbol():
    _, _, serves = traced("ConstantOfShape(Cast(Mul(Cast(Shape(x), to=1), 0.5), to=7))")
    assert serves(7, 100)
    assert not serves(2**24 + 3, 100)  # as a float it is 2^24 + 4


def test_a_session_plans_again_when_a_guard_fails(device):
    cases = [
        "Slice(x, [2], [5])",
        f"Slice(x, Sub({COLUMNS}, {ROWS}), [1000], [1])",
        f"Mod(Sub({COLUMNS}, {ROWS}), [3])",
        "Cast(Mul(Shape(x), [50]), to=3)",
    ]
    Table("float[N, M] x", cases, sizes={"N": [4, 9, 2, 0, 4], "M": [2, 11, 2, 3, 2]}).check(device)


def test_a_report_is_not_exact_if_a_fed_value_decides_a_shape(device):
    model = parse("g (float[6] x, int64[2] shape) => (float[2, 3] y) { r = Reshape(x, shape)  y = Neg(r) }")
    assert not onnxfuse.optimize(model).report["assumptions"]["exact"]
    assert_matches_reference(model, device, launches=1, feeds={"shape": np.array([2, 3])})


def test_an_output_may_be_listed_twice(device):
    model = parse("g (float[N] x) => (float[N] y, float[N] y, float[N] x) { y = Neg(x) }")
    assert_matches_reference(model, device, launches=1, N=3)


def test_a_long_chain_of_shuffles_is_cut_into_kernels():
    """Each one nests the index a level deeper, and uses the level below twice."""
    shuffle = "a{0} = Reshape(x{0}, wide)  b{0} = Transpose(a{0})  x{1} = Reshape(b{0}, tall)"
    body = "\n".join(shuffle.format(number, number + 1) for number in range(60))
    model = parse(f"g (float[6, 8] x0) => (float[6, 8] x60) {{ {body} }}", wide=[3, 16], tall=[6, 8])
    assert 1 < assert_matches_reference(model).stats.launches < 10
