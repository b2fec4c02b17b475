"""A device's peak rates, and the time that they give for a piece of work."""

import math
from typing import NamedTuple


class Roofline(NamedTuple):
    """The rates are for each nanosecond."""

    name: str
    arch: str
    bytes: float
    flops: dict[str, float]  # by the report's name for the arithmetic
    instructions: float  # scalar ones
    launch: int  # nanoseconds

    def own(self, arithmetic: str) -> str:
        """What this device would multiply with in its place."""
        return arithmetic if arithmetic in self.flops else "float"

    def multiplying(self, flops: float, arithmetic: str) -> float:
        return flops / self.flops[self.own(arithmetic)]

    def nanoseconds(
        self, launches: int, moved: float, flops: float, arithmetic: str, instructions: float
    ) -> float:
        """Memory traffic overlaps the arithmetic, though less well the nearer the two are."""
        computing = self.multiplying(flops, arithmetic) + instructions / self.instructions
        return launches * self.launch + math.hypot(moved / self.bytes, computing)
