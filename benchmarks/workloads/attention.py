"""Attention: over a whole sequence, and one token against a KV cache."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads.case import GraphWorkload, Tensors
from benchmarks.workloads.graph import Feeds, Graph


def padding_mask(batch: int, length: int) -> np.ndarray:
    mask = np.ones((batch, length), np.int64)
    mask[0::2, -(length // 5) :] = 0
    mask[1::2, : length // 3] = 0
    return mask


@dataclass(frozen=True)
class Attention(GraphWorkload):
    batch: int
    heads: int
    length: int
    head_dim: int
    is_masked: bool = False
    is_causal: bool = False

    def build(self, graph: Graph) -> Feeds:
        shape = (self.batch, self.heads, self.length, self.head_dim)
        feeds = graph.fed(query=graph.normal(shape), key=graph.normal(shape), value=graph.normal(shape))
        scores = graph.op("MatMul", "query", graph.op("Transpose", "key", perm=[0, 1, 3, 2]))
        scores = graph.op("Mul", scores, self.head_dim**-0.5)
        if self.is_masked:
            bias = (padding_mask(self.batch, self.length) - 1)[:, None, None] * 1e4
            feeds |= graph.fed(mask=bias.astype(graph.float_type))
            scores = graph.op("Add", scores, "mask")
        if self.is_causal:
            hidden = graph.op("Expand", -np.inf, [self.length, self.length])
            scores = graph.op("Add", scores, graph.op("Trilu", hidden, 1))
        graph.output("y", graph.op("MatMul", graph.op("Softmax", scores, axis=-1), "value"), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        operands = tensors["query"], tensors["key"], tensors["value"]
        masking = {"attn_mask": tensors.get("mask"), "is_causal": self.is_causal}
        return [torch.nn.functional.scaled_dot_product_attention(*operands, **masking)]


@dataclass(frozen=True)
class DecodeAttention(GraphWorkload):
    """Grouped-query attention, with four query heads to each KV head."""

    kv_heads: int
    length: int
    head_dim: int

    def build(self, graph: Graph) -> Feeds:
        cache, shape = (
            (1, self.kv_heads, self.length, self.head_dim),
            (1, 4 * self.kv_heads, 1, self.head_dim),
        )
        feeds = graph.fed(query=graph.normal(shape), key=graph.normal(cache), value=graph.normal(cache))
        copies = (
            graph.op("Expand", graph.op("Unsqueeze", x, [2]), [1, 1, 4, 1, 1]) for x in ("key", "value")
        )
        key, value = (graph.op("Reshape", x, [1, -1, *cache[2:]]) for x in copies)
        scores = graph.op("MatMul", "query", graph.op("Transpose", key, perm=[0, 1, 3, 2]))
        weights = graph.op("Softmax", graph.op("Mul", scores, self.head_dim**-0.5), axis=-1)
        graph.output("y", graph.op("MatMul", weights, value), shape)
        return feeds

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        operands = tensors["query"], tensors["key"], tensors["value"]
        return [torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)]
