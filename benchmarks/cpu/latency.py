"""python -m benchmarks cpu"""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import onnx

import onnxfuse
from benchmarks import options
from benchmarks.cpu.memory import peak_megabytes
from benchmarks.cpu.peak import fma_loop
from benchmarks.cpu.peers import open_peers, require_agreement, settled_seconds
from benchmarks.figures import ratio
from benchmarks.internals import share_in_fallbacks
from benchmarks.workloads.case import Case, Instance, StoredModel
from benchmarks.workloads.gemm import PlainGemm
from benchmarks.workloads.reference import reference_outputs
from onnxfuse._bench.interleaving import Spread, interleaved_rounds, spread
from onnxfuse._bench.timing import kernel_times
from onnxfuse._support.cores import thread_count

_FLOAT_MODELS = (
    "minilm",
    "resnet50",
    "bert",
    "vit",
    "whisper-encoder",
    "t5-encoder",
    "distilgpt2",
    "smollm2",
)
_PUBLISHED = (
    *("smollm2-genai", "smollm2-genai-int4", "silero-vad", "ocr-detector", "ocr-recognizer", "minilm"),
    *("minilm-int8", "minilm-int4", "minilm-half", "kokoro", "whisper-decoder", "whisper-decoder-merged"),
    "piper",
)
_GEMM = Case("gemm", PlainGemm(1024, 1024, 1024))
_ROUNDS = 11


@dataclass
class Latency:
    milliseconds: dict[str, float]
    faster_peer: str
    speed_up: Spread
    share_of_peak: Spread
    peak_gigaflops: float
    share_in_fallbacks: float
    peak_megabytes: dict[str, float] | None = None

    def __str__(self) -> str:
        return (
            f"{self.speed_up:.2f} times as fast as {self.faster_peer}; "
            f"{self.share_of_peak:.0%} of {self.peak_gigaflops:.0f} GFLOP/s; "
            f"{self.share_in_fallbacks:.1%} in fallbacks; "
            f"ms: {', '.join(f'{name} {x:.1f}' for name, x in self.milliseconds.items())}"
        )


@click.command(short_help="Time the cpu device beside ONNX Runtime and OpenVINO.")
@click.argument("zoo", type=options.FOLDER)
@click.argument("names", nargs=-1)
@click.option(
    "--published", is_flag=True, help="Time the files that others exported, beside stock ONNX Runtime."
)
@click.option("--threads", type=click.IntRange(1), help="[default: one for each core]")
@click.option("--seconds", default=10.0, show_default=True, help="For each model.")
@click.option("--kernels", is_flag=True, help="Also time each of our kernels.")
@click.option("--memory", is_flag=True, help="Also measure peak memory.")
@options.JSON
def cpu(
    zoo: Path,
    names: tuple[str, ...],
    published: bool,
    threads: int | None,
    seconds: float,
    kernels: bool,
    memory: bool,
    json_file: Path | None,
) -> None:
    """Time the cpu device beside ONNX Runtime and OpenVINO, interleaved and at equal threads.

    ZOO is the folder that scripts.zoo wrote, and NAMES are models in it. The name `gemm` is a float32 GEMM
    with M = N = K = 1024. Without the package `openvino`, that peer is left out.
    """
    averaged = _PUBLISHED if published else _FLOAT_MODELS
    names = names or (averaged if published else (*averaged, "minilm-int8", _GEMM.name))
    threads, latencies = thread_count(threads), {}
    if missing := [x for x in names if x != _GEMM.name and not (zoo / x / "model.onnx").exists()]:
        raise click.UsageError(f"{zoo} has no model named {', '.join(missing)}")
    for name in names:
        case = _GEMM if name == _GEMM.name else Case(name, StoredModel(zoo / name))
        with tempfile.TemporaryDirectory() as folder:
            instance, expected = _as_a_file(case, Path(folder))
            peers = open_peers(name, instance, expected, threads, Path(folder), only_stock=published)
            latencies[name] = latency = _measure(name, instance, expected, peers, threads, seconds, kernels)
            print(f"{name}: {latency}", flush=True)
            if memory:
                latency.peak_megabytes = found = peak_megabytes(instance, threads, Path(folder))
                print("  peak MB:", ", ".join(f"{who} {x:.0f}" for who, x in found.items()), flush=True)
            del peers  # their weights, before the next model's are loaded
    if ratios := [latencies[name].speed_up.median for name in averaged if name in latencies]:
        mean = statistics.geometric_mean(ratios)
        print(f"geometric mean over {len(ratios)} models: {mean:.2f}, least {min(ratios):.2f}")
    options.write_json(json_file, latencies)


def _as_a_file(case: Case, folder: Path) -> tuple[Instance, np.ndarray]:
    """The instance with its model in a file, which the peers need, and its first output."""
    instance = case.instance()
    if isinstance(case.workload, StoredModel):
        return instance, case.workload.first_output()
    onnx.save(instance.model, path := folder / "model.onnx")
    return Instance(model=path, feeds=instance.feeds), reference_outputs(case, instance)[0]


def _measure(
    name: str,
    instance: Instance,
    expected: np.ndarray,
    peers: dict[str, Callable[[], object]],
    threads: int,
    seconds: float,
    shows_kernels: bool,
) -> Latency:
    flops = onnxfuse.optimize(instance.model, shapes=instance.shapes).report["summary"]["flops"]
    session = onnxfuse.InferenceSession(instance.model, "cpu", threads=threads)
    ours = functools.partial(session.run, None, instance.feeds)
    require_agreement(name, ours()[0], expected)
    peak, peak_flops = fma_loop(threads)
    runs = {"onnxfuse": ours, **peers, "peak": peak}
    turns = {
        name: functools.partial(settled_seconds, x, seconds / _ROUNDS / len(runs)) for name, x in runs.items()
    }
    rounds = list(itertools.islice(interleaved_rounds(turns), _ROUNDS))
    medians = {name: statistics.median(x[name] for x in rounds) for name in runs}
    faster = min(peers, key=medians.__getitem__)
    for x in sorted(kernel_times(session, instance.feeds) if shows_kernels else (), key=lambda x: x.name):
        print(f"  {x.launches:3} x {x.microseconds:8.1f} us  {x.name} {x.extents} {x.schedule}")
    return Latency(
        milliseconds={name: 1e3 * x for name, x in medians.items() if name != "peak"},
        faster_peer=faster,
        speed_up=ratio(rounds, faster, "onnxfuse"),
        share_of_peak=spread([flops / x["onnxfuse"] / (peak_flops / x["peak"]) for x in rounds], quantiles=4),
        peak_gigaflops=peak_flops / medians["peak"] / 1e9,
        share_in_fallbacks=statistics.median(share_in_fallbacks(ours) for _ in range(3)),
    )
