"""Convolutions whose image TMA loads in im2col mode."""

from dataclasses import replace

import numpy as np
import pytest

from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.codegen.gemm.config import WGMMA_GEMM_CONFIGS
from onnxfuse._targets.cuda.codegen.gemm.template import GemmTemplate
from tests.kernels.inspection import ARITHMETICS, forced_gemm, planned, shown
from tests.kernels.test_convolution import convolution, source_of
from tests.kernels.test_persistent_gemm import PING_PONG, SMALL_SPLIT, few_blocks  # noqa: F401
from tests.support import assert_matches_reference, parse, random, random_feeds

SMALL_WGMMA = WGMMA_GEMM_CONFIGS[-2]
LOPSIDED = "pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]"


def channels_last(image, filters, attributes, arithmetic="fp16", then="x = Identity(turned)"):
    perm = [0, len(filters) - 1, *range(1, len(filters) - 1)]
    return convolution(
        image, filters, attributes, arithmetic, f"turned = Transpose<perm = {perm}>(image) {then}"
    )


def maps_of(model, distrusted=(), **sizes):
    """The im2col part of each tensor map that has one, in a wgmma kernel. Nothing is compiled."""
    partition, hints = planned(model, random_feeds(model, N=2, **sizes), arch="sm_90a")
    old = partition.specializers[-1].generator
    template = GemmTemplate(old.kernel, old.layouts, replace(old.arch, distrusted=frozenset(distrusted)))
    (launch,) = (
        template.generate(template.select(SizeGuards(hints), Schedule(SMALL_WGMMA, 1))).at(hints).launches
    )
    return [tuple(x.im2col) for x in launch.tensor_maps if x.im2col]


@pytest.mark.parametrize(
    ("image", "filters", "attributes", "arithmetic", "sizes"),
    [
        ("N, H, W, 128", (8, 128, 3, 2), LOPSIDED, "fp16", {"N": [3, 1], "H": [9, 10], "W": [7, 2]}),
        (
            "1, L, 64",
            (8, 32, 4),
            'group = 2, strides = [3], auto_pad = "SAME_LOWER"',
            "tf32",
            {"L": [203, 7]},
        ),
        ("2, 4, 5, 6, 32", (8, 32, 2, 3, 2), "pads = [1, 0, 0, 0, 2, 1], strides = [1, 2, 3]", "tf32", {}),
        ("3, 10, 9, 72", (8, 72, 1, 1), "strides = [2, 2]", "fp16", {}),
    ],
    ids=["2-D", "1-D in groups", "3-D", "strided 1x1 with a ragged K"],
)
def test_tiles_cross_lines_and_images(hopper, image, filters, attributes, arithmetic, sizes):
    model, precision = channels_last(image, filters, attributes, arithmetic), ARITHMETICS[arithmetic][2]
    with forced_gemm(SMALL_WGMMA, split=True):
        session = assert_matches_reference(model, hopper, precision, 1, arch="sm_90a", **sizes)
    assert "im2col_loader" in source_of(session)


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize(
    ("config", "arithmetic"), [(replace(PING_PONG, cluster=2), "fp16"), (SMALL_SPLIT, "fp32")], ids=shown
)
def test_a_persistent_block_loads_several_tiles(hopper, config, arithmetic):
    """There are five, so one block of the last cluster starts past the only image."""
    model = channels_last("1, 45, 27, 64", (8, 64, 3, 2), LOPSIDED, arithmetic)
    image = random(1, 45, 27, 64, dtype=ARITHMETICS[arithmetic][1])
    image[0, 20, 0, 5] = np.inf
    with forced_gemm(config):
        session = assert_matches_reference(model, hopper, launches=1, feeds={"image": image}, arch="sm_90a")
    assert "im2col_loader" in source_of(session)


def test_codes_are_loaded_too(hopper):
    model = parse(
        f"""
        g (int8[2, 9, 7, 128] image) => (int32[?, ?, ?, ?] y) {{
            x = Transpose<perm = [0, 3, 1, 2]>(image)
            y = ConvInteger<{LOPSIDED}>(x, w)
        }}""",
        w=random(8, 128, 3, 2, dtype=np.int8),
    )
    with forced_gemm(SMALL_WGMMA):
        assert "im2col_loader" in source_of(
            assert_matches_reference(model, hopper, launches=1, arch="sm_90a")
        )


def test_the_corners_are_those_of_cutlass_with_the_width_first():
    """There, lower is -pad_before, and upper is pad_after - (taps - 1) * dilation."""
    model = channels_last("N, H, W, 64", (64, 64, 3, 3), LOPSIDED)
    assert maps_of(model, H=14, W=13) == [((0, -1), (-3, 0), (1, 2))]
    assert maps_of(model, [Family.IM2COL], H=14, W=13) == []


@pytest.mark.parametrize(
    ("channels", "within", "beyond"),
    [
        (64, "strides = [1, 8]", "strides = [1, 9]"),
        (64, "pads = [0, 128, 0, 0]", "pads = [0, 129, 0, 0]"),
        (64, "pads = [0, 0, 0, 128]", "pads = [0, 0, 0, 129]"),
        (
            64,
            "pads = [0, 127, 0, 127], dilations = [1, 254]",
            "pads = [0, 128, 0, 128], dilations = [1, 256]",
        ),
        (96, "pads = [1, 1, 1, 1]", "pads = [1, 1, 1, 1]"),
    ],
)
def test_threads_copy_what_is_beyond_the_limits(channels, within, beyond):
    assert maps_of(channels_last("N, 24, 40, 64", (64, 64, 2, 2), within))
    assert not maps_of(channels_last(f"N, 24, 40, {channels}", (64, channels, 2, 2), beyond))


def test_threads_copy_a_crop_whose_padding_would_be_pixels():
    crop = """
        starts = Constant<value_ints = [1]>() ends = Constant<value_ints = [20]>()
        axes = Constant<value_ints = [3]>()
        x = Slice(turned, starts, ends, axes)"""
    assert maps_of(channels_last("N, 24, 24, 64", (64, 64, 3, 3), "pads = [1, 0, 1, 0]", then=crop))
    assert not maps_of(channels_last("N, 24, 24, 64", (64, 64, 3, 3), "pads = [1, 1, 1, 1]", then=crop))
