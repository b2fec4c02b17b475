"""wgmma, tensor copies and mbarriers: what Triton's kernels do not show, and a seeded bug of each kind."""

import re
from dataclasses import replace

import numpy as np
import pytest

from onnxfuse._emulator import SanitizerError
from tests.emulator.devices import assert_same_bits, emulate, kernel, tensor_map
from tests.emulator.hopper import LAUNCH, PREAMBLE

PRODUCT = """
    for (int i = t; i < 576; i += 128) s[i] = x[i];
    publish(); __syncthreads();
    float d[4] = {9, 9, 9, 9};
    begin(); multiply(d, 0, 512); commit(); finish<0>();
    __syncthreads(); s[512 + t % 64] = 0;
    for (int i = 0; i < 4; ++i) y[t / 32 * 128 + t % 32 * 2 + i / 2 * 64 + i % 2] = d[i];"""
COPY = """
    if (t == 0) init(0, 1);
    __syncthreads();
    if (t == 0) expect(0, 512), copy(0, map, -4, 3);
    wait(0, 0);
    y[t] = s[t];"""


def run_product(run, body):
    left, right = np.arange(512, dtype=np.float32).reshape(64, 8), np.float32(np.arange(64).reshape(8, 8) % 7)
    cores = np.concatenate([left, right]).reshape(9, 8, 2, 4).transpose(0, 2, 1, 3).copy()
    y = np.zeros((64, 8), np.float32)
    run(kernel("const unsigned* x, float* y", body, PREAMBLE), cores, y, **LAUNCH)
    np.testing.assert_array_equal(y, left @ right.T)


def run_copy(body, x, **changes):
    y = np.ones((8, 16), np.float32)
    source = kernel("const __grid_constant__ Map map, unsigned* y", body, PREAMBLE)
    counters = emulate(source, replace(tensor_map(x, (8, 16)), **changes), y, **LAUNCH)
    return y, counters


def seeded(body, right, wrong):
    assert body.count(right) == 1
    return body.replace(right, wrong)


def test_unswizzled_operands_and_sums_that_are_not_kept(run):
    run_product(run, PRODUCT)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("publish();", "", "no fence.proxy.async"),
        ("publish(); __syncthreads();", "publish();", "shared-race|uninitialized"),
        ("begin();", "", "no wgmma.fence"),
        ("__syncthreads(); s[", "s[", "shared-race"),
        (
            "finish<0>();",
            "finish<1>(); __syncthreads(); s[t] = 1; __syncthreads(); finish<0>();",
            "overwritten",
        ),
        (
            "commit(); finish<0>();",
            "finish<0>(); __syncthreads(); s[t] = 1; commit(); finish<0>();",
            "overwritten",
        ),
        ("0, 512", "0, 4096 + 224", "uninitialized|out-of-bounds"),
        ("0, 512", "t % 2 * 64, 512", "another matrix descriptor"),
    ],
)
def test_faults_around_a_product(right, wrong, message):
    with pytest.raises(SanitizerError, match=message):
        run_product(emulate, seeded(PRODUCT, right, wrong))


def test_a_tensor_copy_fills_what_is_outside_with_zeros_and_counts_what_it_reads():
    x = np.arange(48, dtype=np.float32).reshape(6, 8) + 1
    y, counters = run_copy(COPY, x)
    np.testing.assert_array_equal(y, np.pad(x[3:], [(0, 5), (4, 4)]))
    assert counters.load_sectors == 3


def test_a_tensor_copy_rounds_to_the_nearest_even_tf32():
    x = np.zeros((6, 8), np.uint32)
    x[3, :6] = 0x3F801000, 0x3F803000, 0x3F801001, 0xBF800FFF, 0x7F800000, 0x7F7FFFFF
    y, _ = run_copy(COPY, x.view(np.float32), rounds_to_tf32=True)
    expected = [0x3F800000, 0x3F804000, 0x3F802000, 0xBF800000, 0x7F800000, 0x7F800000]
    assert_same_bits(y[0, 4:10].view(np.uint32), expected)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("wait(0, 0);", "__syncthreads();", "unfinished-copy"),
        ("wait(0, 0);", "wait(0, 1);", "deadlock"),
        ("wait(0, 0);", "if (t < 32) wait(0, 0);", "no wait for its mbarrier"),
        ("wait(0, 0);", "return;", "the block ends before"),
        ("expect(0, 512)", "expect(0, 528)", "deadlock"),
        (
            "expect(0, 512), copy(0, map, -4, 3);",
            "expect(0, 512), copy(128, map, 0, 0), copy(0, map, 0, 0);",
            "barrier-phase",
        ),
        ("__syncthreads();", "", "shared-race"),
        ("if (t == 0) init(0, 1);", "s[4096 + t] = 0;", "holds no mbarrier"),
        ("copy(0,", "copy(16,", "misaligned"),
        (
            "y[t] = s[t];",
            "y[t] = s[t]; if (t == 127) expect(0, 512), copy(0, map, 0, 0); wait(0, 1);",
            "shared-race",
        ),
    ],
)
def test_faults_around_a_copy(right, wrong, message):
    with pytest.raises(SanitizerError, match=message):
        run_copy(seeded(COPY, right, wrong), np.ones((6, 8), np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": (40,)}, "strides that are multiples of 16"),
        ({"box": (16, 257)}, "box sizes from 1 to 256"),
        ({"swizzle_bytes": 32}, "as long as the swizzle"),
        ({"extents": (8, 7)}, "out-of-bounds"),
    ],
)
def test_faults_in_a_tensor_map(change, message):
    with pytest.raises(SanitizerError, match=re.escape(message)):
        run_copy(COPY, np.ones((6, 8), np.float32), **change)
