"""A session does what ONNX Runtime's does with the same call, or refuses."""

import queue
import threading

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse import InferenceSession, InputError, OnnxfuseError, UnavailableError
from onnxfuse._targets.registry import cuda_available
from tests.support import parse

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MODEL = parse("g (float[N] x) => (float[N] y) { y = Add(x, w) }", w=np.float32([10]))
BYTES, X, Y = MODEL.SerializeToString(), np.float32([1, 2]), [11, 12]
DEFAULTED = parse("g (float[N] x, float[1] w = {10}) => (float[N] y) { y = Add(x, w) }")


def answer(session, *rest):
    return session.run(None, {"x": X}, *rest)[0].tolist()


def options_with(**attributes):
    options = ort.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        ((BYTES, None, [CPU]), {}),
        ((BYTES, ort.SessionOptions(), [CPU], [{"arena_extend_strategy": "kSameAsRequested"}]), {}),
        ((), {"path_or_bytes": BYTES, "sess_options": ort.SessionOptions(), "providers": [(CPU, {})]}),
        ((BYTES,), {"providers": (CPU, CUDA), "enable_fallback": 0, "disabled_optimizers": ["Any"]}),
        ((BYTES, ort.SessionOptions()), {"device": "cpu", "precision": "fp32"}),
        ((BYTES, "cpu", "fp32", 1), {"providers": [CUDA]}),
        ((), {"path": BYTES, "device": "cpu"}),
    ],
)
def test_both_signatures_open_a_session(positional, keywords, caplog):
    session = InferenceSession(*positional, **keywords)
    assert (answer(session), session.stats.launches, caplog.messages) == (Y, 1, [])
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})


@pytest.mark.parametrize(
    ("positional", "keywords", "kind", "message"),
    [
        ((None,), {"sess_options": None}, TypeError, "multiple values for argument 'sess_options'"),
        ((), {"path_or_bytes": BYTES}, TypeError, "multiple values"),
        ((), {"session_options": None}, TypeError, "unexpected keyword argument 'session_options'"),
        (([CPU],), {}, InputError, "sess_options must be"),
        ((), {"read_config_from_model": 1}, InputError, "read_config_from_model"),
        ((), {"providers": CPU}, InputError, "providers must be a list"),
        ((), {"providers": ["CudaExecutionProvider", CPU]}, InputError, "unknown provider"),
        ((), {"providers": ["TensorrtExecutionProvider"]}, InputError, "not for Tensorrt"),
        ((), {"providers": [CPU], "provider_options": []}, InputError, "one dict for each"),
        ((), {"providers": [(CPU, {})], "provider_options": [{}]}, InputError, "a provider must be"),
    ],
)
def test_bad_arguments_are_refused(positional, keywords, kind, message):
    with pytest.raises(kind, match=message):
        InferenceSession(BYTES, *positional, **keywords)


@pytest.mark.skipif(cuda_available(), reason="needs a machine without a GPU")
def test_providers_that_cannot_be_used_are_passed_over_with_a_warning(caplog):
    assert InferenceSession(BYTES, providers=["TensorrtExecutionProvider", CUDA]).get_providers() == [CPU]
    skipped, no_gpu = caplog.messages
    assert "TensorrtExecutionProvider" in skipped and "runs on the cpu device" in no_gpu
    with pytest.raises(UnavailableError):
        InferenceSession(BYTES, providers=[CUDA, CPU], enable_fallback=False)
    (session := InferenceSession(BYTES, "cpu")).disable_fallback()
    with pytest.raises(UnavailableError):
        session.set_providers([CUDA, CPU])
    assert answer(session) == Y


def test_the_cuda_providers_options_choose_the_gpu_and_forbid_tf32(driver):
    driver.gpu_count, fused = 2, onnxfuse.optimize(MODEL, "tf32").model
    given = {"device_id": 1, "use_tf32": False, "cudnn_conv_algo_search": "DEFAULT", "gpu_external_alloc": 0}
    session = InferenceSession(fused, providers=[(CUDA, given), CPU])
    assert (answer(session), session.precision, driver.contexts, driver.thread.gpus) == (Y, "fp32", {1}, [0])
    assert session.get_provider_options() == {CUDA: {k: str(v) for k, v in given.items()}, CPU: {}}
    assert InferenceSession(fused, providers=[CUDA]).precision == "tf32"
    with pytest.raises(UnavailableError, match="no GPU 2"):
        InferenceSession(fused, providers=[(CUDA, {"device_id": 2})])


@pytest.mark.parametrize("key", ["gpu_mem_limit", "user_compute_stream", "device_id", "use_tf32", "misspelt"])
def test_a_cuda_option_that_cannot_be_honoured_is_refused(driver, key):
    with pytest.raises(InputError, match=key):
        InferenceSession(BYTES, providers=[CUDA], provider_options=[{key: -5}])


def test_set_providers_moves_the_session(driver):
    session = InferenceSession(MODEL, providers=[CPU])
    for provider, device in ((CUDA, "cuda"), (CPU, "cpu")):
        assert (answer(session), session.stats.launches) == (Y, 1)
        session.set_providers([provider], [{}])
        assert (session.device, session.get_providers()[0]) == (device, provider)
    assert answer(session) == Y and driver.calls["launch"] + driver.calls["graph"] == 1


def test_a_session_that_moves_keeps_the_files_fallbacks(driver):
    session = InferenceSession(onnxfuse.optimize(MODEL, fallback=["pointwise"]).model, "cuda")
    session.set_providers([CPU])
    assert (answer(session), session.stats.launches, session.stats.fallback_nodes) == (Y, 0, 1)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_the_metadata_is_that_of_onnx_runtime(tmp_path, is_labelled):
    model = onnx.load_from_string(BYTES)
    if is_labelled:
        model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
        model.doc_string, model.graph.doc_string = "a model", "a graph"
        onnx.helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, path := tmp_path / "model.onnx")
    ours, theirs = InferenceSession(path, "cpu"), ort.InferenceSession(path)
    meta = theirs.get_modelmeta()
    assert vars(ours.get_modelmeta()) == {x: getattr(meta, x) for x in dir(meta) if not x.startswith("_")}
    assert (ours._model_path, ours._providers) == (theirs._model_path, theirs._providers)


def test_session_options_limit_the_threads_and_are_given_back():
    options = options_with(intra_op_num_threads=1, enable_mem_pattern=False)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    session = InferenceSession(BYTES, options, [CPU])
    assert session._threads == 1 and session._device.runs_concurrently
    assert session.get_session_options() is options
    assert InferenceSession(BYTES, "cpu", threads=3).get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_override_fixes_the_size(way):
    model, options = onnx.load_from_string(BYTES), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{way}")("N" if way == "name" else "DATA_BATCH", 2)
    session = InferenceSession(model, options, [CPU])
    assert (session.get_inputs()[0].shape, answer(session)) == ([2], Y)
    with pytest.raises(InputError, match=r"must have shape \[2\]"):
        session.run(None, {"x": [1, 2, 3]})


ONE = ort.OrtValue.ortvalue_from_numpy(np.float32([1]))
CONTENT = np.float32([1]).view(np.uint8)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_initializer", ("w", ONE), r"add_initializer\('w'\)"),
        ("add_external_initializers", (["w"], [ONE]), "external initializers"),
        ("add_external_initializers_from_files_in_memory", (["w.bin"], [CONTENT], [4]), "external init"),
        ("add_session_config_entry", ("session.set_denormal_as_zero", "1"), "set_denormal_as_zero"),
        ("set_provider_selection_policy", (ort.OrtExecutionProviderDevicePolicy.PREFER_CPU,), "providers"),
        ("__setattr__", ("enable_profiling", True), "enable_profiling"),
        ("__setattr__", ("optimized_model_filepath", "out.onnx"), "optimized_model_filepath"),
    ],
)
def test_session_options_that_cannot_be_honoured_are_refused(
    tmp_path, monkeypatch, method, arguments, message
):
    monkeypatch.chdir(tmp_path)
    model, options = onnx.load_from_string(BYTES), ort.SessionOptions()
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert answer(InferenceSession("m.onnx", options, [CPU])) == Y
    getattr(options, method)(*arguments)
    with pytest.raises(InputError, match=message):
        InferenceSession("m.onnx", options, [CPU])
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.onnx", "w.bin"]


def test_an_added_initializer_is_refused_only_if_the_model_has_a_constant_of_that_name():
    (options := ort.SessionOptions()).add_initializer("c", ONE)
    assert answer(InferenceSession(BYTES, options, [CPU])) == Y
    model = parse("g (float[N] x) => (float[N] y) { c = Constant<value = float[1] {5}>() y = Add(x, c) }")
    with pytest.raises(InputError, match="add_initializer"):
        InferenceSession(model, options, [CPU])


@pytest.mark.parametrize("domain", ["ai.onnx.contrib", "com.microsoft.extensions"])
def test_a_model_that_needs_a_library_is_refused_when_it_is_opened(domain):
    model = parse(f"g (float[N] x) => (float[N] y) {{ y = {domain}.Op(x) }}")
    model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    with pytest.raises(InputError, match="custom-op library"):
        InferenceSession(model, ort.SessionOptions(), [CPU])


@pytest.mark.parametrize("model", [MODEL, DEFAULTED])
def test_terminate_stops_runs_until_it_is_cleared(model):
    session, options = InferenceSession(model, "cpu"), ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:0")
    options.terminate = True
    with pytest.raises(OnnxfuseError, match="terminate"):
        answer(session, options)
    options.terminate = False
    assert answer(session, options) == Y
    with pytest.raises(InputError, match="run_options must be"):
        answer(session, {"terminate": True})


def test_terminate_stops_a_loop_that_is_under_way():
    model = parse(
        """g (float[N] x, int64 trips) => (float[N] y) {
            y = Loop(trips, , x) <body = step (int64 i, bool go, float[N] a) => (bool on, float[N] b) {
                on = Identity(go)
                b = Neg(a)
            }>
        }"""
    )
    session, options = InferenceSession(model, "cpu"), ort.RunOptions()
    assert session.run(None, {"x": X, "trips": 1001}, options)[0].tolist() == [-1, -2]
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(OnnxfuseError, match="terminate"):
        session.run(None, {"x": X, "trips": 10**6}, options)


def test_a_lora_adapter_is_refused(tmp_path):
    (written := ort.AdapterFormat()).set_parameters({"w": ONE})
    written.export_adapter(path := str(tmp_path / "w.onnx_adapter"))
    (adapter := ort.LoraAdapter()).Load(path)
    (options := ort.RunOptions()).add_active_adapter(adapter)
    assert answer(ort.InferenceSession(DEFAULTED.SerializeToString()), options) == [2, 3]
    with pytest.raises(InputError, match="adapter"):
        answer(InferenceSession(DEFAULTED, "cpu"), options)


def test_ort_values_go_in_and_come_out():
    session, feeds = InferenceSession(BYTES, "cpu"), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    assert session.run(None, feeds)[0].tolist() == Y
    (value,) = session.run_with_ort_values(["y"], feeds)
    assert isinstance(value, ort.OrtValue) and value.numpy().tolist() == Y
    empty = ort.OrtValue.ortvalue_from_shape_and_type([0], np.float32)
    assert session.run_with_ort_values(None, {"x": empty})[0].shape() == [0]
    with pytest.raises(InputError, match="must be float32"):
        session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(X.astype(float))})


def test_an_ort_value_may_have_a_type_that_numpy_lacks():
    session = InferenceSession(parse("g (bfloat16[N] x) => (bfloat16[N] x) {}"), "cpu")
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    (again,) = session.run_with_ort_values(None, {"x": value})
    assert session.run(None, {"x": again})[0].tolist() == [1, 2]


def test_run_async_calls_back_with_the_outputs_or_the_error():
    session, calls = InferenceSession(BYTES, "cpu"), queue.Queue()
    session.run_async(None, {"x": X}, lambda *arguments: calls.put(arguments), "first")
    (y,), *rest = calls.get(timeout=300)
    assert (y.tolist(), rest) == (Y, ["first", ""])
    session.run_async(None, {}, lambda *arguments: calls.put(arguments), "second")
    assert calls.get(timeout=300) == ([], "second", "input 'x' is missing")
