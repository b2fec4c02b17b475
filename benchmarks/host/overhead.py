"""python -m benchmarks host"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import click
import numpy as np

from benchmarks import options
from benchmarks.figures import Figure, report
from benchmarks.host.concurrency import concurrency_figures
from benchmarks.host.fake_cupy import standing_in
from onnxfuse import InferenceSession, optimize
from onnxfuse._bench.inputs import on_device

_PARTS = ("encoder", "decoder", "concurrency")
_TOKENS, _FIRST_LENGTH = 128, 16
_ALIGNMENT = 8  # a kernel's variant may depend on a length's remainder by this


@click.command(short_help="Time the host's own work, and two concurrent callers.")
@click.argument("encoder", type=options.FILE)
@click.argument("decoder", type=options.FILE)
@click.option(
    "--part", "parts", multiple=True, type=click.Choice(_PARTS), default=_PARTS, help="[default: all]"
)
@click.option("--repeats", type=click.IntRange(1), default=2000, show_default=True, help="Of one shape.")
@click.option(
    "--steps", type=click.IntRange(_ALIGNMENT + 2), default=300, show_default=True, help="To decode."
)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="Of a caller in a round.")
def host(encoder: Path, decoder: Path, parts: tuple[str, ...], repeats: int, steps: int, runs: int) -> None:
    """Time the host's own work: compiling, opening a session, repeating a shape, and decoding.

    ENCODER is like MiniLM, and DECODER has a KV cache like SmolLM2's. No GPU is used: a fake CuPy returns
    from every call at once, so the driver's time is left out. The last part times two callers of ENCODER on
    one cpu session against one caller. The status is 1 if a figure is over its bound.
    """

    def figures() -> Iterator[Figure]:
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, ONNXFUSE_CACHE=folder),
            standing_in(emulates=False),
        ):
            if "encoder" in parts:
                optimize(encoder).save(fused := Path(folder, "encoder.onnx"))
                yield from _encoder_figures(fused, repeats)
            if "decoder" in parts:
                optimize(decoder).save(fused := Path(folder, "decoder.onnx"))
                yield from _decoder_figures(fused, steps)
        if "concurrency" in parts:
            yield from concurrency_figures(encoder, _TOKENS, runs)

    sys.exit(report(figures()))


def _milliseconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return 1e3 * (time.perf_counter() - start)


def _encoder_figures(fused: Path, repeats: int) -> Iterator[Figure]:
    session = InferenceSession(fused, "cuda")
    feeds = {x.name: np.ones((1, _TOKENS), np.int64) for x in session.get_inputs()}
    yield Figure("first run with a cold cache", _milliseconds(session.run, None, feeds), "ms", bound=10_000)
    opening = statistics.median(_milliseconds(InferenceSession, fused, "cuda") for _ in range(5))
    yield Figure("opening a session", opening, "ms", bound=1000)
    whole = statistics.median(
        _milliseconds(lambda: InferenceSession(fused, "cuda").run(None, feeds)) for _ in range(5)
    )
    yield Figure("opening and the first run, with a warm cache", whole, "ms", bound=1000)
    for where, fed in (("NumPy", feeds), ("GPU", on_device(session, feeds))):
        times = [_milliseconds(session.run, None, fed) for _ in range(repeats)]
        yield Figure(f"a repeated shape, {where} inputs", statistics.median(times), "ms", bound=0.03)


def _decoder_figures(fused: Path, steps: int) -> Iterator[Figure]:
    _decode(InferenceSession(fused, "cuda"), steps)  # compiles every kernel
    first_run, *times = _decode(InferenceSession(fused, "cuda"), steps)
    early, later = times[:_ALIGNMENT], times[_ALIGNMENT:]
    yield Figure("a decoder's first run, with a warm cache", first_run, "ms")
    yield Figure("a decode step at a new length, mean", statistics.mean(times), "ms", bound=0.5)
    yield Figure("the same, median", statistics.median(times), "ms", bound=2)
    yield Figure(f"the same, mean of the first {_ALIGNMENT} steps", statistics.mean(early), "ms")
    yield Figure("the same, mean of the later steps", statistics.mean(later), "ms", bound=2)
    yield Figure("the same, slowest of the later steps", max(later), "ms")


def _decode(session: InferenceSession, steps: int) -> list[float]:
    """The milliseconds of each step. The KV cache is on the device, and one token longer each time."""
    names = [x.name for x in session.get_inputs()]
    caches = [x for x in session.get_inputs() if len(x.shape) == 4]

    def step(past: int) -> float:
        feeds = {name: np.ones((1, past + 1 if "mask" in name else 1), np.int64) for name in names}
        feeds |= {x.name: np.empty((1, x.shape[1], past, x.shape[3]), np.float32) for x in caches}
        return _milliseconds(session.run, None, on_device(session, feeds))

    return list(map(step, range(_FIRST_LENGTH, _FIRST_LENGTH + steps)))
