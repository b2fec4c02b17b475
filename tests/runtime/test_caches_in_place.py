"""A KV cache that is bound as both input and output."""

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from tests.kernels.inspection import counters_of
from tests.ops.test_group_query_attention import LAYERS
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

LAYER, CACHES = LAYERS["packed and rotary"], {"keys": "past_k", "values": "past_v"}


def run_sharing(session, feeds, caches):
    """The other outputs."""
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    others = [x.name for x in session.get_outputs() if x.name not in caches]
    for name in others:
        binding.bind_output(name)
    for present, past in caches.items():
        binding.bind_output(present, "cpu", 0, feeds[past].dtype, feeds[past].shape, feeds[past].ctypes.data)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[: len(others)]


def step(tokens, total, lasts, capacity=20):
    return random_feeds(LAYER, {"lasts": np.int32(lasts)}, B=len(lasts), S=tokens, P=capacity, T=total)


@pytest.mark.parametrize(
    ("tokens", "total", "lasts"),
    [(4, 4, [3, 3]), (1, 9, [8, 2]), (3, 20, [19])],
    ids=["first", "step", "full"],
)
def test_only_the_new_tokens_are_written_and_unused_rows_are_never_read(device, tokens, total, lasts):
    feeds = step(tokens, total, lasts)
    y, *presents = reference_outputs(LAYER, feeds)
    for past, present in zip(CACHES.values(), presents, strict=True):
        for sequence, last in enumerate(lasts):
            feeds[past][sequence, :, last + 1 - tokens :] = present[sequence, :, last + 1 :] = np.nan
    assert_close(run_sharing(InferenceSession(LAYER, device), feeds, CACHES), [y])
    assert_close([feeds[x] for x in CACHES.values()], presents)


def test_a_step_costs_the_same_whatever_the_capacity():
    def traffic(capacity):
        session = InferenceSession(LAYER, "emulator")
        run_sharing(session, step(1, 9, [8], capacity), CACHES)
        return counters_of(session).global_sectors

    assert traffic(20) == traffic(500)


def test_a_bad_length_leaves_the_cache_as_it_was(device):
    feeds = step(1, 9, [30])
    before = feeds["past_k"].copy()
    with pytest.raises(InputError):
        run_sharing(InferenceSession(LAYER, device), feeds, CACHES)
    np.testing.assert_array_equal(feeds["past_k"], before)


def test_a_plain_run_never_changes_its_inputs_after_one_that_did():
    session, feeds = InferenceSession(LAYER, "cpu"), step(1, 9, [8])
    run_sharing(session, step(1, 9, [8]), CACHES)
    assert_close(session.run(None, feeds), reference_outputs(LAYER, step(1, 9, [8])))
    np.testing.assert_array_equal(feeds["past_k"], step(1, 9, [8])["past_k"])


def scatter(mode, starts, other):
    return parse(
        f"""g (float[2, 5, 3] past, float[2, 2, 3] new, int64[2] starts, float[2, 5, 3] more)
            => (float[2, 5, 3] present, float[2, ?, 3] y) {{
            present = TensorScatter<mode = "{mode}">(past, new{starts})
            y = {other}
        }}""",
        opset=24,
    )


@pytest.mark.parametrize(
    ("mode", "starts", "other"),
    [
        ("linear", "", "Neg(present)"),
        ("circular", ", starts", "Concat<axis = 1>(present, present)"),
        ("circular", ", starts", "Sub(present, past)"),
        ("circular", ", starts", "Sub(present, more)"),
    ],
    ids=["from the start", "then concatenated", "whose past is read too", "that another input overlaps"],
)
def test_tensor_scatter(device, mode, starts, other):
    model = scatter(mode, starts, other)
    feeds = {"past": random(2, 5, 3), "new": random(2, 2, 3), "starts": np.array([4, 6])}
    feeds["more"] = feeds["past"] if "more" in other else random(2, 5, 3)
    present, y = reference_outputs(model, feeds)
    assert_close(run_sharing(InferenceSession(model, device), feeds, {"present": "past"}), [y])
    assert_close(feeds["past"], present)


def test_an_input_that_is_bound_over_a_cache_later_still_has_its_old_values():
    model = scatter("circular", ", starts", "Sub(present, more)")
    feeds = {"past": random(2, 5, 3), "new": random(2, 2, 3), "starts": np.array([4, 6])}
    session, past = InferenceSession(model, "cpu"), feeds["past"]
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    binding.bind_output("present", "cpu", 0, np.float32, past.shape, past.ctypes.data)
    for seed, more in enumerate([random(2, 5, 3), past, random(2, 5, 3)], 1):
        past[...] = random(2, 5, 3, seed=seed)
        present, y = reference_outputs(model, feeds | {"more": more})
        binding.bind_cpu_input("more", more)
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [y, present])


@pytest.mark.parametrize(
    ("shape", "rest"),
    [
        ("2, 15", "y = Reshape(present, flat)"),
        ("2, 5, 3", "y = Reshape(present, whole)"),
        ("2, 5, 3", "rows = Reshape(present, flat)  top = Hardmax(rows)  y = Reshape(top, whole)"),
    ],
    ids=["as an output", "of the same shape", "for ONNX Runtime"],
)
def test_a_view_of_the_present_keeps_its_own_shape_and_memory(device, shape, rest):
    model = parse(
        f"""g (float[2, 5, 3] past, float[2, 2, 3] new) => (float[2, 5, 3] present, float[{shape}] y) {{
            present = TensorScatter(past, new)
            {rest}
        }}""",
        opset=24,
        flat=np.int64([2, 15]),
        whole=np.int64([2, 5, 3]),
    )
    feeds = {"past": random(2, 5, 3), "new": random(2, 2, 3, seed=1)}
    _, y = reference_outputs(model, feeds)
    outputs = run_sharing(InferenceSession(model, device), feeds, {"present": "past"})
    feeds["past"][:] = 0
    assert_close(outputs, [y])


def test_a_cache_on_the_gpu_is_neither_copied_nor_moved(driver, monkeypatch):
    session, feeds = InferenceSession(LAYER, "cuda"), step(1, 9, [8])
    (y, *presents), binding = reference_outputs(LAYER, feeds), session.io_binding()
    monkeypatch.setattr(binding, "_deliver", lambda results: delivered.update(results))
    caches, delivered = {x: session._device.cupy.asarray(feeds[x]) for x in CACHES.values()}, {}
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for present, past in CACHES.items():
        place = "cuda", 0, np.float32, caches[past].shape, caches[past].data.ptr
        binding.bind_input(past, *place)
        binding.bind_output(present, *place)
    session.run_with_iobinding(binding)
    assert list(delivered) == ["y"]
    assert_close(delivered["y"].get(), y)
    assert_close([x.get()[:, :, :9] for x in caches.values()], [x[:, :, :9] for x in presents])


def test_a_cache_that_is_bound_again_elsewhere_is_copied():
    session, feeds, other = InferenceSession(LAYER, "cpu"), step(1, 9, [8]), np.zeros((1, 2, 20, 32), "f")
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for array in (feeds["past_k"], other):
        feeds["past_k"][...] = before = step(1, 9, [8])["past_k"]
        binding.bind_output("keys", "cpu", 0, np.float32, array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(feeds["past_k"], before)
    assert_close(other[:, :, :9], reference_outputs(LAYER, feeds)[1][:, :, :9])
