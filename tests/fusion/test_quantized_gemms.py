"""Products of codes run on integer and fp8 tensor cores, and narrow weights stay narrow in memory."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._optimize import describe
from onnxfuse._targets.cuda.codegen.gemm.config import GEMM_CONFIGS, WGMMA_GEMM_CONFIGS, gemv_config
from onnxfuse._toolchain import compile_cuda
from tests.kernels.inspection import assert_scheduled, forced_gemm, last_calls, last_schedules, weights_of
from tests.ops.codes import E4M3, E5M2, INT4, UINT4, any_codes, codes, scales
from tests.support import assert_matches_reference, parse, random, refusals, regions

BYTES = {"int8": np.int8, "uint8": np.uint8}

INT8_MICROKERNEL = "K_PACK 4"


def integer_product(left="uint8", right="int8", constant=True):
    """With a zero point for each row and each column. ONNX Runtime has no kernel for that."""
    weights = {"b": codes(BYTES[right], 400, 40), "zb": codes(BYTES[right], 40)} if constant else {}
    model = parse(
        f"""
        g ({left}[M, 400] a, {right}[400, 40] b, {left}[M] za, {right}[40] zb) => (int32[M, 40] y) {{
            y = MatMulInteger(a, b, za, zb)
        }}""",
        **weights,
    )

    def reference(**feeds):
        a, b, za, zb = ((feeds | weights)[name].astype(np.int32) for name in ("a", "b", "za", "zb"))
        return [(a - za[:, None]) @ (b - zb)]

    feeds = {x.name: any_codes(BYTES[left if "a" in x.name else right]) for x in model.graph.input}
    return model, {"feeds": feeds, "reference": reference, "launches": 1}


@pytest.mark.parametrize("constant", [True, False], ids=["weight", "input"])
@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize("left", BYTES)
def test_bytes_of_either_sign_are_multiplied_exactly_on_tensor_cores(device, left, right, constant):
    model, checks = integer_product(left, right, constant)
    assert_scheduled(
        assert_matches_reference(model, device, M=[1, 37], **checks), "8 tensor cores", INT8_MICROKERNEL
    )


@pytest.mark.parametrize("config", GEMM_CONFIGS[1:5], ids=str)
@pytest.mark.parametrize("constant", [True, False], ids=["weight", "input"])
def test_each_split_of_k_takes_off_its_share_of_the_zero_points(ptx_device, config, constant):
    model, checks = integer_product(constant=constant)
    with forced_gemm(config, split=True):
        assert_matches_reference(model, ptx_device, M=config.tile_m + 3, **checks)


def quantized_convolution(channels=16, zero=-77, fed_zero=False):
    weights = {"w": codes(np.int8, 24, channels, 3, 3), "w_scales": scales(24), "bias": random(24)}
    return parse(
        f"""
        g (int8[N, {channels}, 7, 6] x, int8 zero) => (float[N, 24, 4, 6] y) <float scale = {{0.02}}> {{
            image = DequantizeLinear(x, scale, zero)
            filters = DequantizeLinear<axis = 0>(w, w_scales)
            sums = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(image, filters, bias)
            y = Relu(sums)
        }}""",
        **weights,
        **{} if fed_zero else {"zero": np.int8(zero)},
    )


@pytest.mark.parametrize(
    "options", [{}, {"zero": 0}, {"fed_zero": True}, {"channels": 3}], ids=lambda x: str(x or "plain")
)
def test_a_dequantized_convolution_pads_its_codes_with_the_zero_point(device, options):
    model = quantized_convolution(**options)
    assert regions(model) == [("conv", ["DequantizeLinear", "DequantizeLinear", "Conv", "Relu"])]
    session = assert_matches_reference(model, device, launches=1, feeds={"x": any_codes(np.int8)}, N=[1, 3])
    assert_scheduled(session, "i8 tensor cores", INT8_MICROKERNEL)


def two_convolutions():
    return parse(
        """
        g (uint8[2, 16, 6, 6] x) => (float[2, 16, 6, 6] y)
          <float scale = {0.0625}, float coarse = {16}, uint8 zero = {120}> {
            filters = DequantizeLinear(w, scale)
            image = DequantizeLinear(x, scale, zero)
            first = Conv<pads = [1, 1, 1, 1]>(image, filters)
            between = QuantizeLinear(first, coarse, zero)
            again = DequantizeLinear(between, coarse, zero)
            y = Conv<pads = [1, 1, 1, 1]>(again, filters)
        }""",
        w=codes(np.int8, 16, 16, 3, 3),
    )


def test_codes_pass_from_one_convolution_to_the_next(device):
    assert_matches_reference(two_convolutions(), device, launches=2, feeds={"x": any_codes(np.uint8)})


def test_the_next_convolution_reads_them_by_asynchronous_copies(ptx_device):
    session = assert_matches_reference(two_convolutions(), ptx_device, feeds={"x": any_codes(np.uint8)})
    assert "copy_or_fill<16>(to" in last_calls(session)[1].source


def siblings(second=np.uint8, constant=True):
    weights = {"u": codes(np.uint8, 48, 24), "v": codes(second, 48, 24, seed=1), "w": codes(np.uint8, 48, 10)}
    return parse(
        f"""
        g (uint8[M, 48] x, uint8[48, 24] u, {np.dtype(second)}[48, 24] v, uint8[48, 10] w)
          => (float[M, 24] gated, float[M, 10] other) <float scale = {{0.01}}, uint8 zero = {{99}}> {{
            real = DequantizeLinear(x, scale, zero)
            u_real = DequantizeLinear(u, u_scales, u_zeros)
            v_real = DequantizeLinear(v, scale)
            w_real = DequantizeLinear(w, scale, zero)
            gate = MatMul(real, u_real)
            up = MatMul(real, v_real)
            gated = Mul(gate, up)
            other = MatMul(real, w_real)
        }}""",
        u_scales=scales(24),
        u_zeros=codes(np.uint8, 24),
        **weights if constant else {},
    )


@pytest.mark.parametrize("constant", [True, False], ids=["weights", "inputs"])
def test_siblings_keep_their_own_scales_and_zero_points(device, constant):
    feeds = {"x": any_codes(np.uint8)}
    session = assert_matches_reference(
        siblings(constant=constant), device, launches=1, feeds=feeds, M=[1, 19]
    )
    assert_scheduled(session, "u8 tensor cores", INT8_MICROKERNEL)


def test_siblings_that_are_not_quantized_alike_stay_apart():
    assert any("the GEMMs are not quantized alike" in line for line in refusals(siblings(np.int8)))
    assert_matches_reference(siblings(np.int8), launches=2, M=5)


def test_a_sum_too_long_for_32_bits_is_taken_in_floats():
    model = parse("""
        g (uint8[1, K] a, uint8[K, 1] b) => (float[1, 1] y) <float scale = {0.5}> {
            left = DequantizeLinear(a, scale)
            right = DequantizeLinear(b, scale)
            y = MatMul(left, right)
        }""")
    feeds = dict.fromkeys("ab", lambda shape: np.full(shape, 255))
    expected = [np.float32([[40_000 * 127.5**2]])]
    assert_matches_reference(model, launches=1, feeds=feeds, reference=lambda **_: expected, K=40_000)


@pytest.mark.parametrize(("arch", "words"), [("sm_80", "f16 tensor cores"), ("sm_89", "e4m3 tensor cores")])
@pytest.mark.parametrize("right", [E4M3, E5M2])
def test_fp8_codes_use_the_tensor_cores_that_the_target_has(right, arch, words):
    model = parse(
        """
        g (float[M, 144] x) => (float[M, 24] y) <float scale = {0.125}> {
            a = QuantizeLinear<output_dtype = 17>(x, scale)
            left = DequantizeLinear(a, scale)
            right = DequantizeLinear(w, w_scales)
            y = MatMul(left, right)
        }""",
        21,
        w=(w := codes(right, 144, 24)),
        w_scales=scales(24),
    )

    def reference(x):
        return [(x * 8).astype(E4M3).astype(np.float32) / 8 @ (w.astype(np.float32) * scales(24))]

    assert words in last_schedules(
        assert_matches_reference(model, precision="tf32", reference=reference, arch=arch, M=[1, 37])
    )


@pytest.mark.parametrize(("arch", "rows"), [("sm_89", 1), ("sm_89", 70), ("sm_90a", 70)])
def test_fp8_sums_are_promoted_before_their_short_fractions_add_up(arch, rows):
    """Left in the tensor cores' 13 bits, a sum of this many positive terms falls short by half a percent."""
    a, w = (np.abs(random(*shape)).astype(E4M3) for shape in ((rows, 4096), (4096, 32)))
    model = parse(
        """
        g (float8e4m3fn[M, 4096] a) => (float[M, 32] y) <float scale = {1}> {
            left = DequantizeLinear(a, scale)
            right = DequantizeLinear(w, scale)
            y = MatMul(left, right)
        }""",
        21,
        w=w,
    )
    gemv, tiled = gemv_config(8, 32, 4), WGMMA_GEMM_CONFIGS[-2] if arch == "sm_90a" else GEMM_CONFIGS[4]
    with forced_gemm(gemv if rows == 1 else tiled):
        session = onnxfuse.InferenceSession(model, "emulator", "tf32", arch=arch)
        (y,) = session.run(None, {"a": a})
    assert "e4m3 tensor cores" in last_schedules(session)
    np.testing.assert_allclose(y, a.astype(np.float64) @ w.astype(np.float64), rtol=2e-4)


def blocked(dtype, zeros=False):
    return parse(
        f"""
        g (float[M, 512] x) => (float[M, 64] y) {{
            real = DequantizeLinear<axis = 0, block_size = 32>(w, w_scales{", w_zeros" * zeros})
            y = MatMul(x, real)
        }}""",
        21,
        w=codes(dtype, 512, 64),
        w_scales=scales(16, 64),
        **{"w_zeros": codes(dtype, 16, 64)} if zeros else {},
    )


def n_bits():
    return parse(
        """
        g (float[M, 512] x) => (float[M, 64] y) {
            y = com.microsoft.MatMulNBits<K = 512, N = 64, bits = 4, block_size = 32>(x, w, w_scales)
        }""",
        w=codes(np.uint8, 64, 16, 16),
        w_scales=scales(64 * 16),
    )


FOUR_BIT_MODELS = {"int4": blocked(INT4), "uint4": blocked(UINT4, zeros=True), "MatMulNBits": n_bits()}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("model", FOUR_BIT_MODELS.values(), ids=list(FOUR_BIT_MODELS))
def test_four_bit_weights_stay_two_to_a_byte(device, model, precision):
    session = assert_matches_reference(model, device, precision, launches=1, M=[1, 20])
    assert max(weight.nbytes for weight in weights_of(session)) == 512 * 64 // 2


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("model", FOUR_BIT_MODELS.values(), ids=list(FOUR_BIT_MODELS))
def test_neighbouring_four_bit_weights_share_a_load(ptx_device, model, precision):
    (call,) = last_calls(assert_matches_reference(model, ptx_device, precision, M=20))
    body = call.source.partition("__global__")[2]
    assert "[lane / 2]" in body or "dequantize_int4<" in body


def test_a_quantized_weight_is_not_widened_in_the_file():
    assert onnxfuse.optimize(blocked(INT4)).model.ByteSize() < 512 * 64


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.slow
def test_no_quantized_kernel_spills_at_sizes_that_fill_a_gpu(arch):
    large = [
        (integer_product(constant=False)[0], {"a": (2**17, 400)}),
        (siblings(), {"x": (2**17, 48)}),
        (quantized_convolution(), {"x": (4096, 16, 7, 6)}),
        (n_bits(), {"x": (2**17, 512)}),
    ]
    sources = [x for model, shapes in large for x in describe(model, arch, "fp16", shapes).kernels.values()]
    assert [compile_cuda(source, arch).spill_bytes for source in sources] == [0] * 4
