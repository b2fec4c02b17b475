"""A model's latency in onnxfuse beside the original's in ONNX Runtime."""

import functools
import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxfuse._bench.baselines import cpu_rival, gpu_rivals
from onnxfuse._bench.inputs import Feeds, disagreement, named_outputs, on_device
from onnxfuse._bench.interleaving import Spread, spread
from onnxfuse._bench.timing import KernelTime, interleaved_microseconds, kernel_times
from onnxfuse._runtime.session import InferenceSession

FORMAT_VERSION = 1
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
    launches: int
    fallback_nodes: int
    latencies: list[Latency]  # ours first
    kernels: list[KernelTime]


def benchmark(
    session: InferenceSession, original: Path, feeds: Feeds, seconds: float, threads: int | None
) -> Benchmark:
    ours = named_outputs(session, session.run(None, feeds))
    gpu = session._device.target.machine if session._device and session._device.ort_provider else None
    if gpu is None:
        rivals = [cpu_rival(original, feeds, threads)]
    elif not (rivals := list(gpu_rivals(original, session, feeds, ours, threads))):
        logging.getLogger("onnxfuse").warning(
            "ONNX Runtime's CUDA provider cannot run %s, so there is nothing to compare with; "
            'pip install "onnxruntime-gpu[cuda,cudnn]" brings its libraries',
            original,
        )
    if gpu and (tuning := session._engine.tuning).schedules and not tuning.used:
        logging.getLogger("onnxfuse").warning("the tuning file has no schedule for inputs of these shapes")
    runs: list[Callable[[], object]] = [
        functools.partial(session.run, None, on_device(session, feeds)),
        *(x.run for x in rivals),
    ]
    times = interleaved_microseconds(runs, seconds)
    precision = session._arithmetic
    names = [("onnxfuse", None), *((x.name, disagreement(ours, x.outputs, precision)) for x in rivals)]
    return Benchmark(
        session.device,
        f"{gpu.name}, {gpu.arch}" if gpu else platform.machine(),
        precision,
        {name: list(x.shape) for name, x in feeds.items() if hasattr(x, "shape")},
        session.stats.launches,
        session.stats.fallback_nodes,
        [
            Latency(
                name, _spread(own), _spread([a / b for a, b in zip(own, times[0], strict=True)]), complaint
            )
            for (name, complaint), own in zip(names, times, strict=True)
        ],
        sorted(
            kernel_times(session, feeds) if session._device else [],
            key=lambda x: -x.launches * x.microseconds,
        ),
    )
