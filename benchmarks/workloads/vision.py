"""Image models: a small convolutional network with most kinds of layer, a ResNet and a vision transformer."""

import math
from collections.abc import Iterator, Sequence

from benchmarks.workloads import language
from benchmarks.workloads.graph import Graph


def convolution(
    graph: Graph,
    name: str,
    x: str,
    channels: tuple[int, int],
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    gain: float = math.sqrt(2),
    bias: bool = True,
) -> str:
    """Pads by half the kernel. The default gain keeps the scale of values through a Relu."""
    inputs, outputs = channels
    shape = (outputs, inputs // groups, kernel, kernel)
    operands = [x, graph.weight(f"{name}.weight", graph.normal(shape, gain * math.prod(shape[1:]) ** -0.5))]
    if bias:
        operands.append(graph.weight(f"{name}.bias", graph.normal((outputs,), 0.1)))
    return graph.op(
        "Conv",
        *operands,
        dilations=[1, 1],
        group=groups,
        kernel_shape=[kernel] * 2,
        pads=[kernel // 2] * 4,
        strides=[stride] * 2,
    )


def pool(graph: Graph, op_type: str, x: str, kernel: int = 3, stride: int = 2) -> str:
    return graph.op(op_type, x, kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4, strides=[stride] * 2)


def small_network(graph: Graph) -> None:
    """Takes `image`, of any batch, height and width."""

    def normalized(name: str, x: str, channels: tuple[int, int], kernel: int, **options: int) -> str:
        size = (channels[1],)
        statistics = {
            "scale": graph.normal(size, 0.1, mean=1),
            "shift": graph.normal(size, 0.1),
            "mean": graph.normal(size, 0.2),
            "variance": 0.5 + abs(graph.normal(size)),
        }
        return graph.op(
            "BatchNormalization",
            convolution(graph, name, x, channels, kernel, bias=False, **options),
            *(graph.weight(f"{name}.{part}", values) for part, values in statistics.items()),
        )

    x = graph.input("image", ["batch", 3, "height", "width"])
    x = pool(graph, "MaxPool", graph.op("Relu", normalized("stem", x, (3, 16), 5, stride=2)))

    inner = graph.op("Relu", normalized("residual.first", x, (16, 32), 3, stride=2))
    inner = normalized("residual.second", inner, (32, 32), 3)
    x = graph.op("Relu", graph.op("Add", inner, normalized("residual.shortcut", x, (16, 32), 1, stride=2)))

    inner = graph.op("Clip", normalized("inverted.expand", x, (32, 96), 1), 0.0, 6.0)
    inner = graph.op("HardSwish", normalized("inverted.depthwise", inner, (96, 96), 3, groups=96))
    x = graph.op("Add", x, normalized("inverted.project", inner, (96, 32), 1))

    x = graph.op("AveragePool", x, kernel_shape=[2, 2], strides=[1, 1])
    # Global pooling would average away an error at a border, so the map is an output too.
    x = graph.output("features", x, ["batch", 32, "feature_height", "feature_width"])
    _classify(graph, _pooled(graph, x), 32, 10)


def bottlenecks(depths: Sequence[int], width: int) -> Iterator[tuple[str, int, int, int]]:
    """Each ResNet block's name, input channels, inner channels and stride."""
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            yield f"stage.{stage}.{block}", channels, width << stage, 2 if stage and not block else 1
            channels = 4 * width << stage


def resnet(graph: Graph, depths: Sequence[int], width: int, image_size: int, classes: int) -> None:
    """Takes `image`. Batch normalization is already folded, as PyTorch's exporters leave it."""
    x = graph.input("image", ["batch", 3, image_size, image_size])
    x = pool(graph, "MaxPool", graph.op("Relu", convolution(graph, "stem", x, (3, width), 7, stride=2)))
    for name, inputs, inner, stride in bottlenecks(depths, width):
        y = graph.op("Relu", convolution(graph, f"{name}.reduce", x, (inputs, inner), 1))
        y = graph.op("Relu", convolution(graph, f"{name}.spatial", y, (inner, inner), 3, stride))
        y = convolution(graph, f"{name}.expand", y, (inner, 4 * inner), 1, gain=0.5)
        if inputs != 4 * inner:
            x = convolution(graph, f"{name}.shortcut", x, (inputs, 4 * inner), 1, stride, gain=1)
        x = graph.op("Relu", graph.op("Add", y, x))
    _classify(graph, _pooled(graph, x), 4 * width << len(depths) - 1, classes)


def transformer(graph: Graph, sizes: language.Sizes, image_size: int, patch: int, classes: int) -> None:
    """Takes `image`. Its layers are pre-norm, and it classifies by a class token."""
    image, hidden = graph.input("image", ["batch", 3, image_size, image_size]), sizes.hidden
    weight = graph.weight("patches.weight", graph.normal((hidden, 3, patch, patch), (3 * patch**2) ** -0.5))
    bias = graph.weight("patches.bias", graph.normal((hidden,), 0.1))
    x = graph.op("Reshape", graph.op("Conv", image, weight, bias, strides=[patch] * 2), [0, hidden, -1])
    token = graph.weight("embeddings.class", graph.normal((1, 1, hidden)))
    tokens = graph.op("Expand", token, graph.shape_tensor(graph.dimension(image, 0), 1, hidden))
    x = graph.op("Concat", tokens, graph.op("Transpose", x, perm=[0, 2, 1]), axis=1)
    x = graph.op("Add", x, graph.weight("embeddings.positions", graph.normal((sizes.positions, hidden))))
    for layer in range(sizes.layers):
        name = f"layer.{layer}"
        normed = language.layer_norm(graph, f"{name}.attention_norm", x, hidden)
        x = graph.op("Add", language.self_attention(graph, name, normed, sizes), x)
        normed = language.layer_norm(graph, f"{name}.norm", x, hidden)
        x = graph.op("Add", language.feed_forward(graph, name, normed, sizes), x)
    x = language.layer_norm(graph, "norm", x, hidden)
    _classify(graph, graph.op("Gather", x, 0, axis=1), hidden, classes)


def _pooled(graph: Graph, x: str) -> str:
    return graph.op("Flatten", graph.op("GlobalAveragePool", x), axis=1)


def _classify(graph: Graph, pooled: str, channels: int, classes: int) -> None:
    weight = graph.weight("classifier.weight", graph.normal((classes, channels), channels**-0.5))
    bias = graph.weight("classifier.bias", graph.normal((classes,), 0.1))
    graph.output("logits", graph.op("Gemm", pooled, weight, bias, transB=1), ["batch", classes])
