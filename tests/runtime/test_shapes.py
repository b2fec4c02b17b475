"""One session serves every shape: by kernel arguments where it can, by planning again where it must."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._runtime import executable, loader, partition_cache
from tests.support import assert_close, assert_matches_reference, parse, random, reference_outputs, regions


def layer():
    return parse(
        """
        g (float[M, 16] x) => (float[M, 16] y) {
            p = MatMul(x, w)
            normal = Softmax(p)
            y = MatMul(normal, w)
        }""",
        w=random(16, 16) / 4,
    )


def test_a_new_length_in_a_known_class_compiles_nothing(device, monkeypatch):
    model = layer()
    session = assert_matches_reference(model, device, M=3)
    kernels = session.stats.kernels
    monkeypatch.delattr(type(session._device.target), "compile_all")
    for rows in (1, 2, 5, 7, 11):
        feeds = {"x": random(rows, 16)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    assert session.stats.kernels == kernels > 0


def test_a_fed_shape_tensor_decides_shapes_without_a_fallback(device):
    model = parse("""
        g (float[24] x, int64[2] shape) => (float[?, ?] y) {
            matrix = Reshape(x, shape)
            y = Softmax(matrix)
        }""")
    session = InferenceSession(model, device)
    for shape in ([4, 6], [6, 4], [-1, 8], [24, 1], [0, 1], [4, 6]):
        feeds = {"x": random(24), "shape": np.int64(shape)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert (session.stats.launches, session.stats.fallback_nodes) == (1, 0)


def test_fed_slice_bounds_may_be_negative_clamped_or_empty(device):
    model = parse("""
        g (float[10] x, int64[1] start, int64[1] end) => (float[?] y) {
            part = Slice(x, start, end)
            y = Exp(part)
        }""")
    session = InferenceSession(model, device)
    for start, end in [(2, 7), (3, 9), (3, 99), (-4, -1), (0, 2**63 - 1), (7, 2), (2, 7)]:
        feeds = {"x": random(10), "start": np.int64([start]), "end": np.int64([end])}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert session.stats.fallback_nodes == 0


def test_dimensions_that_were_equal_may_later_broadcast(device):
    model = parse("g (float[M, 4] a, float[N, 4] b) => (float[?, 4] y) { y = Add(a, b) }")
    assert_matches_reference(model, device, launches=1, M=[5, 1, 5, 1, 6], N=[5, 5, 1, 1, 6])


def test_a_region_that_is_not_one_kernel_at_some_shape_runs_as_several(device):
    model = parse("""
        g (float[M, 16] x, float[16, 8] w, float[N, 8] z) => (float[?, 8] y) {
            p = MatMul(x, w)
            y = Add(p, z)
        }""")
    assert regions(model) == [("gemm", ["MatMul", "Add"])]
    assert assert_matches_reference(model, device, M=[5, 1], N=5).stats.launches == 2


def test_a_length_may_cross_the_end_of_a_position_table(device):
    model = parse(
        """
        g (float[S] x) => (float[?, 4] y) <int64[1] start = {0}> {
            length = Shape(x)
            rows = Slice(table, start, length)
            y = Exp(rows)
        }""",
        table=random(9, 4),
    )
    assert_matches_reference(model, device, S=[3, 9, 10, 200, 8])


def test_empty_tensors_come_between_others(device):
    assert_matches_reference(layer(), device, M=[0, 3, 0, 3])


def test_a_product_over_nothing_is_zero(device):
    model = parse("g (float[3, K] a, float[K, 5] b) => (float[3, 5] y) { y = MatMul(a, b) }")
    assert_matches_reference(model, device, K=[3, 0])


def test_earlier_shapes_still_run_after_the_workspace_has_grown(device):
    model = parse(
        "g (float[M, 16] x) => (float[M, 16] y) { p = MatMul(x, v) y = MatMul(p, w) }",
        v=random(16, 256) / 4,
        w=random(256, 16) / 16,
    )
    session = assert_matches_reference(model, device, M=3)
    (workspace,) = session._engine.interpreter.workspaces.idle
    small = workspace.nbytes
    for rows in (301, 3, 3, 302, 301):
        feeds = {"x": random(rows, 16)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
    assert workspace.nbytes > small + 298 * 256 * 4


def test_plans_are_bounded_and_made_again_when_needed(device, monkeypatch):
    monkeypatch.setattr(executable, "_MOST_BINDINGS", 2)
    monkeypatch.setattr(partition_cache, "_MOST_PLANS", 1)
    session = assert_matches_reference(layer(), device, M=[7, 0, 5, 3, 1, 7])
    (loaded,) = session._engine._main_graph(session._graph.inputs).partitions.loaded[0]
    assert len(loaded._executable.bindings) == 2


def test_threads_that_share_a_session_each_get_their_own_answer(device):
    model = layer()
    session = InferenceSession(model, device, "fp32")
    feeds = [{"x": random(1 + 2 * (seed % 5), 16, seed=seed)} for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda fed: session.run(None, fed), feeds))
    assert_close(results, [reference_outputs(model, fed) for fed in feeds])


def test_kernels_are_bounded_and_loaded_again_when_needed(monkeypatch):
    monkeypatch.setattr(loader, "_MOST_KERNELS", 2)
    model = parse(
        "g (float[9] x, int64[1] s) => (float[?] y) { y = Slice(x, zero, nine, zero, s) }", zero=[0], nine=[9]
    )
    session, x = InferenceSession(model, "emulator"), random(9)
    for step in [*range(1, 8)] * 2:
        np.testing.assert_array_equal(session.run(None, {"x": x, "s": np.array([step])})[0], x[::step])
        assert session.stats.kernels <= 3


def test_an_empty_result_whose_other_axes_overflow_is_a_clear_error(device):
    session = InferenceSession(
        parse("g (int64[3] s) => (float[A, B, C] y) { y = ConstantOfShape(s) }"), device
    )
    with pytest.raises(InputError, match="too large for an array"):
        session.run(None, {"s": np.array([2**62, 2**62, 0])})
    assert session.run(None, {"s": np.array([2**40, 2, 0])})[0].shape == (2**40, 2, 0)
