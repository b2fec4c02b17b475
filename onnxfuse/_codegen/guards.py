"""The questions that choosing a schedule may ask about sizes. Each answer is recorded as a condition."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxfuse._plan_ir.conditions import Condition
from onnxfuse._plan_ir.host_expr import HostExpr, Sizes, ceil_div, evaluate, gcd, host, round_up
from onnxfuse._symbolic.expression import Dim

_BUCKET_BITS = 5  # 16 buckets for each doubling, so a bound is at most 6% too high
_UNBOUNDED = 2**31


class SizeGuards:
    """A choice that is made from these answers is the same at all sizes that meet `conditions`.

    A selector must stay correct on the weakest answers, which `AnySizes` gives.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._ranges: dict[HostExpr, tuple[int | None, int | None]] = {}

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return tuple(Condition(value, *bounds) for value, bounds in self._ranges.items())

    def at_most(self, x: Dim | HostExpr, limit: int) -> bool:
        holds = evaluate(x := host(x), self.sizes) <= limit
        self._record(x, *((None, limit) if holds else (limit + 1, None)))
        return holds

    def at_least(self, x: Dim | HostExpr, limit: int) -> bool:
        return not self.at_most(x, limit - 1)

    def divisor_of(self, x: Dim, candidates: Sequence[int]) -> int:
        """The first of the descending powers of two that divides `x`, or else 1."""
        common = gcd(host(x), candidates[0])
        return next((n for n in candidates if self.at_least(common, n)), 1)

    def upper_bound(self, x: Dim, granule: int = 1) -> int:
        """The top of the bucket that `x` lies in. Small buckets are one `granule` wide."""
        if isinstance(x, int):
            return x
        # A count of pixels goes by whole images, so that a round batch is the top of its bucket.
        unit, value = (
            max(granule, math.gcd(*(factor for _, factor in x.terms))),
            evaluate(host(x), self.sizes),
        )
        step = unit << max((ceil_div(value, unit) - 1).bit_length() - _BUCKET_BITS, 0)
        top = round_up(value, step)
        self._record(host(x), top - step + 1, top)
        return top

    def power_of_two_bound(self, x: Dim | HostExpr) -> int:
        """The least power of two that is at least `x`."""
        top = 1 << max(evaluate(x := host(x), self.sizes) - 1, 0).bit_length()
        self._record(x, top // 2 + 1 if top > 1 else None, top)
        return top

    def _record(self, x: HostExpr, low: int | None, high: int | None) -> None:
        if not isinstance(x, int):
            lows, highs = zip((low, high), self._ranges.get(x, (None, None)), strict=True)
            self._ranges[x] = (
                max((y for y in lows if y is not None), default=None),
                min((y for y in highs if y is not None), default=None),
            )


class ExactSizes(SizeGuards):
    """Has no buckets, for choices that need serve only these sizes."""

    def upper_bound(self, x: Dim, granule: int = 1) -> int:
        value = evaluate(host(x), self.sizes)
        self._record(host(x), value, value)
        return value


class CoarseSizes(SizeGuards):
    """Has one bucket for each doubling, for a build that must compile the choices of all sizes."""

    def upper_bound(self, x: Dim, granule: int = 1) -> int:
        return x if isinstance(x, int) else self.power_of_two_bound(x)


class AnySizes(SizeGuards):
    """Knows only constants, and so leads to the variant that accepts every size."""

    def __init__(self) -> None:
        super().__init__({})

    def at_most(self, x: Dim | HostExpr, limit: int) -> bool:
        return isinstance(x, int) and x <= limit

    def at_least(self, x: Dim | HostExpr, limit: int) -> bool:
        return isinstance(x, int) and x >= limit

    def upper_bound(self, x: Dim, granule: int = 1) -> int:
        return x if isinstance(x, int) else _UNBOUNDED

    def power_of_two_bound(self, x: Dim | HostExpr) -> int:
        return super().power_of_two_bound(x) if isinstance(x, int) else _UNBOUNDED
