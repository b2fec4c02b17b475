"""Small models in ONNX's text syntax, and checks of them against unoptimized ONNX Runtime."""

import numpy as np
import onnx
from onnx import numpy_helper

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import to_proto
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.passes.simplify import normalize, simplify


def parse(text, /, *, opset=21, ir_version=10, domains=(), **weights):
    """A ModelProto; each keyword argument becomes an initializer."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ops(model):
    return [node.op_type for node in model.graph]


def run(model, **feeds):
    return run_session(open_session(model, optimize=False, threads=1), None, feeds)


def rewritten(proto):
    """The model after both lists of steps, which must keep its interface and leave it valid."""
    model = load_model(proto)
    normalize(model)
    counts = simplify(model)
    result = to_proto(model)
    onnx.checker.check_model(result)
    assert list(result.graph.input) == list(proto.graph.input)
    assert list(result.graph.output) == list(proto.graph.output)
    assert simplify(model) == {}
    return model, counts


def assert_same_results(proto, model, /, *, tolerance=0.0, **feeds):
    for actual, expected in zip(run(model, **feeds), run(proto, **feeds), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if tolerance:
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        elif expected.dtype == object:
            assert actual.tolist() == expected.tolist()
        else:
            assert actual.tobytes() == expected.tobytes(), (actual, expected)


def checked(proto, /, *, tolerance=0.0, **feeds):
    """The rewritten model, once it has given the original's results: bit for bit, by default."""
    model, _ = rewritten(proto)
    assert_same_results(proto, model, tolerance=tolerance, **feeds)
    return model
