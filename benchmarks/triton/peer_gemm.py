"""Triton's GEMMs, in the manner of its tutorials and of TorchInductor's templates.

Sizes are compile-time constants, as TorchInductor has them for static shapes, but for the number of k-tiles:
a short loop would be unrolled away. Weights lie as torch.nn.Linear and a channels-last convolution keep them.
"""

import triton
import triton.language as tl


@triton.jit
def _grouped_tile(M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    tiles_m: tl.constexpr = (M + BM - 1) // BM
    group_tiles: tl.constexpr = 8 * ((N + BN - 1) // BN)
    group, within = tl.program_id(0) // group_tiles, tl.program_id(0) % group_tiles
    group_m = min(tiles_m - group * 8, 8)
    return (group * 8 + within % group_m) * BM, within // group_m * BN


@triton.jit
def _split_k_range(k_tiles, SPLITS: tl.constexpr):
    if SPLITS == 1:
        return 0, k_tiles
    else:
        per_split = (k_tiles + SPLITS - 1) // SPLITS
        return tl.program_id(1) * per_split, min((tl.program_id(1) + 1) * per_split, k_tiles)


@triton.jit
def _store(acc, y, bias, row, column, M: tl.constexpr, N: tl.constexpr, EPILOGUE: tl.constexpr):
    if EPILOGUE == "scale":
        acc = acc.to(tl.float32) * 2.0**-14
    elif EPILOGUE != "none":
        acc += tl.load(bias + column, column < N).to(tl.float32)[None, :]
        if EPILOGUE == "gelu":
            acc = 0.5 * acc * (1 + tl.erf(acc * 0.7071067811865476))
        else:
            acc = tl.maximum(acc, 0, tl.PropagateNan.ALL)
    tl.store(y + row[:, None] * N + column[None, :], acc, (row < M)[:, None] & (column < N)[None, :])


@triton.jit
def _fix_up_and_store(
    acc, y, bias, partials, counters, m0, n0, M, N, SPLITS: tl.constexpr, EPILOGUE: tl.constexpr
):
    """Split-K fix-up: of the blocks that share a tile, the last to arrive adds up their accumulators."""
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    row, column = m0 + tl.arange(0, BM), n0 + tl.arange(0, BN)
    if SPLITS == 1:
        _store(acc, y, bias, row, column, M, N, EPILOGUE)
    else:
        own = partials + tl.program_id(0) * SPLITS * BM * BN + tl.arange(0, BM * BN).reshape(BM, BN)
        is_row = (row < M)[:, None]
        tl.store(own + tl.program_id(1) * BM * BN, acc, is_row)
        tl.debug_barrier()
        if tl.atomic_add(counters + tl.program_id(0), 1) == SPLITS - 1:
            acc = tl.zeros_like(acc)
            for split in range(SPLITS):
                acc += tl.load(own + split * BM * BN, is_row, cache_modifier=".cg")
            _store(acc, y, bias, row, column, M, N, EPILOGUE)


@triton.jit
def matmul(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    k_tiles,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    m0, n0 = _grouped_tile(M, N, BM, BN)
    first, end = _split_k_range(k_tiles, SPLITS)
    k = first * BK + tl.arange(0, BK)
    x += (m0 + tl.arange(0, BM))[:, None] % M * K + k[None, :]
    weight += (n0 + tl.arange(0, BN))[None, :] % N * K + k[:, None]
    acc = tl.zeros((BM, BN), partials.dtype.element_ty)
    for _ in range(first, end):
        acc = tl.dot(tl.load(x), tl.load(weight), acc, out_dtype=acc.dtype)
        x += BK
        weight += BK
    _fix_up_and_store(acc, y, bias, partials, counters, m0, n0, M, N, SPLITS, EPILOGUE)


@triton.jit
def matmul_by_tma(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    k_tiles,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    m0, n0 = _grouped_tile(M, N, BM, BN)
    first, end = _split_k_range(k_tiles, SPLITS)
    acc = tl.zeros((BM, BN), partials.dtype.element_ty)
    for k_tile in range(first, end):
        a, b = x.load([m0, k_tile * BK]), weight.load([n0, k_tile * BK])
        acc = tl.dot(a, b.T, acc, out_dtype=acc.dtype)
    _fix_up_and_store(acc, y, bias, partials, counters, m0, n0, M, N, SPLITS, EPILOGUE)


@triton.jit
def convolution(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    k_tiles,
    M: tl.constexpr,
    N: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    K: tl.constexpr = TAPS * TAPS * CHANNELS
    OUT: tl.constexpr = (SIZE + STRIDE - 1) // STRIDE
    m0, n0 = _grouped_tile(M, N, BM, BN)
    first, end = _split_k_range(k_tiles, SPLITS)
    row, k = (m0 + tl.arange(0, BM)) % M, tl.arange(0, BK)
    image, h, w = row // (OUT * OUT), row // OUT % OUT * STRIDE, row % OUT * STRIDE
    x += (((image * SIZE + h) * SIZE + w) * CHANNELS)[:, None] + k[None, :]
    weight += (n0 + tl.arange(0, BN))[None, :] % N * K + k[:, None]
    acc = tl.zeros((BM, BN), partials.dtype.element_ty)
    for k_tile in range(first, end):
        tap, channel = k_tile // (CHANNELS // BK), k_tile % (CHANNELS // BK) * BK
        i, j = tap // TAPS - TAPS // 2, tap % TAPS - TAPS // 2
        inside = (h + i >= 0) & (h + i < SIZE) & (w + j >= 0) & (w + j < SIZE)
        a = tl.load(x + (i * SIZE + j) * CHANNELS + channel, inside[:, None], 0)
        acc = tl.dot(a, tl.load(weight + k_tile * BK), acc, out_dtype=acc.dtype)
    _fix_up_and_store(acc, y, bias, partials, counters, m0, n0, M, N, SPLITS, EPILOGUE)


@triton.jit
def gemv(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    k_tiles,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    """TorchInductor makes a GEMV a reduction."""
    n0 = tl.program_id(0) * BN
    first, end = _split_k_range(k_tiles, SPLITS)
    weight += (n0 + tl.arange(0, BN))[:, None] * K
    acc = tl.zeros((BN, BK), tl.float32)
    for k_tile in range(first, end):
        k = k_tile * BK + tl.arange(0, BK)[None, :]
        acc += tl.load(weight + k).to(tl.float32) * tl.load(x + k).to(tl.float32)
    _fix_up_and_store(tl.sum(acc, 1)[None, :], y, bias, partials, counters, 0, n0, 1, N, SPLITS, EPILOGUE)


@triton.jit
def gemv_int4(
    x,
    weight,
    scales,
    y,
    partials,
    counters,
    k_tiles,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Eight int4 values to a word, with a zero point of 8 and a scale for each group."""
    n0 = tl.program_id(0) * BN
    first, end = _split_k_range(k_tiles, SPLITS)
    column = n0 + tl.arange(0, BN)[:, None]
    acc = tl.zeros((BN, BK // GROUP), tl.float32)
    for k_tile in range(first, end):
        words = tl.load(weight + column * (K // 8) + k_tile * (BK // 8) + tl.arange(0, BK // 8)[None, :])
        values = (words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
        a = tl.load(x + k_tile * BK + tl.arange(0, BK)).to(tl.float32).reshape(1, BK // 8, 8)
        products = ((values - 8).to(tl.float32) * a).reshape(BN, BK // GROUP, GROUP)
        group = k_tile * (BK // GROUP) + tl.arange(0, BK // GROUP)[None, :]
        acc += tl.sum(products, 2) * tl.load(scales + column * (K // GROUP) + group).to(tl.float32)
    _fix_up_and_store(tl.sum(acc, 1)[None, :], y, scales, partials, counters, 0, n0, 1, N, SPLITS, "none")
