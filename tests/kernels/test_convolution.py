"""The gather loader, for the channels-first image of a first convolution."""

import numpy as np
import pytest

from onnxfuse._targets.cuda.codegen.gemm.config import GEMM_CONFIGS
from tests.kernels.inspection import ARITHMETICS, calls_of, forced_gemm, last_calls, planned, shown
from tests.support import assert_matches_reference, parse, random, random_feeds

STEM = "strides = [2, 2], pads = [1, 3, 1, 1]"


def convolution(image, filters, attributes, arithmetic="fp32", before="x = Identity(image)"):
    element, dtype, _ = ARITHMETICS[arithmetic]
    result = ", ".join("?" * len(filters))
    return parse(
        f"""
        g ({element}[{image}] image) => ({element}[{result}] y) {{
            {before}
            y = Conv<{attributes}>(x, w)
        }}""",
        w=random(*filters, dtype=dtype),
    )


def source_of(session):
    """The last kernel's own text, without its headers."""
    return last_calls(session)[-1].source.partition('extern "C"')[2]


@pytest.mark.parametrize(
    ("precision", "arch", "width", "load"),
    [
        ("fp32", "sm_80", 12, "load_if<2>"),
        ("tf32", "sm_90a", 12, "load_if<2>"),
        ("fp16", "sm_75", 13, "load_if<1>"),
    ],
)
def test_neighbouring_taps_share_a_load_where_lines_are_aligned(precision, arch, width, load):
    model = convolution("N, 3, H, W", (24, 3, 3, 5), STEM)
    session = assert_matches_reference(model, "emulator", precision, 1, arch=arch, N=2, H=11, W=width)
    assert "gather_loader" in source_of(session)
    assert load in source_of(session)


def test_a_pixel_that_is_loaded_along_reaches_only_its_own_windows(ptx_device):
    image = random(1, 3, 16, 16)
    image[0, 1, 4, 4], image[0, 2, 12, 11] = np.nan, np.inf
    model = convolution("1, 3, 16, 16", (8, 3, 3, 3), "strides = [2, 2], pads = [1, 1, 1, 1]")
    session = assert_matches_reference(model, ptx_device, "fp16", 1, feeds={"image": image})
    assert "load_if<2>" in source_of(session)


@pytest.mark.parametrize(
    ("image", "filters", "attributes", "arithmetic"),
    [
        ("2, 1, 5, 6, 12", (8, 1, 2, 3, 3), "strides = [1, 2, 4], dilations = [2, 1, 2]", "tf32"),
        ("2, 6, 9, 8", (10, 3, 3, 2), "group = 2, pads = [1, 0, 1, 1]", "tf32"),
        ("2, 24, 37", (8, 24, 3), "pads = [1, 1]", "fp16"),
        ("1, 3, 17, 32", (8, 3, 13, 16), "strides = [4, 4], pads = [0, 3, 0, 2]", "fp16"),
    ],
    ids=["3-D and dilated", "grouped", "many channels", "long K"],
)
def test_a_channels_first_image_is_gathered(ptx_device, image, filters, attributes, arithmetic):
    model = convolution(image, filters, attributes, arithmetic)
    session = assert_matches_reference(model, ptx_device, ARITHMETICS[arithmetic][2], 1)
    assert "gather_loader" in source_of(session)


@pytest.mark.parametrize("config", [GEMM_CONFIGS[2], GEMM_CONFIGS[-2]], ids=shown)
def test_a_stem_keeps_its_prologue_with_split_k(ptx_device, config):
    model = convolution("2, 3, 20, 16", (8, 3, 5, 5), STEM, before="x = Abs(image)")
    with forced_gemm(config, split=True):
        session = assert_matches_reference(model, ptx_device, "fp16", 1)
    assert "gather_loader" in source_of(session)


def test_a_quantized_stem_is_padded_with_its_zero_point(ptx_device):
    model = parse(
        f"""
        g (uint8[2, 3, 12, 16] x) => (int32[2, 8, 6, 8] y) {{
            y = ConvInteger<{STEM}>(x, w, zero)
        }}""",
        w=random(8, 3, 3, 5, dtype=np.uint8),
        zero=np.uint8(5),
    )
    assert "gather_loader" in source_of(assert_matches_reference(model, ptx_device, launches=1))


def test_a_patch_embedding_is_copied_in_whole_vectors(ptx_device):
    model = convolution("N, 3, 32, 48", (16, 3, 16, 16), "strides = [16, 16]")
    assert "copy_async<4>" in source_of(assert_matches_reference(model, ptx_device, "tf32", 1, N=2))


@pytest.mark.parametrize(("channels", "is_gathered"), [(3, True), (21, False)])
def test_a_channels_last_image_is_gathered_only_if_its_pixels_share_sectors(channels, is_gathered):
    turned = "x = Transpose<perm = [0, 3, 1, 2]>(image)"
    model = convolution(f"2, 9, 8, {channels}", (8, channels, 3, 3), STEM, before=turned)
    (call,) = calls_of(*planned(model, random_feeds(model), precision="fp16"))
    assert ("gather_loader" in call.source) == is_gathered
