"""Triton's and Gluon's code for Hopper runs with no finding, and gives one once it is broken."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from onnxfuse._emulator import Im2col, SanitizerError
from tests.emulator.devices import constant, tensor_map
from tests.emulator.triton_launch import launch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
gluon = pytest.importorskip("triton.experimental.gluon")
gl = pytest.importorskip("triton.experimental.gluon.language")
hopper = pytest.importorskip("triton.experimental.gluon.language.nvidia.hopper")
mbarrier, tma = hopper.mbarrier, hopper.tma

# Either default will do.
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@triton.jit
def persistent_matmul(a, b, c, tiles, depth, TILE: tl.constexpr, SPECIALIZED: tl.constexpr):
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=SPECIALIZED):
        top, left = tile // 2 * TILE, tile % 2 * TILE
        total = tl.zeros((TILE, TILE), tl.float32)
        for k in range(0, depth, 32):
            total = tl.dot(a.load([top, k]), b.load([left, k]).T, total)
        c.store([top, left], total.to(tl.float16))


@triton.jit
def scale_after_wait(weights, x, y):
    place = tl.program_id(0) * 128 + tl.arange(0, 128)
    weight = tl.load(weights + place)
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(y + place, weight * tl.load(x + place))


@triton.jit
def center(x, y, WIDTH: tl.constexpr):
    place = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + place)
    tl.store(y + place, values - tl.max(values, 0))


@gluon.jit
def produce(a, b, c, a_tiles, b_tiles, full, empty, steps):
    for i in range(steps):
        mbarrier.wait(empty.index(i % 2), i // 2 % 2 ^ 1)
        mbarrier.expect(full.index(i % 2), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [0, 64 * i], full.index(i % 2), a_tiles.index(i % 2))
        tma.async_load(b, [64 * i, 0], full.index(i % 2), b_tiles.index(i % 2))


@gluon.jit
def consume(a, b, c, a_tiles, b_tiles, full, empty, steps):
    total = gl.zeros((64, 64), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
    for i in range(steps):
        mbarrier.wait(full.index(i % 2), i // 2 % 2)
        total = hopper.warpgroup_mma(a_tiles.index(i % 2), b_tiles.index(i % 2), total)
        mbarrier.arrive(empty.index(i % 2))
    result = gl.allocate_shared_memory(gl.float16, [64, 64], c.layout, total.to(gl.float16))
    hopper.fence_async_shared()
    tma.async_store(c, [0, 0], result)
    tma.store_wait(0)


@gluon.jit
def specialized_matmul(a, b, c, steps):
    a_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], b.layout)
    full, empty = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for i in gl.static_range(2):
        mbarrier.init(full.index(i), 1)
        mbarrier.init(empty.index(i), 1)
    shared = (a, b, c, a_tiles, b_tiles, full, empty, steps)
    gl.warp_specialize([(consume, shared), (produce, shared)], [1], [24])


@gluon.jit
def sum_by_multicast(x, y, steps):
    tile = gl.allocate_shared_memory(gl.float16, [32, 64], x.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], [[1, 0]])
    total = gl.zeros((32, 64), gl.float16, layout)
    for i in range(steps):
        mbarrier.expect(full, x.nbytes_per_cta)
        tma.async_load(x, [32 * i, 0], full, tile, multicast=True)
        mbarrier.wait(full, i % 2, deps=[tile])
        total += tile.load(layout)
    rows = gl.arange(0, 32, gl.SliceLayout(1, layout))[:, None]
    gl.store(y + 64 * rows + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :], total)


@gluon.jit
def gather_tap(x, y, n, h, w):
    tile = gl.allocate_shared_memory(gl.float16, [32, 64], x.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.expect(full, x.block_type.nbytes)
    tma.async_load_im2col(x, [n, h, w, 0], [2, 1], full, tile)
    mbarrier.wait(full, 0)
    tma.async_store(y, [0, 0], tile)
    tma.store_wait(0)


SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


def small_integers(*shape):
    """Their sums and products are exact in float16."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)


def run_persistent(specialized=False, blocks=1, edit=str):
    a, b, c = small_integers(100, 160), small_integers(72, 160), np.zeros((100, 72), np.float16)
    arguments = [
        tensor_map(a, (64, 32)),
        tensor_map(b, (64, 32)),
        tensor_map(c, (64, 64)),
        *np.int32([4, 160]),
    ]
    constants = {"TILE": 64, "SPECIALIZED": specialized}
    ptx = launch(
        persistent_matmul, (2, 1, 1), arguments, 90, options={"num_ctas": blocks}, edit=edit, **constants
    )
    np.testing.assert_array_equal(c, np.float32(a) @ np.float32(b.T))
    return ptx


def run_specialized(edit=str):
    a, b, c = small_integers(64, 320), small_integers(320, 64), np.zeros((64, 64), np.float16)
    arguments = [*(tensor_map(x, (64, 64)) for x in (a, b, c)), np.int32(5)]
    ptx = launch(
        specialized_matmul, (1, 1, 1), arguments, 90, layout=SWIZZLED, options={"maxnreg": 128}, edit=edit
    )
    np.testing.assert_array_equal(c, np.float32(a) @ np.float32(b))
    return ptx


def run_multicast(edit=str):
    x, y = small_integers(96, 64), np.zeros((32, 64), np.float16)
    layout, arguments = replace(SWIZZLED, cga_layout=[[0, 0]]), [tensor_map(x, (32, 64)), y, np.int32(3)]
    ptx = launch(
        sum_by_multicast, (1, 1, 1), arguments, 90, layout=layout, options={"num_ctas": 2}, edit=edit
    )
    np.testing.assert_array_equal(y, x.reshape(3, 32, 64).sum(0))
    return ptx


def run_cluster_reduction(edit=str):
    x, y = np.random.default_rng(0).standard_normal((2, 3, 2048), np.float32)
    ptx = launch(center, (3, 1, 1), [x, y], 90, options={"num_ctas": 4}, edit=edit, WIDTH=2048)
    np.testing.assert_array_equal(y, x - x.max(1, keepdims=True))
    return ptx


def run_dependent(edit=str):
    weights, x, y = np.float32(small_integers(3, 256))
    arguments = [constant(weights), x, y]
    ptx = launch(scale_after_wait, (2, 1, 1), arguments, 90, options={"launch_pdl": True}, edit=edit)
    np.testing.assert_array_equal(y, weights * x)
    return ptx


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (run_persistent, "stmatrix .global.shared::cta.bulk_group wait_group.read"),
        (lambda: run_persistent(specialized=True), "setmaxnreg mbarrier.arrive.shared"),
        (lambda: run_persistent(blocks=2), ".reqnctapercluster barrier.cluster"),
        (run_specialized, "setmaxnreg.inc setmaxnreg.dec bar.sync"),
        (run_multicast, "multicast::cluster fence.mbarrier_init"),
        (run_cluster_reduction, "mapa shared::cluster"),
        (run_dependent, "griddepcontrol.wait"),
    ],
    ids=["stores", "specialized", "pairs", "gluon", "multicast", "reduction", "dependent"],
)
def test_it_is_right_and_uses(run, words):
    ptx = run()
    assert [word for word in words.split() if word not in ptx] == []


def test_im2col():
    """Tap (2, 1) of a 3 x 3 filter with a stride of 2 along W, and padding of 1 along H."""
    x, y = small_integers(3, 5, 9, 64), np.ones((32, 64), np.float16)
    im2col = Im2col(lower=(0, -1), upper=(-2, -1), traversal=(2, 1))
    maps = replace(tensor_map(x, (32, 64)), im2col=im2col), tensor_map(y, (32, 64))
    assert ".im2col" in launch(gather_tap, (1, 1, 1), [*maps, *np.int32([0, 1, 4])], 90, layout=SWIZZLED)
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), (3, 3), (1, 2))[:, :, ::2]
    np.testing.assert_array_equal(y, windows[..., 2, 1].reshape(-1, 64)[10:42])


@pytest.mark.parametrize(
    ("run", "removed", "finding"),
    [
        (run_persistent, r"cp\.async\.bulk\.wait_group", "unfinished-copy"),
        (run_specialized, r"fence\.proxy\.async", "shared-race.*fence.proxy.async"),
        (run_specialized, r"setmaxnreg\.dec", "registers"),
        (run_multicast, r"fence\.mbarrier_init", "shared-race.*fence.mbarrier_init"),
        (run_cluster_reduction, r"barrier\.cluster", "shared-race|uninitialized"),
        (run_dependent, r"griddepcontrol\.wait", "launch-race"),
    ],
)
def test_without_an_instruction(run, removed, finding):
    with pytest.raises(SanitizerError, match=f"^({finding})"):
        run(edit=lambda ptx: re.sub(rf"(@\S+\s+)?{removed}[^;]*;", "", ptx))
