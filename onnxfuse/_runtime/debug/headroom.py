"""How near the float32 values that a run holds in half width come to the limit of that type."""

import math
from dataclasses import dataclass

import numpy as np

FLOAT16_LIMIT = float(np.finfo(np.float16).max)


@dataclass
class Headroom:
    largest: float = 0
    name: str | None = None  # of the tensor that holds it

    def include(self, name: str, values: np.ndarray) -> None:
        """NaN is left out: it has no size, and an overflow shows as infinity first."""
        largest = float(np.fmax.reduce(np.abs(values), axis=None, initial=0))
        if self.name is None or largest > self.largest:
            self.largest, self.name = largest, name

    @property
    def factor(self) -> float:
        return FLOAT16_LIMIT / self.largest if self.largest else math.inf
