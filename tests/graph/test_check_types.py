import onnx
import pytest

import onnxfuse
from tests.support import parse, reference_outputs

BRANCH = "branch () => (float[2] z) { z = Mul(x, i) }"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, i)", r"'y' \(Add\) does not take inputs of float, int64"),
        ("w = Cast<to = 10>(x)  v = Relu(w)  y = Mul(x, v)", "inputs of float, float16"),
        ("v, at = TopK(x, k)  y = Max(v, at)", "inputs of float, int64"),
        ("w = com.microsoft.Gelu(x)  v = Sqrt(i)  y = Add(w, x)", r"\(Sqrt\) does not take inputs of int64"),
        ("y = Gather(x, x)", "inputs of float, float"),
        ("y = Neg(i)", "'y' is int64, but is declared float"),
        ("y = Less(x, x)", "'y' is bool, but is declared float"),
        (f"y = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}>", "inputs of float, int64"),
    ],
)
def test_a_model_whose_types_disagree_is_refused(body, message):
    model = parse(f"g (float[2] x, int64[2] i, int64[1] k, bool c) => (float[2] y) {{ {body} }}")
    with pytest.raises(onnxfuse.InputError, match="ONNX Runtime cannot load"):
        reference_outputs(model, {})
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(model)


def test_types_are_followed_into_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2] x, int64[2] i) => (float[2] y) { y = local.sum(x, i) }
        <domain: "local", opset_import: ["": 18]>
        sum (a, b) => (c) { c = Add(a, b) }""")
    with pytest.raises(onnxfuse.InputError, match="inputs of float, int64"):
        onnxfuse.optimize(model)
