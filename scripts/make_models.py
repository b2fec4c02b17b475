"""Write the small golden models: cnn, encoder and decoder.

    python -m scripts.make_models [OUTDIR]

Each is a folder in ONNX's test layout, with two data sets of different shapes. Weights and
inputs are seeded; the outputs are those of ONNX Runtime with its optimizations off.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.workloads import language, vision
from benchmarks.workloads.graph import Feeds, Graph
from benchmarks.workloads.reference import run_unoptimized


def cnn() -> tuple[Graph, list[Feeds]]:
    graph = Graph("cnn")
    vision.small_network(graph)
    return graph, [{"image": graph.normal(shape)} for shape in ((1, 3, 32, 32), (3, 3, 45, 37))]


def encoder() -> tuple[Graph, list[Feeds]]:
    graph = Graph("encoder", seed=1)
    sizes = language.Sizes(layers=2, heads=2, head_dim=32, inner=256, vocabulary=211, positions=128)
    language.encoder(graph, sizes)
    padded = np.ones((3, 37), np.int64)
    padded[0, 29:] = padded[1, :11] = padded[2, 5:9] = 0  # Right padding, left padding and a hole.
    return graph, [
        {
            "input_ids": graph.random.integers(sizes.vocabulary, size=mask.shape),
            "attention_mask": mask,
            "token_type_ids": graph.random.integers(2, size=mask.shape),
        }
        for mask in (np.ones((1, 16), np.int64), padded)
    ]


def decoder() -> tuple[Graph, list[Feeds]]:
    graph = Graph("decoder", opset=18, seed=2)
    sizes = language.Sizes(layers=2, heads=4, head_dim=32, inner=192, vocabulary=211, positions=128)
    kv_heads = 2
    language.decoder(graph, sizes, kv_heads)

    def step(batch: int, past: int, length: int) -> Feeds:
        mask = np.ones((batch, past + length), np.int64)
        mask[-1, :3] = 0
        feeds = {
            "input_ids": graph.random.integers(sizes.vocabulary, size=(batch, length)),
            "attention_mask": mask,
            "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, past:],
        }
        for layer in range(sizes.layers):
            for part in ("key", "value"):
                cache = graph.normal((batch, kv_heads, past, sizes.head_dim))
                feeds[f"past_key_values.{layer}.{part}"] = cache
        return feeds

    # A prompt with an empty cache, then one token after a long one.
    return graph, [step(batch=2, past=0, length=13), step(batch=3, past=21, length=1)]


def write(folder: Path, graph: Graph, data_sets: list[Feeds]) -> None:
    model = graph.model()
    onnx.checker.check_model(model, full_check=True)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for number, feeds in enumerate(data_sets):
        data = folder / f"test_data_set_{number}"
        data.mkdir(exist_ok=True)
        for role, tensors in (("input", feeds), ("output", run_unoptimized(model, feeds))):
            for index, (name, values) in enumerate(tensors.items()):
                onnx.save_tensor(numpy_helper.from_array(values, name), data / f"{role}_{index}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "outdir", type=Path, nargs="?", default=Path(__file__).resolve().parents[1] / "models"
    )
    outdir = parser.parse_args().outdir
    for make in (cnn, encoder, decoder):
        graph, data_sets = make()
        write(outdir / graph.name, graph, data_sets)
        print(outdir / graph.name)


if __name__ == "__main__":
    main()
