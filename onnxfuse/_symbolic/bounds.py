"""Comparing sizes without knowing them."""

import functools

from onnxfuse._symbolic.expression import Dim, is_nonnegative


@functools.lru_cache(maxsize=4096)
def undominated(sizes: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Those that may be the largest. The others are known never to exceed one of them."""
    kept: list[Dim] = []
    for x in dict.fromkeys(sizes):
        if not any(is_nonnegative(other - x) for other in kept):
            kept = [*(other for other in kept if not is_nonnegative(x - other)), x]
    return tuple(kept)
