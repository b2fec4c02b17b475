"""The kernels that have templates or tables of their own, in a built library and under `verify`."""

import numpy as np
import onnx
import pytest

from onnxfuse._cli import main
from tests.build.support import assert_right, built, opened, partitions_on_original_nodes
from tests.ops.test_recurrent import lengths, weights
from tests.support import parse, random_feeds

MODEL = parse(
    """
    g (float[T, B, 4, 1] signal, int32[B] n) => (float[T, 2, B, 5] y, float[2, B, 5] last) {
        spectrum = DFT<onesided = 1>(signal)
        x = Reshape(spectrum, rows)
        states, last = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r, b, n)
        best, places = TopK(states, k)
        y = ScatterElements<axis = 3, reduction = "add">(states, places, best)
    }""",
    20,
    rows=[0, 0, 6],
    k=[2],
    **weights("LSTM", 2, 6, 5),
)


def test_a_library_runs_them_at_any_size_and_reports_a_bad_length(tmp_path):
    built(MODEL, tmp_path)
    session, feeds = opened(tmp_path), random_feeds(MODEL, {"n": lengths}, T=3, B=2)
    assert not partitions_on_original_nodes(tmp_path, feeds)
    for steps, batch in ((3, 1), (4, 90)):
        assert_right(session, MODEL, {"n": lengths}, T=steps, B=batch)
    with pytest.raises(Exception, match="sequence length"):
        session.run(None, feeds | {"n": np.int32([1, 4])})


@pytest.mark.slow
@pytest.mark.parametrize("on", ["cpu", "emulator"])
def test_they_verify_on_generated_inputs(on, tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    assert main(["optimize", str(path), "--verify", "--device", on]) == 0
