"""For each saving of time, the formats that give it with the least error: a multiple-choice knapsack."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxfuse._calibration.formats import Format
from onnxfuse._calibration.regions import Region

_LEVELS = 2048  # that the time is counted in


class Option(NamedTuple):
    format: Format
    saving: float  # nanoseconds
    squared_error: float  # as a share of the tolerance's square. Those of different regions add up.


class Choice(NamedTuple):
    options: dict[Region, Option]  # the other regions stay float32

    @property
    def saving(self) -> float:
        return sum(x.saving for x in self.options.values())

    @property
    def squared_error(self) -> float:
        return sum(x.squared_error for x in self.options.values())


def frontier(options: Mapping[Region, Sequence[Option]]) -> list[Choice]:
    """From float32 to the fastest choice. Each saves more than the one before, and errs more."""
    unit = sum(max((x.saving for x in own), default=0) for own in options.values()) / _LEVELS
    least, picks = np.full(_LEVELS + len(options) + 1, np.inf), []
    least[0] = 0
    for own in options.values():
        table = np.full((len(own) + 1, len(least)), np.inf)
        table[0] = least
        for row, option in zip(table[1:], own, strict=True):
            levels = math.ceil(option.saving / unit)
            row[levels:] = least[: len(least) - levels] + option.squared_error
        least = table.min(0)
        picks.append(table.argmin(0).astype(np.uint8))

    def choice_at(level: int) -> Choice:
        chosen = {}
        for (region, own), pick in zip(reversed(list(options.items())), reversed(picks), strict=True):
            if pick[level]:
                chosen[region] = own[pick[level] - 1]
                level -= math.ceil(chosen[region].saving / unit)
        return Choice(dict(reversed(chosen.items())))

    of_faster = np.append(np.minimum.accumulate(least[::-1])[-2::-1], np.inf)
    return [Choice({}), *(choice_at(int(x)) for x in np.flatnonzero(least < of_faster) if x)]
