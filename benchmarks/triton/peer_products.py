"""Triton's products, in the manner of its tutorials and of TorchInductor's templates.

Sizes are compile-time constants, as TorchInductor has them for static shapes, but for the number of slabs: a
short loop would be unrolled away. Weights lie as torch.nn.Linear and a channels-last convolution keep them.
"""

import triton
import triton.language as tl


@triton.jit
def _tile_of_block(M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    down: tl.constexpr = (M + BM - 1) // BM
    band_tiles: tl.constexpr = 8 * ((N + BN - 1) // BN)
    band, within = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = min(down - band * 8, 8)
    return (band * 8 + within % height) * BM, within // height * BN


@triton.jit
def _share_of_block(slabs, SPLITS: tl.constexpr):
    if SPLITS == 1:
        return 0, slabs
    else:
        share = (slabs + SPLITS - 1) // SPLITS
        return tl.program_id(1) * share, min((tl.program_id(1) + 1) * share, slabs)


@triton.jit
def _store(total, y, bias, row, column, M: tl.constexpr, N: tl.constexpr, EPILOGUE: tl.constexpr):
    if EPILOGUE == "scale":
        total = total.to(tl.float32) * 2.0**-14
    elif EPILOGUE != "none":
        total += tl.load(bias + column, column < N).to(tl.float32)[None, :]
        if EPILOGUE == "gelu":
            total = 0.5 * total * (1 + tl.erf(total * 0.7071067811865476))
        else:
            total = tl.maximum(total, 0, tl.PropagateNan.ALL)
    tl.store(y + row[:, None] * N + column[None, :], total, (row < M)[:, None] & (column < N)[None, :])


@triton.jit
def _finish(
    total, y, bias, partials, counters, top, left, M, N, SPLITS: tl.constexpr, EPILOGUE: tl.constexpr
):
    """Of the blocks that share a tile, the last to arrive adds up their sums."""
    BM: tl.constexpr = total.shape[0]
    BN: tl.constexpr = total.shape[1]
    row, column = top + tl.arange(0, BM), left + tl.arange(0, BN)
    if SPLITS == 1:
        _store(total, y, bias, row, column, M, N, EPILOGUE)
    else:
        own = partials + tl.program_id(0) * SPLITS * BM * BN + tl.arange(0, BM * BN).reshape(BM, BN)
        is_row = (row < M)[:, None]
        tl.store(own + tl.program_id(1) * BM * BN, total, is_row)
        tl.debug_barrier()
        if tl.atomic_add(counters + tl.program_id(0), 1) == SPLITS - 1:
            total = tl.zeros_like(total)
            for split in range(SPLITS):
                total += tl.load(own + split * BM * BN, is_row, cache_modifier=".cg")
            _store(total, y, bias, row, column, M, N, EPILOGUE)


@triton.jit
def matmul(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    slabs,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    top, left = _tile_of_block(M, N, BM, BN)
    first, end = _share_of_block(slabs, SPLITS)
    term = first * BK + tl.arange(0, BK)
    x += (top + tl.arange(0, BM))[:, None] % M * K + term[None, :]
    weight += (left + tl.arange(0, BN))[None, :] % N * K + term[:, None]
    total = tl.zeros((BM, BN), partials.dtype.element_ty)
    for _ in range(first, end):
        total = tl.dot(tl.load(x), tl.load(weight), total, out_dtype=total.dtype)
        x += BK
        weight += BK
    _finish(total, y, bias, partials, counters, top, left, M, N, SPLITS, EPILOGUE)


@triton.jit
def matmul_by_tma(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    slabs,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    top, left = _tile_of_block(M, N, BM, BN)
    first, end = _share_of_block(slabs, SPLITS)
    total = tl.zeros((BM, BN), partials.dtype.element_ty)
    for slab in range(first, end):
        lefts, rights = x.load([top, slab * BK]), weight.load([left, slab * BK])
        total = tl.dot(lefts, rights.T, total, out_dtype=total.dtype)
    _finish(total, y, bias, partials, counters, top, left, M, N, SPLITS, EPILOGUE)


@triton.jit
def convolution(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    slabs,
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
    top, left = _tile_of_block(M, N, BM, BN)
    first, end = _share_of_block(slabs, SPLITS)
    row, term = (top + tl.arange(0, BM)) % M, tl.arange(0, BK)
    image, down, across = row // (OUT * OUT), row // OUT % OUT * STRIDE, row % OUT * STRIDE
    x += (((image * SIZE + down) * SIZE + across) * CHANNELS)[:, None] + term[None, :]
    weight += (left + tl.arange(0, BN))[None, :] % N * K + term[:, None]
    total = tl.zeros((BM, BN), partials.dtype.element_ty)
    for slab in range(first, end):
        tap, channel = slab // (CHANNELS // BK), slab % (CHANNELS // BK) * BK
        i, j = tap // TAPS - TAPS // 2, tap % TAPS - TAPS // 2
        inside = (down + i >= 0) & (down + i < SIZE) & (across + j >= 0) & (across + j < SIZE)
        lefts = tl.load(x + (i * SIZE + j) * CHANNELS + channel, inside[:, None], 0)
        total = tl.dot(lefts, tl.load(weight + slab * BK), total, out_dtype=total.dtype)
    _finish(total, y, bias, partials, counters, top, left, M, N, SPLITS, EPILOGUE)


@triton.jit
def one_token(
    x,
    weight,
    bias,
    y,
    partials,
    counters,
    slabs,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
):
    """TorchInductor makes a product of one row a reduction."""
    left = tl.program_id(0) * BN
    first, end = _share_of_block(slabs, SPLITS)
    weight += (left + tl.arange(0, BN))[:, None] * K
    totals = tl.zeros((BN, BK), tl.float32)
    for slab in range(first, end):
        term = slab * BK + tl.arange(0, BK)[None, :]
        totals += tl.load(weight + term).to(tl.float32) * tl.load(x + term).to(tl.float32)
    _finish(tl.sum(totals, 1)[None, :], y, bias, partials, counters, 0, left, 1, N, SPLITS, EPILOGUE)


@triton.jit
def one_token_int4(
    x,
    weight,
    scales,
    y,
    partials,
    counters,
    slabs,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Eight codes to a word, with a zero point of 8 and a scale for each group."""
    left = tl.program_id(0) * BN
    first, end = _share_of_block(slabs, SPLITS)
    column = left + tl.arange(0, BN)[:, None]
    totals = tl.zeros((BN, BK // GROUP), tl.float32)
    for slab in range(first, end):
        words = tl.load(weight + column * (K // 8) + slab * (BK // 8) + tl.arange(0, BK // 8)[None, :])
        codes = (words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
        terms = tl.load(x + slab * BK + tl.arange(0, BK)).to(tl.float32).reshape(1, BK // 8, 8)
        products = ((codes - 8).to(tl.float32) * terms).reshape(BN, BK // GROUP, GROUP)
        group = slab * (BK // GROUP) + tl.arange(0, BK // GROUP)[None, :]
        totals += tl.sum(products, 2) * tl.load(scales + column * (K // GROUP) + group).to(tl.float32)
    _finish(tl.sum(totals, 1)[None, :], y, scales, partials, counters, 0, left, 1, N, SPLITS, "none")
