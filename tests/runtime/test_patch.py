"""`patch_onnxruntime`, used in the ways that packages use ONNX Runtime."""

import functools
import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

import onnxfuse
from onnxfuse import InputError, patch_onnxruntime
from onnxfuse._graph.io.built import BUILD_KEY
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._runtime import patch
from onnxfuse._targets.registry import cuda_available
from tests.support import parse

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MODEL = parse("g (float[N] x) => (float[N] y) { y = Add(x, w) }", w=np.float32([10])).SerializeToString()
FEEDS, Y = {"x": np.float32([1, 2])}, [11, 12]


def launches(session):
    """Of a run that gave the right answer. None if the session is ONNX Runtime's."""
    assert session.run(None, FEEDS)[0].tolist() == Y
    return session.onnxfuse.stats.launches if hasattr(session, "onnxfuse") else None


class Counting(ort.InferenceSession):
    def __init__(self, model, **keywords):
        super().__init__(model, **keywords)
        self.model, self.runs = model, 0
        self.device = self._inputs = "names that our session uses too"

    def run(self, *arguments):
        self.runs += 1
        return super().run(*arguments)

    def __getstate__(self):
        return self.model

    def __setstate__(self, model):
        self.__init__(model)


def test_sessions_opened_in_the_block_are_ours_for_good_and_no_others_are(caplog):
    before, members = ort.InferenceSession(MODEL), dict(vars(ort.InferenceSession))
    with patch_onnxruntime():
        inside = ImportedEarlier(path_or_bytes=MODEL, providers=[(CPU, {})], ignored_by_onnx_runtime=1)
        assert launches(before) is None
    assert (launches(inside), launches(ort.InferenceSession(MODEL)), caplog.messages) == (1, None, [])
    assert isinstance(inside, ImportedEarlier) and vars(ort.InferenceSession) == members
    assert (inside._model_path, inside._providers, inside.get_inputs()[0].name) == (None, [CPU], "x")
    with pytest.raises(InputError, match="has no get_tuning_results"):
        inside.get_tuning_results()


def test_the_latest_patch_counts_and_each_is_undone_by_itself():
    first, second = patch_onnxruntime(precision="tf32"), patch_onnxruntime(precision="ieee")
    with first, second:
        assert ort.InferenceSession(MODEL).onnxfuse.precision == "ieee"
        first.undo()
        first.undo()
        assert ort.InferenceSession(MODEL).onnxfuse.precision == "ieee"
    assert launches(ort.InferenceSession(MODEL)) is None
    with pytest.raises(InputError, match="unknown device"):
        patch_onnxruntime(device="tpu")


def test_undoing_leaves_another_librarys_later_patch_in_place():
    with patch_onnxruntime() as ours, pytest.MonkeyPatch.context() as theirs:
        inner = ort.InferenceSession.__init__
        outer = functools.wraps(inner)(lambda *arguments: inner(*arguments))
        theirs.setattr(ort.InferenceSession, "__init__", outer)
        ours.undo()
        assert ort.InferenceSession.__init__ is outer and launches(ort.InferenceSession(MODEL)) is None


def test_a_subclass_keeps_its_methods_and_its_pickling():
    with patch_onnxruntime():
        session = Counting(MODEL, providers=[CPU])
        assert (launches(session), session.runs, isinstance(session, Counting)) == (1, 1, True)
        assert launches(pickle.loads(pickled := pickle.dumps(session))) == 1
    assert launches(pickle.loads(pickled)) is None
    session.__setstate__(MODEL)
    assert (type(session), launches(session)) == (Counting, None)


def test_a_binding_may_be_made_by_its_constructor():
    stock = ort.InferenceSession(MODEL)
    with patch_onnxruntime():
        sessions = stock, ort.InferenceSession(MODEL), onnxfuse.InferenceSession(MODEL, "cpu")
        bindings = list(map(ort.IOBinding, sessions))
    for session, binding in zip(sessions, bindings, strict=True):
        binding.bind_cpu_input("x", FEEDS["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert isinstance(binding, ort.IOBinding) and binding.copy_outputs_to_cpu()[0].tolist() == Y


def test_our_own_references_and_fallbacks_stay_on_onnx_runtime():
    model = parse("g (float[N] x) => (float[M] y) { y = Unique(x) }").SerializeToString()
    with patch_onnxruntime():
        assert type(open_session(onnx.load_from_string(MODEL), optimize=False)) is ImportedEarlier
        session = ort.InferenceSession(model)
        assert session.run(None, {"x": np.float32([2, 1, 2])})[0].tolist() == [1, 2]
    assert session.onnxfuse.stats.fallback_nodes == 1


def test_a_setting_that_we_refuse_is_honoured_by_onnx_runtime(caplog):
    value = ort.OrtValue.ortvalue_from_numpy(np.float32([100]))
    (options := ort.SessionOptions()).add_initializer("w", value)
    with patch_onnxruntime():
        assert ort.InferenceSession(MODEL, options).run(None, FEEDS)[0].tolist() == [101, 102]
    (message,) = caplog.messages
    assert message.startswith("a model stays with ONNX Runtime: onnxfuse cannot honour add_initializer")


def test_a_model_that_we_cannot_open_stays_with_onnx_runtime(tmp_path, caplog):
    options = ort.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "model.ort")
    ort.InferenceSession(MODEL, options)
    with patch_onnxruntime():
        assert launches(ort.InferenceSession(path)) is None
    assert f"{path!r} stays with ONNX Runtime" in caplog.text


def test_a_built_model_goes_to_onnx_runtime_without_a_word(caplog):
    model = parse("g (float[N] x) => (float[N] y) { y = onnxfuse.build.a1.Run(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("onnxfuse.build.a1", 1))
    onnx.helper.set_model_props(model, {BUILD_KEY: "{}"})
    with (
        patch_onnxruntime(),
        pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="not a registered"),
    ):
        ort.InferenceSession(model.SerializeToString())
    assert caplog.messages == []


def test_without_a_compiler_onnx_runtime_keeps_the_model_and_its_optimizer(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with patch_onnxruntime():
        assert launches(ort.InferenceSession(MODEL)) is None


@pytest.mark.skipif(cuda_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("provider_works", "expected"), [(False, 1), (True, None)])
def test_a_gpu_that_only_onnx_runtime_can_use_is_left_to_it(monkeypatch, provider_works, expected):
    monkeypatch.setattr(patch, "cuda_provider_works", lambda: provider_works)
    with patch_onnxruntime():
        assert launches(ort.InferenceSession(MODEL, providers=[CUDA, CPU])) == expected


def test_the_gpu_is_used_only_if_the_package_or_the_patch_asks_for_it(driver):
    def device(providers, **settings):
        with patch_onnxruntime(**settings):
            return ort.InferenceSession(MODEL, providers=providers).onnxfuse.device

    assert [device(None), device([CUDA, CPU]), device([CPU], device="cuda")] == ["cpu", "cuda", "cuda"]


def test_a_package_still_catches_onnx_runtime_s_error():
    with patch_onnxruntime():
        session = ort.InferenceSession(MODEL)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument) as caught:
        session.run(None, {"x": np.float32([[1]])})
    assert isinstance(caught.value, InputError)


def test_a_strided_array_may_be_reused_once_it_is_bound():
    for session in (ort.InferenceSession(MODEL), onnxfuse.InferenceSession(MODEL, "cpu")):
        binding, memory = session.io_binding(), np.float32([1, 0, 2, 0])
        binding.bind_cpu_input("x", memory[::2])
        memory[:] = 9
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == Y
