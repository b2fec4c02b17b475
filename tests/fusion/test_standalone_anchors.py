"""A product or a convolution with nothing around it is still one kernel of ours."""

import numpy as np
import pytest

import onnxfuse
from tests.support import assert_matches_reference, parse, random, refusals, regions

TYPES = {"float": np.float32, "float16": np.float16}
# The op, and the shapes of its input and its weight.
CONVOLUTIONS = {
    "1-D": ("Conv<pads = [2, 1], strides = [2]>", (2, 5, 19), (7, 5, 4)),
    "2-D": ("Conv<pads = [1, 0, 2, 1], dilations = [2, 1]>", (2, 8, 9, 7), (12, 8, 3, 2)),
    "3-D": ("Conv<pads = [1, 1, 1, 1, 1, 1], strides = [1, 2, 1]>", (1, 3, 4, 5, 6), (5, 3, 3, 3, 3)),
    "grouped": ("Conv<group = 3, pads = [1, 1, 1, 1]>", (2, 12, 6, 5), (15, 4, 3, 3)),
    "depthwise": ("Conv<group = 8, pads = [1, 1, 1, 1], strides = [2, 2]>", (2, 8, 7, 6), (8, 1, 3, 3)),
    "depthwise with a multiplier": ("Conv<group = 3>", (2, 3, 7, 6), (6, 1, 3, 2)),
    "transposed": (
        "ConvTranspose<strides = [2, 2], pads = [1, 0, 1, 1], output_padding = [1, 0]>",
        (2, 6, 4, 5),
        (6, 5, 3, 3),
    ),
    "transposed and grouped": (
        "ConvTranspose<group = 2, strides = [3], dilations = [2]>",
        (1, 8, 7),
        (8, 3, 3),
    ),
}


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_one_launch(name, element):
    op, image, weight = CONVOLUTIONS[name]
    unknown = ", ".join("?" * len(image))
    model = parse(
        f"g ({element}{list(image)} x) => ({element}[{unknown}] y) {{ y = {op}(x, w) }}",
        w=random(*weight, dtype=TYPES[element]),
    )
    assert regions(model) == [("conv", [op.partition("<")[0]])]
    assert_matches_reference(model, launches=1)


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ([9, 24], [24, 10], [9, 10]),
        ([24], [24, 10], [10]),
        ([3, 9, 24], [24], [3, 9]),
        ([2, 1, 9, 24], [3, 24, 10], [2, 3, 9, 10]),
    ],
    ids=["matrices", "vector on the left", "vector on the right", "broadcast batches"],
)
def test_a_product_is_one_launch(left, right, result, element):
    model = parse(
        f"g ({element}{left} a, {element}{right} b) => ({element}{result} y) {{ y = MatMul(a, b) }}"
    )
    assert regions(model) == [("gemm", ["MatMul"])]
    assert_matches_reference(model, launches=1)


def test_two_products_in_a_row_stay_two_kernels():
    model = parse("""
        g (float[9, 24] x, float[24, 24] w) => (float[9, 24] y) {
            p = MatMul(x, w)
            y = MatMul(p, w)
        }""")
    assert refusals(model) == ["gemm + gemm not fused at y: a GEMM needs whole rows of the GEMM before it"]
    assert_matches_reference(model, launches=2)


def test_an_anchor_without_a_kernel_is_left_to_onnx_runtime_with_a_reason():
    model = parse("""
        g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y) {
            y = LpPool<kernel_shape = [2, 2]>(x)
        }""")
    (fallback,) = onnxfuse.optimize(model).report["fallbacks"]
    assert (fallback["node"], fallback["op_type"]) == ("y", "LpPool")
    assert "kernel" in fallback["reason"]
    assert_matches_reference(model, launches=0, fallback_nodes=1)
