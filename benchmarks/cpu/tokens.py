"""python -m benchmarks tokens"""

import functools
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import onnxfuse
from benchmarks import options
from benchmarks.cpu.peak import read_loop
from benchmarks.cpu.peers import SETTLING_SECONDS
from benchmarks.figures import ratio
from onnxfuse._bench.interleaving import interleaved_rounds, median_seconds
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._support.cores import thread_count

_PAST = "past_key_values"
_STEPS = 16  # in a turn
_PEER, _MEMORY = "ONNX Runtime", "memory"
# SmolLM2's "The capital of France is". Any tokens will do.
_PROMPT = [504, 3575, 282, 4649, 314]


class _Decoder:
    """Drives either runtime as ONNX Runtime GenAI does, with one buffer bound as both past and present."""

    def __init__(self, session: Any, capacity: int) -> None:
        self._session, self._binding = session, session.io_binding()
        self._binding.bind_output("logits")
        self.cache = {
            x.name: np.zeros((1, x.shape[1], capacity, _head_size(session, x.shape[3])), np.float32)
            for x in session.get_inputs()
            if x.name.startswith(_PAST)
        }
        for name, x in self.cache.items():
            place = "cpu", 0, np.float32, x.shape, x.ctypes.data
            self._binding.bind_input(name, *place)
            self._binding.bind_output(name.replace(_PAST, "present"), *place)
        self.vocabulary = session.get_outputs()[0].shape[-1]

    def step(self, tokens: Sequence[int], cached: int) -> int:
        """The likeliest next token."""
        logits = np.empty((1, len(tokens), self.vocabulary), np.float32)
        self._binding.bind_cpu_input("input_ids", ids := np.array([tokens]) % self.vocabulary)
        self._binding.bind_cpu_input("attention_mask", np.ones((1, cached + ids.size), np.int64))
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return int(logits[0, -1].argmax())

    def greedy(self, count: int) -> list[int]:
        made = [self.step(_PROMPT, 0)]
        for cached in range(len(_PROMPT), len(_PROMPT) + count - 1):
            made.append(self.step(made[-1:], cached))
        return made

    def seconds(self, tokens: Sequence[int], cached: int) -> float:
        start = time.perf_counter()
        self.step(tokens, cached)
        return time.perf_counter() - start

    def step_seconds(self, cached: int) -> float:
        return statistics.median(self.seconds(_PROMPT[:1], cached + step) for step in range(_STEPS))


def _head_size(session: Any, declared: int | str) -> int:
    """GenAI's builder leaves it open in the model, and states it in the file beside that."""
    if isinstance(declared, int):
        return declared
    config = Path(session._model_path).with_name("genai_config.json")
    return json.loads(config.read_bytes())["model"]["decoder"]["head_size"]


def _llama_cpp_seconds(gguf: Path, threads: int, cached: int) -> float:
    settings = {"-m": gguf, "-t": threads, "-d": cached, "-n": _STEPS, "-p": 0, "-r": 3, "-o": "json"}
    command = ["llama-bench", *(str(x) for pair in settings.items() for x in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return statistics.median(result["samples_ns"]) / _STEPS / 1e9


def _settled(turn: Callable[[], float]) -> float:
    time.sleep(SETTLING_SECONDS)
    return turn()


@click.command(short_help="Time a decoder's steps beside ONNX Runtime and llama.cpp.")
@click.argument("model", type=options.FILE)
@click.option("--gguf", type=options.FILE, help="The same model for llama-bench, which must be on PATH.")
@click.option("--cached", type=click.IntRange(1), multiple=True, default=(10, 1000), show_default=True)
@click.option("--threads", type=click.IntRange(1), help="[default: one for each core]")
@click.option("--rounds", type=click.IntRange(2), default=7, show_default=True)
def tokens(model: Path, gguf: Path | None, cached: tuple[int, ...], threads: int | None, rounds: int) -> None:
    """Time the decode steps of MODEL, which ONNX Runtime GenAI's builder wrote, on the cpu device.

    The status is 1 if a node falls back, or if a model with no quantized weights gives other greedy tokens.
    """
    threads, capacity = thread_count(threads), max(*cached, 64) + _STEPS
    session = onnxfuse.InferenceSession(model, "cpu", threads=threads)
    stock = open_session(model, optimize=True, threads=threads, as_it_is=True)
    sides = {"onnxfuse": _Decoder(session, capacity), _PEER: _Decoder(stock, capacity)}
    ours, theirs = (x.greedy(64) for x in sides.values())
    same = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b), len(ours))
    print(f"the first {same} of {len(ours)} greedy tokens agree; {session.stats.fallback_nodes} fallbacks")
    graph = load_model(model).graph
    # A step reads all of a product's weights, and only a row of an embedding or of a rotary table.
    weights = {x for node in graph if node.op_type.startswith("MatMul") for x in node.inputs[1:] if x}
    weights = {y for x in weights for y in (x.producer().inputs if x.producer() else [x])}
    # These are the file's bytes, of which onnxfuse reads half if 16 bits hold them exactly.
    weight_bytes = sum(x.const_value.nbytes for x in weights if x.const_value is not None)
    for length in cached:
        prompt = list(itertools.islice(itertools.cycle(theirs), length))
        prefill = {name: min(x.seconds(prompt, 0) for _ in range(2)) for name, x in sides.items()}
        step_bytes = weight_bytes + sum(x[:, :, :length].nbytes for x in sides[_PEER].cache.values())
        read, read_bytes = read_loop(threads, -(-step_bytes // 2**20))
        turns = {name: functools.partial(x.step_seconds, length) for name, x in sides.items()}
        turns[_MEMORY] = functools.partial(median_seconds, read, 0.1)
        if gguf:
            turns["llama.cpp"] = functools.partial(_llama_cpp_seconds, gguf, threads, length)
        settled = {name: functools.partial(_settled, x) for name, x in turns.items()}
        timed = list(itertools.islice(interleaved_rounds(settled), rounds))
        medians = {name: statistics.median(x[name] for x in timed) for name in turns}
        print(f"{length} tokens cached: {1e3 * medians['onnxfuse']:.1f} ms a token")
        for name in (x for x in turns if x not in ("onnxfuse", _MEMORY)):
            speed_up = ratio(timed, name, "onnxfuse")
            print(f"  {speed_up:.2f} times as fast as {name}, at {1e3 * medians[name]:.1f} ms")
        bandwidth = read_bytes / medians[_MEMORY] / 1e9
        share = ratio(timed, _MEMORY, "onnxfuse")
        print(f"  {share:.0%} of {bandwidth:.1f} GB/s, for {step_bytes / 1e6:.0f} MB")
        print("  prefill, ms:", ", ".join(f"{name} {1e3 * x:.0f}" for name, x in prefill.items()), flush=True)
    is_quantized = any(node.op_type == "MatMulNBits" for node in graph)
    sys.exit(int(session.stats.fallback_nodes > 0 or (same < len(ours) and not is_quantized)))
