import onnx
import pytest

from onnxfuse import OnnxfuseError
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import planted
from tests.support import assert_matches_reference, parse, random

pytestmark = pytest.mark.uncompilable

BROKEN = "tanhf(", "no_such_function("
LAYERS = parse(
    "g (float[M, 8] x) => (float[M, 8] y) { p = MatMul(x, w) q = MatMul(p, w) t = Tanh(q) y = MatMul(t, w) }",
    w=random(8, 8) / 3,
)


def test_only_that_fused_op_falls_back_with_one_warning(caplog):
    with planted(*BROKEN):
        assert_matches_reference(LAYERS, launches=2, fallback_nodes=2, M=[3, 8, 3])
    (warning,) = caplog.messages
    assert "runs 2 nodes from 'q' on" in warning and "no_such_function" in warning


def test_in_a_loops_body_too():
    model = parse("""
        g (float[9] x) => (float[9] y) <int64 n = {3}, bool go = {1}> {
            y = Loop(n, go, x) <body = b (int64 i, bool c, float[9] v) => (bool d, float[9] t) {
                d = Identity(c) t = Tanh(v) }>
        }""")
    with planted(*BROKEN):
        assert_matches_reference(model, fallback_nodes=1)


def test_verify_does_not_pass_it(tmp_path):
    onnx.save(LAYERS, path := tmp_path / "model.onnx")
    with planted(*BROKEN), pytest.raises(OnnxfuseError, match="'q' cannot be verified"):
        verify_model(path, device="emulator")
