"""A model's latency in onnxfuse beside the original's in ONNX Runtime."""

import functools
import logging
import platform
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnxfuse._bench.baselines import Rival, gpu_rivals, host_rival
from onnxfuse._bench.inputs import Feeds, disagreement, named_outputs, on_device
from onnxfuse._bench.interleaving import Spread, spread
from onnxfuse._bench.timing import (
    FallbackTime,
    KernelTime,
    fallback_times,
    interleaved_microseconds,
    kernel_times,
)
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._verify.built.session import BuiltSession
from onnxfuse._verify.tolerance import Setting

FORMAT_VERSION = 1
_CALLS_ALONE = 10
_spread = functools.partial(spread, quantiles=10)


@dataclass
class Latency:
    name: str
    microseconds: Spread  # over the rounds, with the first and the last decile
    over_ours: Spread  # of the ratios within each round
    disagreement: str | None  # with our outputs


@dataclass
class Benchmark:
    device: str
    hardware: str
    precision: str
    shapes: dict[str, list[int]]
    launches: int | None  # a built model does not tell
    fallback_nodes: int
    latencies: list[Latency]  # ours first
    kernels: list[KernelTime]
    fallbacks: list[FallbackTime]
    fastest_microseconds: float | None = None  # of a call with no other runtime between, to set beside those
    library_calls: int | None = None  # by a built model


class Options(NamedTuple):
    seconds: float
    threads: int | None
    tolerance: Sequence[Setting] | None = ()  # None compares no outputs


def benchmark(session: InferenceSession, original: Path, feeds: Feeds, options: Options) -> Benchmark:
    ours = named_outputs(session, session.run(None, feeds))
    gpu = session._device.target.machine if session._device and session._device.ort_provider else None
    if gpu is None:
        rivals = [host_rival(original, feeds, options.threads)]
    elif not (rivals := list(gpu_rivals(original, session, feeds, ours, options.threads))):
        logging.getLogger("onnxfuse").warning(
            "ONNX Runtime's CUDA provider cannot run %s, so there is nothing to compare with; "
            'pip install "onnxruntime-gpu[cuda,cudnn]" brings its libraries',
            original,
        )
    if gpu and (tuning := session._engine.tuning).schedules and not tuning.used:
        logging.getLogger("onnxfuse").warning("the tuning file has no schedule for inputs of these shapes")
    run, precision = functools.partial(session.run, None, on_device(session, feeds)), session._arithmetic
    return Benchmark(
        device=session.device,
        hardware=f"{gpu.name}, {gpu.arch}" if gpu else platform.machine(),
        precision=precision,
        shapes=_shapes(feeds),
        launches=session.stats.launches,
        fallback_nodes=session.stats.fallback_nodes,
        latencies=_latencies(Rival("onnxfuse", run, ours), rivals, precision, options),
        kernels=sorted(
            kernel_times(session, feeds) if session._device else [],
            key=lambda x: -x.launches * x.microseconds,
        ),
        fallbacks=fallback_times(session, feeds) if session._device else [],
        fastest_microseconds=1e6 * min(timeit.repeat(run, number=1, repeat=_CALLS_ALONE)),
    )


def benchmark_built(session: BuiltSession, original: Path, feeds: Feeds, options: Options) -> Benchmark:
    """Both run in ONNX Runtime, on the same providers."""
    run, built = functools.partial(session.run, None, feeds), session.built
    ours = Rival(f"ONNX Runtime with {built.library.name}", run, named_outputs(session, run()))
    profile, rival = session.profile(feeds), host_rival(original, feeds, options.threads, session.providers)
    return Benchmark(
        device=built.device,
        hardware=platform.machine(),
        precision=built.precision,
        shapes=_shapes(feeds),
        launches=None,
        fallback_nodes=profile.fallback_nodes,
        latencies=_latencies(ours, [rival], built.precision, options),
        kernels=[],
        fallbacks=[],
        library_calls=profile.calls.total(),
    )


def _shapes(feeds: Feeds) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in feeds.items() if hasattr(x, "shape")}


def _latencies(ours: Rival, rivals: list[Rival], precision: str, options: Options) -> list[Latency]:
    times = interleaved_microseconds([x.run for x in (ours, *rivals)], options.seconds)
    return [
        Latency(
            name=x.name,
            microseconds=_spread(own),
            over_ours=_spread([a / b for a, b in zip(own, times[0], strict=True)]),
            disagreement=None
            if x is ours or options.tolerance is None
            else disagreement(ours.outputs, x.outputs, precision, options.tolerance),
        )
        for x, own in zip((ours, *rivals), times, strict=True)
    ]
