"""The PyTorch counterparts of the layers in language.py and vision.py, on weights of the same names."""

from typing import Any

from benchmarks.workloads import language
from benchmarks.workloads.case import Tensors


def linear(torch: Any, tensors: Tensors, name: str, x: Any) -> Any:
    return torch.nn.functional.linear(x, tensors[f"{name}.weight"].t(), tensors.get(f"{name}.bias"))


def convolve(torch: Any, tensors: Tensors, name: str, x: Any, stride: int = 1, groups: int = 1) -> Any:
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
    return torch.nn.functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, groups=groups)


def layer_norm(torch: Any, tensors: Tensors, name: str, x: Any) -> Any:
    weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, language.NORM_EPSILON)


def self_attention(torch: Any, tensors: Tensors, name: str, x: Any, heads: int, bias: Any = None) -> Any:
    operands = [
        linear(torch, tensors, f"{name}.{part}", x).unflatten(2, (heads, -1)).transpose(1, 2)
        for part in ("query", "key", "value")
    ]
    context = torch.nn.functional.scaled_dot_product_attention(*operands, attn_mask=bias)
    return linear(torch, tensors, f"{name}.output", context.transpose(1, 2).flatten(2))


def feed_forward(torch: Any, tensors: Tensors, name: str, x: Any) -> Any:
    inner = torch.nn.functional.gelu(linear(torch, tensors, f"{name}.up", x))
    return linear(torch, tensors, f"{name}.down", inner)
