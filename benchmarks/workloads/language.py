"""A BERT-style encoder and a Llama-style decoder, spelled as PyTorch's exporters spell them."""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from benchmarks.workloads.graph import Graph

LOWEST = float(np.finfo(np.float32).min)
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    head_dim: int
    inner: int
    vocabulary: int
    positions: int

    @property
    def hidden(self) -> int:
        return self.heads * self.head_dim


def linear(graph: Graph, name: str, x: str, inputs: int, outputs: int, bias: bool = True) -> str:
    weight = graph.weight(f"{name}.weight", graph.normal((inputs, outputs), inputs**-0.5))
    y = graph.op("MatMul", x, weight)
    if not bias:
        return y
    return graph.op("Add", graph.weight(f"{name}.bias", graph.normal((outputs,), 0.1)), y)


def gelu(graph: Graph, x: str) -> str:
    error_function = graph.op("Erf", graph.op("Div", x, math.sqrt(2)))
    return graph.op("Mul", graph.op("Mul", x, graph.op("Add", error_function, 1.0)), 0.5)


def layer_norm(graph: Graph, name: str, x: str, size: int, spelled_out: bool = False) -> str:
    weight = graph.weight(f"{name}.weight", graph.normal((size,), 0.1, mean=1))
    bias = graph.weight(f"{name}.bias", graph.normal((size,), 0.1))
    if not spelled_out:
        return graph.op("LayerNormalization", x, weight, bias, axis=-1, epsilon=NORM_EPSILON)
    centred = graph.op("Sub", x, graph.op("ReduceMean", x, axes=[-1]))
    variance = graph.op("ReduceMean", graph.op("Pow", centred, 2.0), axes=[-1])
    normalized = graph.op("Div", centred, graph.op("Sqrt", graph.op("Add", variance, NORM_EPSILON)))
    return graph.op("Add", graph.op("Mul", normalized, weight), bias)


def encoder(graph: Graph, sizes: Sizes) -> None:
    """Needs opset 17. Takes `input_ids`, `attention_mask` and `token_type_ids`."""
    ids, mask, types = (
        graph.input(name, ["batch", "sequence"], np.int64)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    hidden = sizes.hidden
    length = graph.op("Unsqueeze", graph.dimension(ids, 1), [0])
    positions = graph.op("Slice", [list(range(sizes.positions))], [0], length, [1], [1])
    words, kinds, position_embeddings = (
        graph.op("Gather", graph.weight(f"embeddings.{name}", graph.normal((rows, hidden))), indices)
        for name, rows, indices in (
            ("words", sizes.vocabulary, ids),
            ("types", 2, types),
            ("positions", sizes.positions, positions),
        )
    )
    x = layer_norm(
        graph, "embeddings.norm", graph.op("Add", graph.op("Add", words, kinds), position_embeddings), hidden
    )
    kept = graph.op("Cast", graph.op("Unsqueeze", mask, [1, 2]), to=TensorProto.FLOAT)
    bias = graph.op("Mul", graph.op("Sub", 1.0, kept), LOWEST)
    for layer in range(sizes.layers):
        x = _encoder_layer(graph, f"layer.{layer}", x, bias, sizes)
    x = graph.output("last_hidden_state", x, ["batch", "sequence", hidden])
    pooled = graph.op(
        "Gemm",
        graph.op("Gather", x, 0, axis=1),
        graph.weight("pooler.weight", graph.normal((hidden, hidden), hidden**-0.5)),
        graph.weight("pooler.bias", graph.normal((hidden,), 0.1)),
        transB=1,
    )
    graph.output("pooler_output", graph.op("Tanh", pooled), ["batch", hidden])


def self_attention(graph: Graph, name: str, x: str, sizes: Sizes, mask_bias: str | None = None) -> str:
    hidden = sizes.hidden

    def heads(part: str, order: list[int]) -> str:
        flat = linear(graph, f"{name}.{part}", x, hidden, hidden)
        batch, length = graph.dimension(flat, 0), graph.dimension(flat, 1)
        split = graph.op("Reshape", flat, graph.shape_tensor(batch, length, sizes.heads, sizes.head_dim))
        return graph.op("Transpose", split, perm=order)

    scores = graph.op("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    scores = graph.op("Div", scores, math.sqrt(sizes.head_dim))
    if mask_bias:
        scores = graph.op("Add", scores, mask_bias)
    context = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), heads("value", [0, 2, 1, 3]))
    context = graph.op("Transpose", context, perm=[0, 2, 1, 3])
    merged = graph.shape_tensor(graph.dimension(context, 0), graph.dimension(context, 1), hidden)
    return linear(graph, f"{name}.output", graph.op("Reshape", context, merged), hidden, hidden)


def feed_forward(graph: Graph, name: str, x: str, sizes: Sizes) -> str:
    inner = gelu(graph, linear(graph, f"{name}.up", x, sizes.hidden, sizes.inner))
    return linear(graph, f"{name}.down", inner, sizes.inner, sizes.hidden)


def _encoder_layer(graph: Graph, name: str, x: str, mask_bias: str, sizes: Sizes) -> str:
    hidden, attended = sizes.hidden, self_attention(graph, name, x, sizes, mask_bias)
    x = layer_norm(graph, f"{name}.attention_norm", graph.op("Add", attended, x), hidden)
    summed = graph.op("Add", feed_forward(graph, name, x, sizes), x)
    # Exports below opset 17 have no LayerNormalization; each layer shows both spellings.
    return layer_norm(graph, f"{name}.norm", summed, hidden, spelled_out=True)


def decoder(graph: Graph, sizes: Sizes, kv_heads: int) -> None:
    """Needs opset 18. Takes `input_ids`, `attention_mask`, `position_ids` and the cache."""
    ids = graph.input("input_ids", ["batch", "sequence"], np.int64)
    mask = graph.input("attention_mask", ["batch", "total"], np.int64)
    positions = graph.input("position_ids", ["batch", "sequence"], np.int64)
    cache_shape: list[int | str] = ["batch", kv_heads, "past", sizes.head_dim]
    caches = [
        {part: graph.input(f"past_key_values.{layer}.{part}", cache_shape) for part in ("key", "value")}
        for layer in range(sizes.layers)
    ]
    hidden = sizes.hidden
    mask_bias = _causal_bias(graph, mask, graph.dimension(caches[0]["key"], 2), graph.dimension(ids, 1))
    rotation = _rotary_tables(graph, positions, sizes.head_dim)
    x = graph.op("Gather", graph.weight("embeddings", graph.normal((sizes.vocabulary, hidden))), ids)
    for layer, cache in enumerate(caches):
        name = f"layer.{layer}"
        normed = _rms_norm(graph, f"{name}.attention_norm", x, hidden)
        attended = _cached_attention(graph, layer, normed, cache, mask_bias, rotation, sizes, kv_heads)
        x = graph.op("Add", x, linear(graph, f"{name}.output", attended, hidden, hidden, bias=False))
        normed = _rms_norm(graph, f"{name}.norm", x, hidden)
        gate = linear(graph, f"{name}.gate", normed, hidden, sizes.inner, bias=False)
        up = linear(graph, f"{name}.up", normed, hidden, sizes.inner, bias=False)
        inner = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
        x = graph.op("Add", x, linear(graph, f"{name}.down", inner, sizes.inner, hidden, bias=False))
    logits = linear(graph, "head", _rms_norm(graph, "norm", x, hidden), hidden, sizes.vocabulary, bias=False)
    graph.output("logits", logits, ["batch", "sequence", sizes.vocabulary])


def _rms_norm(graph: Graph, name: str, x: str, size: int) -> str:
    mean_square = graph.op("ReduceMean", graph.op("Pow", x, 2.0), [-1])
    factor = graph.op("Reciprocal", graph.op("Sqrt", graph.op("Add", mean_square, NORM_EPSILON)))
    weight = graph.weight(f"{name}.weight", graph.normal((size,), 0.1, mean=1))
    return graph.op("Mul", weight, graph.op("Mul", x, factor))


def _causal_bias(graph: Graph, mask: str, past: str, length: str) -> str:
    total = graph.op("Add", past, length)
    queries = graph.op("Unsqueeze", graph.op("Range", past, total, 1), [0, 1, 3])
    keys = graph.op("Unsqueeze", graph.op("Range", 0, total, 1), [0, 1, 2])
    kept = graph.op("Unsqueeze", graph.op("Cast", mask, to=TensorProto.BOOL), [1, 2])
    return graph.op("Where", graph.op("And", graph.op("LessOrEqual", keys, queries), kept), 0.0, LOWEST)


def _rotary_tables(graph: Graph, positions: str, head_dim: int) -> tuple[str, str]:
    frequencies = (10000.0 ** -(np.arange(0, head_dim, 2) / head_dim)).reshape(1, -1, 1)
    steps = graph.op("Cast", graph.op("Unsqueeze", positions, [1]), to=TensorProto.FLOAT)
    angles = graph.op("Transpose", graph.op("MatMul", frequencies, steps), perm=[0, 2, 1])
    angles = graph.op("Concat", angles, angles, axis=-1)
    cosine, sine = (graph.op("Unsqueeze", graph.op(op_type, angles), [1]) for op_type in ("Cos", "Sin"))
    return cosine, sine


def _cached_attention(
    graph: Graph,
    layer: int,
    x: str,
    cache: dict[str, str],
    mask_bias: str,
    rotation: tuple[str, str],
    sizes: Sizes,
    kv_heads: int,
) -> str:
    size = sizes.head_dim
    batch, length = graph.dimension(x, 0), graph.dimension(x, 1)

    def heads(part: str, count: int) -> str:
        flat = linear(graph, f"layer.{layer}.{part}", x, sizes.hidden, count * size, bias=False)
        split = graph.op("Reshape", flat, graph.shape_tensor(batch, length, -1, size))
        return graph.op("Transpose", split, perm=[0, 2, 1, 3])

    def rotate(value: str) -> str:
        lower = graph.op("Slice", value, [0], [size // 2], [3], [1])
        upper = graph.op("Slice", value, [size // 2], [2**63 - 1], [3], [1])
        rotated = graph.op("Concat", graph.op("Neg", upper), lower, axis=-1)
        return graph.op("Add", graph.op("Mul", value, rotation[0]), graph.op("Mul", rotated, rotation[1]))

    def append_and_repeat(part: str, new: str) -> str:
        joined = graph.op("Concat", cache[part], new, axis=-2)
        present = graph.output(f"present.{layer}.{part}", joined, ["batch", kv_heads, "total", size])
        total = graph.dimension(present, 2)
        grouped = graph.shape_tensor(batch, kv_heads, sizes.heads // kv_heads, total, size)
        repeated = graph.op("Expand", graph.op("Unsqueeze", present, [2]), grouped)
        return graph.op("Reshape", repeated, graph.shape_tensor(batch, sizes.heads, total, size))

    query = rotate(heads("query", sizes.heads))
    key = append_and_repeat("key", rotate(heads("key", kv_heads)))
    value = append_and_repeat("value", heads("value", kv_heads))
    key = graph.op("Transpose", key, perm=[0, 1, 3, 2])
    scores = graph.op("MatMul", graph.op("Mul", query, size**-0.25), graph.op("Mul", key, size**-0.25))
    probabilities = graph.op("Softmax", graph.op("Add", scores, mask_bias), axis=-1)
    probabilities = graph.op("Where", graph.op("IsNaN", probabilities), 0.0, probabilities)
    context = graph.op("Transpose", graph.op("MatMul", probabilities, value), perm=[0, 2, 1, 3])
    return graph.op("Reshape", context, graph.shape_tensor(batch, length, -1))
