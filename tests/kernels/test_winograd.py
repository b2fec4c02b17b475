"""Winograd's convolution adds pixels before it weighs them, so it must know when not to."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.kernels.inspection import last_calls, last_schedules
from tests.support import assert_close, parse, random, reference_outputs

ALL = slice(None)
both_tiles = pytest.mark.parametrize("precision", ["fp32", "tf32"])


def convolution(weight):
    text = "g (float[1, 32, 16, 16] x) => (float[1, 32, 16, 16] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    return parse(text, w=weight)


def filled_below_row_8(fill, channels=ALL):
    x = random(1, 32, 16, 16)
    x[:, channels, 9:] = fill
    return {"x": x}


@pytest.mark.parametrize("channels", [ALL, slice(5, 6)], ids=["all", "one"])
def test_what_meets_only_zero_weights_changes_no_bit(channels):
    weight = random(32, 32, 3, 3)
    weight[:, channels, 2] = 0
    session = InferenceSession(convolution(weight), "cpu")
    plain, filled = (session.run(None, filled_below_row_8(fill, channels))[0] for fill in (0, 30))
    np.testing.assert_array_equal(filled[:, :, :9], plain[:, :, :9])


@both_tiles
@pytest.mark.parametrize("fill", [-9999, 1e9])
def test_a_huge_pixel_does_not_drown_a_neighbour_that_barely_weighs_it(fill, precision):
    weight = random(32, 32, 3, 3)
    weight[:, :, 2] = np.abs(weight).max(axis=(2, 3))[..., None] * 2e-9
    model, feeds = convolution(weight), filled_below_row_8(fill)
    session = InferenceSession(model, "cpu", precision)
    assert_close(session.run(None, feeds)[0][:, :, :9], reference_outputs(model, feeds)[0][:, :, :9])
    assert "Winograd" in last_schedules(session)


def test_filters_that_are_all_zero_mask_nothing():
    weight = random(32, 32, 3, 3)
    weight[3], weight[:, 7] = 0, 0
    session = InferenceSession(convolution(weight), "cpu")
    session.run(None, filled_below_row_8(0))
    assert "Winograd" in last_schedules(session)


def in_float64(x, weight):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 0), (2, 1)]), (3, 3), (2, 3)
    )
    return np.einsum("nchwij,fcij->nfhw", windows.astype(float), weight.astype(float), optimize=True)


def unevenly_padded(weight, sizes="H, W"):
    return parse(
        f"""g (float[N, {weight.shape[1]}, {sizes}] x) => (float[N, {len(weight)}, ?, ?] y) {{
            y = Conv<pads = [1, 2, 0, 1]>(x, w)
        }}""",
        w=weight,
    )


def test_larger_tiles_at_tf32_err_by_far_less_than_tf32_would(instructions):
    weight = random(37, 96, 3, 3)
    session = InferenceSession(unevenly_padded(weight), "cpu", "tf32")
    for shape in [(1, 17, 15), (2, 18, 16), (1, 31, 29), (3, 8, 6)]:  # each remainder of rows and of columns
        x = np.abs(random(shape[0], 96, *shape[1:]))
        (y,), expected = session.run(None, {"x": x}), in_float64(x, weight)
        assert last_calls(session)[0].arithmetic == "Winograd 4x4"
        assert np.abs(y - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_pixel_that_is_not_finite_spoils_only_its_neighbours_in_a_larger_tile(value):
    weight, x = random(32, 32, 3, 3), random(1, 32, 16, 16)
    x[0, 3, 6, 9] = value
    (y,) = InferenceSession(unevenly_padded(weight), "cpu", "tf32").run(None, {"x": x})
    assert np.count_nonzero(~np.isfinite(y)) == 32 * 9


@pytest.mark.parametrize(
    ("precision", "sizes", "arithmetic"),
    [
        ("fp32", (33, 31), "Winograd 2x2"),
        ("tf32", (33, 31), "Winograd 4x4"),
        ("tf32", (11, 9), "Winograd 2x2"),
        ("tf32", (5, 3), "float"),
    ],
)
def test_larger_tiles_need_tf32_and_enough_pixels(precision, sizes, arithmetic):
    model = unevenly_padded(random(32, 32, 3, 3), "{}, {}".format(*sizes))
    session = InferenceSession(model, "cpu", precision)
    session.run(None, {"x": random(1, 32, *sizes)})
    assert last_calls(session)[0].arithmetic == arithmetic
