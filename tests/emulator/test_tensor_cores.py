"""mma, ldmatrix and cp.async, with fragments laid out as the PTX ISA draws them."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from onnxfuse._emulator import Machine, SanitizerError
from onnxfuse._toolchain import compile_cuda
from tests.emulator.devices import emulate, kernel

GROUP, MEMBER = np.divmod(np.arange(32), 4)
MATMUL = (Path(__file__).parent / "matmul.cu").read_text()
ELEMENTS = {
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "s8": np.int8,
    "u8": np.uint8,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def fragments(matrix):
    """Each lane's registers of a matrix stored with k last: down the 8-row tiles, then along k."""
    words = np.ascontiguousarray(matrix).view(np.uint32)
    tiles = [(row, column) for column in range(0, words.shape[1], 4) for row in range(0, len(words), 8)]
    return np.stack([words[row + GROUP, column + MEMBER] for row, column in tiles], axis=1)


def mma(run, element, a, b, c, satfinite=False):
    """a @ b.T + c, by one instruction. `element` names one type, or A's and B's as in "u8.s8"."""
    types = (element.split(".") * 2)[:2]
    left, right = (fragments(x.astype(ELEMENTS[name])) for x, name in zip((a, b), types, strict=True))
    total, dtype = ("s32", np.int32) if types[0] in ("s8", "u8") else ("f32", np.float32)
    places = (GROUP[:, None] + [0, 0, 8, 8], 2 * MEMBER[:, None] + [0, 1, 0, 1])
    sums = np.ascontiguousarray(c[places], dtype)
    a_count, b_count = left.shape[1], right.shape[1]
    names = [f"%{4 + number}" for number in range(a_count + b_count)]
    inputs = [f'"r"(A[{a_count} * t + {i}])' for i in range(a_count)]
    inputs += [f'"r"(B[{b_count} * t + {i}])' for i in range(b_count)]
    modifiers = ".".join([*["satfinite"] * satfinite, total, *types, total])
    body = f"""
        asm("mma.sync.aligned.m16n8k{a.shape[1]}.row.col.{modifiers} {{%0, %1, %2, %3}},"
            "{{{", ".join(names[:a_count])}}}, {{{", ".join(names[a_count:])}}}, {{%0, %1, %2, %3}};"
            : "+r"(C[t].x), "+r"(C[t].y), "+r"(C[t].z), "+r"(C[t].w) : {", ".join(inputs)});"""
    arch = "sm_89" if types[0] in ("e4m3", "e5m2") else "sm_80"
    run(kernel("const unsigned* A, const unsigned* B, uint4* C", body), left, right, sums, arch=arch)
    result = np.zeros((16, 8), dtype)
    result[places] = sums
    return result


@pytest.mark.parametrize(
    ("element", "depth"), [("tf32", 8), ("f16", 8), ("f16", 16), ("bf16", 8), ("bf16", 16)]
)
def test_fragment_layouts(run, element, depth):
    generator = np.random.default_rng(0)
    a, b, c = (generator.integers(-50, 50, shape) / 4 for shape in [(16, depth), (8, depth), (16, 8)])
    assert (mma(run, element, a, b, c) == a @ b.T + c).all()


@pytest.mark.parametrize("depth", [16, 32])
@pytest.mark.parametrize("element", ["s8.s8", "s8.u8", "u8.s8", "u8.u8"])
def test_integer_fragment_layouts(run, element, depth):
    generator = np.random.default_rng(0)
    a, b = (
        generator.integers(0, 256, (count, depth)).astype(ELEMENTS[name]).astype(int)
        for count, name in zip((16, 8), element.split("."), strict=True)
    )
    c = generator.integers(-(2**30), 2**30, (16, 8))
    assert (mma(run, element, a, b, c) == a @ b.T + c).all()


def test_the_integer_fragments_of_sm_75(run):
    generator = np.random.default_rng(0)
    a, b = generator.integers(0, 256, (8, 16), np.uint8), generator.integers(-128, 128, (8, 16), np.int8)
    sums = generator.integers(-(2**30), 2**30, (8, 8), np.int32)
    expected = a.astype(int) @ b.astype(int).T + sums
    body = """asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(C[t].x), "+r"(C[t].y) : "r"(A[t]), "r"(B[t]));"""
    run(kernel("const unsigned* A, const unsigned* B, uint2* C", body), a, b, sums, arch="sm_75")
    assert (sums == expected).all()


@pytest.mark.parametrize("depth", [16, 32])
@pytest.mark.parametrize("satfinite", [False, True])
def test_an_integer_sum_wraps_unless_it_saturates(run, depth, satfinite):
    signs = np.array([1, -1] * 4)
    a, b = np.full((16, depth), 255), np.outer(signs, [127] * depth)
    c = np.outer(2**31 - 1 - 100_000 * np.arange(16), signs)
    exact = a @ b.T + c
    expected = exact.clip(-(2**31), 2**31 - 1) if satfinite else exact.astype(np.int32)
    assert (expected != exact).any() and (expected == exact).any()
    assert (mma(run, "u8.s8", a, b, c, satfinite) == expected).all()


@pytest.mark.parametrize(
    ("element", "depth"),
    [("e4m3.e4m3", 32), ("e4m3.e5m2", 32), ("e5m2.e4m3", 32), ("e5m2.e5m2", 32), ("e4m3.e5m2", 16)],
)
def test_fp8_fragment_layouts(run, element, depth):
    generator = np.random.default_rng(0)
    a, b, c = (generator.integers(-7, 8, shape) / 4 for shape in [(16, depth), (8, depth), (16, 8)])
    assert (mma(run, element, a, b, c) == a @ b.T + c).all()


@pytest.mark.parametrize(
    ("element", "column"), [("e4m3", [2**-9, 448, np.nan]), ("e5m2", [2**-16, -np.inf, np.nan])]
)
def test_subnormal_and_special_fp8(run, element, column):
    a = np.zeros((16, 32))
    a[:3, 0] = column
    np.testing.assert_array_equal(mma(run, element, a, np.ones((8, 32)), np.zeros((16, 8)))[:3, 0], column)


def test_an_fp8_sum_is_as_short_as_on_the_worst_hardware():
    a, b, c = np.full((16, 32), 1.5), np.eye(8, 32) * 2**-13, np.ones((16, 8))
    assert (mma(emulate, "e5m2", a, b, c) == 1 + 2**-13).all()


def test_fp8_needs_sm_89():
    body = 'asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(y[t]) : "f"(x));'
    ptx = compile_cuda(kernel("unsigned short* y, float x", body), "sm_89").ptx
    with pytest.raises(SanitizerError, match="fp8 instructions need sm_89"):
        Machine("sm_90").load(ptx.replace(".target sm_89", ".target sm_80"))


def test_tf32_inputs_lose_their_low_13_bits(run):
    almost = 1 + 2**-10 + (2**-10 - 2**-23)
    result = mma(run, "tf32", np.full((16, 8), almost), np.eye(8) * -almost, np.zeros((16, 8)))
    assert (result == -((1 + 2**-10) ** 2)).all()


@pytest.mark.parametrize("element", ["tf32", "f16"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_running_sum_is_truncated(run, element, sign):
    # The product is three quarters of the sum's last place, which rounding to nearest would keep.
    a, b, c = np.full((16, 8), sign * 0.75 * 2**-11), np.eye(8) * 2**-12, np.full((16, 8), sign)
    assert (mma(run, element, a, b, c) == sign).all()


def test_subnormal_and_special_halves(run):
    a = np.zeros((16, 8))
    a[:3, 0] = 2**-24, np.inf, np.nan
    result = mma(run, "f16", a, np.ones((8, 8)), np.zeros((16, 8)))
    np.testing.assert_array_equal(result[:4, 0], [2**-24, np.inf, np.nan, 0])


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(run, count, transposed):
    rows, loaded = np.arange(256, dtype=np.uint16).reshape(32, 8), np.zeros((32, count, 2), np.uint16)
    body = f"""
        __shared__ uint4 tile[32];
        tile[t] = rows[t];
        __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16"
            "{{{", ".join(f"%{i}" for i in range(count))}}}, [%{count}];"
            : {", ".join(f'"=r"(loaded[{count} * t + {i}])' for i in range(count))}
            : "r"(unsigned(__cvta_generic_to_shared(tile + t * 5 % 32))) : "memory");"""
    run(kernel("const uint4* rows, unsigned* loaded", body), rows, loaded)
    matrices = rows[np.arange(8 * count) * 5 % 32].reshape(count, 8, 8)
    expected = matrices.transpose(0, 2, 1) if transposed else matrices
    assert (loaded.transpose(1, 0, 2).reshape(count, 8, 8) == expected).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix(run, transposed):
    held, rows = np.arange(128, dtype=np.uint16).reshape(32, 2, 2), np.zeros((16, 8), np.uint16)
    body = f"""
        __shared__ uint4 tile[16];
        asm volatile("stmatrix.sync.aligned.m8n8.x2{".trans" * transposed}.shared.b16 [%2], {{%0, %1}};"
            :: "r"(held[2 * t]), "r"(held[2 * t + 1]),
               "r"(unsigned(__cvta_generic_to_shared(tile + t * 5 % 16))) : "memory");
        __syncwarp();
        if (t < 16) rows[t] = tile[t * 5 % 16];"""
    run(kernel("const unsigned* held, uint4* rows", body), held, rows, arch="sm_90")
    matrices = held.transpose(1, 0, 2).reshape(2, 8, 8)
    assert (rows.reshape(2, 8, 8) == (matrices.transpose(0, 2, 1) if transposed else matrices)).all()


@pytest.mark.parametrize(("cache", "size"), [("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)])
def test_a_short_copy_is_filled_with_zeros(run, cache, size):
    source, result = np.arange(1, 513).astype(np.uint8) | 1, np.full((32, size), 9, np.uint8)
    body = f"""
        __shared__ __align__(16) unsigned char tile[32][{size}];
        for (int i = 0; i < {size}; ++i) tile[t][i] = 255;
        __syncthreads();
        asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2; cp.async.wait_all;"
            :: "r"(unsigned(__cvta_generic_to_shared(tile[t]))), "l"(source + 16 * t), "r"(t % {size + 1})
            : "memory");
        for (int i = 0; i < {size}; ++i) result[{size} * t + i] = tile[t][i];"""
    run(kernel("const unsigned char* source, unsigned char* result", body), source, result)
    copied = np.arange(size) < np.arange(32)[:, None] % (size + 1)
    assert (result == source.reshape(32, 16)[:, :size] * copied).all()


def multiply(run, source, **options):
    generator = np.random.default_rng(0)
    a, b = (
        generator.standard_normal((128, 160), np.float32),
        generator.standard_normal((192, 160), np.float32),
    )
    c = np.zeros((128, 192), np.float32)
    launch = {"grid": (3, 2, 1), "block": (128, 1, 1), "shared_bytes": 49152}
    counters = run(source, a, b, c, np.int32(192), np.int32(160), **launch, **options)
    a, b = (((each.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for each in (a, b))
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.T, atol=2e-4, rtol=0)
    return counters


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_a_pipelined_product(run, arch):
    multiply(run, MATMUL, arch=arch)


def test_a_pipelined_product_is_counted_the_same_without_checks():
    counters = multiply(emulate, MATMUL)
    assert counters == multiply(emulate, MATMUL, checks=False)
    assert counters.tensor_core_instructions == 128 * 192 * 160 // (16 * 8 * 8)
    assert counters.load_sectors == 6 * 128 * 160 * 4 // 32
    assert counters.store_sectors == 128 * 192 * 4 // 32
    assert counters.bank_conflicts == 0
