"""Conditions on sizes. They guard a plan, and choose among a kernel's variants."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import NamedTuple

from onnxfuse._plan_ir.host_expr import Evaluator, HostExpr, Sizes


class Condition(NamedTuple):
    """`low <= value <= high`. A missing bound is no bound."""

    value: HostExpr
    low: int | None = None
    high: int | None = None


class Matcher:
    """Finds the first of several lists of conditions that holds.

    Hundreds of lists share a few values and a few ranges of each. So each range is tested once, and holds a
    bit for each list that asks for it.
    """

    def __init__(self, alternatives: Iterable[Iterable[Condition]] = ()) -> None:
        self._count = 0
        self._ranges: dict[HostExpr, dict[tuple[float, float], int]] = {}
        for conditions in alternatives:
            self._add(conditions)
        self._values = Evaluator(self._ranges)

    def followed_by(self, conditions: Iterable[Condition]) -> Matcher:
        longer = copy.copy(self)
        longer._ranges = {value: dict(ranges) for value, ranges in self._ranges.items()}
        longer._add(conditions)
        if len(longer._ranges) > len(self._ranges):
            longer._values = Evaluator(longer._ranges)
        return longer

    def first(self, sizes: Sizes) -> int | None:
        failed = 0
        for value, ranges in zip(self._values(sizes), self._ranges.values(), strict=True):
            for (low, high), lists in ranges.items():
                if not low <= value <= high:
                    failed |= lists
        number = (~failed & (failed + 1)).bit_length() - 1  # the lowest bit that is clear
        return number if number < self._count else None

    def _add(self, conditions: Iterable[Condition]) -> None:
        for value, low, high in conditions:
            ranges = self._ranges.setdefault(value, {})
            bounds = -math.inf if low is None else low, math.inf if high is None else high
            ranges[bounds] = ranges.get(bounds, 0) | 1 << self._count
        self._count += 1
