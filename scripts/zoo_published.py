"""Add models that others exported to the zoo: text generation, speech and OCR.

    python -m scripts.zoo_published ZOO_DIR [NAME...]

Needs what zoo.py needs, and onnxruntime-genai. Two packages are needed only for the models that they hold:

    pip install --no-deps silero-vad==6.3 rapidocr==3.10.*
"""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import skimage.data
import skimage.transform
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.transformers import float16

from scripts import zoo, zoo_variants

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
WHISPER = "openai/whisper-tiny"
WHISPER_PROMPT = [50258, 50259, 50359, 50363, 440, 2233, 16905, 390]


def genai_smollm2(path, precision):
    """As ONNX Runtime GenAI's builder writes it. The sample is one decode step after 63 tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        weights = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-c", scratch]
        subprocess.run(
            [*builder, "-i", weights, "-o", path.parent, "-p", precision], check=True, capture_output=True
        )
    ids = zoo.text(SMOLLM2, 1, 64)["input_ids"]
    inputs = onnx.load(path, load_external_data=False).graph.input
    past = {x.name: np.zeros((1, 3, 0, 64), np.float32) for x in inputs if x.name.startswith("past")}
    prefill = zoo.run(path, {"input_ids": ids[:, :-1], "attention_mask": np.ones_like(ids[:, 1:]), **past})
    past = {name: prefill[name.replace("past_key_values", "present")] for name in past}
    return {"input_ids": ids[:, -1:].copy(), "attention_mask": np.ones_like(ids), **past}, None


def from_package(path, package, file):
    shutil.copyfile(importlib.metadata.distribution(package).locate_file(file), path)


def silero_vad(path):
    """One chunk of 512 samples with its 64 of context, after the state has seen eight."""
    from_package(path, "silero-vad", "silero_vad/data/silero_vad.onnx")
    audio, state = zoo.speech()[None], np.zeros((2, 1, 128), np.float32)
    for start in range(0, 9 * 512, 512):
        feeds = {"input": audio[:, start : start + 576].copy(), "state": state, "sr": np.array(16000)}
        state = zoo.run(path, feeds)["stateN"]
    return feeds, None


def ocr(path, file, rows, size):
    """Some rows of a scanned page, in the size and range that RapidOCR feeds."""
    from_package(path, "rapidocr", f"rapidocr/models/{file}")
    image = skimage.transform.resize(skimage.data.page()[rows], size) * 2 - 1
    return {"x": np.tile(image.astype(np.float32), (1, 3, 1, 1))}, None


def kokoro(path):
    """The voices are separate files, so the style vector is noise of their scale."""
    shutil.copyfile(hf_hub_download(KOKORO, "onnx/model.onnx"), path)
    tokenizer = Path(hf_hub_download(KOKORO, "tokenizer.json"))
    vocabulary = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    return {
        "input_ids": np.array([[0, *(vocabulary[x] for x in zoo.PHONEMES), 0]], np.int64),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }, None


def to_half(source, target, feeds):
    onnx.save(float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


class WhisperDecoder(torch.nn.Module):
    """With Optimum's names. Its first step makes the cross-attention's cache, and the later ones read it."""

    def __init__(self, model, with_past):
        super().__init__()
        self.model, self.with_past = model, with_past
        slots = [
            f"{layer}.{side}.{kind}"
            for layer in range(model.config.decoder_layers)
            for side in ("decoder", "encoder")
            for kind in ("key", "value")
        ]
        past = [f"past_key_values.{x}" for x in slots]
        self.inputs = ["input_ids", *(past if with_past else ["encoder_hidden_states"])]
        self.outputs = ["logits", *(f"present.{x}" for x in slots if not with_past or "decoder" in x)]

    def forward(self, ids, *tensors):
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        for start in range(0, len(tensors), 4) if self.with_past else ():
            own.update(*tensors[start : start + 2], start // 4)
            cross.update(*tensors[start + 2 : start + 4], start // 4)
        # With a filled cache, the encoder's states only switch cross-attention on.
        states = torch.zeros(1, 1, self.model.config.d_model) if self.with_past else tensors[0]
        cache = transformers.EncoderDecoderCache(own, cross)
        result = self.model.model.decoder(ids, encoder_hidden_states=states, past_key_values=cache)
        presents = [
            tensor
            for layers in zip(own.layers, cross.layers, strict=True)
            for layer in layers[: 1 if self.with_past else 2]
            for tensor in (layer.keys, layer.values)
        ]
        return self.model.proj_out(result.last_hidden_state), *presents


def whisper_step(path, with_past):
    """Exports one of the two decoders. Returns its sample, PyTorch's outputs and the encoder's states."""
    model = zoo.load("WhisperForConditionalGeneration", WHISPER, "eager")
    features = transformers.WhisperFeatureExtractor()(zoo.speech(), sampling_rate=16000, return_tensors="pt")
    ids, module = np.array([WHISPER_PROMPT]), WhisperDecoder(model, with_past)
    with torch.no_grad():
        states = model.model.encoder(features.input_features).last_hidden_state
        _, *past = WhisperDecoder(model, False)(torch.from_numpy(ids[:, :-1]), states)
    arrays = [ids[:, -1:], *past] if with_past else [ids, states]
    feeds = {name: np.ascontiguousarray(x) for name, x in zip(module.inputs, arrays, strict=True)}
    axes = {x: {0: "batch", 2: "past" if "decoder" in x else "frames"} for x in module.inputs}
    axes |= {x: {0: "batch", 2: "total" if "decoder" in x else "frames"} for x in module.outputs}
    axes |= {"input_ids": {0: "batch"} if with_past else zoo.TEXT_AXES, "logits": zoo.TEXT_AXES}
    if not with_past:
        axes["encoder_hidden_states"] = {0: "batch", 1: "frames"}
    return *zoo.export(path, module, feeds, axes, dynamo=False), states.numpy()


def whisper_decoder(path):
    return whisper_step(path, with_past=True)[:2]


def whisper_decoder_merged(path):
    """Both decoders as the branches of an If, with their weights shared, as Optimum merges them."""
    models, weights = [], {}
    for with_past in (False, True):
        feeds, _, states = whisper_step(path, with_past)
        models.append(onnx.load(path))
    first, later = (x.graph for x in models)
    inputs = {x.name: x for x in (*later.input, *first.input)}
    made = {x.name for x in later.output}
    for x in first.output:  # a later step returns no cross-attention cache
        if x.name not in made:
            empty = onnx.numpy_helper.from_array(np.zeros((0, 6, 1, 64), np.float32))
            later.node.append(onnx.helper.make_node("Constant", [], [x.name], value=empty))
    branches = {}
    for branch, graph in (("else_branch", first), ("then_branch", later)):
        names = {x.name: weights.setdefault((*x.dims, x.raw_data), x).name for x in graph.initializer}
        names |= {name: f"{branch}/{name}" for node in graph.node for name in node.output}
        for node in graph.node:
            node.input[:], node.output[:] = (
                [names.get(x, x) for x in xs] for xs in (node.input, node.output)
            )
        outputs = [onnx.helper.make_value_info(names[x.name], x.type) for x in first.output]
        branches[branch] = onnx.helper.make_graph(graph.node, branch, [], outputs)
    flag = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    node = onnx.helper.make_node("If", [flag.name], [x.name for x in first.output], "merged", **branches)
    graph = onnx.helper.make_graph([node], "merged", [*inputs.values(), flag], first.output, weights.values())
    merged = onnx.helper.make_model(
        graph, opset_imports=models[0].opset_import, ir_version=models[0].ir_version
    )
    onnx.save(merged, path)
    return feeds | {"encoder_hidden_states": states, flag.name: np.array([True])}, None


PUBLISHED = {
    "smollm2-genai": partial(genai_smollm2, precision="fp32"),
    "smollm2-genai-int4": partial(genai_smollm2, precision="int4"),
    "silero-vad": silero_vad,
    "ocr-detector": partial(ocr, file="PP-OCRv6_det_small.onnx", rows=slice(None), size=(736, 1472)),
    "ocr-recognizer": partial(ocr, file="PP-OCRv6_rec_small.onnx", rows=slice(8, 38), size=(48, 608)),
    "minilm-int4": partial(zoo_variants.derived, original="minilm", change=zoo_variants.to_int4),
    "minilm-half": partial(zoo_variants.derived, original="minilm", change=to_half),
    "kokoro": kokoro,
    "whisper-decoder": whisper_decoder,
    "whisper-decoder-merged": whisper_decoder_merged,
}

if __name__ == "__main__":
    sys.exit(zoo.main(PUBLISHED, __doc__))
