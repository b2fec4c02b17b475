"""What the cuda device asks of the driver, seen through a stand-in for CuPy."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError, UnavailableError
from onnxfuse._codegen.cuda.matmul_schedule import WGMMA_TILINGS
from onnxfuse._runtime.devices import tensor_maps
from onnxfuse._runtime.devices.cuda import CudaBatch
from onnxfuse._tools.inputs import on_device
from tests.kernels.inspection import forced_tiling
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
        assert seed == 0 or driver.calls == {"graph": 1, **({"allocate": 2} if on_gpu else {})}
        assert_close([y.get() if on_gpu else y for y in outputs], reference_outputs(LAYER, feeds))


def test_graphs_are_captured_again_once_the_arena_has_moved(driver):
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


def test_tensor_maps_are_described_to_the_driver_and_passed_between_pointers_and_sizes(monkeypatch):
    from cuda.bindings import driver

    encode, kernel = mock.Mock(return_value=(driver.CUresult.CUDA_SUCCESS, driver.CUtensorMap())), mock.Mock()
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encode)
    model = parse("g (float[M, 40] x) => (float[M, 64] y) { y = MatMul(x, w) }", w=random(40, 64))
    session = InferenceSession(model, "emulator", arch="sm_90a")
    with forced_tiling(WGMMA_TILINGS[-2]), session._after_a_run({"x": random(70, 40)}) as (_, (visit,)):
        (command,) = visit.prepared.placed.commands
    tensor_maps.encoded.cache_clear()
    CudaBatch(
        contextlib.nullcontext(), [dataclasses.replace(command, kernel=kernel)], visit.prepared.plan
    ).run()
    tensor_maps.encoded.cache_clear()
    element, rank, address, *lists = encode.call_args_list[0].args[:6]
    assert (element.name[-8:], rank, address) == ("TFLOAT32", 2, command.buffers[0].address)
    assert [list(map(int, x)) for x in lists] == [[40, 70], [160], [32, 64]]
    assert [x.nbytes for x in kernel.call_args.args[2]] == [8] * len(command.buffers) + [128, 128, 4]
