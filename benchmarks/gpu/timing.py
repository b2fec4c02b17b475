"""Time a session beside its peers, in interleaved rounds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import figures, internals
from benchmarks.gpu.results import Result
from benchmarks.workloads.graph import Feeds
from benchmarks.workloads.reference import relative_error
from onnxfuse import InferenceSession
from onnxfuse._bench.interleaving import interleaved_rounds

# Loose: it only has to show that both sides were timed on the same computation.
_MOST_DISAGREEMENT = 3e-2
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 4, 16, 0.5


class Contender(NamedTuple):
    name: str
    microseconds: Callable[[], float]  # the median of some replays of its CUDA graph
    outputs: Sequence[np.ndarray]
    owner: object = None  # of its memory


def contender(name: str, session: InferenceSession, feeds: Feeds) -> Contender:
    outputs = session.run(None, feeds)
    return Contender(name, internals.replay_timer(session, feeds), outputs)


def add_timings(result: Result, ours: Contender, peers: Sequence[Contender]) -> None:
    """The speed is against the fastest of `peers`."""
    for x in peers:
        if (error := relative_error(x.outputs, ours.outputs)) > _MOST_DISAGREEMENT:
            result.problems.append(f"the outputs of {x.name} differ from ours by {error:.1e} of the largest")
    turns, rounds, end = {x.name: x.microseconds for x in (ours, *peers)}, [], time.monotonic() + _SECONDS
    for times in interleaved_rounds(turns):
        rounds.append(times)
        if len(rounds) >= (_MOST_ROUNDS if time.monotonic() < end else _FEWEST_ROUNDS):
            break
    result.microseconds = {name: statistics.median(x[name] for x in rounds) for name in turns}
    result.peer = min((x.name for x in peers), key=result.microseconds.__getitem__)
    result.speed = figures.ratio(rounds, result.peer, ours.name)
