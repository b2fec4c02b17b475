"""The cpu device's ways with convolutions: patches, sliding windows and subnormal weights."""

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.kernels.inspection import last_calls, last_schedules
from tests.support import assert_matches_reference, parse, random, reference_outputs


def after_a_layer(node, channels, rank, **weights):
    """A first convolution makes `seen` channels-last."""
    axes = ["N", "2", *"HW"[-rank:]]
    return parse(
        f"""g (float[{", ".join(axes)}] x) => (float[{", ".join("?" * (rank + 2))}] y) {{
            first = Conv(x, v) seen = LeakyRelu(first) y = {node}
        }}""",
        v=random(channels, 2, *[1] * rank),
        **weights,
    )


def uses_patches(session):
    return any("LINE_PIXELS" in x.source for x in last_calls(session))


@pytest.mark.parametrize(
    ("node", "weight"),
    [
        ("Conv<pads = [9, 4], dilations = [3]>(seen, w)", (5, 37, 7)),
        ("Conv<strides = [2], pads = [2, 2]>(seen, w)", (70, 200, 11)),
        ("ConvTranspose<strides = [4], pads = [2, 2]>(seen, w)", (24, 24, 8)),
    ],
    ids=["dilated", "several blocks of k", "transposed"],
)
def test_patches_of_a_line(node, weight):
    model = after_a_layer(node, weight[1], 1, w=random(*weight))
    assert uses_patches(assert_matches_reference(model, "cpu", N=[1, 2], W=[9, 1001]))


def test_patches_of_an_image_need_long_lines(instructions):
    node = "Conv<pads = [1, 0, 0, 1], strides = [1, 2], group = 2>(seen, w)"
    model = after_a_layer(node, 14, 2, w=random(12, 7, 2, 3))
    assert uses_patches(assert_matches_reference(model, "cpu", N=2, H=[1, 3], W=[97, 800]))
    assert not uses_patches(assert_matches_reference(model, "cpu", N=2, H=3, W=20))


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads = [3, 3, 3, 3], group = 20>(seen, w)",
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(seen)",
        "AveragePool<kernel_shape = [1, 3]>(seen)",
    ],
)
def test_windows_share_their_pixels(node):
    model = after_a_layer(node, 20, 2, w=random(20, 1, 7, 7))
    session = assert_matches_reference(model, "cpu", N=[1, 2, 1], H=[1, 9, 2], W=[3, 43, 18])
    assert "pixels x vectors" in last_schedules(session)


def test_a_concatenation_of_ragged_channels_is_loaded_under_masks(instructions):
    model = parse(
        """g (float[M, 21] a, float[M, 3] b, float[M, 30] c) => (float[M, 54] y) {
            joined = Concat<axis = 1>(a, b, c) y = Neg(joined)
        }"""
    )
    assert_matches_reference(model, "cpu", M=[1, 5])


@pytest.mark.parametrize("size", [1, 1e-38, 1e30], ids=["usual", "subnormal", "overflows when scaled"])
def test_subnormal_weights_lose_no_bit(size):
    w = random(6, 8, 1)
    w[:3] *= np.float32(1e-39)
    model = parse("g (float[1, 8, 30] x) => (float[1, 6, 30] y) { y = Conv(x, w) }", w=w)
    session, feeds = InferenceSession(model, "cpu"), {"x": random(1, 8, 30) * np.float32(size)}
    (y,), (expected,) = session.run(None, feeds), reference_outputs(model, feeds)
    assert "#define CHECKS_FINITE 1" in last_calls(session)[0].source
    for ours, theirs in zip(y[0], expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6 * np.abs(theirs).max() + 2**-146)
