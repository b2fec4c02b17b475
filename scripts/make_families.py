"""Export small, randomly initialised models of five families that the zoo lacks.

    python -m scripts.make_families models/families [NAME...]

Needs what zoo.py needs.
"""

import sys
from functools import partial

import numpy as np
import onnx
import torch
import transformers
from torch import nn

from scripts import zoo

IMAGE_AXES = {"pixel_values": {0: "batch"}}


def randomised(module):
    """Fresh models have unit gains, zero biases and tiny weights, which would hide most faults."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim > 1:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            elif tensor.is_floating_point():
                is_offset = "bias" in name or "mean" in name
                tensor.uniform_(*((-0.3, 0.3) if is_offset else (0.5, 1.5)))
    return module.eval()


def exported(path, module, feeds, axes, dynamo):
    result = zoo.export(path, randomised(module), feeds, axes, dynamo)
    model = onnx.load(path)
    # The exporter notes where its source files were.
    for part in (model, model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.save(model, path)
    return result


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def classifier(path, family, dynamo, **config):
    config = getattr(transformers, f"{family}Config")(num_labels=10, image_size=32, **config)
    feeds = {"pixel_values": normal(2, 3, 32, 32)}
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    return exported(path, zoo.Positional(model, feeds, ["logits"]), feeds, IMAGE_AXES, dynamo)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(4, after), nn.SiLU(), nn.Conv2d(after, after, 3, padding=1))
        self.time, self.skip = nn.Linear(8, after), nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.skip(x)


class UNet(nn.Module):
    inputs, outputs = ("image", "time"), ("noise",)

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 1)
        self.top, self.middle, self.bottom = Residual(8, 8), Residual(8, 24), Residual(24, 24)
        self.down, self.up = nn.Conv2d(8, 8, 3, 2, 1), nn.ConvTranspose2d(24, 8, 2, 2)
        self.project = nn.Linear(24, 72)
        self.rise, self.last = Residual(48, 24), Residual(16, 8)

    def forward(self, image, time):
        top = self.top(self.stem(image), time)
        middle = self.middle(self.down(top), time)
        bottom = self.bottom(nn.functional.max_pool2d(middle, 2), time)
        tokens = self.project(bottom.flatten(2).transpose(1, 2))
        mixed = nn.functional.scaled_dot_product_attention(*tokens.chunk(3, -1))
        bottom = bottom + mixed.transpose(1, 2).reshape(bottom.shape)
        risen = self.rise(torch.cat([nn.functional.interpolate(bottom, scale_factor=2), middle], 1), time)
        noise = self.head(self.last(torch.cat([self.up(risen), top], 1), time))
        return (nn.functional.interpolate(noise, scale_factor=2, mode="bilinear"),)


def unet(path):
    feeds = {"image": normal(2, 3, 20, 12), "time": normal(2, 8)}
    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "time": {0: "batch"}}
    return exported(path, UNet(), feeds, axes, dynamo=False)


def cross_decoder(path):
    config = transformers.BartConfig(
        vocab_size=50,
        d_model=32,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_ffn_dim=48,
        max_position_embeddings=32,
        use_cache=False,
    )
    feeds = {
        "input_ids": np.random.default_rng(0).integers(3, 50, (2, 9)),
        "encoder_hidden_states": normal(2, 13, 32),
        "encoder_attention_mask": (np.arange(13) < np.array([[13], [6]])).astype(np.int64),
    }
    axes = {name: {0: "batch", 1: "source"} for name in feeds} | {"input_ids": zoo.TEXT_AXES}
    module = zoo.Positional(transformers.BartForCausalLM(config), feeds, ["logits"])
    return exported(path, module, feeds, axes, dynamo=True)


FAMILIES = {
    "mobilenet_v2": partial(
        classifier, family="MobileNetV2", dynamo=False, depth_multiplier=0.1, finegrained_output=False
    ),
    "convnext": partial(
        classifier, family="ConvNext", dynamo=True, num_stages=3, hidden_sizes=[8, 16, 24], depths=[1, 2, 1]
    ),
    "swin": partial(
        classifier,
        family="Swin",
        dynamo=False,
        patch_size=2,
        embed_dim=12,
        depths=[2, 2],
        num_heads=[1, 2],
        window_size=4,
    ),
    "unet": unet,
    "cross_decoder": cross_decoder,
}

if __name__ == "__main__":
    sys.exit(zoo.main(FAMILIES, __doc__))
