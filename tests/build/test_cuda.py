"""A library for cuda in stock ONNX Runtime, with a stand-in driver that runs its launches on the emulator."""

import contextlib
import ctypes
import functools
import inspect
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from dataclasses import replace
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from onnxfuse import InputError, UnavailableError
from onnxfuse._build import partitions
from onnxfuse._build.coverage import complete_plan
from onnxfuse._emulator import TensorMap
from onnxfuse._graph.onnx_runtime import cuda_provider_works
from onnxfuse._plan import specializer
from onnxfuse._targets.cuda import library, target
from onnxfuse._targets.cuda.arch import Family, arch_named
from onnxfuse._targets.cuda.codegen.gemm import config as gemm_config
from onnxfuse._targets.registry import cuda_available
from onnxfuse._toolchain import compile_cuda, nvrtc_version
from tests.build.cuda_driver import NO_DEVICE, OUT_OF_MEMORY, Driver, Provider, compiled_kernels
from tests.build.support import built, opened, options_for
from tests.kernels.inspection import planned
from tests.support import assert_close, parse, random, reference_outputs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# It has weights, temporaries, a check of its data, and an output that the host computes.
LOOKUP = parse(
    """g (int64[1] place, int64[N] i) => (float[1] fill, float[1, 8] y, int64[1] count) {
        fill = Gather(fills, place)
        rows = Gather(table, i) sums = CumSum(rows, one) y = ReduceSum(sums, zero) count = Shape(i) }""",
    fills=random(70),
    table=random(9, 8),
    one=np.int64(1),
    zero=np.int64([0]),
)
# Its sizes depend on floats, so an If keeps the original nodes, and the op in its body sees no constant
# weights. After the fallback, a second partition reads `s` as a list of sizes.
BRANCHING = parse("""g (float[N] x) => (float[?] negated, float[?] y)
    <float[1] share = {0.7}, int64[1] zero = {0}> {
    s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, share) r = Sqrt(m) n = Cast<to = 7>(r)
    cut = Slice(x, zero, n) negated = Neg(cut)
    top = Hardmax(x) wide = Expand(top, s) y = Abs(wide) }""")
CONVOLUTIONS = parse(
    """g (float[2, 14, 13, 32] image) => (float[2, 8, 10, 64] y) {
        x = Transpose<perm = [0, 3, 1, 2]>(image)
        c = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, v)
        t = Transpose<perm = [0, 2, 3, 1]>(c) y = MatMul(t, w) }""",
    v=random(64, 32, 3, 3) / 17,
    w=random(64, 64) / 8,
)


def lookup_feeds(count, place=3):
    return {"place": np.int64([place]), "i": np.arange(count) * 5 % 9}


def like(array, content):
    return np.frombuffer(content, array.dtype).reshape(array.shape)


def assert_right(session, model, feeds, precision="fp32"):
    assert_close(session.run(None, feeds), reference_outputs(model, feeds), precision)


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    """A process of its own, since CuPy would take the stand-in for the real driver."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool, tmp_path_factory.mktemp("cuda")


def in_child(test):
    """The test's first argument is a folder that all these tests share."""

    def run(child, **arguments):
        pool, folder = child
        pool.submit(_call, test.__name__, folder, arguments).result()

    functools.update_wrapper(run, test)
    first, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="child"), *others])
    return run


def _call(name, folder, arguments):
    try:
        globals()[name].__wrapped__(folder, **arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from None


def no_gpu():
    return mock.patch.object(library.device, "local_gpu", side_effect=UnavailableError)


@contextlib.contextmanager
def hopper_that_distrusts(*families):
    """As this machine's GPU, with that verdict."""
    gpu = replace(arch_named("sm_90a"), name="H100 PCIe", multiprocessors=114)

    def checked(arch, checker):
        return replace(gpu, arch=arch, distrusted=frozenset(families))

    with (
        mock.patch.object(library.device, "local_gpu", return_value=gpu),
        mock.patch.object(library, "checked_gpu", checked),
    ):
        yield


def deployed(model, folder, archs=("sm_80",), gpu=no_gpu, **options):
    def compile_and_keep(source, arch):
        compiled_kernels.append(compiled := compile_cuda(source, arch))
        return compiled

    if not folder.exists():
        with gpu(), mock.patch.object(target, "compile_cuda", compile_and_keep):
            built(model, folder, device="cuda", archs=archs, **options)
    return folder


def lookup(root):
    """With `place` as a CPU input that a kernel reads, as if another plan took it for a list of sizes."""
    made = partitions._built
    with mock.patch.object(partitions, "_built", lambda *x: replace(made(*x), list_count=1)):
        return deployed(LOOKUP, root / "lookup")


@contextlib.contextmanager
def running(folder, driver=None, on_provider=False, gpu=0):
    """A driver, a provider or None, and a function that opens a session. Nothing may be left at the end."""
    driver, sessions = driver or Driver(), []
    # A copy, since a library that is still loaded would remember an earlier driver.
    path = shutil.copy(folder / "libmodel.so", folder / f"{len(list(folder.iterdir()))}.so")
    provider = Provider(driver, path, gpu) if on_provider else None

    def open_one(folder=folder):
        sessions.append(opened(folder, options_for(provider.path if provider else path)))
        return sessions[-1]

    try:
        yield driver, provider, open_one
    finally:
        assert not driver.complaints, driver.complaints[0]
    for session in sessions:
        vars(session).clear()  # closes it, whoever still refers to it
    if provider:
        provider.close()
    driver.assert_all_released()


on_both_providers = pytest.mark.parametrize("on_provider", [False, True], ids=["cpu", "cuda"])


@on_both_providers
@in_child
def test_it_runs_any_size_and_reports_bad_data(root, on_provider):
    with running(lookup(root), on_provider=on_provider) as (driver, _, open_one):
        session = open_one()
        for count, place in ((5, 3), (1, 1), (0, 4), (700, 69), (5, 3)):
            assert_right(session, LOOKUP, lookup_feeds(count, place))
        with pytest.raises(Exception, match="out of range"):
            session.run(None, lookup_feeds(2) | {"i": np.int64([3, 9])})
        assert_right(session, LOOKUP, lookup_feeds(2))
        assert all(x.is_cubin and not x.is_early for x in driver.launches)


@on_both_providers
@in_child
def test_an_if_chooses_between_kernels_and_the_original_nodes(root, on_provider):
    with running(deployed(BRANCHING, root / "branching"), on_provider=on_provider) as (
        driver,
        provider,
        open_one,
    ):
        session, launched = open_one(), set()
        for length in (128, 1, 10, 123_456):
            driver.launches.clear()
            assert_right(session, BRANCHING, {"x": random(length)})
            launched.add(len(driver.launches))
        assert launched == {1, 2}
        if on_provider:  # no kernel checks its data, so nothing waits for the GPU
            assert (driver.calls["cuStreamSynchronize"], len(provider.inputs)) == (0, 1)


@on_both_providers
@in_child
def test_damaged_weights_are_refused_on_load(root, on_provider):
    damaged = shutil.copytree(lookup(root), root / f"damaged{on_provider}")
    content = bytearray((data := damaged / "model.onnx.data").read_bytes())
    content[5] ^= 1
    data.write_bytes(content)
    with running(lookup(root), on_provider=on_provider) as (_, _, open_one):
        session = open_one()
        with pytest.raises(Exception, match="the weights are damaged"):
            open_one(damaged)
        assert_right(session, LOOKUP, lookup_feeds(9))


@in_child
def test_sessions_and_threads_share_one_upload_of_the_weights(root):
    with running(lookup(root)) as (driver, _, open_one):
        sessions, uploaded = [open_one()], driver.uploaded_bytes
        sessions.append(open_one())
        assert driver.uploaded_bytes == uploaded >= 4 * (9 * 8 + 70)
        feeds = [lookup_feeds(count) for count in (1, 40, 8, 300)] * 8
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda session, x: session.run(None, x), sessions * 16, feeds))
        assert_close(results, [reference_outputs(LOOKUP, x) for x in feeds[:4]] * 8)
        assert driver.calls["cuModuleLoadData"] == len({x.program.name for x in driver.launches})


@in_child
def test_the_provider_s_tensors_are_used_in_place_on_its_stream_and_its_gpu(root):
    with running(lookup(root), on_provider=True, gpu=3) as (driver, provider, open_one):
        session = open_one()
        for misalignment in (0, 0, 8):
            provider.change_stream()
            provider.misalignment, driver.launches = misalignment, []
            assert_right(session, LOOKUP, lookup_feeds(4))
            assert {x.stream for x in driver.launches} == {provider.stream}
            taken = {getattr(x, "address", None) for launch in driver.launches for x in launch.arguments}
            tensors = [address for address, _, _ in (*provider.inputs, *provider.outputs[:2])]
            assert [x in taken for x in tensors] == [not misalignment] * 3
        assert (list(driver.contexts), driver.uploaded_bytes, driver.calls["cuStreamCreate"]) == ([3], 0, 0)


@in_child
def test_a_captured_graph_replays_on_new_data_whatever_runs_in_between(root):
    with running(lookup(root), on_provider=True) as (_, provider, open_one):
        session, other, replays = open_one(), open_one(), {}
        assert_right(other, LOOKUP, lookup_feeds(1))
        for count, place in ((5, 3), (640, 60)):
            feeds = lookup_feeds(count, place)
            session.run(None, feeds)
            replays[count, place] = provider.capture(functools.partial(session.run, None, feeds))
            # It needs a larger workspace, and may not free the one that the graph has.
            assert_right(session, LOOKUP, lookup_feeds(4 * count, place=0))
        vars(other).clear()
        for (count, place), replay in replays.items():
            feeds = lookup_feeds(count, place) | {"i": np.arange(count) % 7}
            expected = reference_outputs(LOOKUP, feeds)
            assert_close(list(map(like, expected, replay(feeds["i"]))), expected)


@in_child
def test_a_capture_that_would_have_to_load_or_allocate_is_refused(root):
    with running(lookup(root), on_provider=True) as (_, provider, open_one):
        run = functools.partial(open_one().run, None, lookup_feeds(5))
        for _ in ("no kernel is loaded", "this stream has no workspace"):
            with pytest.raises(Exception, match="run them once outside a capture"):
                provider.capture(run)
            run()
            provider.change_stream()


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuStreamCreate", "cuModuleLoadData", "cuLaunchKernelEx"])
@in_child
def test_a_call_that_fails_is_named_and_the_session_goes_on(root, call):
    with running(lookup(root)) as (driver, _, open_one):
        session, driver.failing = open_one(), {call: OUT_OF_MEMORY}
        with pytest.raises(Exception, match=f"{call} gave CUDA_ERROR_OUT_OF_MEMORY"):
            session.run(None, lookup_feeds(5))
        driver.failing = {}
        assert_right(session, LOOKUP, lookup_feeds(5))


@pytest.mark.parametrize(
    ("arch", "is_old", "words"),
    [
        ("sm_70", False, "this GPU is too old: it is sm_70, and the kernels need sm_75"),
        ("sm_75", False, "this GPU is too old for this library, which was built for sm_80: it is sm_75"),
        ("sm_86", False, "not right for this library.*sm_86, with 99 KiB of shared memory.*--arch"),
        ("sm_80", True, "the NVIDIA driver is too old for this library: it has CUDA 11.8"),
    ],
)
@in_child
def test_a_gpu_or_a_driver_that_cannot_run_it_is_refused(root, arch, is_old, words):
    driver = Driver(arch, 11080 if is_old else None)
    with running(lookup(root), driver) as (_, _, open_one), pytest.raises(Exception, match=words):
        open_one()


@in_child
def test_a_driver_without_a_gpu_is_refused(root):
    with running(lookup(root)) as (driver, _, open_one):
        driver.failing = {"cuInit": NO_DEVICE}
        with pytest.raises(Exception, match="cuInit gave CUDA_ERROR_NO_DEVICE"):
            open_one()


OPENING = """
import ctypes, sys
try: ctypes.CDLL("libcuda.so.1"); sys.exit()
except OSError: open_it = ctypes.CDLL(sys.argv[1]).model_open
open_it.restype = ctypes.c_char_p
sys.exit(b"there is no NVIDIA driver here" not in open_it(ctypes.byref(ctypes.c_void_p()), b"weights", 0))
"""


@in_child
def test_it_loads_without_a_driver_and_says_that_there_is_none(root):
    subprocess.run([sys.executable, "-S", "-c", OPENING, lookup(root) / "libmodel.so"], check=True)


@in_child
def test_each_gpu_takes_the_latest_architecture_that_fits_and_a_later_one_its_ptx(root):
    model = parse("g (float[64] x) => (float[64] y) { y = Neg(x) }")
    folder = deployed(model, root / "default", archs=())
    for arch, expected, is_cubin in (
        ("sm_80", "sm_80", True),
        ("sm_89", "sm_86", True),
        ("sm_90", "sm_90", True),
        ("sm_100", "sm_90", False),
        ("sm_120", "sm_86", False),
    ):
        with running(folder, Driver(arch)) as (driver, _, open_one):
            assert_right(open_one(), model, {"x": random(64)})
            assert [(x.program.target, x.is_cubin) for x in driver.launches] == [(expected, is_cubin)]
    if nvrtc_version()[1]:
        driver = Driver("sm_120", 1000 * nvrtc_version()[0])
        with (
            running(folder, driver) as (_, _, open_one),
            pytest.raises(Exception, match="too old to compile"),
        ):
            open_one()


@in_child
def test_hopper_s_launches_have_tensor_maps_clusters_and_an_early_start(root):
    def choose(problem, arch):
        return max(gemm_config.ranked(problem, arch), key=lambda x: x.config.cluster)

    with mock.patch.object(gemm_config, "choose", choose):
        folder = deployed(CONVOLUTIONS, root / "hopper", (), hopper_that_distrusts, precision="tf32")
    # Up to CUDA 13.1 a bit of a small tensor's map must be cleared.
    for version, on_provider in ((13010, False), (13020, True)):
        with running(folder, Driver("sm_90", version), on_provider) as (driver, _, open_one):
            assert_right(open_one(), CONVOLUTIONS, {"image": random(2, 14, 13, 32)}, "tf32")
            maps = [x for launch in driver.launches for x in launch.arguments if isinstance(x, TensorMap)]
            assert {bool(x.im2col) for x in maps} == {False, True}
            assert any("reqnctapercluster" in x.program.attributes for x in driver.launches)
            assert [x.is_early for x in driver.launches] == [False, True]
            assert {x for launch in driver.launches for x in launch.faulty_bits} == {version > 13010}
    with running(folder, Driver("sm_100")) as (_, _, open_one), pytest.raises(Exception, match="for sm_90a"):
        open_one()


class Tensor(ctypes.Structure):
    _fields_ = (("type", c_int32), ("rank", c_int32), ("shape", POINTER(c_int64)), ("data", c_void_p))


@in_child
def test_the_c_api_copies_in_and_out_and_refuses_a_grid_that_is_too_large(root):
    def run(place, indices, count):
        inputs = (Tensor * 2)(
            *(Tensor(7, 1, (c_int64 * 1)(n), x.ctypes.data) for x, n in ((place, 1), (indices, count)))
        )
        return api.model_run(session, inputs, outputs)

    driver, folder, session, outputs = Driver(), lookup(root), c_void_p(), (Tensor * 3)()
    api = ctypes.CDLL(shutil.copy(folder / "libmodel.so", folder / "api.so"))
    api.model_open.restype = api.model_run.restype = c_char_p
    assert api.model_open(ctypes.byref(session), bytes(folder / "model.onnx.data"), 0) is None
    feeds = lookup_feeds(6)
    assert run(*feeds.values(), 6) is None
    for output, expected in zip(outputs, reference_outputs(LOOKUP, feeds), strict=True):
        assert_close(like(expected, ctypes.string_at(output.data, expected.nbytes)), expected)
    # The refusal comes before any input is read.
    assert b"too large for a GPU" in run(*feeds.values(), 2**40)
    api.model_close(session)
    driver.assert_all_released()


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "CUDAExecutionProvider"])
def test_it_runs_on_this_machine_s_gpu(provider, tmp_path):
    if not cuda_available() or (provider.startswith("CUDA") and not cuda_provider_works()):
        pytest.skip("no CUDA GPU for this provider")
    for model, feeds in ((LOOKUP, lookup_feeds(50)), (CONVOLUTIONS, {"image": random(2, 14, 13, 32)})):
        built(model, folder := tmp_path / next(iter(feeds)), device="cuda", precision="tf32")
        options = options_for(folder / "libmodel.so")
        session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, [provider], enable_fallback=False
        )
        assert_right(session, model, feeds, "tf32")


def test_only_families_that_passed_on_this_machine_s_gpu_are_built_in(caplog):
    def found(*archs):
        return [(x.arch, set(filter(x.allows, Family))) for x in library.gpus_to_build_for(archs, "checker")]

    with no_gpu():
        assert found("sm_100", "sm_90a", "sm_90") == [("sm_100", set()), ("sm_90", set())]
        assert "sm_90a is built as sm_90" in caplog.text
        with pytest.raises(InputError, match="unknown architecture"):
            found("hopper")
    with hopper_that_distrusts(Family.IM2COL):
        assert found() == [("sm_90a", set(Family) - {Family.IM2COL})]
        assert found("sm_90", "sm_100") == [("sm_100", set()), ("sm_90", {Family.DEPENDENT_LAUNCH})]
    with hopper_that_distrusts(Family.WGMMA):
        assert found() == [("sm_90", {Family.DEPENDENT_LAUNCH})]


def test_the_rule_for_the_stated_shape_stays_first_however_many_follow(monkeypatch):
    monkeypatch.setattr(specializer, "_MOST_RULES", 4)
    model = parse("g (float[M, 64] x) => (float[M, 64] y) { y = MatMul(x, w) }", w=random(64, 64))
    partition, sizes = planned(model, {"x": random(100, 64)})
    (stated,) = partition.plan_at(sizes).dispatches[0].rules
    (dispatch,) = complete_plan(partition).dispatches
    assert dispatch.rules[0] == stated and len(dispatch.rules) > 8 and not dispatch.rules[-1].conditions
