"""TMA's stores, its im2col mode, and its copies of plain ranges."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from onnxfuse._emulator import Im2col, SanitizerError
from tests.emulator.devices import constant, tensor_map
from tests.emulator.hopper import run_with, with_each_bug

MAP = "const __grid_constant__ Map map"


def store_tiles(bug, prepare=np.asarray):
    """Two blocks store three 8 x 16 tiles each, through two buffers, into 21 rows of 27 words out of 32.

    As on an H100, the 28th word is written too, since it is in the same 16 bytes as the 27th.
    """
    body = """
        for (int i = 0; i < 3; ++i) {
            if (t == 0 && BUG(reuse_too_early)) finish_reading<2>(); else if (t == 0) finish_reading<1>();
            if (!BUG(only_the_issuer_has_waited)) __syncthreads();
            s[i % 2 * 128 + t] = 100 * (8 * i + t / 16) + 16 * b + t % 16;
            if (!BUG(no_proxy_fence)) publish();
            __syncthreads();
            if (t == 0) {
                store(map, BUG(overlap) ? 12 * b : 16 * b, 8 * i - BUG(negative_row), i % 2 * 128);
                commit_stores();
            }
        }
        if (t > 0 || BUG(no_wait_before_exit)) return;
        if (BUG(read_back_too_early)) finish_reading<0>(); else finish_stores();
        ASM("fence.proxy.async;" ::);
        init(0, 1), expect(0, 512), copy(256, map, 16 * b, 16), wait(0, 0);
        corner[b] = s[256];"""
    y, corner = prepare(np.full((22, 32), -1, np.int32)), np.zeros(2, np.int32)
    clipped = replace(tensor_map(y, (8, 16)), extents=(27, 21))
    run_with(bug, f"{MAP}, int* corner", body, clipped, corner, grid=(2, 1, 1))
    expected = 100 * np.arange(21)[:, None] + np.arange(28)
    np.testing.assert_array_equal(y, np.pad(expected, [(0, 1), (0, 4)], constant_values=-1))
    assert corner.tolist() == [1600, 1616]


test_tensor_stores = with_each_bug(
    store_tiles,
    reuse_too_early="shared-race.*overwritten",
    only_the_issuer_has_waited="shared-race",
    no_proxy_fence="shared-race.*no fence.proxy.async",
    overlap="global-race",
    negative_row="out-of-bounds",
    no_wait_before_exit="unfinished-copy.*the block ends",
    read_back_too_early="unfinished-copy.*has been waited for",
)


def test_a_tensor_store_needs_a_writable_tensor():
    with pytest.raises(SanitizerError, match=r"^read-only"):
        store_tiles(None, constant)


def copy_range(bug):
    body = """
        if (t) return;
        const int bytes = BUG(odd_size) ? 40 : 48;
        init(0, 1), expect(0, bytes);
        ASM("cp.async.bulk.prefetch.L2.global [%0], 4096;" :: "l"(x));
        ASM("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0+16], [%1+16], %2, [%3], policy; }" :: "r"(at(0)), "l"(x), "r"(bytes), "r"(mbarrier(0)));
        wait(0, 0);
        ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 48;"
            :: "l"(y + 4 * BUG(too_far)), "r"(at(4)));
        commit_stores(), finish_reading<0>();"""
    x, y = np.arange(16, dtype=np.int32), np.zeros(12, np.int32)
    run_with(bug, "int* x, int* y", body, x, y)
    np.testing.assert_array_equal(y, x[4:])


test_plain_ranges = with_each_bug(copy_range, odd_size="misaligned", too_far="out-of-bounds")


def gather_pixels(x, im2col, start, offsets, pixels=32):
    """`start` is the first pixel as (w, h, n), and `offsets` the filter's tap as (w, h)."""
    body = """
        if (t == 0) {
            init(0, 1), expect(0, 512);
            ASM("prefetch.tensormap [%0];" :: "l"(&map));
            ASM("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                " [%0], [%1, {4, %2, %3, %4}], [%5], {%6, %7};"
                :: "r"(at(0)), "l"(&map), "r"(a[0]), "r"(a[1]), "r"(a[2]),
                "r"(mbarrier(0)), "h"(short(a[3])), "h"(short(a[4])));
        }
        __syncthreads();
        wait(0, 0);
        y[t] = s[t];"""
    y = np.zeros((32, 4), np.int32)
    tensor = replace(tensor_map(x, (pixels, 4)), im2col=im2col)
    run_with(None, f"{MAP}, int* a, int* y", body, tensor, np.int32([*start, *offsets]), y)
    return y


IMAGES = np.arange(1, 1 + 2 * 7 * 6 * 8, dtype=np.int32).reshape(2, 7, 6, 8)
SAME = Im2col(lower=(-1, -1), upper=(-1, -1), traversal=(1, 1))


@pytest.mark.parametrize(("pads", "steps", "first"), [((1, 1), (1, 1), 27), ((2, 0), (2, 3), 3)])
def test_im2col_gives_a_column_of_the_convolution_matrix(pads, steps, first):
    """For a 3 x 3 filter. The pixels wrap into the next row and image, and are zero past the last."""
    (pad_w, pad_h), (step_w, step_h) = pads, steps
    padded = np.pad(IMAGES[..., 4:], [(0, 4), (pad_h, pad_h), (pad_w, pad_w), (0, 0)])
    windows = sliding_window_view(padded, (3, 3), (1, 2))[:, ::step_h, ::step_w]
    n, h, w = np.unravel_index(first, windows.shape[:3])
    im2col = Im2col(lower=(-pad_w, -pad_h), upper=(pad_w - 2, pad_h - 2), traversal=steps)
    for tap_h, tap_w in np.ndindex(3, 3):
        y = gather_pixels(IMAGES, im2col, (w * step_w - pad_w, h * step_h - pad_h, n), (tap_w, tap_h))
        np.testing.assert_array_equal(y, windows[..., tap_h, tap_w].reshape(-1, 4)[first : first + 32])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"im2col": replace(SAME, lower=(-129, 0))}, "corners from -128 to 127"),
        ({"im2col": replace(SAME, upper=(-7, 0))}, "a bounding box that is not empty"),
        ({"im2col": replace(SAME, traversal=(9, 1))}, "traversal strides from 1 to 8"),
        ({"im2col": replace(SAME, traversal=(1,))}, "for each spatial one"),
        ({"pixels": 1025}, "1 to 1024 pixels"),
        ({"start": (5, 0, 0)}, "outside the bounding box"),
        ({"offsets": (0, 256)}, "over 8 bits"),
    ],
)
def test_faults_in_im2col(change, message):
    with pytest.raises(SanitizerError, match=re.escape(message)):
        gather_pixels(IMAGES, **{"im2col": SAME, "start": (0, 0, 0), "offsets": (0, 0)} | change)
