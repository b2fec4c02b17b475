"""The planner prices its merges with the cost model that it is given."""

from dataclasses import replace
from functools import partial

import pytest

from onnxfuse._fusion.planner import plan_regions
from onnxfuse._lowering.cost import REFERENCE
from tests.support import parse, regions

STALLING = replace(REFERENCE, operand_stall_ns_per_k=1000, longest_operand_stall_ns=10**6)


@pytest.mark.parametrize(
    ("cost_model", "expected"),
    [
        (REFERENCE, [("gemm", ["Sigmoid", "MatMul"])]),
        (STALLING, [("pointwise", ["Sigmoid"]), ("gemm", ["MatMul"])]),
    ],
)
def test_a_prologue_is_fused_only_where_its_stalls_cost_less_than_a_launch(monkeypatch, cost_model, expected):
    monkeypatch.setattr(
        "onnxfuse._optimize.regions.plan_regions", partial(plan_regions, cost_model=cost_model)
    )
    model = parse("""
        g (float[8, 32] x, float[32, 48] w) => (float[8, 48] y) {
            s = Sigmoid(x)
            y = MatMul(s, w)
        }""")
    assert regions(model) == expected
