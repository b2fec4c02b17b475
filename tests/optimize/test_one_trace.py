"""`optimize` traces a model once, and still reports what the file holds and what a session launches."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._optimize import describe
from tests.kernels.inspection import calls_of, planned
from tests.support import parse, random

DECODER = Path(__file__).parents[2] / "models" / "decoder" / "model.onnx"
CONSTANTS = {
    "w": random(16, 16),
    "flat": np.array([-1, 16]),
    "last": np.array([-1]),
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.float32(2),
}
ONE_PARTITION = {
    "a view that two regions recompute": """
        g (float[16, N] x) => (float[N, 16] y, float[N, 16] z) {
            t = Transpose(x)
            y = MatMul(t, w)
            z = Softmax<axis = 0>(t)
        }""",
    "a view that is also an output's alias": """
        g (float[N, 2, 8] x) => (float[N, 16] y, float[N, 16, 1] z) {
            r = Reshape(x, flat)
            y = MatMul(r, w)
            z = Unsqueeze(r, last)
        }""",
    "inputs that are read in another order": """
        g (float[A, 16] a, float[B, C, 16] b) => (float[?, 16] y) {
            r = Reshape(b, flat)
            c = Concat<axis = 0>(r, a)
            y = Relu(c)
        }""",
}
# The mask's length is a symbol of its own, which only the gather ties to the other two.
MASK = """
    g (float[P] past, float[S] new, float[T] mask) => (float[?] y) {
        both = Concat<axis = 0>(past, new)
        length = Size(both)
        places = Range(zero, length, one)
        picked = Gather(mask, places)
        y = Mul(both, picked)
    }"""
# The float is computed on the host for the Expand's shape. The Mul's copy of it decides no shape.
FLOAT_OF_A_SIZE = """
    g (float[N] x) => (float[?] y, float[N] z) {
        s = Shape(x)
        f = Cast<to = 1>(s)
        doubled = Mul(f, two)
        length = Cast<to = 7>(doubled)
        total = ReduceSum(x)
        y = Expand(total, length)
        z = Mul(x, f)
    }"""


def model_of(text):
    return parse(
        text, **{name: x for name, x in CONSTANTS.items() if f" {name})" in text or f"({name}" in text}
    )


@pytest.fixture
def traced(monkeypatch):
    """How often each node has been traced, by name."""
    counts, add = Counter(), Trace.add
    monkeypatch.setattr(Trace, "add", lambda trace, node: counts.update([node.name]) or add(trace, node))
    return counts


@pytest.mark.parametrize("text", ONE_PARTITION.values(), ids=ONE_PARTITION)
def test_each_node_is_traced_once(text, traced):
    model = model_of(text)
    onnxfuse.optimize(model)
    assert traced == Counter(node.name for node in model.graph.node)


def test_a_graph_that_is_simplified_is_also_traced_for_the_figures_before(traced):
    onnxfuse.optimize(parse("g (float[N] x) => (float[N] y) { i = Identity(x) y = Relu(i) }"))
    assert traced == {"i": 1, "y": 2}


def test_only_the_nodes_up_to_a_gather_are_traced_again_for_its_size(traced):
    onnxfuse.optimize(model_of(MASK), shapes={"past": [3], "new": [2], "mask": [5]})
    assert (traced["picked"], traced["y"]) == (2, 1)


def test_with_a_fallback_the_partitions_are_traced_as_in_a_session(traced):
    text = "g (float[N, 4, 4] x) => (float[N] y) { r = Relu(x) d = Det(r) y = Neg(d) }"
    assert onnxfuse.optimize(parse(text)).report["summary"]["fallback_nodes"] == 1
    assert (traced["r"], traced["y"]) == (2, 2)


@pytest.mark.parametrize(
    "text",
    [*ONE_PARTITION.values(), MASK, FLOAT_OF_A_SIZE, None],
    ids=[*ONE_PARTITION, "a mask", "a float of a size", "the decoder"],
)
def test_the_report_has_the_kernels_of_the_file_and_of_a_session(text):
    model = model_of(text) if text else onnx.load(DECODER)
    result = onnxfuse.optimize(model, device="emulator")
    from_file = describe(result.model)
    for part in ("summary", "fused_ops", "other_nodes", "graph"):
        assert result.report[part] == from_file.report[part]

    dtypes = {
        x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in model.graph.input
    }
    feeds = {
        name: np.zeros(shape, dtypes[name]) for name, shape in result.report["assumptions"]["shapes"].items()
    }
    launched = [call.name for call in calls_of(*planned(result.model, feeds, arch="sm_80"))]
    assert len(launched) == result.report["summary"]["kernels_after"]
    assert set(launched) == from_file.kernels.keys()


def test_a_session_takes_a_mask_of_another_length(device):
    session = onnxfuse.InferenceSession(model_of(MASK), device)
    for length in (5, 7, 5):
        feeds = {"past": random(3), "new": random(2), "mask": random(length)}
        expected = np.concatenate([feeds["past"], feeds["new"]]) * feeds["mask"][:5]
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
    with pytest.raises(onnxfuse.InputError, match="index"):
        session.run(None, feeds | {"mask": random(4)})
