"""python -m benchmarks built"""

import contextlib
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

import onnxfuse
from benchmarks import options
from benchmarks.figures import ratio
from benchmarks.workloads.case import Case, StoredModel
from benchmarks.workloads.graph import Feeds
from onnxfuse._bench.interleaving import Spread, interleaved_rounds, median_seconds
from onnxfuse._build.build import Options, build, files_of
from onnxfuse._graph.io.load import load_model
from onnxfuse._support.cores import thread_count

_ROUNDS, _STARTS, _CALLERS = 15, 3, 8
_SETTLING_SECONDS = 0.06  # for the previous runtime's threads to stop spinning
_MOST_SLOWDOWN, _LEAST_COSINE = 1.03, 0.99
Ask = Callable[..., Any]


@dataclass
class Figures:
    errors: dict[str, float]  # the largest at any size, beside each of the others
    least_cosine: float  # with the original's
    milliseconds: float
    over_session: Spread
    speed_up: Spread
    start_seconds: dict[str, float]
    peak_megabytes: dict[str, float]

    def __str__(self) -> str:
        def both(x: dict[str, float], style: str) -> str:
            return f"{x['built']:{style}} beside {x['original']:{style}}"

        return (
            f"error {self.errors['session']:.1e} from the session and {self.errors['original']:.1e} from the "
            f"original; {self.milliseconds:.1f} ms, {self.over_session:.2f} of the session's time, "
            f"{self.speed_up:.2f} times as fast as the original; first answer after "
            f"{both(self.start_seconds, '.2f')} s; peak {both(self.peak_megabytes, '.0f')} MB"
        )

    def misses(self) -> Iterator[str]:
        checks = {
            "its results differ": self.least_cosine >= _LEAST_COSINE,
            "it is slower than the session": self.over_session.median <= _MOST_SLOWDOWN,
            "it is no faster than the original": self.speed_up.median > 1,
            "it starts later": self.start_seconds["built"] <= self.start_seconds["original"],
            "it takes more memory": self.peak_megabytes["built"] <= self.peak_megabytes["original"],
        }
        return (words for words, holds in checks.items() if not holds)


@click.command(short_help="Check and time built libraries in stock ONNX Runtime.")
@click.argument("zoo", type=options.FOLDER)
@click.argument("names", nargs=-1)
@click.option("--python", default=sys.executable, help="One with onnxruntime and NumPy. [default: this one]")
@click.option("--keep", type=options.FOLDER, help="Build into this folder, and use what is already there.")
@click.option("--threads", type=click.IntRange(1), help="[default: one for each core]")
@click.option("--seconds", default=10.0, show_default=True, help="For each model's timing.")
@click.option("--soak", type=float, metavar="SECONDS", help=f"Only run {_CALLERS} callers on one session.")
@options.JSON
def built(
    zoo: Path,
    names: tuple[str, ...],
    python: str,
    keep: Path | None,
    threads: int | None,
    seconds: float,
    soak: float | None,
    json_file: Path | None,
) -> None:
    """Build each model of ZOO, or those in NAMES, and run it in a process with no compiler on its PATH."""
    found, misses, threads = {}, [], thread_count(threads)
    for name in names or sorted(x.parent.name for x in zoo.glob("*/model.onnx")):
        instance = Case(name, StoredModel(zoo / name)).instance()
        with tempfile.TemporaryDirectory() as scratch:
            model, _, library, _ = files_of(folder := (keep or Path(scratch)).absolute() / name, "model")
            if not model.exists():
                folder.mkdir(exist_ok=True)
                build(load_model(instance.model), folder, Options(device="cpu", shapes=instance.shapes))
            commands = {
                "built": _command(python, model, threads, library),
                "original": _command(python, instance.model, threads),
            }
            files = [f"{scratch}/{number}.npz" for number in range(3)]
            for file, feeds in zip(files, _three_sizes(instance.model, instance.feeds), strict=True):
                np.savez(file, **feeds)
            if soak:
                with _server(commands["built"]) as ask:
                    found[name] = ask("soak", files, _CALLERS, soak)
                if found[name]["wrong"]:
                    raise click.ClickException(f"{name}: {found[name]}")
            else:
                session = onnxfuse.InferenceSession(instance.model, "cpu", threads=threads)
                found[name] = _measure(session, commands, files, seconds)
                misses += (f"{name}: {x}" for x in found[name].misses())
            print(f"{name}: {found[name]}", flush=True)
    options.write_json(json_file, found)
    if misses:
        print(*(f"OVER {x}" for x in misses), sep="\n")
        sys.exit(1)


def _three_sizes(model: Path, feeds: Feeds) -> Iterator[Feeds]:
    """The golden inputs, two of them in a batch, and three whose other symbolic axes are shorter."""
    shapes = {x.name: x.shape for x in load_model(model).graph.inputs}
    for copies, cut in ((1, 0), (2, 0), (3, 3)):
        resized = {}
        for name, x in feeds.items():
            for axis in (axis for axis, dim in enumerate(shapes[name]) if not isinstance(dim, int)):
                length = x.shape[axis] - cut * (x.shape[axis] > 2 * cut)
                x = x.take(range(length), axis) if axis else np.concatenate([x] * copies)
            resized[name] = x
        yield resized


def _command(python: str, *arguments: object) -> list[str]:
    return [python, "-I", str(Path(__file__).with_name("stock.py")), *map(str, arguments)]


@contextlib.contextmanager
def _server(command: list[str]) -> Iterator[Ask]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        command, env={"PATH": "", "ORT_DISABLE_TELEMETRY": "1"}, text=True, **pipes
    ) as process:

        def ask(*request: object) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise click.ClickException(f"{' '.join(command)} failed")
            return json.loads(answer)

        yield ask


def _measure(session: Any, commands: dict[str, list[str]], files: list[str], seconds: float) -> Figures:
    peaks: dict[str, float] = {}

    def start(who: str) -> float:
        began = time.perf_counter()
        with _server(commands[who]) as ask:
            ask("run", files[0])
            took = time.perf_counter() - began
            peaks[who] = ask("run", files[0])
        return took

    starts = list(
        itertools.islice(interleaved_rounds({x: functools.partial(start, x) for x in commands}), _STARTS)
    )
    with _server(commands["built"]) as ours, _server(commands["original"]) as original:
        errors, cosines = {"session": 0.0, "original": 0.0}, []
        for file in files:
            results, theirs = _outputs(ours, file), _outputs(original, file)
            for who, expected in (("session", session.run(None, dict(np.load(file)))), ("original", theirs)):
                errors[who] = float(np.max([errors[who], *map(_error, results, expected)]))
            cosines += map(_cosine, results, theirs)
        run, each = functools.partial(session.run, None, dict(np.load(files[0]))), seconds / _ROUNDS / 3
        turns = {
            "built": lambda: ours("time", files[0], each),
            "original": lambda: original("time", files[0], each),
            "session": lambda: run() and median_seconds(run, each),
        }
        settled = {who: functools.partial(_after_a_pause, turn) for who, turn in turns.items()}
        rounds = list(itertools.islice(interleaved_rounds(settled), _ROUNDS))
    return Figures(
        errors=errors,
        least_cosine=float(np.min(cosines)),
        milliseconds=1e3 * statistics.median(x["built"] for x in rounds),
        over_session=ratio(rounds, "built", "session"),
        speed_up=ratio(rounds, "original", "built"),
        start_seconds={who: statistics.median(x[who] for x in starts) for who in commands},
        peak_megabytes=peaks,
    )


def _after_a_pause(turn: Callable[[], float]) -> float:
    time.sleep(_SETTLING_SECONDS)
    return turn()


def _outputs(ask: Ask, feeds: str) -> list[np.ndarray]:
    ask("run", feeds, outputs := f"{feeds}.out.npz")
    return list(np.load(outputs).values())


def _error(x: np.ndarray, expected: np.ndarray) -> float:
    return np.abs(x - expected).max() / np.abs(expected).max() if x.shape == expected.shape else np.inf


def _cosine(x: np.ndarray, y: np.ndarray) -> float:
    return (
        np.vdot(*(z / np.linalg.norm(z) for z in (np.float64(x), np.float64(y)))) if x.shape == y.shape else 0
    )
