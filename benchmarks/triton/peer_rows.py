"""Triton's attention and memory-bound kernels, in the manner of its tutorials and of TorchInductor."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _take_keys(
    total,
    mass,
    peak,
    queries,
    key,
    value,
    row,
    first,
    end,
    SCALE: tl.constexpr,
    BN: tl.constexpr,
    MASKED: tl.constexpr,
):
    HEAD: tl.constexpr = queries.shape[1]
    place = (first + tl.arange(0, BN))[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    key, value = key + place, value + place
    for start in range(first, end, BN):
        scores = tl.dot(queries, tl.load(key).T)
        if MASKED:
            scores = tl.where(start + tl.arange(0, BN)[None, :] <= row[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(queries.dtype), tl.load(value), total * decay[:, None])
        peak = new_peak
        key += BN * HEAD
        value += BN * HEAD
    return total, mass, peak


@triton.jit
def attention(
    query,
    key,
    value,
    y,
    tiles,
    LENGTH: tl.constexpr,
    HEAD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    SCALE: tl.constexpr = HEAD**-0.5 * 1.4426950408889634
    head = tl.program_id(0) // tiles * LENGTH * HEAD
    top = tl.program_id(0) % tiles * BM
    row = top + tl.arange(0, BM)
    place = head + row[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    queries, key, value = tl.load(query + place), key + head, value + head
    total, mass = tl.zeros((BM, HEAD), tl.float32), tl.zeros((BM,), tl.float32)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    visible = top // BN * BN if CAUSAL else LENGTH
    total, mass, peak = _take_keys(total, mass, peak, queries, key, value, row, 0, visible, SCALE, BN, False)
    if CAUSAL:
        total, mass, peak = _take_keys(
            total, mass, peak, queries, key, value, row, visible, top + BM, SCALE, BN, True
        )
    tl.store(y + place, total / mass[:, None])


@triton.jit
def layer_norm(x, residual, gain, shift, y, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    column = tl.arange(0, BN)[None, :]
    place = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * N + column
    inside = column < N
    values = tl.load(x + place, inside, 0).to(tl.float32) + tl.load(residual + place, inside, 0).to(
        tl.float32
    )
    centered = tl.where(inside, values - tl.sum(values, 1)[:, None] / N, 0)
    normal = centered * libdevice.rsqrt(tl.sum(centered * centered, 1)[:, None] / N + 1e-5)
    result = normal * tl.load(gain + column, inside).to(tl.float32) + tl.load(shift + column, inside).to(
        tl.float32
    )
    tl.store(y + place, result, inside)


@triton.jit
def softmax(x, y, N: tl.constexpr, BM: tl.constexpr):
    place = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * N + tl.arange(0, N)[None, :]
    values = tl.load(x + place).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(y + place, weights / tl.sum(weights, 1)[:, None])


@triton.jit
def row_sum(
    x,
    y,
    partials,
    counters,
    N: tl.constexpr,
    BN: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
):
    row, totals = tl.program_id(0), tl.zeros((BN,), tl.float32)
    for start in range(tl.program_id(1) * BN, N, SPLITS * BN):
        totals += tl.load(x + row * N + start + tl.arange(0, BN))
    tl.store(partials + row * SPLITS + tl.program_id(1), tl.sum(totals))
    if tl.atomic_add(counters + row, 1) == SPLITS - 1:
        split = tl.arange(0, PADDED_SPLITS)
        parts = tl.load(partials + row * SPLITS + split, split < SPLITS, 0, cache_modifier=".cg")
        tl.store(y + row, tl.sum(parts))


@triton.jit
def pointwise_chain(x, gate, shift, y, N: tl.constexpr, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shifted = tl.load(x + place).to(tl.float32) + tl.load(shift + place % N).to(tl.float32)
    tl.store(y + place, libdevice.tanh(shifted) * tl.sigmoid(tl.load(gate + place).to(tl.float32)))


@triton.jit
def transpose(x, y, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    row = tl.program_id(0) // (N // BN) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(0) % (N // BN) * BN + tl.arange(0, BN)[None, :]
    tl.store(y + column * M + row, tl.load(x + row * N + column))
