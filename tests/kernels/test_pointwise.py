"""The pointwise and window templates."""

import numpy as np
import pytest

import onnxfuse
from tests.kernels.inspection import ARITHMETICS, counters_of
from tests.support import assert_matches_reference, parse, random, random_feeds


@pytest.mark.parametrize("element", ["int8", "float16", "float", "double"])
def test_the_tail_after_the_last_whole_vector_is_computed(device, element):
    model = parse(f"g ({element}[N] x) => ({element}[N] y) {{ y = Abs(x) }}")
    assert_matches_reference(model, device, launches=1, N=[1, 3, 15, 17, 511, 513, 2047, 2049, 8, 2048, 2056])


def test_one_kernel_mixes_elements_of_every_width(device):
    model = parse("""
        g (bool[N] pick, int8[N] small, float16[N] half, double[N] wide)
          => (double[N] y, bool[N] sign, float16[N] z) <double zero = {0}> {
            a = Cast<to = 11>(small)
            b = Cast<to = 11>(half)
            picked = Where(pick, a, b)
            y = Mul(picked, wide)
            sign = Less(y, zero)
            z = Cast<to = 10>(picked)
        }""")
    assert_matches_reference(model, device, launches=1, N=[1, 517, 520])


def test_a_vector_may_straddle_the_rows_of_a_broadcast(device):
    model = parse("""
        g (float[M, N] x, float[N] column, float[M, 1] row) => (float[M, N] y) {
            sum = Add(x, column)
            y = Mul(sum, row)
        }""")
    assert_matches_reference(model, device, launches=1, M=[41, 41, 41, 8], N=[1, 7, 12, 6])


def test_a_vector_may_straddle_the_seams_of_views(device):
    model = parse("""
        g (float[5, 16] x, float[5, 3] z) => (float[7, 20] y)
          <int64[1] start = {1}, int64[1] end = {15}, int64[1] last = {1}, int64[4] pads = {1, 2, 1, 1}> {
            part = Slice(x, start, end, last)
            joined = Concat<axis = 1>(z, part)
            padded = Pad(joined, pads)
            y = Exp(padded)
        }""")
    assert_matches_reference(model, device, launches=1)


def test_whole_vectors_move_in_one_access_each():
    model = parse("g (float[1024] x) => (float[1024] y) { y = Relu(x) }")
    session = onnxfuse.InferenceSession(model, "emulator")
    session.run(None, random_feeds(model))
    counters = counters_of(session)
    # Four floats a thread in narrower accesses would touch each sector several times.
    assert (counters.load_sectors, counters.store_sectors) == (128, 128)


WINDOWS = [
    "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>",
    "MaxPool<kernel_shape = [2, 3], strides = [2, 2], dilations = [2, 1], ceil_mode = 1>",
    "AveragePool<kernel_shape = [3, 2], pads = [2, 0, 1, 1]>",
    "AveragePool<kernel_shape = [3, 3], strides = [2, 3], pads = [1, 1, 1, 1], count_include_pad = 1>",
    'AveragePool<kernel_shape = [6, 6], auto_pad = "SAME_LOWER">',
    "GlobalMaxPool",
]


@pytest.mark.parametrize("window", WINDOWS)
def test_a_pool_ignores_or_counts_its_padding_as_told(device, window):
    model = parse(f"g (float[2, 3, H, W] x) => (float[2, 3, ?, ?] y) {{ y = {window}(x) }}")
    # All below zero, so that padding taken for a value shows.
    feeds = {"x": lambda shape: random(*shape) - 10}
    assert_matches_reference(model, device, launches=1, feeds=feeds, H=[7, 9], W=[9, 7])


@pytest.mark.parametrize("arithmetic", ["fp32", "fp16"])
@pytest.mark.parametrize("channels", [5, 16])
def test_windows_read_channels_last_images(device, arithmetic, channels):
    element, dtype, _ = ARITHMETICS[arithmetic]
    model = parse(
        f"""
        g ({element}[2, 9, 7, {channels}] image) => ({element}[2, 5, 4, {channels}] y) {{
            x = Transpose<perm = [0, 3, 1, 2]>(image)
            mixed = Conv<group = {channels}, pads = [1, 1, 1, 1]>(x, w, b)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(mixed)
            y = Transpose<perm = [0, 2, 3, 1]>(pooled)
        }}""",
        w=random(channels, 1, 3, 3, dtype=dtype),
        b=random(channels, dtype=dtype),
    )
    assert_matches_reference(model, device, launches=2)


def test_a_lookup_counts_negative_indices_from_the_end(device):
    model = parse("g (float[9, 12] table, int64[N] places) => (float[N, 12] y) { y = Gather(table, places) }")
    assert_matches_reference(model, device, launches=1, feeds={"places": np.arange(-9, 9)})
