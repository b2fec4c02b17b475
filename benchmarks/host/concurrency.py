"""Two threads that call one cpu session with `threads=1`, against one thread alone."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, ratio
from benchmarks.workloads.graph import Feeds
from onnxfuse import InferenceSession
from onnxfuse._bench.interleaving import interleaved_rounds

_ROUNDS = 11
_MOST_RATIO = 1.25  # callers that take turns give 2


def concurrency_figures(encoder: Path, tokens: int, runs: int) -> Iterator[Figure]:
    """Two callers with a session each show the best that this machine's cores and memory allow."""
    shared, other = (InferenceSession(encoder, "cpu", threads=1) for _ in range(2))
    # The inputs differ, so that one caller's intermediates would spoil the other's outputs.
    feeds = [_feeds(shared, tokens, seed) for seed in range(2)]
    expected, differing = [_bits(shared.run(None, x)) for x in feeds], 0
    other.run(None, feeds[1])

    def call(session: InferenceSession, own: Feeds) -> list[list[np.ndarray]]:
        return [session.run(None, own) for _ in range(runs)]

    def turn(*sessions: InferenceSession) -> float:
        nonlocal differing
        start = time.perf_counter()
        found = list(callers.map(call, sessions, feeds))
        seconds = time.perf_counter() - start
        differing += sum(_bits(x) != bits for own, bits in zip(found, expected, strict=False) for x in own)
        return seconds

    turns = {
        "one caller": functools.partial(turn, shared),
        "one session": functools.partial(turn, shared, shared),
        "a session each": functools.partial(turn, shared, other),
    }
    with ThreadPoolExecutor(2) as callers:
        # The first round starts the threads and allocates their workspaces.
        _, *rounds = itertools.islice(interleaved_rounds(turns), 1 + _ROUNDS)
    for name, bound in (("one session", _MOST_RATIO), ("a session each", None)):
        found = ratio(rounds, name, "one caller")
        quartiles = f"with quartiles {found.low:.2f} and {found.high:.2f}"
        yield Figure(f"two callers on {name}, over one caller", found.median, "times", bound, quartiles)
    yield Figure("runs whose bits differ from a lone caller's", differing, bound=0)


def _feeds(session: InferenceSession, tokens: int, seed: int) -> Feeds:
    """0 and 1 are valid as token ids and as token types in any encoder."""
    generator = np.random.default_rng(seed)
    return {
        x.name: np.ones((1, tokens), np.int64)
        if "mask" in x.name
        else generator.integers(2, size=(1, tokens))
        for x in session.get_inputs()
    }


def _bits(outputs: Sequence[np.ndarray]) -> list[bytes]:
    return [x.tobytes() for x in outputs]
