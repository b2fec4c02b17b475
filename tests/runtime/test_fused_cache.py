"""A later session on the same file starts from the fused model in the cache, unless anything has changed."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._runtime import fused_cache, session
from onnxfuse._toolchain import cache as caching
from tests.support import assert_close, parse, random, reference_outputs

X = random(3, 64)


def layer(scale=2.0, bias=0.0):
    """Fusing leaves `w` alone, and computes the second operand of Add."""
    text = (
        "g (float[M, 64] x) => (float[M, 64] y) { p = MatMul(x, w) c = Mul(b, s) q = Add(p, c) y = Relu(q) }"
    )
    model = parse(text, w=random(64, 64) + bias, b=random(64), s=np.full(64, scale, "f"))
    onnx.helper.set_model_props(model, {"author": "me"})
    return model


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The cache's folder for them. Kernels stay in the usual one."""
    folder = tmp_path / "cache"

    def elsewhere(function):
        def call(*arguments):
            with monkeypatch.context() as patch:
                patch.setenv("ONNXFUSE_CACHE", str(folder))
                return function(*arguments)

        return call

    for name in ("find_binaries", "store_binary"):
        monkeypatch.setattr(fused_cache, name, elsewhere(getattr(caching, name)))
    monkeypatch.setattr(fused_cache, "_FEWEST_NODES", 1)
    return folder / "models"


@pytest.fixture
def fusions(monkeypatch):
    calls, fuse = [], session.fuse
    monkeypatch.setattr(session, "fuse", lambda *arguments: calls.append(fuse(*arguments)))
    return calls


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def answer(path, **options):
    return InferenceSession(path, device="cpu", **options).run(None, {"x": X})


def assert_answers_as(path, model):
    assert_close(answer(path), reference_outputs(model, {"x": X}))


def test_the_entry_serves_every_device_and_holds_no_weight_of_the_file(path, models, fusions, device):
    first, second = (InferenceSession(path, device) for _ in range(2))
    assert len(fusions) == 1
    np.testing.assert_array_equal(first.run(None, {"x": X}), second.run(None, {"x": X}))
    assert first.stats == second.stats and first.get_modelmeta() == second.get_modelmeta()
    assert second.get_modelmeta().custom_metadata_map == {"author": "me"}
    assert sum(x.stat().st_size for x in models.iterdir()) < random(64, 64).nbytes
    assert models.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", ["decoder", "cnn"])
def test_a_stored_model_gives_the_same_kernels_and_bits(name, fusions):
    folder = Path(__file__).parents[2] / "models" / name
    tensors = map(onnx.load_tensor, (folder / "test_data_set_0").glob("input_*.pb"))
    feeds = {x.name: onnx.numpy_helper.to_array(x) for x in tensors}
    sessions = [InferenceSession(folder / "model.onnx", "cpu") for _ in range(2)]
    first, second = ([y.tobytes() for y in x.run(None, feeds)] for x in sessions)
    assert len(fusions) == 1 and first == second
    assert len({tuple(x._engine.interpreter.loader.kernels) for x in sessions}) == 1


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("change", [{"scale": 3.0}, {"bias": 1.0}])
def test_other_weights_are_noticed_though_size_and_time_are_the_same(path, fusions, is_external, change):
    def save(model):
        path.with_name("data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=is_external, location="data", size_threshold=0)
        for file in path.parent.iterdir():
            os.utime(file, (0, 0))

    save(layer())
    answer(path)
    save(layer(**change))
    for _ in range(2):
        assert_answers_as(path, layer(**change))
    assert len(fusions) == 2


def test_a_missing_data_file_is_reported_as_ever(path):
    onnx.save(layer(), path, save_as_external_data=True, location="data")
    answer(path)
    path.with_name("data").unlink()
    with pytest.raises(InputError, match="external data file 'data' is missing"):
        answer(path)


@pytest.mark.parametrize("suffix", ["onnx", "json"])
@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x.replace(b"me", b"it", 1)])
def test_a_damaged_entry_is_made_again(path, models, fusions, suffix, damage):
    answer(path)
    (file,) = models.glob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        assert_answers_as(path, layer())
    assert len(fusions) == 2


def test_another_version_of_onnxfuse_fuses_afresh(path, fusions, monkeypatch):
    answer(path)
    monkeypatch.setattr(fused_cache, "_fuser", lambda: ["another"])
    answer(path)
    assert len(fusions) == 2


def test_an_overridden_dimension_neither_uses_nor_replaces_the_entry(path, fusions):
    answer(path)
    (options := onnxruntime.SessionOptions()).add_free_dimension_override_by_name("M", 3)
    assert InferenceSession(path, options, device="cpu").get_inputs()[0].shape == [3, 64]
    plain = InferenceSession(path, onnxruntime.SessionOptions(), device="cpu")
    assert plain.get_inputs()[0].shape == ["M", 64] and len(fusions) == 2


def test_an_added_initializer_is_refused_even_if_fusing_has_folded_it_away(path):
    answer(path)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(64, "f"))
    (options := onnxruntime.SessionOptions()).add_initializer("s", value)
    with pytest.raises(InputError, match=r"add_initializer\('s'\)"):
        answer(path, sess_options=options)


def test_a_session_on_the_entry_outlives_the_file(path):
    expected, later = answer(path), InferenceSession(path, "cpu")
    path.write_bytes(b"")
    np.testing.assert_array_equal(later.run(None, {"x": X}), expected)


def test_a_file_that_changes_while_it_is_fused_is_refused_and_not_stored(path, models, monkeypatch):
    def rewrite_and_fuse(*arguments):
        with path.open("r+b") as file:
            file.write(layer(scale=3.0).SerializeToString())
        os.utime(path, (0, 0))
        fuse(*arguments)

    fuse = session.fuse
    monkeypatch.setattr(session, "fuse", rewrite_and_fuse)
    with pytest.raises(InputError, match="has changed"):
        answer(path)
    assert not models.exists()


def test_computed_weights_may_not_crowd_out_the_kernels(path, models, monkeypatch):
    monkeypatch.setattr(fused_cache, "most_bytes", lambda: 500)
    assert_answers_as(path, layer())
    assert not models.exists()
