"""Data that ONNX Runtime refuses is refused here too, and no other."""

import numpy as np
import pytest

import onnxfuse
from tests.ops.tables import Table
from tests.support import assert_matches_reference, parse, random_feeds, reference_outputs

ROWS = "float[5, 4] x, int64[3] i"
NUMBERS = "int64[3] a, int64[3] i"
ANGLES = "float[1, 1, 3, 8] x, float[5, 4] table, int64[1, 3] i"
PROJECTED = "float[3, 4, 8] x, float[8, 24] w, float[24] bias, int32[3] i"
EMBEDDED = "int32[1, 3] i, float[5, 4] table, float[4] gain"
# The inputs, the case, a value that the last element of `i` may not have, and what the error says.
REFUSED = [
    (NUMBERS, "Div(a, i)", 0, "division by zero"),
    ("uint8[3] a, uint8[3] i", "Mod(a, i)", 0, "division by zero"),
    ("int32[3] a, int32[1] i", "Mod(a, Sub(i, Mul(i, i)), fmod=1)", 1, "division by zero"),
    (NUMBERS, "Slice(Div(a, i), [0], [1])", 0, "division by zero"),
    (NUMBERS, "Div(a, ReduceMin(i))", 0, "division by zero"),
    (ROWS, "Slice(Gather(x, i), [0], [2])", 5, "index.*out of range"),
    (ROWS, "Slice(Gather(x, i), [0], [0])", 5, "index.*out of range"),
    ("float[4] x, int64[3] i", "Gather(Expand(x, [5, 4]), i)", 5, "index.*out of range"),
    ("float[1] x, int64[3] i", "GatherElements(Expand(x, [5]), i)", 5, "index.*out of range"),
    ("float[5] x, int64[3] i", "Gather(ConstantOfShape(Shape(x)), i)", 5, "index.*out of range"),
    (ROWS, "Shape(Gather(x, i))", -6, "index.*out of range"),
    (ROWS, "Gather(Relu(Gather(x, i)), [0, 1])", 5, "index.*out of range"),
    (ROWS, "Softmax(Pad(Gather(x, i), [0, 0, -1, 0]))", 5, "index.*out of range"),
    ("float[5] x, int64[3] i", "Gather(GatherElements(x, i), 0)", 5, "index.*out of range"),
    ("float[5, 4] x, int64[3, 2] i", "Gather(GatherND(x, i), 0)", 4, "index.*out of range"),
    ("float[5] x, int64[3] i, float[3] u", "Shape(ScatterElements(x, i, u))", 5, "index.*out of range"),
    (ROWS, "ScatterND(x, [[0], [1], [0]], Gather(x, i))", 5, "index.*out of range"),
    (ANGLES, "RotaryEmbedding(x, table, table, i)", -1, "position.*negative"),
    (ANGLES, "ms.RotaryEmbedding(x, i, table, table)", -1, "position.*negative"),
    (ANGLES.replace("[1, 3] i", "[1] i"), "ms.RotaryEmbedding(x, i, table, table)", -1, "position"),
    (EMBEDDED, "ms.EmbedLayerNormalization(i, None, table, table, None, gain, gain, outputs=2)", -1, "an id"),
    ("float[3, 1, 4, 8] x, int64[3] i", "Attention(x, x, x, None, None, None, i)", 5, "count of keys"),
    (PROJECTED, "ms.Attention(x, w, bias, i, num_heads=1)", -1, "count of keys"),
]


def twos(shape):
    return np.full(shape, 2)


@pytest.mark.parametrize(("inputs", "case", "bad", "message"), REFUSED, ids=[x[1] for x in REFUSED])
def test_bad_data_is_an_error_that_the_session_survives(inputs, case, bad, message, device):
    model = Table(inputs, [case], opset=24, feeds={"i": twos}).model()
    session = assert_matches_reference(model, device, feeds={"i": twos})
    feeds = random_feeds(model, {"i": twos})
    feeds["i"].flat[-1] = bad
    with pytest.raises(onnxfuse.InputError, match="ONNX Runtime cannot run"):
        reference_outputs(model, feeds)
    with pytest.raises(onnxfuse.InputError, match=message):
        session.run(None, feeds)
    session.run(None, random_feeds(model, {"i": twos}))


@pytest.mark.parametrize("divisor", ["Constant<value_ints=[0]>()", "Sub(size, size)"])
def test_a_divisor_of_zero_that_the_host_knows_is_an_error(divisor, device):
    model = parse(f"g (int64[N] a) => (int64[1] y) {{ size = Shape(a)  b = {divisor}  y = Div(size, b) }}")
    with pytest.raises(onnxfuse.InputError, match="division by zero"):
        onnxfuse.InferenceSession(model, device).run(None, {"a": np.int64([1, 2])})


def test_an_index_that_the_host_knows_to_be_out_of_range_names_its_node(device):
    model = parse("""g (float[S] x, float[T] t) => (int64[1] y) {
        s = Shape(x)  u = Shape(t)  excess = Sub(u, s)  y = Gather(s, excess)
    }""")
    session = onnxfuse.InferenceSession(model, device)
    assert session.run(None, random_feeds(model, S=3, T=3))[0].tolist() == [3]
    with pytest.raises(onnxfuse.InputError, match="Name:'y'"):
        session.run(None, random_feeds(model, S=3, T=5))


def test_padding_raises_no_alarm(device):
    quotient = "Div(a, b)"
    cases = [
        f"Pad({quotient}, [1, 2, 3, 4])",
        f"Concat(a, {quotient}, axis=1)",
        f"ReduceSum({quotient}, [1])",
        f"MatMul({quotient}, Transpose(a))",
        "Mod(MatMul(a, Transpose(a)), MatMul(b, Transpose(b)))",
        "Div(a, ReduceSum(b, [1]))",
        "Div(ReduceSum(a, [0]), ReduceMax(b, [0]))",
    ]
    Table("int32[M, N] a, int32[M, N] b", cases, sizes={"M": [5, 3], "N": [7, 70]}, feeds={"b": twos}).check(
        device
    )


@pytest.mark.parametrize(
    "case", ["Abs(Div(a, i))", "Softmax(Add(Gather(x, i), Gather(x, 0)))", "Slice(Gather(x, i), [1], [2])"]
)
def test_a_check_takes_no_launch_of_its_own(case):
    Table(f"{ROWS}, int64[3] a", [case], feeds={"i": twos}, launches=1).check("emulator")
