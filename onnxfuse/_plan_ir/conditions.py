"""Conditions on sizes. They guard a plan, and choose among a kernel's variants."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxfuse._plan_ir.host_expr import Evaluator, HostExpr, Sizes


class Condition(NamedTuple):
    """`low <= value <= high`. A missing bound is no bound."""

    value: HostExpr
    low: int | None = None
    high: int | None = None


class Matcher:
    """Finds the first of several lists of conditions that holds. They mostly test the same few values."""

    def __init__(self, alternatives: Sequence[Sequence[Condition]]) -> None:
        values = dict.fromkeys(x.value for conditions in alternatives for x in conditions)
        places = {value: place for place, value in enumerate(values)}
        self._values = Evaluator(values)
        self._ranges = [
            [
                (places[value], -math.inf if low is None else low, math.inf if high is None else high)
                for value, low, high in conditions
            ]
            for conditions in alternatives
        ]

    def first(self, sizes: Sizes) -> int | None:
        values = self._values(sizes)
        for number, ranges in enumerate(self._ranges):
            for place, low, high in ranges:
                if not low <= values[place] <= high:
                    break
            else:
                return number
        return None
