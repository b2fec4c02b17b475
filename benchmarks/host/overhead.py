"""Time the host's own work: compiling, opening a session, repeating a shape, and decoding.

    python scripts/host_cost.py ENCODER.onnx DECODER.onnx

ENCODER is like MiniLM, and DECODER has a cache like SmolLM2's. No GPU is used: a stand-in for CuPy returns
from every call at once, so the driver's time is left out. The status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.host.fake_cupy import standing_in
from onnxfuse import InferenceSession, optimize
from onnxfuse._bench.inputs import on_device

_LENGTH, _REPEATS, _STEPS = 128, 2000, 300
_KINDS_OF_LENGTH = 8  # code may depend on a length's remainder by this
Figure = tuple[str, float, float | None]  # what, its seconds, and the most that it may take


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def encoder_figures(fused: Path) -> Iterator[Figure]:
    session = InferenceSession(fused, "cuda")
    feeds = {x.name: np.ones((1, _LENGTH), np.int64) for x in session.get_inputs()}
    yield "first run with a cold cache", seconds_of(session.run, None, feeds), 10
    opening = statistics.median(seconds_of(InferenceSession, fused, "cuda") for _ in range(5))
    yield "opening a session", opening, 1
    whole = statistics.median(
        seconds_of(lambda: InferenceSession(fused, "cuda").run(None, feeds)) for _ in range(5)
    )
    yield "opening and the first run, with a warm cache", whole, 1
    for where, fed in (("NumPy", feeds), ("GPU", on_device(session, feeds))):
        times = [seconds_of(session.run, None, fed) for _ in range(_REPEATS)]
        yield f"a repeated shape, {where} inputs", statistics.median(times), 30e-6


def decoder_figures(fused: Path) -> Iterator[Figure]:
    session = InferenceSession(fused, "cuda")
    names = [x.name for x in session.get_inputs()]
    caches = [x for x in session.get_inputs() if len(x.shape) == 4]

    def step(past: int) -> float:
        feeds = {name: np.ones((1, past + 1 if "mask" in name else 1), np.int64) for name in names}
        feeds |= {x.name: np.empty((1, x.shape[1], past, x.shape[3]), np.float32) for x in caches}
        return seconds_of(session.run, None, on_device(session, feeds))

    for past in range(16, 16 + _STEPS):  # compiles every kernel
        step(past)
    session = InferenceSession(fused, "cuda")
    _, *times = map(step, range(16, 16 + _STEPS))
    yield "a decoder's step at a new length, median", statistics.median(times), 2e-3
    yield "the same, mean", statistics.mean(times), None
    yield (
        f"the same, mean of the first {_KINDS_OF_LENGTH} steps",
        statistics.mean(times[:_KINDS_OF_LENGTH]),
        None,
    )
    yield "the same, mean of the later steps", statistics.mean(times[_KINDS_OF_LENGTH:]), 2e-3
    yield "the same, slowest of the later steps", max(times[_KINDS_OF_LENGTH:]), None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("encoder", type=Path)
    parser.add_argument("decoder", type=Path)
    arguments, is_missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder, standing_in(emulates=False):
        os.environ["ONNXFUSE_CACHE"] = folder
        for model, figures in ((arguments.encoder, encoder_figures), (arguments.decoder, decoder_figures)):
            optimize(model).save(fused := Path(folder, f"{figures.__name__}.onnx"))
            for what, seconds, most in figures(fused):
                verdict = (
                    "" if most is None else f" ({'within' if seconds < most else 'OVER'} {1e3 * most:g})"
                )
                print(f"{what}: {1e3 * seconds:.3f} ms{verdict}", flush=True)
                is_missed |= most is not None and seconds >= most
    return int(is_missed)
