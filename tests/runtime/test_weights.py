"""A session owns its weights from the moment it is opened."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxfuse import InferenceSession
from onnxfuse._graph.io import spill
from onnxfuse._graph.io.external_data import is_in_private_file
from tests.support import assert_close, parse, random

X, WEIGHT = random(4, 300), random(4, 300, seed=1)
SUM = "g (float[4, 300] x) => (float[4, 300] y) { y = Add(x, w) }"


def test_a_data_file_may_be_rewritten_in_place(device, tmp_path):
    onnx.save(parse(SUM, w=WEIGHT), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    session = InferenceSession(tmp_path / "model.onnx", device)
    with (tmp_path / "data").open("r+b") as data:
        data.write(bytes(WEIGHT.nbytes))
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + WEIGHT)


def test_the_callers_array_may_change(device):
    model, weight = ir.from_proto(parse(SUM, w=WEIGHT)), WEIGHT.copy()
    model.graph.initializers["w"].const_value = ir.Tensor(weight, name="w")
    session = InferenceSession(model, device)
    weight[...] = 0
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + WEIGHT)


@pytest.mark.parametrize("is_set_aside", [True, False])
def test_an_embedding_table_is_read_in_the_sessions_own_file(monkeypatch, tmp_path, is_set_aside):
    if not is_set_aside:
        monkeypatch.setattr(spill, "_KEPT_ORIGINAL_BYTES", 2**25)
    table, ids = random(9000, 256), np.array([8999, 0, 4321])
    model = parse("g (int64[3] ids) => (float[3, 256] y) { y = Gather(table, ids) }", table=table)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    session = InferenceSession(tmp_path / "model.onnx", "cpu")
    with (tmp_path / "data").open("r+b") as data:
        data.write(bytes(table.nbytes))
    np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], table[ids])
    (memory,) = session._engine.interpreter.loader.weights.values()
    assert is_in_private_file(memory.owner) == is_set_aside


def test_the_transposed_copy_of_a_tied_table_does_not_stay_in_memory(monkeypatch):
    monkeypatch.setattr(spill, "_KEPT_LAZY_BYTES", 2**20)
    table, ids = random(9000, 256), np.array([8999, 0, 4321])
    model = parse(
        """g (int64[3] ids) => (float[3, 9000] y) {
            x = Gather(table, ids)  head = Transpose(table)  y = MatMul(x, head)
        }""",
        table=table,
    )
    session = InferenceSession(model, "cpu")
    assert_close(session.run(None, {"ids": ids}), [table[ids] @ table.T])
    constants = [x.numpy() for x in session._engine._constants.values() if x.size == table.size]
    assert list(map(is_in_private_file, constants)) == [True, True]
