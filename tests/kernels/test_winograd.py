"""Winograd's convolution adds pixels before it weighs them, so it must know when not to."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.kernels.inspection import last_schedules
from tests.support import assert_close, parse, random, reference_outputs

ALL = slice(None)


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


@pytest.mark.parametrize("fill", [-9999, 1e9])
def test_a_huge_pixel_does_not_drown_a_neighbour_that_barely_weighs_it(fill):
    weight = random(32, 32, 3, 3)
    weight[:, :, 2] = np.abs(weight).max(axis=(2, 3))[..., None] * 2e-9
    model, feeds = convolution(weight), filled_below_row_8(fill)
    session = InferenceSession(model, "cpu")
    assert_close(session.run(None, feeds)[0][:, :, :9], reference_outputs(model, feeds)[0][:, :, :9])
    assert "Winograd" in last_schedules(session)


def test_filters_that_are_all_zero_mask_nothing():
    weight = random(32, 32, 3, 3)
    weight[3], weight[:, 7] = 0, 0
    session = InferenceSession(convolution(weight), "cpu")
    session.run(None, filled_below_row_8(0))
    assert "Winograd" in last_schedules(session)
