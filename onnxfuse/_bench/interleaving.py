"""Compare timings on a noisy machine: the contenders take turns, so that all meet the same noise."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

_Key = TypeVar("_Key")


@dataclass
class Spread:
    """A median, between the first and the last quantile."""

    median: float
    low: float
    high: float

    def __format__(self, style: str) -> str:
        return f"{self.median:{style}} ({self.low:{style}} to {self.high:{style}})"


def spread(values: Sequence[float], quantiles: int) -> Spread:
    """4 `quantiles` are quartiles, and 10 are deciles."""
    low, *_, high = statistics.quantiles(values, n=quantiles, method="inclusive")
    return Spread(median=statistics.median(values), low=low, high=high)


def interleaved_rounds(turns: Mapping[_Key, Callable[[], float]]) -> Iterator[dict[_Key, float]]:
    """Endless rounds, with the time that each turn returns. Each round starts one turn later."""
    keys = list(turns)
    for first in itertools.cycle(range(len(keys))):
        times = {key: turns[key]() for key in keys[first:] + keys[:first]}
        yield {key: times[key] for key in keys}


def median_seconds(run: Callable[[], object], seconds: float) -> float:
    """The median time of `run`, which is repeated for `seconds` and at least once."""
    marks = [time.perf_counter()]
    while len(marks) < 2 or marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(marks))
