import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random, regions

TABLES = {
    "rows": Table(
        "float[M, N] x",
        ["TopK(x, [3], outputs=2)"],
        sizes={"M": [2, 0, 5, 1], "N": [3, 9, 101, 3001]},
    ),
    "many ties": Table(
        "int64[1, 3700] x, int32[20, 3] y",
        [
            "TopK(x, [2048], largest=0, outputs=2)",
            "TopK(y, [17], axis=0, outputs=2)",
        ],
    ),
    "a fed k": Table("double[2, 7] x, int64[1] k", ["TopK(x, k, outputs=2)"], feeds={"k": np.int64([4])}),
    "a k of zero": Table("float[2, 7] x, int64[1] k", ["TopK(x, k, outputs=2)"], feeds={"k": np.int64([0])}),
    "opset 9": Table("float[3, 1] x", ["TopK(x, k=1, outputs=2)"], opset=9),
    "left to ONNX Runtime": Table(
        "float[2049] x", ["TopK(x, [2049], outputs=2)", "TopK(x, [2], sorted=0, outputs=2)"], fallback_nodes=2
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("top_k", TABLES)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("float16", np.float16([0, np.nan, -0.0, -np.inf, -np.nan, 1e-7, np.inf, 0, -1e-7, np.nan])),
        ("uint64", np.uint64([0, 2**64 - 1, 2**63, 0, 2**32, 1, 2**64 - 1, 2**63 - 1, 5, 0])),
    ],
)
def test_extreme_values_are_ordered_as_in_the_standard(kind, row, device):
    """NaN is the largest, both zeros are equal, and the earlier of equal values comes first."""
    model = parse(
        f"""g ({kind}[10] x) => ({kind}[9] a, int64[9] i, {kind}[9] b, int64[9] j) {{
            a, i = TopK(x, k)
            b, j = TopK<largest = 0>(x, k)
        }}""",
        k=[9],
    )
    standard = ReferenceEvaluator(model)
    assert_matches_reference(
        model, device, feeds={"x": row}, reference=lambda x: standard.run(None, {"x": x})
    )


def test_pointwise_ops_on_both_sides_share_the_kernel(device):
    model = parse(
        """g (float[2, 200] x) => (float[2, 5] y, float[2, 5] z) {
            scores = Sigmoid(x)
            best, places = TopK(scores, k)
            y = Sqrt(best)
            z = Cast<to = 1>(places)
        }""",
        k=[5],
    )
    assert regions(model) == [("reduce", ["Sigmoid", "TopK", "Sqrt", "Cast"])]
    assert_matches_reference(model, device, launches=1)


@pytest.mark.parametrize("k", [-1, 5])
def test_a_k_outside_the_row_is_an_error(k):
    model = parse("g (float[4] x, int64[1] k) => (float[?] y, int64[?] i) { y, i = TopK(x, k) }")
    with pytest.raises(onnxfuse.InputError, match="TopK"):
        onnxfuse.InferenceSession(model, "cpu").run(None, {"x": random(4), "k": np.int64([k])})
