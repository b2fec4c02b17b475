"""I/O binding. What can run on both kinds of session does, so that ONNX Runtime shows what is right."""

import ctypes

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from benchmarks.host.fake_cupy import _Array
from onnxfuse import InferenceSession, InputError
from tests.support import parse

MODEL = parse(
    "g (float[N] x) => (float[N] y, float[N] z) { y = Add(x, w) z = Neg(x) }", w=np.float32([10])
).SerializeToString()


@pytest.fixture(params=[ort.InferenceSession, InferenceSession], ids=["onnxruntime", "onnxfuse"])
def session(request):
    return request.param(MODEL, providers=["CPUExecutionProvider"])


def located(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def lists(arrays):
    return [x.tolist() for x in arrays]


def test_outputs_come_in_the_order_of_binding_and_outlive_it(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32([1, 2]))
    for name in ("z", "y", "z"):
        binding.bind_output(name)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding, ort.RunOptions())
    binding.synchronize_outputs()
    copies, views = binding.copy_outputs_to_cpu(), [x.numpy() for x in binding.get_outputs()]
    binding.clear_binding_outputs()
    assert lists(copies) == lists(views) == [[-1, -2], [11, 12]]


def test_bound_memory_is_read_and_written_at_each_run(session):
    binding, x, y = session.io_binding(), np.float32([1, 2]), np.zeros(2, np.float32)
    z = ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
    binding.bind_output("y", *located(y))
    binding.bind_ortvalue_output("z", z)
    for first in (1, 5):
        x[0] = first
        session.run_with_iobinding(binding)
        assert (
            lists([y, z.numpy()]) == lists(binding.copy_outputs_to_cpu()) == [[10 + first, 12], [-first, -2]]
        )


def test_an_output_may_share_an_inputs_memory():
    session, state = InferenceSession(MODEL, "cpu"), ort.OrtValue.ortvalue_from_numpy(np.float32([1, 2]))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    binding.bind_output("z")
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert lists(binding.copy_outputs_to_cpu()) == [[21, 22], [-11, -12]]


@pytest.mark.parametrize("wrong", [np.zeros(3, "f"), np.zeros((1, 2), "f"), np.zeros(2, "i")])
def test_a_buffer_that_does_not_fit_is_refused_before_any_is_written(wrong):
    session, right = InferenceSession(MODEL, "cpu"), np.zeros(2, "f")
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32([1, 2]))
    binding.bind_output("y", *located(right))
    binding.bind_output("z", *located(wrong))
    with pytest.raises(InputError, match=r"output 'z' is float32\[2\], but its buffer is"):
        session.run_with_iobinding(binding)
    assert not right.any() and not wrong.any()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s, b: s.run_with_iobinding(b), "no output is bound"),
        (lambda s, b: (b.bind_output("y"), s.run_with_iobinding(b)), "input 'x' is missing"),
        (lambda s, b: (b.bind_output("q"), s.run_with_iobinding(b)), "there is no output 'q'"),
        (lambda s, b: (b.bind_output("y"), b.get_outputs()), "call run_with_iobinding first"),
        (lambda s, b: InferenceSession(MODEL, "cpu").run_with_iobinding(b), "another session"),
        (lambda s, b: s.run_with_iobinding(ort.InferenceSession(MODEL).io_binding()), "must come from"),
        (lambda s, b: b.bind_output("y", "cuda"), "on cuda:0, but the session is on the CPU"),
        (lambda s, b: b.bind_output("y", buffer_ptr=64), "needs an element_type and a shape"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, [2], 0), "no buffer of shape"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, ["N"], 64), "a buffer needs"),
        (lambda s, b: b.bind_input("x", "cpu", 0, object, [2], 64), "cannot have the element type"),
        (lambda s, b: b.bind_ortvalue_input("x", np.ones(2)), "expected an onnxruntime.OrtValue"),
    ],
)
def test_misuse_is_refused(misuse, message):
    session = InferenceSession(MODEL, "cpu")
    with pytest.raises(InputError, match=message):
        misuse(session, session.io_binding())


def dlpack_on_gpu(array):
    """NumPy's capsule, with the DLTensor's first two fields changed to the GPU's address and device."""
    capsule = np.zeros(array.shape, array.dtype).__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_uint64.from_address(tensor).value = array.data.ptr
    (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = array.__dlpack_device__()
    return capsule


def test_tensors_stay_on_the_gpu(driver, monkeypatch):
    monkeypatch.setattr(_Array, "__dlpack__", dlpack_on_gpu, raising=False)
    session = InferenceSession(MODEL, providers=["CUDAExecutionProvider"])
    binding, cupy = session.io_binding(), session._device.cupy
    x, y = cupy.asarray(np.float32([1, 2])), cupy.asarray(np.zeros(2, "f"))
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data.ptr)
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data.ptr)
    binding.bind_output("z", "cuda")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert (y.get().tolist(), driver.calls["synchronize"]) == ([11, 12], 1)
    first, second = binding.get_outputs()
    assert (first.device_name(), first.data_ptr(), second.device_name()) == ("cuda", y.data.ptr, "cuda")
    # As in ONNX Runtime, `run` answers an OrtValue with NumPy arrays wherever it is.
    assert lists(session.run(None, {"x": second})) == [[9, 8], [1, 2]]
    binding.bind_ortvalue_input("x", first)
    session.run_with_iobinding(binding)
    assert lists(binding.copy_outputs_to_cpu()) == [[21, 22], [-11, -12]]
    binding.bind_cpu_input("x", host := np.float32([3, 4]))
    host[:] = 0
    session.run_with_iobinding(binding)
    assert lists(binding.copy_outputs_to_cpu()) == [[13, 14], [-3, -4]]
    with pytest.raises(InputError, match="on cuda:1, but the session is on cuda:0"):
        binding.bind_output("z", "cuda", 1)
    session.set_providers(["CPUExecutionProvider"])
    with pytest.raises(InputError, match="before set_providers"):
        session.run_with_iobinding(binding)
