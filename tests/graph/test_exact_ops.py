import numpy as np
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes.exact_ops import evaluate_exactly
from tests.graph.models import parse, random, run

CONSTANTS = {
    "f": random(2, 3, 4),
    "g": random(4, seed=1),
    "h": random(4, dtype=np.float16),
    "positive": np.abs(random(5)),
    "ties": np.float32([-2.5, -1.5, -0.5, -0.0, 0.5, 1.5, 2.5]),
    "huge": np.float32([3e38, np.inf]),
    "doubles": np.float64([1 + 2**-11 + 2**-30]),
    "i": np.int64([7, -7, 7, -7]),
    "j": np.int64([2, 2, -2, -2]),
    "wide": np.int64([2**40 + 5, -300]),
    "p": np.array([True, True, False, False]),
    "q": np.array([True, False, True, False]),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "last": np.int64([-1]),
    "far": np.int64([-100]),
    "lowest": np.int64([-(2**63)]),
    "highest": np.int64([2**63 - 1]),
    "none": np.int64([]),
    "sizes": np.int64([1, 3]),
    "keep": np.int64([0, -1]),
    "start": np.int64(9),
    "stop": np.int64(-1),
    "step": np.int64(-3),
    "real": np.float32(0.1),
}


def evaluate(statement, opset=21):
    proto = parse(f"m () => () {{ {statement} }}", opset=opset, **CONSTANTS)
    for name in proto.graph.node[0].output:
        proto.graph.output.add(name=name)
    model = load_model(proto)
    node = model.graph[0]
    operands = [value and value.const_value for value in node.inputs]
    return proto, evaluate_exactly(node, operands, model.opset_imports, 2**20)


EXACT = """
    Add(f,g) Sub(f,g) Mul(f,g) Div(f,g) Mul(h,h) Mul(huge,huge) Div(i,j) Mod(i,j) Mod<fmod=1>(i,j) Neg(ties)
    Abs(ties) Sqrt(positive) Reciprocal(g) Floor(ties) Ceil(ties) Round(ties) Min(i,j,one) Max(i,j)
    Equal(i,j) Less(f,g) LessOrEqual(i,i) Greater(f,g) GreaterOrEqual(i,j) Not(p) And(p,q) Or(p,q) Xor(p,q)
    Where(p,f,g) Cast<to=7>(ties) Cast<to=9>(ties) Cast<to=3>(wide) Cast<to=1>(wide) Cast<to=10>(huge)
    Cast<to=16>(f) Cast<to=1>(p) CastLike(i,h) Shape(f) Shape<start=-2,end=9>(f) Size(f) Reshape(f,keep)
    Flatten(f) Flatten<axis=-1>(f) Flatten<axis=0>(f) Squeeze(one) Squeeze(one,last) Unsqueeze(g,keep)
    Transpose(f) Transpose<perm=[1,0,2]>(f) Slice(f,one,highest) Slice(f,last,lowest,last,last)
    Slice(g,far,lowest,zero,last) Slice(g,one,zero) Concat<axis=-1>(f,f) Gather(g,stop)
    Gather<axis=1>(f,keep) Expand(one,sizes) Expand(f,one) Tile(g,one) Trilu(f) Trilu<upper=0>(f,stop)
    ConstantOfShape(sizes) ConstantOfShape(none) Range(start,stop,step) Range(stop,start,step)
"""
REFUSED = """
    Sqrt(ties) Sub(huge,huge) Div(i,zero) Div(lowest,last) Mod(i,zero) Max(ties,ties) Cast<to=6>(huge)
    Cast<to=2>(ties) Cast<to=10>(doubles) Cast<to=8>(i) Range(real,real,real) Range(start,stop,zero)
    Squeeze(one,none) Slice(g,last,highest,zero,last) Add(g,h) Add(p,q) Add(g,ties) Gather(g,far)
    Reshape(g,far) Reshape(g,sizes)
"""


@pytest.mark.parametrize(
    ("statement", "opset"),
    [
        *((f"y = {node}", 21) for node in EXACT.split()),
        ("y = ConstantOfShape<value = int32[1] {7}>(sizes)", 21),
        ("y, z = Split<axis = -1>(f, sizes)", 21),
        ("y, z = Split<num_outputs = 2>(g)", 21),
        ("y, z = Split<split = [3, 1]>(g)", 11),
        ("y = Unsqueeze<axes = [0, 2]>(g)", 11),
        ("y = Squeeze<axes = [0]>(one)", 11),
        ("y = Slice<starts = [1], ends = [-1], axes = [2]>(f)", 9),
    ],
)
def test_the_result_has_the_bits_of_onnx_runtime(statement, opset):
    proto, results = evaluate(statement, opset)
    for actual, expected in zip(results, run(proto), strict=True):
        assert (actual.numpy().dtype, actual.numpy().shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "node",
    REFUSED.split(),
)
def test_what_is_undefined_malformed_or_differs_between_machines_is_refused(node):
    assert evaluate(f"y = {node}")[1] is None
