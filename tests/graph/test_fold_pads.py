import numpy as np
import pytest

from tests.graph.models import checked, ops, parse, random

CONSTANTS = {
    "w": random(3, 2, 3, 3),
    "spatial": [0, 0, 1, 2, 0, 0, 3, 0],
    "crop": [0, 0, -1, 2, 0, 0, 1, 0],
    "batch": [1, 0, 1, 1, 0, 0, 1, 1],
    "some": [1, 2, 0, 3],
    "axes": [-1, 2],
    "zero": np.float32(0),
    "one": np.float32(1),
}


def remaining(body, *, inputs="", outputs="", opset=21):
    text = f"g (float[N, 2, H, W] x{inputs}) => (float[A, B, C, D] y{outputs}) {{ {body} }}"
    proto = parse(text, opset=opset, **CONSTANTS)
    checked(proto, tolerance=1e-5, x=random(1, 2, 7, 6))
    return ops(checked(proto, tolerance=1e-5, x=random(2, 2, 4, 5)))


@pytest.mark.parametrize(
    "body",
    [
        "p = Pad(x, spatial)  y = Conv(p, w)",
        "p = Pad(x, spatial, zero)  y = Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(p, w)",
        'p = Pad(x, spatial)  y = Conv<auto_pad = "VALID">(p, w)',
        'p = Pad(x, some, "", axes)  y = Conv(p, w)',
        "o = Pad(x, spatial)  p = Pad(o, spatial)  y = Conv(p, w)",
    ],
)
def test_zeros_around_the_image_fold(body):
    assert remaining(body) == ["Conv"]


@pytest.mark.parametrize(("value", "left"), [("0.0", ["Conv"]), ("1.0", ["Pad", "Conv"])])
def test_the_attributes_of_old_opsets_count(value, left):
    body = f"p = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], value = {value}>(x)  y = Conv(p, w)"
    assert remaining(body, opset=10) == left


@pytest.mark.parametrize(
    "body",
    [
        "p = Pad(x, spatial, one)  y = Conv(p, w)",
        'p = Pad<mode = "reflect">(x, spatial)  y = Conv(p, w)',
        "p = Pad(x, crop)  y = Conv(p, w)",
        "p = Pad(x, batch)  y = Conv(p, w)",
        'p = Pad(x, spatial)  y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(p, w)',
        "p = Pad(x, spatial)  y = MaxPool<kernel_shape = [2, 2]>(p)",
    ],
)
def test_any_other_padding_stays(body):
    assert remaining(body)[0] == "Pad"


@pytest.mark.parametrize("default", ["float zero", "int64[8] spatial"])
def test_a_default_blocks_the_fold(default):
    assert remaining("p = Pad(x, spatial, zero)  y = Conv(p, w)", inputs=f", {default}") == ["Pad", "Conv"]


def test_a_pad_that_is_also_an_output_is_kept_for_that():
    assert remaining("p = Pad(x, spatial)  y = Conv(p, w)", outputs=", float[E, F, G, I] p") == [
        "Pad",
        "Conv",
    ]
