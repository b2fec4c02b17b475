"""What a session accepts, what it refuses, and who owns the arrays it returns."""

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from tests.support import assert_close, assert_matches_reference, parse, random, reference_outputs

SUM = """
    g (float[M, 4] x, int32[M, 4] n) => (float[M, 4] y, float[M, 4] z) {
        z = Cast<to = 1>(n)
        y = Add(x, z)
    }"""
X, N = random(3, 4), random(3, 4, dtype=np.int32)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x": X}, "input 'n' is missing"),
        (None, {"x": X, "n": N, "m": N}, "there is no input 'm'; the inputs are 'x', 'n'"),
        (None, {"x": X.astype(np.float64), "n": N}, "input 'x' must be float32, not float64"),
        (None, {"x": X[0], "n": N}, r"input 'x' must have shape \['M', 4\], not \[4\]"),
        (None, {"x": X[:, :3], "n": N}, r"input 'x' must have shape \['M', 4\], not \[3, 3\]"),
        (None, {"x": X, "n": [[0.5] * 4] * 3}, "input 'n' cannot be made a tensor of int32"),
        (None, {"x": X, "n": [[2**40] * 4] * 3}, "input 'n' cannot be made a tensor of int32"),
        (None, {"x": [[1], [2, 3]], "n": N}, "input 'x' cannot be made a tensor of float"),
        (None, {"x": "text", "n": N}, "input 'x' cannot be made a tensor of float"),
        (None, {"x": X, "n": N[:2]}, "Add"),
        (["w"], {"x": X, "n": N}, "there is no output 'w'; the outputs are 'y', 'z'"),
        ("y", {"x": X, "n": N}, "must be a list of names"),
    ],
)
def test_a_bad_call_is_refused_and_the_session_goes_on(device, names, feeds, message):
    session = InferenceSession(parse(SUM), device)
    with pytest.raises(InputError, match=message):
        session.run(names, feeds)
    assert_close(session.run(["y"], {"x": X, "n": N}), [X + N.astype(np.float32)])


@pytest.mark.parametrize(
    "x",
    [X.tolist(), np.asfortranarray(X), X[::-1].copy()[::-1], X.astype(">f4")],
    ids=["a list", "column-major", "negative strides", "big-endian"],
)
def test_a_feed_may_lie_in_memory_in_any_way(device, x):
    (y,) = InferenceSession(parse(SUM), device).run(["y"], {"x": x, "n": N})
    assert_close(y, X + N.astype(np.float32))


def test_outputs_come_in_the_order_asked_for(device):
    model, feeds = parse(SUM), {"x": X, "n": N}
    assert_close(
        InferenceSession(model, device).run(["z", "y"], feeds), reference_outputs(model, feeds)[::-1]
    )


def test_inputs_and_outputs_are_described_as_onnx_runtime_does():
    session = InferenceSession(parse(SUM), "emulator")
    assert [(x.name, x.shape, x.type) for x in (*session.get_inputs(), *session.get_outputs())] == [
        ("x", ["M", 4], "tensor(float)"),
        ("n", ["M", 4], "tensor(int32)"),
        ("y", ["M", 4], "tensor(float)"),
        ("z", ["M", 4], "tensor(float)"),
    ]


@pytest.mark.parametrize("index", [5, -6, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize(
    "lookup", ["Gather(table, places)", "GatherElements(table, places)", "GatherND(table, places)"]
)
def test_an_index_out_of_range_is_an_error_that_the_session_outlives(device, lookup, index):
    shape = "2" if lookup.startswith("GatherND") else "2, 1"
    table = "5, 1" if lookup.startswith("GatherElements") else "5"
    model = parse(f"g (float[{table}] table, int64[2, 1] places) => (float[{shape}] y) {{ y = {lookup} }}")
    session = InferenceSession(model, device)
    good = {"table": random(*map(int, table.split(","))), "places": np.int64([[4], [-5]])}
    for _ in range(2):  # launched directly, then replayed
        with pytest.raises(InputError, match="out of range"):
            session.run(None, {**good, "places": np.int64([[0], [index]])})
        assert_close(session.run(None, good), reference_outputs(model, good))


def test_outputs_share_memory_with_nothing(device):
    model = parse(
        """
        g (float[3, 4] x) => (float[3, 4] y, float[3, 4] x, float[3, 4] same, float[3, 4] twin,
                              float[3, 4] flat, float[4] c, int64[2] shape) {
            y = Add(x, c)
            same = Identity(x)
            twin = Add(x, c)
            flat = Flatten(y)
            shape = Shape(x)
        }""",
        c=random(4),
    )
    session, x = InferenceSession(model, device), X.copy()
    expected, outputs = reference_outputs(model, {"x": X}), session.run(None, {"x": x})
    session.run(None, {"x": -X})
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output, wanted)
        output[...] = 99
    assert_close(x, X)
    assert_close(session.run(None, {"x": x}), expected)


def test_a_fed_array_that_changes_in_place_is_read_again(device):
    session, x = InferenceSession(parse(SUM), device), X.copy()
    for _ in range(3):
        x += 1
        assert_close(session.run(["y"], {"x": x, "n": N}), [x + N.astype(np.float32)])


def test_an_overridable_initializer_is_its_default_unless_it_is_fed(device):
    model = parse("g (float[3, 4] x, float[4, 6] w) => (float[3, 6] y) { y = MatMul(x, w) }")
    model.graph.initializer.extend(parse("g () => () {}", w=random(4, 6)).graph.initializer)
    session = assert_matches_reference(model, device, launches=1)
    assert [x.name for x in session.get_inputs()] == ["x"]
    assert [x.name for x in session.get_overridable_initializers()] == ["w"]
    for override in [{"w": random(4, 6, seed=1)}, {"w": random(4, 6, seed=2)}, {}]:
        feeds = {"x": X, **override}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
