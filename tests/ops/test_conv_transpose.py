import itertools

import numpy as np
import pytest

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random, regions

TABLES = {
    "attributes": Table(
        "float[2, 4, 3, 4] x, float[4, 3, 3, 2] w, float[6] bias",
        [
            "ConvTranspose(x, w, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0])",
            "ConvTranspose(x, w, bias, group=2, dilations=[2, 1])",
            "ConvTranspose(x, w, strides=[2, 1], auto_pad='SAME_UPPER')",
            "ConvTranspose(x, w, strides=[2, 1], auto_pad='SAME_LOWER')",
            "ConvTranspose(x, w, strides=[2, 3], output_shape=[6, 12])",
        ],
    ),
    "phases": Table(
        "float[2, 4, N] x",
        [
            "ConvTranspose(x, long, strides=[6], pads=[3, 3])",
            "ConvTranspose(x, long, strides=[4], pads=[5, 3], group=2)",
            "ConvTranspose(x, depthwise, strides=[2], pads=[1, 1], output_padding=[1], group=4)",
            "ConvTranspose(x, depthwise, strides=[5], output_padding=[2])",
        ],
        sizes={"N": [5, 1]},
        weights={"long": random(4, 3, 12), "depthwise": random(4, 1, 3)},
        launches=4,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("conv_transpose", TABLES)


@pytest.mark.slow
@pytest.mark.parametrize("stride", [2, 3, 4, 6])
def test_every_small_window(stride):
    cases = [
        f"ConvTranspose(x, w{taps}, strides=[{stride}], pads=[{before}, {after}], output_padding=[{extra}])"
        for taps, before, after in itertools.product(range(1, 10), range(6), (0, 2))
        for extra in [(before + after - taps) % stride]
    ]
    weights = {f"w{taps}": random(2, 3, taps) for taps in range(1, 10)}
    Table("float[1, 2, 6] x", cases, weights=weights).check("cpu")


def upsampling(taps, pad):
    return parse(
        f"""g (float[1, 8, H, W] x) => (float[1, 4, ?, ?] y) {{
            u = ConvTranspose<strides = [2, 2], pads = [{pad}, {pad}, {pad}, {pad}]>(x, w)
            y = Relu(u)
        }}""",
        w=random(8, 4, taps, taps),
    )


@pytest.mark.parametrize(("taps", "pad"), [(2, 0), (4, 1)])
def test_no_inserted_zero_is_multiplied(taps, pad):
    model = upsampling(taps, pad)
    assert regions(model) == [("conv", ["ConvTranspose", "Relu"])]
    summary = onnxfuse.optimize(model, shapes={"x": (1, 8, 5, 7)}).report["summary"]
    assert summary["flops"] == 2 * 8 * 5 * 7 * 4 * taps**2


def test_an_infinity_reaches_only_its_own_window(device):
    model = parse(
        """g (float[1, 2, 6] x) => (float[1, 2, 12] y) {
            y = ConvTranspose<strides = [2], pads = [1, 1], output_padding = [1]>(x, w)
        }""",
        w=random(2, 2, 3),
    )
    x = random(1, 2, 6)
    x[0, 0, 2] = np.inf
    assert_matches_reference(model, device, feeds={"x": x}, launches=1)
