import numpy as np
import pytest

import onnxfuse
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes.simplify import simplify
from tests.support import assert_matches_reference, parse, random_feeds, reference_outputs


def wide(op, count):
    names = [f"x{i}" for i in range(count)]
    inputs = ", ".join(f"float[N, 2] {x}" for x in names)
    return parse(f"g ({inputs}) => (float[N, ?] y) {{ y = {op}({', '.join(names)}) }}")


@pytest.mark.parametrize(
    ("op", "count", "widest"),
    [
        ("Concat<axis = -1>", 64, 64),
        ("Concat<axis = -1>", 65, 16),
        ("Concat<axis = -1>", 700, 16),
        ("Sum", 256, 256),
        ("Sum", 600, 256),
        ("Max", 257, 256),
    ],
)
def test_no_node_stays_wide_and_the_bits_are_the_same(op, count, widest):
    proto = wide(op, count)
    simplify(model := load_model(proto))
    assert max(len(node.inputs) for node in model.graph) == widest
    feeds = random_feeds(proto, N=3)
    np.testing.assert_array_equal(reference_outputs(model, feeds), reference_outputs(proto, feeds))


def test_hundreds_of_features_stay_on_kernels(device):
    assert_matches_reference(wide("Concat<axis = 1>", 260), device, fallback_nodes=0, N=3)


def test_the_parts_of_a_concat_of_results_cost_no_launch_of_their_own():
    inputs = ", ".join(f"float[N, 8] x{i}" for i in range(80))
    rows = " ".join(f"s{i} = Softmax(x{i})" for i in range(80))
    joined = ", ".join(f"s{i}" for i in range(80))
    model = parse(f"g ({inputs}) => (float[N, 640] y) {{ {rows} y = Concat<axis = 1>({joined}) }}")
    assert onnxfuse.optimize(model).report["summary"]["kernels_after"] == 80
