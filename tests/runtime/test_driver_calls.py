"""What the cuda device asks of the driver, seen through a stand-in for CuPy."""

import importlib.metadata
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from benchmarks.host.fake_cupy import DriverError
from onnxfuse import InferenceSession, InputError, OnnxfuseError, UnavailableError
from onnxfuse._bench.inputs import on_device
from onnxfuse._cli.environment import findings
from onnxfuse._graph import onnx_runtime
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._runtime import ort_fallback
from onnxfuse._targets.cuda.codegen.gemm.config import WGMMA_GEMM_CONFIGS
from onnxfuse._targets.cuda.runtime import commands, ort_provider
from onnxfuse._targets.cuda.runtime import device as cuda
from onnxfuse._toolchain import build_shared_library, nvrtc_version
from tests.kernels.inspection import forced_gemm
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

LAYER = parse(
    """
    g (float[M, 16] x) => (float[M, 16] y, float[M, 16] p) {
        p = MatMul(x, w)
        y = Softmax(p)
    }""",
    w=random(16, 16) / 4,
)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_repeated_shape_is_one_graph_launch_and_allocates_only_its_outputs(driver, on_gpu):
    session = InferenceSession(LAYER, "cuda", "fp32")
    for seed in range(4):
        feeds = {"x": random(5, 16, seed=seed)}
        fed = on_device(session, feeds) if on_gpu else feeds
        driver.calls.clear()
        outputs = session.run(None, fed)
        # A node is updated where the caller's arrays have moved.
        assert driver.calls.pop("update", 0) <= 2 * on_gpu
        assert seed == 0 or driver.calls == {"graph": 1, **({"pool": 2} if on_gpu else {})}
        assert_close([y.get() if on_gpu else y for y in outputs], reference_outputs(LAYER, feeds))


def test_arrays_on_the_gpu_are_read_and_written_where_they_lie(driver, monkeypatch):
    session, feeds = InferenceSession(LAYER, "cuda", "fp32"), [{"x": random(5, 16, seed=x)} for x in range(4)]
    session.run(None, feeds[0])
    # All are alive at once, so each is at another address.
    tensors = [on_device(session, fed) for fed in feeds]
    with mock.patch.object(session._device._runtime, "memcpyAsync") as copy:
        results = [session.run(None, fed) for fed in tensors]
    assert not copy.called and driver.calls["update"] > 0
    assert_close([[y.get() for y in x] for x in results], [reference_outputs(LAYER, fed) for fed in feeds])


def test_an_array_on_the_gpu_that_is_not_aligned_is_copied(driver):
    session, x = InferenceSession(LAYER, "cuda", "fp32"), random(81)
    whole = on_device(session, {"x": x})["x"]
    view = type(whole)((5, 16), x.dtype, SimpleNamespace(ptr=whole.data.ptr + 4, size=320, gpu=0))
    outputs = session.run(None, {"x": view})
    assert_close([y.get() for y in outputs], reference_outputs(LAYER, {"x": x[1:].reshape(5, 16)}))


def test_graphs_follow_the_workspace_when_it_moves(driver):
    session = InferenceSession(LAYER, "cuda", "fp32")
    for seed, rows in enumerate([5, 5, 5, 900, 5, 5, 900, 900]):
        feeds = {"x": random(rows, 16, seed=seed)}
        assert_close(session.run(None, feeds), reference_outputs(LAYER, feeds))


def test_arrays_that_are_strided_or_read_only_are_copied_in(driver):
    x = random(16, 10).T[::2]
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    session = InferenceSession(LAYER, "cuda", "fp32")
    for fed in (x, frozen):
        assert_close(session.run(None, {"x": fed}), reference_outputs(LAYER, {"x": frozen}))


def test_a_bad_index_is_reported_by_a_replay_too_and_then_forgotten(driver):
    model = parse("g (int64[2] i) => (float[2] y) { y = Gather(table, i) }", table=np.float32([1, 2, 3]))
    session = InferenceSession(model, "cuda")
    for _ in range(3):
        assert session.run(None, {"i": [2, 0]})[0].tolist() == [3, 1]
        with pytest.raises(InputError, match="out of range"):
            session.run(None, {"i": [3, 0]})


def test_a_shape_that_repeats_does_not_hide_sizes_that_are_fed(device):
    model = parse(
        "g (float[12] x, int64[2] shape) => (float[A, B] y) { r = Reshape(x, shape) y = Softmax(r) }"
    )
    session = InferenceSession(model, device, "fp32")
    for shape in ([3, 4], [3, 4], [4, 3], [2, 6]):
        feeds = random_feeds(model, {"shape": np.int64(shape)})
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))


def test_an_architecture_must_be_known_and_be_the_gpus_own(driver):
    with pytest.raises(InputError, match="choose one of sm_75"):
        InferenceSession(LAYER, "cuda", arch="hopper")
    with pytest.raises(UnavailableError, match="sm_90a was asked for, but this GPU is sm_80"):
        InferenceSession(LAYER, "cuda", arch="sm_90a")


def test_tensor_maps_are_passed_between_pointers_and_sizes(monkeypatch):
    monkeypatch.setattr(commands, "encoded", encoded := mock.Mock(return_value=np.zeros(1, "V128")))
    model = parse("g (float[M, 40] x) => (float[M, 64] y) { y = MatMul(x, w) }", w=random(40, 64))
    with forced_gemm(WGMMA_GEMM_CONFIGS[-2]):
        (session := InferenceSession(model, "emulator", "tf32", arch="sm_90a")).run(
            None, {"x": random(70, 40)}
        )
    ((_, binding),), kernel = session._last_visits, mock.Mock()
    (command,), addresses = binding.linked.commands, np.arange(len(binding.nbytes), dtype=np.uint64) + 1000
    bound = commands.CudaCommands(None, None, [command._replace(kernel=kernel)]).bind(binding.launches, ())
    bound.run(addresses)
    boxes, address = encoded.call_args_list[0].args
    assert (boxes.rounds_to_tf32, address) == (True, 1000 + command.buffers[0])
    assert (boxes.extents, boxes.strides, boxes.box) == ((40, 70), (160,), (32, 64))
    assert [x.nbytes for x in kernel.resource.call_args.args[2]] == [8] * len(command.buffers) + [128, 128, 4]


THROUGH_THE_REAL_BINDINGS = """
import ctypes, sys, numpy
ctypes.CDLL(sys.argv[1])
from unittest.mock import Mock
import cupy
from onnxfuse import OnnxfuseError
from onnxfuse._targets.cuda.runtime import driver
from onnxfuse._targets.cuda.runtime import tensor_maps
boxes = Mock(start=16, element_bytes=4, extents=(40, 70), strides=(160,), box=(32, 64), rounds_to_tf32=True)
boxes.im2col = None
*_, tensor_map = [tensor_maps.encoded.__wrapped__(boxes, 1024) for _ in range(4)]
arguments = numpy.uint64(2**40), tensor_map, numpy.int32(-7)
launches = [(Mock(ptr=5), (2, 3, 4), (128,), arguments, 64), (Mock(ptr=6), (0, 1, 1), (32,), arguments, 0)]
graph = driver.Graph(driver.Context(cupy.cuda, 1), launches * 2, [True, False, True, True])
graph.update(1, launches[0])
graph.launch(Mock(ptr=9))
try:
    graph.launch(Mock(ptr=0))
except OnnxfuseError as error:
    print(error, flush=True)
del graph
"""


def printing_driver():
    """The path of libcuda.c, built."""
    wheel = "nvidia-cuda-runtime" + "-cu12" * (nvrtc_version()[0] == 12)
    headers = next(x for x in importlib.metadata.files(wheel) if x.name == "cuda.h").locate().parent
    return build_shared_library(
        {"libcuda.c": Path(__file__).with_name("libcuda.c").read_text()},
        [f"-I{headers}", "-Wl,-soname,libcuda.so.1", "-ldl"],
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_driver_gets_what_we_mean_through_the_real_bindings():
    command = [sys.executable, "-c", THROUGH_THE_REAL_BINDINGS, printing_driver()]
    printed = subprocess.check_output(command, text=True)
    arguments = f"extra 0, arguments {2**40} 1040 -7"
    assert printed.splitlines() == [
        *["map of tf32 at 1040: 40 x 70, stride 160, box 32 x 64, swizzle 128"] * 4,
        f"node after 0: kernel 5, grid 2 3 4, block 128 1 1, shared 64, {arguments}",
        f"node after 30: kernel 6, grid 1 1 1, block 32 1 1, shared 0, {arguments}",
        f"node after 0: kernel 5, grid 2 3 4, block 128 1 1, shared 64, {arguments}",
        f"node after 0: kernel 6, grid 1 1 1, block 32 1 1, shared 0, {arguments}",
        *("programmatic edge from 31 to 32", "programmatic edge from 32 to 33"),
        f"update 31: kernel 5, grid 2 3 4, block 128 1 1, shared 64, {arguments}",
        "launch 21 on 9",
        "the GPU failed: CUDA_ERROR_INVALID_VALUE",
        *("push 11", "destroy 21", "destroy 20", "pop"),
    ]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_a_type_that_cupy_lacks_passes_a_fallback_on_the_host(driver, dtype, on_gpu):
    name = ir.DataType.from_numpy(np.dtype(dtype)).name.lower()
    model = parse(
        f"""
        g (float[4, 8] x) => ({name}[4, 8] q, float[4, 3] v) {{
            q = QuantizeLinear(x, s, z) v, i = TopK<sorted = 0>(x, k)
        }}""",
        opset=21,
        s=np.float32(0.5),
        z=np.zeros((), dtype),
        k=[3],
    )
    session, feeds = InferenceSession(model, "cuda"), {"x": random(4, 8)}
    q, v = session.run(None, on_device(session, feeds) if on_gpu else feeds)
    assert_close([q, v.get() if on_gpu else v], reference_outputs(model, feeds))


def test_another_librarys_tensor_of_such_a_type_is_refused_clearly(driver):
    model = parse("g (float8e5m2[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", opset=21)
    tensor = SimpleNamespace(array=np.zeros(2, ml_dtypes.float8_e5m2), __dlpack_device__=lambda: (2, 0))
    with pytest.raises(InputError, match="give it as a NumPy array"):
        InferenceSession(model, "cuda").run(None, {"x": tensor})


def test_a_thread_opens_no_context_on_its_own_gpu_and_a_closed_session_leaves_nothing(driver):
    driver.set_gpu(1)
    sessions = [InferenceSession(LAYER, "cuda")]

    def serve():
        for _ in range(2):
            sessions[0].run(None, {"x": random(5, 16)})
        assert driver.kernels and driver.graphs and driver.used_bytes
        sessions.clear()
        return driver.thread.gpus

    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(serve).result() == [0]
    assert (driver.contexts, len(driver.kernels), driver.graphs, driver.used_bytes) == ({1}, 0, {}, 0)


NEGATION = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")


def test_results_that_grow_at_each_run_do_not_fill_the_pool(driver):
    session = InferenceSession(NEGATION, "cuda")
    fed = on_device(session, {"x": random(1000)})
    for size in range(100, 1000, 5):
        fed = {"x": type(fed["x"])((size,), np.dtype(np.float32), fed["x"].data)}
        assert session.run(None, fed)[0].shape == (size,)
    assert sum(x.size for x in driver.pool) < 8 * 4000


def test_the_pools_free_blocks_make_room_for_the_workspace(driver):
    session, x = InferenceSession(NEGATION, "cuda"), random(5000)
    on_device(session, {"x": random(100_000)})
    driver.capacity = driver.used_bytes
    assert_close(session.run(None, {"x": x}), [-x])
    with pytest.raises(OnnxfuseError, match="the GPU failed"):
        session.run(None, {"x": random(100_000)})


class FailingProvider:
    """A session on the CUDA provider without cuDNN, or on a GPU that it has no code for."""

    def __init__(self, model, providers, **settings):
        self._session, self.io_binding = open_session(model, **settings), mock.Mock()
        self.get_providers, self.get_inputs = lambda: ["CUDAExecutionProvider"], self._session.get_inputs
        self.get_outputs = self._session.get_outputs

    def run(self, *arguments):
        raise RuntimeError("cudaErrorNoKernelImageForDevice")

    run_with_iobinding = run


def test_a_fallback_that_the_cuda_provider_opens_but_cannot_run_moves_to_the_cpu(driver, monkeypatch, caplog):
    monkeypatch.setattr(ort_fallback, "_has_warned", threading.Event())
    monkeypatch.setattr(onnx_runtime, "cuda_provider_listed", lambda: True)
    monkeypatch.setattr(onnx_runtime, "open_session", opened := mock.Mock(side_effect=FailingProvider))
    model = parse("g (float[4] x, int64[1] k) => (float[?] y) { e = Exp(x) y, i = TopK<sorted = 0>(e, k) }")
    session, feeds = InferenceSession(model, "cuda"), {"x": random(4), "k": np.int64([2])}
    with pytest.raises(InputError, match="TopK"):
        session.run(None, feeds | {"k": np.int64([5])})
    assert not caplog.messages  # the fault was not the provider's
    assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    opened.reset_mock()
    assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    (warning,) = caplog.messages
    assert "NoKernelImage" in warning and not opened.called
    assert not onnx_runtime.cuda_provider_works()


def test_an_nvrtc_that_is_newer_than_the_driver_is_refused_with_the_cure(driver, monkeypatch):
    monkeypatch.setattr(cuda, "nvrtc_version", lambda: (13, 0))
    driver.version = 12080
    with pytest.raises(
        UnavailableError, match=r"CUDA 13, but the driver has CUDA 12.*uninstall.*cupy-cuda12x>="
    ):
        InferenceSession(LAYER, "cuda")


def test_doctor_launches_a_kernel(driver, monkeypatch):
    monkeypatch.setattr(driver, "execute", mock.Mock(side_effect=DriverError(209)))
    (lack,) = next(x.lacks for x in findings() if x.subject == "cuda")
    assert "the GPU failed" in lack.what


@pytest.mark.parametrize(
    ("precision", "use", "use_tf32"), [("tf32", "Relu", "1"), ("tf32", "Cos", "0"), ("fp32", "Relu", "0")]
)
def test_a_fallback_rounds_to_tf32_only_if_asked_to_and_never_an_angle(
    driver, monkeypatch, precision, use, use_tf32
):
    monkeypatch.setattr(ort_provider, "open_cuda_session", opened := mock.Mock(side_effect=UnavailableError))
    model = parse(f"g (float[2, 2] x) => (float y) {{ d = Det(x) y = {use}(d) }}")
    InferenceSession(model, "cuda", precision).run(None, {"x": random(2, 2)})
    assert opened.call_args.args[1]["use_tf32"] == use_tf32


def test_auto_takes_the_cpu_when_another_process_holds_the_gpu(driver, monkeypatch, caplog):
    from cuda.bindings import driver as bindings

    class Refusal(int):
        name = "CUDA_ERROR_DEVICE_UNAVAILABLE"

    monkeypatch.setattr(bindings, "cuDevicePrimaryCtxRetain", lambda _: (Refusal(46), None))
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    session = InferenceSession(model)
    assert session.device == "cpu" and "DEVICE_UNAVAILABLE" in caplog.text
    assert session.run(None, {"x": np.float32([1, -2])})[0].tolist() == [-1, 2]
    with pytest.raises(UnavailableError, match="cannot be opened"):
        InferenceSession(model, "cuda")
