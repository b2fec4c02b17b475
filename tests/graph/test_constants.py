import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes.constants import constant_values
from tests.graph.models import parse, random


def constants(body, inputs="", **weights):
    model = load_model(
        parse(f"g (float x{inputs}) => (float y) {{ {body}  y = Neg(x) }}", domains=["custom"], **weights)
    )
    before = str(model)
    found = constant_values(model)
    assert str(model) == before
    return {value.name: tensor.numpy() for value, tensor in found.items()}


def test_constants_flow_through_any_standard_op_but_not_from_inputs_or_defaults():
    w = random(2, 3)
    body = """k = Constant<value_float = 2.0>()  e = Exp(w)  t = Transpose(e)  p = Pow(t, k)
        a = Add(p, x)  b = Exp(d)"""
    found = constants(body, ", float[2, 3] d", w=w, d=w)
    assert set(found) == {"w", "k", "e", "t", "p"}
    np.testing.assert_allclose(found["p"], np.exp(2 * w).T, rtol=1e-6, strict=True)


def test_a_large_transposed_weight_is_copied_only_when_it_is_read(monkeypatch):
    w, copies = random(1025, 1024), []
    monkeypatch.setattr(np, "require", lambda x, requirements: copies.append(x) or np.ascontiguousarray(x))
    model = load_model(parse("g (float x) => (float y) { t = Transpose(w)  y = Neg(x) }", w=w))
    (transposed,) = (tensor for value, tensor in constant_values(model).items() if value.name == "t")
    assert (transposed.shape.numpy(), len(copies)) == ((1024, 1025), 0)
    np.testing.assert_array_equal(transposed.numpy(), w.T, strict=True)
    assert (transposed.numpy().flags.c_contiguous, len(copies)) == (True, 1)


def test_int4_weights_are_dequantized():
    q = (np.arange(1501 * 1001).reshape(1501, 1001) % 16 - 8).astype(ml_dtypes.int4)
    found = constants("d = DequantizeLinear(q, s)", q=q, s=np.float32(0.5))
    np.testing.assert_array_equal(found["d"], q.astype(np.float32) / 2, strict=True)


def test_results_of_unusual_types():
    body = "q = QuantizeLinear<output_dtype = 22>(w, s)  t = Cast<to = 8>(i)  u = Transpose(t)"
    found = constants(body, w=np.float32([-9, 1, 3]), s=np.float32(1), i=[[1, 23]])
    assert (found["q"].dtype, found["q"].tolist()) == (ml_dtypes.int4, [-8, 1, 3])
    assert found["u"].tolist() == [[b"1"], [b"23"]]


def test_several_outputs_and_shapes_that_depend_on_the_data():
    found = constants(
        'top, where = TopK(w, k)  n = NonZero(w)  u, "", back = Unique(w)', w=np.float32([0, 5, 0]), k=[1]
    )
    assert [found[name].tolist() for name in ("top", "where", "n", "u", "back")] == [
        [5],
        [1],
        [[1]],
        [0, 5],
        [0, 1, 0],
    ]


@pytest.mark.parametrize(
    "node",
    [
        "RandomNormalLike(w)",
        "custom.Op(w)",
        "SequenceConstruct(w)",
        "MatMul(w, w)",
        "Gather(w, huge)",
        "Div(huge, zero)",
        "Mod(huge, zero)",
        "ConstantOfShape(huge)",
        'Resize(w, "", "", huge)',
        "OneHot(zero, depth, pair)",
        "Range(start, stop, step)",
    ],
)
def test_what_is_random_unknown_broken_or_huge_is_left_out(node, capfd):
    bounds = {"start": np.float32(0), "stop": np.float32(1e12), "step": np.float32(1)}
    found = constants(
        f"a = {node}", w=random(2, 3), huge=[2**20, 2**20], zero=[0], depth=2**40, pair=[0, 1], **bounds
    )
    assert "a" not in found
    assert capfd.readouterr() == ("", "")


def test_growth_does_not_compound():
    chain = " ".join(f"v{index + 1} = Tile(v{index}, times)" for index in range(12))
    assert max(array.nbytes for array in constants(chain, v0=random(1), times=[16]).values()) == 4 * 2**20


def test_a_weight_that_no_constant_node_reads_is_not_read():
    model = load_model(parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=random(2)))
    weight = model.graph.initializers["w"]
    weight.const_value = ir.LazyTensor(lambda: pytest.fail("read"), ir.DataType.FLOAT, ir.Shape([2]))
    assert list(constant_values(model)) == [weight]
