"""python -m benchmarks start"""

import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from benchmarks import options
from benchmarks.figures import Figure, report
from benchmarks.workloads.case import Case, StoredModel
from benchmarks.workloads.graph import Feeds
from onnxfuse._bench.interleaving import interleaved_rounds
from onnxfuse._graph.io.load import load_model
from onnxfuse._verify.data.generated_inputs import Inputs
from onnxfuse._verify.data.input_sizes import Dimensions

_MODELS = (
    *("minilm", "minilm-int4", "minilm-half", "silero-vad", "ocr-recognizer", "ocr-detector"),
    *("smollm2-genai-int4", "smollm2-genai", "whisper-decoder", "piper", "kokoro"),
)
_CHECKOUT, _PROCESS = Path(__file__).parents[2], Path(__file__).with_name("process.py")
_MOST_TIMES_THE_PEER, _MOST_OF_THE_BASELINE, _MOST_STALL_SECONDS = 2, 1 / 3, 0.1


@dataclass
class Times:
    """Of one process, in seconds."""

    importing: float
    opening: float
    running: float
    stalls: dict[str, float]  # by request: how much longer it took than when it was repeated

    @property
    def first_answer(self) -> float:
        return self.opening + self.running


@click.command(short_help="Time a new process's first answers beside ONNX Runtime's.")
@click.argument("zoo", type=options.FOLDER)
@click.argument("names", nargs=-1)
@click.option("--baseline", type=options.FOLDER, help="An earlier checkout, to time with an empty cache too.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--pause", default=5.0, show_default=True, help="Seconds from the first answer to the next.")
@options.JSON
def start(
    zoo: Path,
    names: tuple[str, ...],
    baseline: Path | None,
    rounds: int,
    pause: float,
    json_file: Path | None,
) -> None:
    """Time the first answer of a new process on the cpu device, with an empty cache and with a filled one,
    and the longest stall of a later request at other sizes.

    ZOO is the folder that scripts.zoo wrote, and NAMES are models in it.
    """
    names, status, figures = names or _MODELS, 0, {}
    if missing := [x for x in names if not (zoo / x / "model.onnx").exists()]:
        raise click.UsageError(f"{zoo} has no model named {', '.join(missing)}")
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            own = list(_figures(zoo / name, Path(folder), baseline, rounds, pause))
        status |= report(x._replace(name=f"  {x.name}") for x in own)
        figures[name] = {x.name: x.value for x in own}
    options.write_json(json_file, figures)
    sys.exit(status)


def _figures(
    stored: Path, folder: Path, baseline: Path | None, rounds: int, pause: float
) -> Iterator[Figure]:
    feeds, model = Case(stored.name, StoredModel(stored)).instance().feeds, (stored / "model.onnx").absolute()
    first, later = folder / "first.npz", {}
    np.savez(first, **feeds)
    for number, (title, request) in enumerate(_later_requests(model, feeds)):
        np.savez(path := folder / f"{number}.npz", **request)
        later[str(path)] = title

    def process(runtime: str, checkout: Path, cache: Path | None, *more: object) -> Times:
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            return _process(checkout, cache or Path(empty), [runtime, model, first, *more])

    # These also fill the cache, and bring the files into memory.
    peer = process("ONNX Runtime", _CHECKOUT, None)
    for request in later:
        # At sizes that the model cannot take, ONNX Runtime raises or ends its process.
        with contextlib.suppress(subprocess.CalledProcessError):
            peer.stalls |= process("ONNX Runtime", _CHECKOUT, None, 0, request).stalls
    ours = process("onnxfuse", _CHECKOUT, folder / "cache", pause, *peer.stalls)
    contenders = {
        "ONNX Runtime": functools.partial(process, "ONNX Runtime", _CHECKOUT, None),
        "filled cache": functools.partial(process, "onnxfuse", _CHECKOUT, folder / "cache"),
        "empty cache": functools.partial(process, "onnxfuse", _CHECKOUT, None),
    }
    if baseline:
        contenders["baseline"] = functools.partial(process, "onnxfuse", baseline.absolute(), None)
    turns = {name: lambda run=run: run().first_answer for name, run in contenders.items()}
    timed = list(itertools.islice(interleaved_rounds(turns), rounds))

    def ratio(numerator: str, denominator: str, bound: float) -> Figure:
        median = statistics.median(x[numerator] / x[denominator] for x in timed)
        return Figure(f"{numerator} over {denominator}", median, bound=bound)

    yield from (Figure(name, statistics.median(x[name] for x in timed), "s") for name in contenders)
    yield ratio("filled cache", "ONNX Runtime", _MOST_TIMES_THE_PEER)
    if baseline:
        yield ratio("empty cache", "baseline", _MOST_OF_THE_BASELINE)
    yield Figure("imports", ours.importing, "s", note=f"(ONNX Runtime's: {peer.importing:.2f})")
    if ours.stalls:
        worst = max(ours.stalls, key=ours.stalls.__getitem__)
        theirs = f"(ONNX Runtime's: {max(peer.stalls.values()):.2f})"
        note = f"at {later[worst]}, of {len(ours.stalls)} requests {theirs}"
        yield Figure("longest stall", ours.stalls[worst], "s", _MOST_STALL_SECONDS, note)


def _process(checkout: Path, cache: Path, arguments: Sequence[object]) -> Times:
    environment = os.environ | {"PYTHONPATH": str(checkout), "ONNXFUSE_CACHE": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-P", str(_PROCESS), *map(str, arguments)]
    return Times(**json.loads(subprocess.check_output(command, env=environment)))


def _later_requests(path: Path, feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
    """The first, cut or repeated to a batch of one and then to 1, 3 and half along each free dimension."""
    inputs = Inputs(model := load_model(path), {})
    dimensions = Dimensions(model, inputs.roles, {}, by_order=False)
    sizes = {
        dimension: size
        for name, declared in dimensions.declared.items()
        for dimension, size in zip(declared, feeds[name].shape, strict=True)
        if isinstance(dimension, str)
    }
    seen = [dimensions.shapes(sizes)]
    for dimension, own in sizes.items():
        for size in (max(own // 2, 1), 3, 1):
            if (shapes := dimensions.shapes({**dimensions.single(sizes), dimension: size})) not in seen:
                seen.append(shapes)
                yield f"{dimension} = {size}", _resized(feeds, shapes)


def _resized(feeds: Feeds, shapes: Mapping[str, tuple[int, ...]]) -> Feeds:
    resized = dict(feeds)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            resized[name] = resized[name].take(np.arange(size), axis, mode="wrap")
    return resized
