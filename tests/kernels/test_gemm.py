"""The GEMM template, at every config, arithmetic and way of reading an operand."""

import itertools

import numpy as np
import pytest

import onnxfuse
from onnxfuse._targets.cuda.codegen.gemm.config import GEMM_CONFIGS
from onnxfuse._targets.cuda.codegen.gemm.problem import K_TILE_BYTES, GemmConfig, Mainloop
from tests.kernels.inspection import (
    ARITHMETICS,
    IllegalSchedule,
    counters_of,
    forced_gemm,
    last_calls,
    shown,
)
from tests.support import assert_matches_reference, parse, random, random_feeds

SMALLEST = min(GEMM_CONFIGS, key=lambda config: config.acc_per_thread)
# Its 128 accumulators for each thread leave too few registers to round, transpose or gather an operand.
LARGEST, *SMALLER = GEMM_CONFIGS


def product(element, transposed_a=False, transposed_b=False, **weights):
    """y = a b + c, with a reference that sums in double precision, and that knows every type."""
    a, b = "K, M" if transposed_a else "M, K", "N, K" if transposed_b else "K, N"
    model = parse(
        f"""
        g ({element}[{a}] a, {element}[{b}] b, {element}[N] c) => ({element}[M, N] y) {{
            y = Gemm<transA = {int(transposed_a)}, transB = {int(transposed_b)}>(a, b, c)
        }}""",
        **weights,
    )

    def reference(**feeds):
        a, b, c = map((feeds | weights).get, "abc")
        left, right = a.T if transposed_a else a, b.T if transposed_b else b
        return [(left.astype(np.float64) @ right.astype(np.float64) + c.astype(np.float64)).astype(a.dtype)]

    return model, reference


@pytest.mark.parametrize(
    ("config", "arithmetic"),
    [(LARGEST, "fp16"), (LARGEST, "tf32"), *itertools.product(SMALLER, ["tf32", "fp16", "fp32"])],
    ids=shown,
)
def test_every_config_handles_ragged_edges_with_and_without_split_k(ptx_device, config, arithmetic):
    element, dtype, precision = ARITHMETICS[arithmetic]
    tile_k = K_TILE_BYTES // np.dtype(dtype).itemsize
    model, reference = product(element, transposed_b=True)
    # Two tiles each way and a K that laps the pipeline, then less than one of each.
    sizes = {
        "M": [config.tile_m + 3, 1],
        "N": [config.tile_n + 8, 8],
        "K": [tile_k * (config.stages + 1) + 8, 16],
    }
    with forced_gemm(config):
        assert_matches_reference(model, ptx_device, precision, launches=1, reference=reference, **sizes)
    sizes = {"M": config.tile_m + 3, "N": config.tile_n - 8, "K": tile_k * 4 + 8}
    with forced_gemm(config, split=True):
        session = assert_matches_reference(
            model, ptx_device, precision, launches=1, reference=reference, **sizes
        )
    assert "split-K" in last_calls(session)[0].schedule


@pytest.mark.parametrize("config", SMALLER, ids=shown)
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16"])
def test_every_config_reads_operands_whose_k_is_the_outer_axis(ptx_device, config, arithmetic):
    element, _, precision = ARITHMETICS[arithmetic]
    model, reference = product(element, transposed_a=True)
    sizes = {"M": config.tile_m + 8, "N": config.tile_n + 8, "K": 71}
    with forced_gemm(config):
        assert_matches_reference(model, ptx_device, precision, launches=1, reference=reference, **sizes)


@pytest.mark.parametrize("config", SMALLER, ids=shown)
@pytest.mark.slow
def test_every_config_convolves_with_packed_weights_and_stores_channels_first(ptx_device, config):
    model = parse(
        """
        g (float[2, 9, 8, 12] image) => (float[2, 70, 9, 8] y) {
            x = Transpose<perm = [0, 3, 1, 2]>(image)
            y = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        }""",
        w=random(70, 12, 3, 3),
        b=random(70),
    )
    with forced_gemm(config):
        assert_matches_reference(model, ptx_device, "tf32", launches=1)


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (test_every_config_handles_ragged_edges_with_and_without_split_k, ["fp32"]),
        (test_every_config_reads_operands_whose_k_is_the_outer_axis, ["tf32"]),
        (test_every_config_reads_operands_whose_k_is_the_outer_axis, ["fp16"]),
        (test_every_config_convolves_with_packed_weights_and_stores_channels_first, []),
    ],
)
def test_the_largest_config_is_illegal_in_the_cases_that_leave_it_out(check, arguments):
    with pytest.raises(IllegalSchedule):
        check("emulator", LARGEST, *arguments)


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"tile_m": 80}, "powers of two"),
        ({"warps_m": 3}, "powers of two"),
        ({"tile_n": 96}, "tile_n is a power of two"),
        ({"warps_n": 8}, "at least 16x16"),
        ({"stages": 1}, "at least 2 stages"),
        ({"mainloop": Mainloop.WGMMA}, "64 whole rows"),
        ({"mainloop": Mainloop.WGMMA, "warps_m": 4, "warps_n": 1, "stages": 2}, "at least 3 stages"),
    ],
)
def test_a_config_that_the_templates_cannot_run_is_refused(fields, rule):
    with pytest.raises(ValueError, match=rule):
        GemmConfig(**{"tile_m": 64, "tile_n": 64, "warps_m": 2, "warps_n": 2, "stages": 3} | fields)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("transposed", [False, True])
def test_odd_sizes_are_read_element_by_element_in_every_type(device, arithmetic, transposed):
    element, _, precision = ARITHMETICS[arithmetic]
    model, reference = product(element, transposed, transposed)
    assert_matches_reference(model, device, precision, launches=1, reference=reference, M=37, N=19, K=75)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_packed_weight_and_split_k_work_in_every_type(ptx_device, arithmetic):
    element, dtype, precision = ARITHMETICS[arithmetic]
    model, reference = product(element, b=random(328, 24, dtype=dtype))
    with forced_gemm(SMALLEST, split=True):
        assert_matches_reference(
            model, ptx_device, precision, launches=1, reference=reference, M=37, N=24, K=328
        )


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16"])
def test_rows_of_two_or_four_elements_take_narrower_copies(device, arithmetic):
    element, _, precision = ARITHMETICS[arithmetic]
    model = parse(f"""
        g ({element}[3, 21, 38] a, {element}[3, 38, 20] b) => ({element}[3, 21, 20] y) {{
            y = MatMul(a, b)
        }}""")
    assert_matches_reference(model, device, precision, launches=1)


def test_integer_sums_are_exact_past_the_reach_of_a_double(device):
    model = parse("g (int64[5, 40] a, int64[40, 6] b) => (int64[5, 6] y) { y = MatMul(a, b) }")
    assert_matches_reference(model, device, feeds={"a": lambda shape: random(*shape, dtype=int) + 2**54})


def test_half_products_are_summed_in_single_precision(ptx_device):
    model, _ = product("float16")
    feeds = {"a": np.ones((1, 4096), np.float16), "b": np.ones((4096, 8), np.float16)}
    feeds["a"][0, 0] = 4096  # in float16, 4096 + 1 is 4096
    with forced_gemm(SMALLEST):
        (y,) = onnxfuse.InferenceSession(model, ptx_device).run(None, {**feeds, "c": np.ones(8, np.float16)})
    assert y.tolist() == [[8192] * 8]


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
def test_nan_and_infinity_stay_in_their_own_rows_and_columns(device, arithmetic):
    element, dtype, precision = ARITHMETICS[arithmetic]
    a, b = random(37, 75, dtype=dtype), random(75, 19, dtype=dtype)
    a[3, 0], a[36, 74], b[0, 18] = np.nan, np.inf, -np.inf
    model, reference = product(element)
    with np.errstate(invalid="ignore"):
        assert_matches_reference(model, device, precision, feeds={"a": a, "b": b}, reference=reference, N=19)


@pytest.mark.parametrize("constant", [None, "left", "right"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_tf32_rounds_each_operand_to_nearest(ptx_device, side, constant):
    place = 2.0**-10
    fractions = np.resize([0.25, 0.75, 1.4, 1.6, 1023.9], (16, 16))
    signs = np.resize([1, -1], (16, 16))
    operands = dict.fromkeys(["left", "right"], np.eye(16, dtype=np.float32))
    operands[side] = np.float32(signs * (1 + fractions * place))
    model = parse(
        "g (float[16, 16] left, float[16, 16] right) => (float[16, 16] y) { y = MatMul(left, right) }",
        **({constant: operands.pop(constant)} if constant else {}),
    )
    (y,) = onnxfuse.InferenceSession(model, ptx_device, "tf32").run(None, operands)
    np.testing.assert_array_equal(y, signs * (1 + fractions.round() * place))


@pytest.mark.parametrize("is_constant", [False, True])
def test_rounding_to_tf32_never_turns_a_nan_into_a_number(device, is_constant):
    nans = np.resize(np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800001]), (16, 16)).view(np.float32)
    model = parse(
        "g (float[16, 16] a, float[16, 16] b) => (float[16, 16] y) { y = MatMul(a, b) }",
        **({"b": nans} if is_constant else {}),
    )
    feeds = {"a": np.ones((16, 16), np.float32), **({} if is_constant else {"b": nans})}
    (y,) = onnxfuse.InferenceSession(model, device, "tf32").run(None, feeds)
    assert np.isnan(y[0]).tolist() == [True] * 16


@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "bf16", "fp32", "double"])
def test_tensor_cores_take_operands_unsplit_only_at_the_precisions_that_allow_it(arithmetic):
    element, _, precision = ARITHMETICS[arithmetic]
    model, _ = product(element)
    with forced_gemm(SMALLEST):
        session = onnxfuse.InferenceSession(model, "emulator", precision)
        session.run(None, random_feeds(model, M=37, N=19, K=75))
    count = counters_of(session).tensor_core_instructions
    assert (count > 0) == (arithmetic in ("tf32", "fp16", "bf16"))
