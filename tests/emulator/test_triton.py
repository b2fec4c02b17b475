"""The emulator runs PTX that another compiler wrote, and that is known to work on hardware."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.devices import tensor_map
from tests.emulator.triton_launch import launch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

# Either default will do.
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@triton.jit
def matmul(a, b, c, rows, columns, depth, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + row * depth + k[None, :], (row < rows) & (k[None, :] < depth), 0.0)
        right = tl.load(b + k[:, None] * columns + column, (k[:, None] < depth) & (column < columns), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + row * columns + column, total, (row < rows) & (column < columns))


@triton.jit
def matmul_of_bytes(a, b, c, rows, columns, depth, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + row % rows * depth + k[None, :])
        right = tl.load(b + k[:, None] + column % columns * depth)
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + row * columns + column, total, (row < rows) & (column < columns))


@triton.jit
def matmul_by_tma(a, b, c, depth, TILE: tl.constexpr, STEP: tl.constexpr, TRANSPOSED: tl.constexpr):
    top, left = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, STEP):
        if TRANSPOSED:
            total = tl.dot(a.load([k, top]).T, b.load([k, left]), total)
        else:
            total = tl.dot(a.load([top, k]), b.load([left, k]).T, total)
    tl.store(c + (top + tl.arange(0, TILE)[:, None]) * 2 * TILE + left + tl.arange(0, TILE)[None, :], total)


@triton.jit
def convert(x, y, TILE: tl.constexpr):
    place = tl.arange(0, TILE)
    tl.store(y + place, tl.load(x + place).to(y.dtype.element_ty))


@triton.jit
def softmax(x, y, width, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    place = tl.program_id(0) * width + column
    values = tl.load(x + place, column < width, float("-inf"))
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(y + place, weights / tl.sum(weights, 0), column < width)


@triton.jit
def causal_attention(q, k, v, y, length, scale, TILE: tl.constexpr, WIDTH: tl.constexpr):
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    queries = tl.load(q + head + row[:, None] * WIDTH)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        key = start + tl.arange(0, TILE)
        scores = tl.dot(queries, tl.trans(tl.load(k + head + key[:, None] * WIDTH))) * scale
        scores = tl.where(key[None, :] <= row[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        values = tl.load(v + head + key[:, None] * WIDTH)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    tl.store(y + head + row[:, None] * WIDTH, total / mass[:, None])


def as_tensor_cores_see(array):
    if array.dtype == np.float32:
        array = (array.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return array.astype(np.float64)


def reference_softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("sizes", [(100, 80, 176), (70, 67, 45)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("capability", [80, 90])
def test_matmul(dtype, sizes, capability):
    rows, columns, depth = sizes
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape).astype(dtype) for shape in [(rows, depth), (depth, columns)])
    c = np.zeros((rows, columns), np.float32)
    ptx = launch(matmul, (2, 2, 1), [a, b, c, *map(np.int32, sizes)], capability, TILE=64, STEP=32)
    assert ("wgmma" if capability == 90 else "mma.sync") in ptx and ("cp.async" in ptx or depth % 16)
    np.testing.assert_allclose(c, as_tensor_cores_see(a) @ as_tensor_cores_see(b), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "step", "is_transposed"),
    [
        (np.float16, 64, False),
        (np.float16, 32, False),
        (np.float16, 16, False),
        (np.float32, 32, False),
        (ml_dtypes.bfloat16, 32, True),
    ],
)
def test_matmul_fed_by_tma(dtype, step, is_transposed):
    """With each swizzle, and with boxes that reach past the tensors on both axes."""
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal((count, 328)).astype(dtype) for count in (104, 80))
    box = (step, 64) if is_transposed else (64, step)
    maps = [tensor_map(x.T.copy() if is_transposed else x, box) for x in (a, b)]
    c = np.ones((128, 128), np.float32)
    ptx = launch(
        matmul_by_tma, (2, 2, 1), [*maps, c, np.int32(328)], 90, TILE=64, STEP=step, TRANSPOSED=is_transposed
    )
    assert all(word in ptx for word in ("wgmma", "cp.async.bulk.tensor", "mbarrier"))
    expected = np.pad(as_tensor_cores_see(a) @ as_tensor_cores_see(b).T, [(0, 24), (0, 48)])
    np.testing.assert_allclose(c, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("capability", "instruction"), [(80, "s32.s8.s8.s32"), (90, "k32.s32.s8.s8 ")])
def test_int8_matmul(capability, instruction):
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-128, 128, (count, 256), np.int8) for count in (100, 80))
    c = np.zeros((100, 80), np.int32)
    ptx = launch(
        matmul_of_bytes, (2, 2, 1), [a, b, c, *np.int32([100, 80, 256])], capability, TILE=64, STEP=64
    )
    assert instruction in ptx
    np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int).T)


def test_fp8_matmul():
    generator = np.random.default_rng(0)
    a = generator.standard_normal((100, 256)).astype(ml_dtypes.float8_e4m3fn)
    b = generator.standard_normal((80, 256)).astype(ml_dtypes.float8_e5m2)
    c = np.zeros((100, 80), np.float32)
    ptx = launch(matmul_of_bytes, (2, 2, 1), [a, b, c, *np.int32([100, 80, 256])], 89, TILE=64, STEP=64)
    assert "f32.e4m3.e5m2.f32" in ptx
    exact = as_tensor_cores_see(a) @ as_tensor_cores_see(b).T
    # Each of the 8 instructions along the depth may lose the last place of a short sum.
    np.testing.assert_allclose(c, exact, rtol=0, atol=8 * 2**-13 * np.abs(exact).max())


def test_fp8_conversions():
    x = 50 * np.random.default_rng(0).standard_normal(1024, np.float32)
    narrow, wide = np.zeros(1024, ml_dtypes.float8_e4m3fn), np.zeros(1024, np.float16)
    assert "e4m3x2.f32" in launch(convert, (1, 1, 1), [x, narrow], 89, TILE=1024)
    assert "f16x2.e4m3x2" in launch(convert, (1, 1, 1), [narrow, wide], 89, TILE=1024)
    np.testing.assert_array_equal(wide, x.astype(narrow.dtype).astype(np.float16))


@pytest.mark.parametrize("width", [1024, 781, 20])
def test_softmax(width):
    x = 4 * np.random.default_rng(0).standard_normal((9, width), np.float32)
    y = np.zeros_like(x)
    launch(softmax, (9, 1, 1), [x, y, np.int32(width)], TILE=triton.next_power_of_2(width))
    np.testing.assert_allclose(y, reference_softmax(x.astype(np.float64)), rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float32, 5e-3)])
@pytest.mark.parametrize(("capability", "width"), [(80, 32), (90, 32), (90, 128)])
def test_attention(dtype, tolerance, capability, width):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 192, width)).astype(dtype)
    y, scale = np.zeros_like(q), np.float32(width**-0.5)
    ptx = launch(
        causal_attention, (3, 2, 1), [q, k, v, y, np.int32(192), scale], capability, TILE=64, WIDTH=width
    )
    assert ("wgmma" in ptx) == (capability == 90)
    q, k, v = map(as_tensor_cores_see, (q, k, v))
    scores = np.where(np.tri(192, dtype=bool), scale * q @ k.transpose(0, 2, 1), -np.inf)
    np.testing.assert_allclose(y, reference_softmax(scores) @ v, rtol=0, atol=tolerance)
