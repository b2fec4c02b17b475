import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.onnx_runtime import extract, open_session, run_session
from onnxfuse._graph.passes.constants import constant_values
from onnxfuse._support.errors import InputError
from tests.graph.models import parse, random, run

NEGATE = "g (float[N] x) => (float[N] y) { y = Neg(x) }"
FLOAT = ir.TensorType(ir.DataType.FLOAT)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_model_with_the_newest_versions_opens_in_every_form(tmp_path, optimize):
    proto = parse(NEGATE, ir_version=onnx.IR_VERSION + 1, opset=onnx.defs.onnx_opset_version())
    onnx.save(proto, tmp_path / "model.onnx")
    model = load_model(proto)
    for source in (proto, model, tmp_path / "model.onnx"):
        session = open_session(source, optimize=optimize)
        assert run_session(session, ["y"], {"x": np.float32([1, 0, 2])[::2]})[0].tolist() == [-1, -2]
    assert model.ir_version == proto.ir_version == onnx.IR_VERSION + 1


def test_an_opset_that_nothing_here_knows_is_not_lowered():
    with pytest.raises(InputError, match="cannot load"):
        open_session(parse(NEGATE, opset=onnx.defs.onnx_opset_version() + 5), optimize=False)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", ml_dtypes.bfloat16), ("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)],
)
@pytest.mark.parametrize("shape", [(3, 3), (0, 2)])
def test_ml_dtypes_go_in_and_come_out(name, dtype, shape):
    text = f"g ({name}[M, N] x, float f) => ({name}[N, M] y, float g) {{ y = Transpose(x)  g = Neg(f) }}"
    x = (np.arange(np.prod(shape)).reshape(shape) - 4).astype(dtype).T
    y, g = run(parse(text), x=x, f=np.float32(1))
    np.testing.assert_array_equal(y, x.T, strict=True)
    assert g == -1


def test_strings_and_sequences_can_come_out_beside_ml_dtypes():
    text = """g (float[2] x) => (bfloat16[2] y, string[2] t, seq(float[2]) q) {
        y = Cast<to = 16>(x)  t = Cast<to = 8>(x)  q = SequenceConstruct(x, x) }"""
    y, t, q = run(parse(text), x=np.float32([1, 2]))
    assert (y.dtype, y.tolist(), t.tolist(), len(q)) == (ml_dtypes.bfloat16, [1, 2], ["1", "2"], 2)


def test_errors_are_one_line_and_nothing_is_printed(capfd):
    with pytest.raises(InputError, match=r"^ONNX Runtime cannot load the model: [^\n]*custom:Op[^\n]*$"):
        run(parse("g (float x) => (float y) { y = custom.Op(x) }", domains=["custom"]))
    reshape = parse("g (float[N] x) => (float[2] y) { y = Reshape(x, s) }", s=[2])
    for feeds, cause in (
        ({"x": random(3)}, "cannot be reshaped"),
        ({"x": random(2, 2)}, "rank"),
        ({}, "missing"),
    ):
        with pytest.raises(
            InputError, match=rf"^ONNX Runtime cannot run the model: [^\n]*{cause}[^\n]*$"
        ) as caught:
            run(reshape, **feeds)
        assert "onnxruntime::" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_a_fallback_has_its_captures_constants_and_functions_and_runs_on_any_shape():
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    text = f"""g (float[2] x, bool c) => (float[2] y) {{
            a = local.Unneeded(x)
            k = Neg(w)
            b = If(c) <then_branch = t () => (float[M, N] p) {{ p = local.Outer(a) }},
                       else_branch = e () => (float[M, N] q) {{ q = Add(a, k) }}>
            y = Relu(b)
        }}
        {header} Unneeded (a) => (b) {{ b = Exp(a) }}
        {header} Inner (a) => (b) {{ b = Neg(a) }}
        {header} Outer (a) => (b) {{ b = local.Inner(a) }}"""
    model = load_model(parse(text, domains=["local"], w=np.float32(1)))
    before = str(model)
    first, _, branch, _ = model.graph
    inputs = {first.outputs[0]: FLOAT, model.graph.inputs[1]: ir.TensorType(ir.DataType.BOOL)}
    fallback = extract(model, [branch], inputs, branch.outputs, constant_values(model))

    assert str(model) == before
    assert [function.name for function in fallback.functions] == ["Inner", "Outer"]
    assert [tensor.name for tensor in fallback.graph.initializer] == ["k"]
    assert [(output.name, output.HasField("type")) for output in fallback.graph.output] == [("b", False)]
    a = np.float32([[1, 2, 3]])
    assert [run(fallback, a=a, c=np.array(c))[0].tolist() for c in (True, False)] == [
        [[-1, -2, -3]],
        [[0, 1, 2]],
    ]
