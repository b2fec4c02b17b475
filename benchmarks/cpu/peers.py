"""ONNX Runtime and OpenVINO, each set up for its best latency on one model."""

import functools
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads.case import Instance
from benchmarks.workloads.graph import Feeds
from onnxfuse._bench.interleaving import median_seconds
from onnxfuse._graph.onnx_runtime import open_session

Run = Callable[[], Any]
SETTLING_SECONDS = 0.06  # for the previous runtime's threads to stop spinning

# The families that ONNX Runtime's transformer optimizer is told of, with their heads and hidden sizes.
_TRANSFORMERS = {
    "minilm": ("bert", 12, 384),
    "minilm-int8": ("bert", 12, 384),
    "bert": ("bert", 12, 768),
    "vit": ("vit", 12, 768),
    "whisper-encoder": ("bart", 6, 384),
    "t5-encoder": ("t5", 8, 512),
    "distilgpt2": ("gpt2", 12, 768),
    "smollm2": ("gpt2", 9, 576),
}
_FREE_PHASE = ("kokoro",)  # waveforms that any rounding changes, in ONNX Runtime too
_FRAME = 1024  # samples


def settled_seconds(run: Callable[[], object], seconds: float) -> float:
    time.sleep(SETTLING_SECONDS)
    run()  # brings its weights back into the caches
    return median_seconds(run, seconds)


def require_agreement(name: str, output: np.ndarray, expected: np.ndarray) -> None:
    """Only that it is the same model: a fast wrong answer does not count."""
    both = [_spectrogram(x) if name in _FREE_PHASE else np.float64(x) for x in (output, expected)]
    cosine = np.vdot(*(x / np.linalg.norm(x) for x in both))
    if not cosine > (0.9 if name in _FREE_PHASE else 0.98):
        raise ValueError(f"its output has a cosine of {cosine:.3f} with the golden one")


def _spectrogram(waveform: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(waveform.reshape(-1), _FRAME)[:: _FRAME // 4]
    levels = np.log(np.abs(np.fft.rfft(frames * np.hanning(_FRAME))) + 1e-3)
    return levels - levels.mean()


def open_peers(
    name: str, instance: Instance, expected: np.ndarray, threads: int, folder: Path, only_stock: bool
) -> dict[str, Run]:
    """Those that run the model, which is a file, and give `expected` as its first output."""
    openers = {"ONNX Runtime": _onnx_runtime} | ({} if only_stock else {"OpenVINO": _openvino})
    if name in _TRANSFORMERS and not only_stock:
        opener = functools.partial(_transformer_optimizer, name, folder)
        openers["ONNX Runtime with its transformer optimizer"] = opener
    runs = {}
    for peer, opener in openers.items():
        try:
            run = opener(instance.model, instance.feeds, threads)
            require_agreement(name, run()[0], expected)
            runs[peer] = run
        except Exception as error:  # each runtime has its own exceptions
            print(f"{name}: {peer} is left out: {str(error)[:200]}", file=sys.stderr)
    return runs


def _onnx_runtime(path: Path, feeds: Feeds, threads: int) -> Run:
    return functools.partial(
        open_session(path, optimize=True, threads=threads, as_it_is=True).run, None, feeds
    )


def transformer_optimized(name: str, path: Path, folder: Path) -> Path | None:
    """None for a model of no family that the optimizer knows."""
    from onnxruntime.transformers import optimizer

    if name not in _TRANSFORMERS:
        return None
    logging.disable(logging.WARNING)
    model = optimizer.optimize_model(str(path), *_TRANSFORMERS[name], opt_level=0)
    model.save_model_to_file(str(optimized := folder / "transformer.onnx"))
    logging.disable(logging.NOTSET)
    return optimized


def _transformer_optimizer(name: str, folder: Path, path: Path, feeds: Feeds, threads: int) -> Run:
    return _onnx_runtime(transformer_optimized(name, path, folder) or path, feeds, threads)


def _openvino(path: Path, feeds: Feeds, threads: int) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(str(path))
    model.reshape({name: list(x.shape) for name, x in feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, feeds, share_inputs=True, share_outputs=True)
