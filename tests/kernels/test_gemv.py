"""Products of one to a few rows, which stream their right operand through registers."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._targets.cuda.codegen.gemm.config import GEMV_TILE_M, GEMV_TILE_N, gemv_config
from tests.kernels.inspection import (
    ARITHMETICS,
    assert_scheduled,
    counters_of,
    forced_gemm,
    last_calls,
)
from tests.kernels.test_gemm import product
from tests.ops.codes import INT4, UINT4, codes, scales
from tests.support import assert_matches_reference, parse, random, random_feeds


@pytest.mark.parametrize("is_weight", [True, False], ids=["weight", "input"])
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "bf16", "fp32", "int32"])
def test_ragged_columns_and_k(device, arithmetic, is_weight):
    element, dtype, precision = ARITHMETICS[arithmetic]
    weights = {"b": random(43, 1112, dtype=dtype), "c": random(43, dtype=dtype)} if is_weight else {}
    model, reference = product(element, transposed_b=True, **weights)
    session = assert_matches_reference(
        model, device, precision, 1, reference=reference, M=[1, 3, 4], N=43, K=1112
    )
    # The cpu's microkernels take any number of rows, so its GEMV is only for an operand that is computed.
    assert_scheduled(session, "GEMV", cpu_define="GEMV_M 0")


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("warps", [4, 8])
def test_warps_and_blocks_share_k(ptx_device, warps, split):
    model, reference = product("float16", transposed_b=True, b=random(40, 2056, dtype=np.float16))
    with forced_gemm(gemv_config(GEMV_TILE_M, GEMV_TILE_N, warps), split):
        assert_matches_reference(model, ptx_device, launches=1, reference=reference, M=[1, 8], N=40, K=2056)


def test_what_lies_past_k_is_never_multiplied(device):
    """The next row's infinity would make this row's sum NaN, even times zero."""
    model, reference = product("float", transposed_b=True)
    a = random(2, 24)
    a[1, 0] = np.inf
    assert_matches_reference(model, device, feeds={"a": a}, reference=reference, M=2, N=16, K=24)


def four_bit_siblings(spelling, element="float", block=32, depth=512):
    """A gate and its partner, which one epilogue combines, and a third product of another width."""
    dtype, weights, lines = ARITHMETICS["fp16" if element == "float16" else "fp32"][1], {}, []
    for seed, (name, columns) in enumerate({"gate": 72, "up": 72, "other": 40}.items()):
        if spelling.startswith("MatMulNBits"):
            weights[f"{name}_w"] = codes(np.uint8, columns, depth // block, block // 2, seed=seed)
            weights[f"{name}_s"] = scales(columns * depth // block, dtype=dtype, seed=seed)
            zeros = codes(np.uint8, columns * depth // block // 2, seed=seed)
            operator = (
                f"com.microsoft.MatMulNBits<K = {depth}, N = {columns}, bits = 4, block_size = {block}>"
            )
            line = f"{name} = {operator}(x, OPERANDS)"
        else:
            kind = UINT4 if "zeros" in spelling else INT4
            weights[f"{name}_w"] = codes(kind, depth, columns, seed=seed)
            weights[f"{name}_s"] = scales(depth // block, columns, dtype=dtype, seed=seed)
            zeros = codes(kind, depth // block, columns, seed=seed)
            operator = f"DequantizeLinear<axis = 0, block_size = {block}>"
            line = f"{name}_real = {operator}(OPERANDS) {name} = MatMul(x, {name}_real)"
        if "zeros" in spelling:
            weights[f"{name}_z"] = zeros
        lines.append(line.replace("OPERANDS", ", ".join(x for x in weights if x.startswith(name))))
    header = f"g ({element}[M, {depth}] x) => ({element}[M, 72] y, {element}[M, 40] other)"
    return parse(f"{header} {{ {' '.join(lines)} y = Mul(gate, up) }}", 21, **weights)


SPELLINGS = ["DequantizeLinear", "DequantizeLinear, zeros", "MatMulNBits", "MatMulNBits, zeros"]


@pytest.mark.parametrize(
    ("element", "precision"), [("float", "tf32"), ("float", "fp16"), ("float16", "tf32")]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.slow
def test_four_bit_siblings_share_a_gemv(device, spelling, element, precision):
    session = assert_matches_reference(four_bit_siblings(spelling, element), device, precision, 1, M=[20, 1])
    assert_scheduled(session, "GEMV", cpu_define="GEMV_M 1")


@pytest.mark.parametrize(
    ("element", "precision"), [("float", "tf32"), ("float", "fp16"), ("float16", "tf32")]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_four_bit_siblings_become_one_weight(ptx_device, spelling, element, precision):
    model = four_bit_siblings(spelling, element)
    (call,) = last_calls(assert_matches_reference(model, ptx_device, precision, 1, M=1))
    assert call.source.partition("__global__")[2].count("dequantize_int4<") == 1


@pytest.mark.parametrize("block", [16, 128])
@pytest.mark.parametrize("spelling", SPELLINGS[1::2])
def test_blocks_may_be_shorter_or_longer_than_a_load(device, spelling, block):
    assert_matches_reference(four_bit_siblings(spelling, block=block), device, launches=1, M=[20, 2])


def test_siblings_that_are_dequantized_differently_keep_their_own_arithmetic(device):
    model = parse(
        """
        g (float[M, 256] x) => (float[M, 32] y) {
            first = DequantizeLinear<axis = 0, block_size = 32>(a, a_scales)
            second = DequantizeLinear<axis = 0, block_size = 64>(b, b_scales)
            p = MatMul(x, first)
            q = MatMul(x, second)
            y = Mul(p, q)
        }""",
        21,
        a=codes(INT4, 256, 32),
        b=codes(INT4, 256, 32, seed=1),
        a_scales=scales(8, 32),
        b_scales=scales(4, 32),
    )
    assert_matches_reference(model, device, launches=1, M=[1, 20])


def test_the_weight_is_read_once():
    weight = random(256, 2048, dtype=np.float16)
    model, _ = product("float16", transposed_b=True, b=weight, c=weight[:, 0])
    session = onnxfuse.InferenceSession(model, "emulator")
    session.run(None, random_feeds(model, M=1, K=2048))
    assert weight.nbytes < 32 * counters_of(session).load_sectors < 1.05 * weight.nbytes
