"""The reduction template: rows that are persistent, looped or split, lying along memory or across it."""

import numpy as np
import pytest

from tests.kernels.inspection import ARITHMETICS, last_calls
from tests.support import assert_matches_reference, parse, random

# The shape, the reduced axis, and how the CUDA schedule describes itself. The cpu splits the same rows.
LAYOUTS = {
    "persistent in part of a warp": ((67, 5), 1, "persistent"),
    "persistent in a warp": ((9, 100), 1, "persistent"),
    "persistent in several warps": ((3, 2049), 1, "persistent"),
    "split": ((3, 40_003), 1, "split"),
    "split in vectors": ((2, 40_000), 1, "split"),
    "persistent across": ((13, 45), 0, "persistent"),
    "split across": ((8201, 35), 0, "split"),
    "looped": ((3, 20_001), 1, "looped"),
    "looped across": ((701, 45), 0, "looped"),
}


@pytest.fixture(params=LAYOUTS)
def layout(request, monkeypatch):
    shape, axis, mode = LAYOUTS[request.param]
    if mode == "looped":
        # As if a few rows filled the GPU; really filling it takes tens of megabytes.
        monkeypatch.setattr("onnxfuse._targets.cuda.codegen.reduce.config._BLOCKS_PER_MULTIPROCESSOR", 0)
    return list(shape), axis, mode


def assert_mode(session, mode):
    calls = last_calls(session)
    if session.device == "cpu":
        assert {call.kind == "split_reduce" for call in calls} == {mode == "split"}
    else:
        assert {call.schedule.partition(", ")[2].split()[0] for call in calls} == {mode}


def test_sums_and_extremes_see_every_element_once(device, layout):
    shape, axis, mode = layout
    model = parse(f"""
        g (int32{shape} x) => (int32[?, ?] total, int32[?, ?] most, int32[?, ?] least)
          <int64[1] axes = {{{axis}}}> {{
            total = ReduceSum(x, axes)
            most = ReduceMax(x, axes)
            least = ReduceMin(x, axes)
        }}""")
    # Rows of one sign, in which a start value of zero would show.
    signs = np.expand_dims(np.resize([1, -1], shape[1 - axis]), axis)
    x = signs * np.random.default_rng(0).integers(1, 50_000, shape)
    # The cpu gives split rows a launch for each pass, and one more to store the rows' results.
    checks = {"launches": 1, "cpu_launches": 2 if mode == "split" else 1}
    session = assert_matches_reference(model, device, feeds={"x": x.astype(np.int32)}, **checks)
    assert_mode(session, mode)


def test_a_softmax_survives_large_hidden_and_nan_scores(device, layout):
    shape, axis, mode = layout
    model = parse(f"g (float{shape} x) => (float{shape} y) {{ y = Softmax<axis = {axis}>(x) }}")
    x = random(*shape) + 500
    rows = np.moveaxis(x, axis, 1)
    rows[0, :-2], rows[2:3, -1] = -np.inf, np.nan

    def softmax(x):
        power = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
        return [(power / power.sum(axis, keepdims=True)).astype(np.float32)]

    assert_mode(assert_matches_reference(model, device, feeds={"x": x}, reference=softmax), mode)


def test_variance_is_accurate_beside_a_large_mean(device, layout):
    shape, axis, mode = layout
    model = parse(f"""
        g (float{shape} x) => (float[?, ?] mean, float[?, ?] variance) <int64[1] axes = {{{axis}}}> {{
            mean = ReduceMean(x, axes)
            centred = Sub(x, mean)
            square = Mul(centred, centred)
            variance = ReduceMean(square, axes)
        }}""")

    def moments(x):
        return [moment(x, axis, np.float64, keepdims=True).astype(np.float32) for moment in (np.mean, np.var)]

    # The mean of the squares less the square of the mean would be wrong by a thousandth here.
    feeds = {"x": random(*shape) + 100}
    # CUDA reads rows that are not in registers only once. The cpu always makes two passes.
    checks = {"launches": 1, "cpu_launches": 3 if mode == "split" else 1}
    session = assert_matches_reference(model, device, feeds=feeds, reference=moments, **checks)
    assert_mode(session, mode)
    kernel = last_calls(session)[0].source.partition('extern "C"')[2]
    assert ("Welford<" in kernel) == (device != "cpu" and mode != "persistent")


@pytest.mark.parametrize("arithmetic", ["fp16", "bf16"])
@pytest.mark.parametrize("length", [72, 40_000])
def test_a_norm_keeps_its_statistics_wide(device, arithmetic, length):
    element, dtype, _ = ARITHMETICS[arithmetic]
    model = parse(f"""
        g ({element}[2, {length}] x, {element}[{length}] gain) => ({element}[2, {length}] y) {{
            y = LayerNormalization<epsilon = 0.0>(x, gain)
        }}""")

    def norm(x, gain):
        x = x.astype(np.float64)
        unit = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return [(unit * gain.astype(np.float64)).astype(dtype)]

    # The squares overflow float16.
    assert_matches_reference(model, device, feeds={"x": lambda shape: 1000 * random(*shape)}, reference=norm)


def test_doubles_are_reduced_in_double_precision(device):
    model = parse("g (double[2, N] x) => (double[2, N] y) { y = Softmax(x) }")
    assert_matches_reference(model, device, N=[72, 40_000])


@pytest.mark.parametrize("axes", [[0, 2], [1, 3], [0, 1, 2, 3]], ids=str)
def test_the_reduced_axes_need_not_be_neighbours(device, axes):
    model = parse(
        "g (float[3, 4, 5, 6] x) => (float[?, ?, ?, ?] y) { y = ReduceLogSumExp(x, axes) }",
        axes=np.int64(axes),
    )
    assert_matches_reference(model, device, launches=1)


def test_one_kernel_serves_the_symbolic_lengths_of_a_class(device):
    model = parse("g (float[M, N] x) => (float[M, N] y) { y = LogSoftmax(x) }")
    assert_matches_reference(model, device, launches=1, M=[1, 3, 5, 7, 2], N=[1, 31, 33, 128, 1000])
