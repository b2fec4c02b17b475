"""Whole models, as ONNX graphs and as a PyTorch user would write them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import language, vision
from benchmarks.workloads.attention import padding_mask
from benchmarks.workloads.case import GraphWorkload, Tensors
from benchmarks.workloads.graph import Feeds, Graph
from benchmarks.workloads.torch_layers import convolve, feed_forward, layer_norm, linear, self_attention

BERT_BASE = language.Sizes(layers=12, heads=12, head_dim=64, inner=3072, vocabulary=30522, positions=512)
VIT_BASE = language.Sizes(layers=12, heads=12, head_dim=64, inner=3072, vocabulary=0, positions=197)


@dataclass(frozen=True)
class Bert(GraphWorkload):
    sizes: language.Sizes
    batch: int
    length: int
    is_whole_model = True

    def build(self, graph: Graph) -> Feeds:
        language.encoder(graph, self.sizes)
        shape = (self.batch, self.length)
        return {
            "input_ids": graph.random.integers(self.sizes.vocabulary, size=shape),
            "attention_mask": padding_mask(*shape),
            "token_type_ids": graph.random.integers(2, size=shape),
        }

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        functional = torch.nn.functional
        x = functional.embedding(tensors["input_ids"], tensors["embeddings.words"])
        x = x + functional.embedding(tensors["token_type_ids"], tensors["embeddings.types"])
        x = layer_norm(torch, tensors, "embeddings.norm", x + tensors["embeddings.positions"][: self.length])
        bias = (1.0 - tensors["attention_mask"][:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in range(self.sizes.layers):
            name = f"layer.{layer}"
            x = x + self_attention(torch, tensors, name, x, self.sizes.heads, bias)
            x = layer_norm(torch, tensors, f"{name}.attention_norm", x)
            x = layer_norm(torch, tensors, f"{name}.norm", x + feed_forward(torch, tensors, name, x))
        return [x, functional.linear(x[:, 0], tensors["pooler.weight"], tensors["pooler.bias"]).tanh()]


@dataclass(frozen=True)
class Vit(GraphWorkload):
    sizes: language.Sizes  # with a position for each patch, and one for the class token
    batch: int
    size: int
    is_whole_model = True
    PATCH = 16

    def build(self, graph: Graph) -> Feeds:
        vision.transformer(graph, self.sizes, self.size, self.PATCH, classes=1000)
        return {"image": graph.normal((self.batch, 3, self.size, self.size))}

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        functional = torch.nn.functional
        x = functional.conv2d(
            tensors["image"], tensors["patches.weight"], tensors["patches.bias"], self.PATCH
        )
        x = torch.cat(
            [tensors["embeddings.class"].expand(self.batch, -1, -1), x.flatten(2).transpose(1, 2)], 1
        )
        x = x + tensors["embeddings.positions"]
        for layer in range(self.sizes.layers):
            name = f"layer.{layer}"
            normed = layer_norm(torch, tensors, f"{name}.attention_norm", x)
            x = x + self_attention(torch, tensors, name, normed, self.sizes.heads)
            x = x + feed_forward(torch, tensors, name, layer_norm(torch, tensors, f"{name}.norm", x))
        x = layer_norm(torch, tensors, "norm", x)[:, 0]
        return [functional.linear(x, tensors["classifier.weight"], tensors["classifier.bias"])]


@dataclass(frozen=True)
class ResNet(GraphWorkload):
    depths: tuple[int, ...]
    width: int
    batch: int
    size: int
    is_whole_model = True

    def build(self, graph: Graph) -> Feeds:
        vision.resnet(graph, self.depths, self.width, self.size, classes=1000)
        return {"image": graph.normal((self.batch, 3, self.size, self.size))}

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        functional = torch.nn.functional
        x = tensors["image"].contiguous(memory_format=torch.channels_last)
        x = functional.max_pool2d(convolve(torch, tensors, "stem", x, stride=2).relu_(), 3, 2, 1)
        for name, inputs, inner, stride in vision.bottlenecks(self.depths, self.width):
            y = convolve(torch, tensors, f"{name}.reduce", x).relu_()
            y = convolve(torch, tensors, f"{name}.spatial", y, stride).relu_()
            y = convolve(torch, tensors, f"{name}.expand", y)
            if inputs != 4 * inner:
                x = convolve(torch, tensors, f"{name}.shortcut", x, stride)
            x = y.add_(x).relu_()
        return [functional.linear(x.mean((2, 3)), tensors["classifier.weight"], tensors["classifier.bias"])]


@dataclass(frozen=True)
class DecoderStep(GraphWorkload):
    """One token after `past` others. Both sides return the grown cache as new tensors."""

    sizes: language.Sizes
    kv_heads: int
    batch: int
    past: int
    is_whole_model = True

    def build(self, graph: Graph) -> Feeds:
        graph.opset, sizes = 18, self.sizes
        language.decoder(graph, sizes, self.kv_heads)
        cache = (self.batch, self.kv_heads, self.past, sizes.head_dim)
        return {
            "input_ids": graph.random.integers(sizes.vocabulary, size=(self.batch, 1)),
            "attention_mask": np.ones((self.batch, self.past + 1), np.int64),
            "position_ids": np.full((self.batch, 1), self.past),
            **{
                f"past_key_values.{x}.{part}": graph.normal(cache)
                for x in range(sizes.layers)
                for part in ("key", "value")
            },
        }

    def eager(self, torch: Any, tensors: Tensors) -> list[Any]:
        functional, size = torch.nn.functional, self.sizes.head_dim
        x, presents = functional.embedding(tensors["input_ids"], tensors["embeddings"]), []
        frequencies = 10000.0 ** -(torch.arange(0, size, 2, device=x.device) / size)
        angles = (tensors["position_ids"][:, None, :, None] * frequencies).repeat(1, 1, 1, 2)
        cosine, sine, seen = (
            angles.cos().to(x.dtype),
            angles.sin().to(x.dtype),
            tensors["attention_mask"][:, None, None] > 0,
        )

        def norm(name: str, x: Any) -> Any:
            return functional.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], language.NORM_EPSILON)

        def rotated(x: Any) -> Any:
            return x * cosine + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sine

        for layer in range(self.sizes.layers):
            name = f"layer.{layer}"
            normed = norm(f"{name}.attention_norm", x)
            query, key, value = [
                linear(torch, tensors, f"{name}.{part}", normed).unflatten(2, (-1, size)).transpose(1, 2)
                for part in ("query", "key", "value")
            ]
            key = torch.cat([tensors[f"past_key_values.{layer}.key"], rotated(key)], 2)
            value = torch.cat([tensors[f"past_key_values.{layer}.value"], value], 2)
            presents += [key, value]
            context = functional.scaled_dot_product_attention(
                rotated(query), key, value, seen, enable_gqa=True
            )
            x = x + linear(torch, tensors, f"{name}.output", context.transpose(1, 2).flatten(2))
            normed = norm(f"{name}.norm", x)
            gate, up = [linear(torch, tensors, f"{name}.{part}", normed) for part in ("gate", "up")]
            x = x + linear(torch, tensors, f"{name}.down", functional.silu(gate) * up)
        return [*presents, linear(torch, tensors, "head", norm("norm", x))]
