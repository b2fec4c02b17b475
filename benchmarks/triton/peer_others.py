"""Triton's attention and memory-bound kernels, in the manner of its tutorials and of TorchInductor."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _attention_loop(
    acc,
    row_sum,
    row_max,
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
    offsets = (first + tl.arange(0, BN))[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    key, value = key + offsets, value + offsets
    for start in range(first, end, BN):
        scores = tl.dot(queries, tl.load(key).T)
        if MASKED:
            scores = tl.where(start + tl.arange(0, BN)[None, :] <= row[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        acc = tl.dot(weights.to(queries.dtype), tl.load(value), acc * alpha[:, None])
        row_max = new_max
        key += BN * HEAD
        value += BN * HEAD
    return acc, row_sum, row_max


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
    m0 = tl.program_id(0) % tiles * BM
    row = m0 + tl.arange(0, BM)
    offsets = head + row[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    queries, key, value = tl.load(query + offsets), key + head, value + head
    acc, row_sum = tl.zeros((BM, HEAD), tl.float32), tl.zeros((BM,), tl.float32)
    row_max = tl.full((BM,), float("-inf"), tl.float32)
    visible = m0 // BN * BN if CAUSAL else LENGTH
    acc, row_sum, row_max = _attention_loop(
        acc, row_sum, row_max, queries, key, value, row, 0, visible, SCALE, BN, False
    )
    if CAUSAL:
        acc, row_sum, row_max = _attention_loop(
            acc, row_sum, row_max, queries, key, value, row, visible, m0 + BM, SCALE, BN, True
        )
    tl.store(y + offsets, acc / row_sum[:, None])


@triton.jit
def layer_norm(x, residual, gain, shift, y, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    column = tl.arange(0, BN)[None, :]
    offsets = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * N + column
    inside = column < N
    values = tl.load(x + offsets, inside, 0).to(tl.float32) + tl.load(residual + offsets, inside, 0).to(
        tl.float32
    )
    centered = tl.where(inside, values - tl.sum(values, 1)[:, None] / N, 0)
    normal = centered * libdevice.rsqrt(tl.sum(centered * centered, 1)[:, None] / N + 1e-5)
    result = normal * tl.load(gain + column, inside).to(tl.float32) + tl.load(shift + column, inside).to(
        tl.float32
    )
    tl.store(y + offsets, result, inside)


@triton.jit
def softmax(x, y, N: tl.constexpr, BM: tl.constexpr):
    offsets = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * N + tl.arange(0, N)[None, :]
    values = tl.load(x + offsets).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(y + offsets, weights / tl.sum(weights, 1)[:, None])


@triton.jit
def split_row_sum(
    x,
    y,
    partials,
    counters,
    N: tl.constexpr,
    BN: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
):
    row, acc = tl.program_id(0), tl.zeros((BN,), tl.float32)
    for start in range(tl.program_id(1) * BN, N, SPLITS * BN):
        acc += tl.load(x + row * N + start + tl.arange(0, BN))
    tl.store(partials + row * SPLITS + tl.program_id(1), tl.sum(acc))
    if tl.atomic_add(counters + row, 1) == SPLITS - 1:
        split = tl.arange(0, PADDED_SPLITS)
        parts = tl.load(partials + row * SPLITS + split, split < SPLITS, 0, cache_modifier=".cg")
        tl.store(y + row, tl.sum(parts))


@triton.jit
def pointwise_chain(x, gate, shift, y, N: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shifted = tl.load(x + offsets).to(tl.float32) + tl.load(shift + offsets % N).to(tl.float32)
    tl.store(y + offsets, libdevice.tanh(shifted) * tl.sigmoid(tl.load(gate + offsets).to(tl.float32)))


@triton.jit
def transpose(x, y, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    row = tl.program_id(0) // (N // BN) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(0) % (N // BN) * BN + tl.arange(0, BN)[None, :]
    tl.store(y + column * M + row, tl.load(x + row * N + column))
