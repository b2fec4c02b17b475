"""Figures that are held to a bound, and ratios between contenders that took turns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnxfuse._bench.interleaving import Spread, spread

Rounds = Sequence[Mapping[str, float]]  # each contender's seconds in each round


class Figure(NamedTuple):
    name: str
    value: float
    unit: str = ""
    bound: float | None = None
    note: str = ""

    @property
    def is_over(self) -> bool:
        return self.bound is not None and not self.value <= self.bound

    def __str__(self) -> str:
        verdict = "" if self.bound is None else f"({'OVER' if self.is_over else 'within'} {self.bound:g})"
        return " ".join(filter(None, (f"{self.name}: {self.value:.4g}", self.unit, verdict, self.note)))


def report(figures: Iterable[Figure]) -> int:
    """Print each figure as it is measured, and return the exit status: 1 if any is over its bound."""
    status = 0
    for figure in figures:
        print(figure, flush=True)
        status |= figure.is_over
    return status


def ratio(rounds: Rounds, numerator: str, denominator: str) -> Spread:
    """The median and the quartiles of the ratio within a round."""
    return spread([x[numerator] / x[denominator] for x in rounds], quantiles=4)
