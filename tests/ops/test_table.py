from pathlib import Path

import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import onnxfuse
from onnxfuse._ops.registry import OPS
from tests.ops.tables import family_of
from tests.support import parse

# They need several processes, and this build of ONNX Runtime has no schema for them.
COLLECTIVES = {
    *(f"com.microsoft::{x}" for x in ("AllReduce", "AllGather", "AllToAll", "ReduceScatter")),
    "ai.onnxfuse.collectives::ReduceScatter",
}


def test_every_family_of_ops_has_a_test_file():
    """Each of those files fails in turn when one of its ops has no case."""
    for family in set(map(family_of, OPS.keys() - COLLECTIVES)):
        text = Path(__file__).with_name(f"test_{family}.py").read_text()
        assert f'ops_without_a_case("{family}", TABLES)' in text
    text = (Path(__file__).parents[1] / "distributed" / "test_collectives.py").read_text()
    assert [name for name in COLLECTIVES if name.partition("::")[2] not in text] == []


def test_every_entry_is_an_op_of_onnx_or_of_onnx_runtime():
    theirs = {f"{x.domain}::{x.name}".removeprefix("::") for x in get_all_operator_schema()}
    assert [name for name in OPS if not onnx.defs.has(name) and name not in theirs | COLLECTIVES] == []


@pytest.mark.parametrize(
    ("opset", "output", "node", "reason"),
    [
        (18, "float", "Hardmax(x)", "there is no kernel for this op"),
        (6, "float", "Relu(x)", "kernels need opset 7 or later"),
        (21, "float8e5m2fnuz", "Cast<to=20>(x)", "no kernel writes float8e5m2fnuz"),
    ],
)
def test_a_node_without_a_kernel_is_reported_with_the_reason(opset, output, node, reason):
    model = parse(f"g (float[2, 3] x) => ({output}[2, 3] y) {{ y = {node} }}", opset)
    assert [fallback["reason"] for fallback in onnxfuse.optimize(model).report["fallbacks"]] == [reason]
