"""Choosing the next token from its logits."""

import numpy as np

from onnxfuse._support.errors import OnnxfuseError


class Sampler:
    """A temperature of 0 takes the likeliest token."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature, self._top_p, self._generator = temperature, top_p, np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise OnnxfuseError("the model's logits are NaN or infinite: check it with onnxfuse verify")
        if not self._temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        tokens = np.argsort(-weights, kind="stable") if self._top_p < 1 else np.arange(len(weights))
        totals = np.cumsum(weights[tokens])
        # The nucleus ends with the token that brings it up to top_p.
        mass = totals[np.searchsorted(totals, self._top_p * totals[-1])]
        return int(tokens[np.searchsorted(totals, self._generator.random() * mass, side="right")])
