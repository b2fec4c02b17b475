"""A result reads its weights from the original's files, which may change before it is saved."""

import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxfuse
from onnxfuse._graph.io import encode
from onnxfuse._graph.io.load import MappedPath
from tests.support import parse, random

WEIGHT = random(40, 40)


def optimize(folder, **options):
    model = parse("g (float[N, 40] x) => (float[N, 40] y) { y = MatMul(x, w) }", w=WEIGHT)
    onnx.save(model, folder / "model.onnx", **options)
    return onnxfuse.optimize(folder / "model.onnx")


@pytest.fixture
def optimized(tmp_path):
    """A result, and the file that holds its weights."""
    return optimize(tmp_path, save_as_external_data=True, location="weights"), tmp_path / "weights"


def overwrite(file):
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(WEIGHT.tobytes(), (-WEIGHT).tobytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_saves_the_first_weights(result, path):
    result.save(path)
    np.testing.assert_array_equal(numpy_helper.to_array(onnx.load(path).graph.initializer[0]), WEIGHT)


@pytest.mark.parametrize(
    "change", [overwrite, lambda file: file.write_bytes(b"")], ids=["overwritten", "emptied"]
)
def test_a_file_that_changed_in_place_is_an_error(optimized, change, tmp_path):
    result, file = optimized
    change(file)
    for use in (lambda: result.save(tmp_path / "out.onnx"), lambda: result.model):
        with pytest.raises(onnxfuse.InputError, match=f"{file.name} has changed"):
            use()
    assert {x.name for x in tmp_path.iterdir()} == {"model.onnx", file.name}


def test_a_change_during_the_writing_is_an_error(optimized, tmp_path, monkeypatch):
    (result, file), raw_bytes = optimized, encode.raw_bytes
    monkeypatch.setattr(encode, "raw_bytes", lambda tensor: overwrite(file) or raw_bytes(tensor))
    with pytest.raises(onnxfuse.InputError, match="has changed"):
        result.save(tmp_path / "out.onnx")
    assert {x.name for x in tmp_path.iterdir()} == {"model.onnx", file.name}


def test_a_file_that_was_deleted_or_replaced_still_gives_its_weights(optimized, tmp_path):
    result, file = optimized
    file.unlink()
    assert_saves_the_first_weights(result, tmp_path / "first.onnx")
    file.write_bytes(b"another")
    assert_saves_the_first_weights(result, tmp_path / "second.onnx")


def test_a_model_that_was_taken_out_no_longer_needs_the_file(optimized, tmp_path):
    result, file = optimized
    assert result.model.graph.initializer
    overwrite(file)
    assert_saves_the_first_weights(result, tmp_path / "out.onnx")


def test_a_mapped_model_file_that_changed_is_an_error(tmp_path):
    copied, file = optimize(tmp_path), tmp_path / "model.onnx"
    mapped = onnxfuse.optimize(MappedPath(file))
    assert (mapped.model, mapped.report) == (copied.model, copied.report)
    mapped = onnxfuse.optimize(MappedPath(file))
    overwrite(file)
    with pytest.raises(onnxfuse.InputError, match=f"{file.name} has changed"):
        mapped.save(tmp_path / "out.onnx")


def test_weights_inside_the_model_are_kept(tmp_path):
    result = optimize(tmp_path)
    overwrite(tmp_path / "model.onnx")
    assert_saves_the_first_weights(result, tmp_path / "out.onnx")
