"""python -m benchmarks auto"""

import functools
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

import onnxfuse
from benchmarks import options
from benchmarks.cpu.peers import open_peers, settled_seconds, transformer_optimized
from benchmarks.figures import ratio
from benchmarks.workloads.case import Instance
from benchmarks.workloads.graph import Feeds
from onnxfuse._bench.inputs import named_outputs
from onnxfuse._bench.interleaving import Spread, interleaved_rounds
from onnxfuse._calibration.goal import least_cosine
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._report.formats import calibration_facts
from onnxfuse._support.cores import thread_count

_MODELS = ("minilm", "resnet50", "whisper-encoder", "smollm2")
_OURS, _QUANTIZED, _ROUNDS = "onnxfuse", "ONNX Runtime's quantizer", 11


@dataclass
class Result:
    formats: str
    optimize_seconds: float
    milliseconds: dict[str, float]
    faster_peer: str
    over_float32: Spread
    over_quantized: Spread
    least_cosines: dict[str, float]

    def __str__(self) -> str:
        return (
            f"{self.over_float32:.2f} times as fast as {self.faster_peer}, "
            f"{self.over_quantized:.2f} times as fast as {_QUANTIZED}\n"
            f"  least cosine: {', '.join(f'{name} {x:.5f}' for name, x in self.least_cosines.items())}\n"
            f"  ms: {', '.join(f'{name} {x:.1f}' for name, x in self.milliseconds.items())}\n"
            f"  {self.formats}; chosen in {self.optimize_seconds:.0f} s"
        )


@click.command(short_help="Time --precision auto beside float32 peers and ONNX Runtime's quantizer.")
@click.argument("zoo", type=options.FOLDER)
@click.argument("names", nargs=-1)
@click.option("--min-cosine", default=0.999, show_default=True)
@click.option("--threads", type=click.IntRange(1), help="[default: one for each core]")
@click.option("--seconds", default=10.0, show_default=True, help="For each model.")
@options.JSON
def auto(
    zoo: Path,
    names: tuple[str, ...],
    min_cosine: float,
    threads: int | None,
    seconds: float,
    json_file: Path | None,
) -> None:
    """Calibrate the models NAMES of ZOO on their `samples`, and judge them on their `unseen` inputs.

    scripts.zoo_samples writes both. The status is 1 if an unseen input misses the cosine.
    """
    names, results = names or _MODELS, {}
    if missing := [x for x in names if not (zoo / x / "unseen").is_dir()]:
        raise click.UsageError(f"{zoo} has no samples for {', '.join(missing)}: run scripts.zoo_samples")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = _measure(zoo / name, min_cosine, thread_count(threads), seconds, Path(folder))
        print(f"{name}: {results[name]}", flush=True)
    options.write_json(json_file, results)
    sys.exit(int(any(x.least_cosines[_OURS] < min_cosine for x in results.values())))


def _measure(place: Path, min_cosine: float, threads: int, seconds: float, scratch: Path) -> Result:
    model, unseen, start = place / "model.onnx", _data_sets(place / "unseen"), time.perf_counter()
    result = onnxfuse.optimize(model, "auto", device="cpu", data=place / "samples", min_cosine=min_cosine)
    optimize_seconds = time.perf_counter() - start
    sessions = {
        _OURS: onnxfuse.InferenceSession(result.model, "cpu", threads=threads),
        _QUANTIZED: open_session(_quantized(place, scratch), optimize=True, threads=threads, as_it_is=True),
    }
    reference = open_session(model, optimize=False, threads=threads)
    expected = [_outputs(reference, x) for x in unseen]
    cosines = {
        name: min(least_cosine(_outputs(session, x), y) for x, y in zip(unseen, expected, strict=True))
        for name, session in sessions.items()
    }
    instance, first_output = Instance(model=model, feeds=unseen[0]), next(iter(expected[0].values()))
    peers = open_peers(place.name, instance, first_output, threads, scratch, only_stock=False)
    runs = {name: functools.partial(x.run, None, unseen[0]) for name, x in sessions.items()} | peers
    turns = {
        name: functools.partial(settled_seconds, x, seconds / _ROUNDS / len(runs)) for name, x in runs.items()
    }
    rounds = list(itertools.islice(interleaved_rounds(turns), _ROUNDS))
    milliseconds = {name: 1e3 * statistics.median(x[name] for x in rounds) for name in runs}
    faster = min(peers, key=milliseconds.__getitem__)
    return Result(
        formats=calibration_facts(result.report)["Precision"],
        optimize_seconds=optimize_seconds,
        milliseconds=milliseconds,
        faster_peer=faster,
        over_float32=ratio(rounds, faster, _OURS),
        over_quantized=ratio(rounds, _QUANTIZED, _OURS),
        least_cosines=cosines,
    )


def _quantized(place: Path, scratch: Path) -> Path:
    """As ONNX Runtime's documentation advises: dynamic for a transformer, and static for other models."""
    from onnxruntime import quantization

    quantized = scratch / "quantized.onnx"
    if source := transformer_optimized(place.name, place / "model.onnx", scratch):
        settings = {"DefaultTensorType": 1}  # float, for the results of its own fused ops
        kinds = ["MatMul", "Attention"]
        quantization.quantize_dynamic(source, quantized, kinds, per_channel=True, extra_options=settings)
    else:
        quantization.quant_pre_process(
            place / "model.onnx", source := scratch / "prepared.onnx", skip_symbolic_shape=True
        )
        samples = iter(_data_sets(place / "samples"))
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, quantized, reader, per_channel=True, activation_type=unsigned)
    return quantized


def _data_sets(folder: Path) -> Sequence[Feeds]:
    return [dict(np.load(x)) for x in sorted(folder.glob("*.npz"))]


def _outputs(session: Any, feeds: Feeds) -> dict[str, Any]:
    return named_outputs(session, session.run(None, feeds))
