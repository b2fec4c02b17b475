import numpy as np
import pytest

from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random, regions

COORDINATES = ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
IMAGE = "float[1, 2, H, W] x"


def resized(sizes, coordinates, **attributes):
    more = "".join(f", {name}={value!r}" for name, value in attributes.items())
    return f"Resize(x, None, None, {sizes}, coordinate_transformation_mode={coordinates!r}{more})"


TABLES = {
    **{
        f"nearest, {name}": Table(
            IMAGE,
            [resized([1, 2, 20, 6], name, nearest_mode=rounding) for rounding in ROUNDINGS],
            sizes={"H": [6, 10, 1, 70], "W": [20, 3, 7, 14]},
        )
        for name in COORDINATES
    },
    **{
        f"interpolated, {name}": Table(
            IMAGE,
            [
                resized([1, 2, 9, 1], name, mode="linear"),
                resized([1, 2, 9, 5], name, mode="cubic"),
                resized([1, 2, 9, 5], name, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
            ],
            sizes={"H": [4, 13], "W": [7, 2]},
        )
        for name in COORDINATES
    },
    "scales": Table(
        IMAGE,
        [
            "Resize(x, None, [1.0, 1.0, 2.0, 3.0])",
            "Resize(x, None, [1.0, 1.0, 0.5, 1.75], mode='linear')",
            "Resize(x, None, [2.0, 0.6], axes=[3, 2])",
            "Resize(x, None, None, [7, 8], axes=[2, 3], keep_aspect_ratio_policy='not_larger')",
        ],
        sizes={"H": [5, 10], "W": [4, 7]},
    ),
    "other types and ranks": Table(
        "uint8[2, 3] codes, float[1, 2, 3, 4, 5] volume, float[2, 3, 4] line",
        [
            "Resize(codes, None, [2.0, 1.5])",
            "Resize(volume, None, [1.0, 1.0, 2.0, 1.5, 0.5], mode='linear')",
            "Resize(line, None, [1.0, 1.0, 2.5], mode='linear')",
        ],
    ),
    "opset 10": Table(
        "float[1, 2, 5, 4] x",
        ["Resize(x, [1.0, 1.0, 0.6, 2.5])", "Resize(x, [1.0, 1.0, 2.0, 2.0], mode='linear')"],
        opset=10,
    ),
    "opset 7": Table("float[1, 2, 5, 4] x", ["Upsample(x, scales=[1.0, 1.0, 2.0, 1.5])"], opset=7),
    "antialiased": Table(
        "float[1, 2, H, W] x",
        [
            "Resize(x, None, None, [1, 2, 7, 5], mode='cubic', antialias=1)",
            "Resize(x, None, [1.0, 1.0, 1.0, 0.6], mode='linear', antialias=1, exclude_outside=1)",
        ],
        sizes={"H": [4], "W": [37]},
    ),
    "left to ONNX Runtime": Table(
        "float[1, 2, 5, 4] x",
        [
            "Resize(x, None, [1.0, 1.0, 0.5, 0.5], coordinate_transformation_mode='align_corners')",
        ],
        fallback_nodes=1,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("resize", TABLES)


def test_repeating_pixels_is_a_view_that_a_convolution_reads_through(device):
    model = parse(
        """
        g (float[1, 8, H, W] x) => (float[1, 4, ?, ?] y) {
            large = Resize(x, "", twice)
            y = Conv<pads = [1, 1, 1, 1]>(large, w)
        }""",
        twice=np.float32([1, 1, 2, 2]),
        w=random(4, 8, 3, 3),
    )
    assert regions(model) == [("conv", ["Resize", "Conv"])]
    assert_matches_reference(model, device, launches=1, H=[1, 5], W=[3, 6])


@pytest.mark.parametrize(
    "case",
    [
        "Resize(x, None, [1.0, 1.0, 0.7, 0.3333333], mode='linear')",
        "Resize(x, None, [1.0, 1.0, 1.2345678, 0.9])",
        "Resize(x, None, None, [9, 9], axes=[2, 3], keep_aspect_ratio_policy='not_smaller')",
        "Resize(x, None, None, Cast(Floor(Mul(Cast(Shape(x), to=1), [1.0, 1.0, 0.7, 1.1])), to=7))",
        "Pad(x, Concat([0, 0, 0, 0], Cast(Ceil(Div(Cast(Shape(x), to=1), 3.0)), to=7), axis=0))",
        "Add(x, Range(0.0, Cast(Gather(Shape(x), 3), to=1), 1.0))",
    ],
)
def test_a_size_that_is_rounded_from_a_float_is_not_compiled_in(case, device):
    heights = list(range(11, 41))
    sizes = {"H": heights, "W": [3 * height + 1 for height in heights]}
    session = Table("float[1, 1, H, W] x", [case], sizes=sizes).check(device)
    assert session.stats.kernels <= 8


def test_floats_that_decide_a_shape_can_be_outputs_and_conditions(device):
    half = "Mul(Cast(Shape(x), to=1), 0.5)"
    cases = [half, f"Tile(x, Cast(Where(Less({half}, 2.0), {half}, Sqrt({half})), to=7))"]
    Table("float[N] x", cases, sizes={"N": [2, 3, 4, 9, 8, 7]}).check(device)
