"""Comparing sizes without knowing them."""

import functools

from onnxfuse._symbolic.expression import Dim, Division, Quotient, is_nonnegative


@functools.lru_cache(maxsize=4096)
def undominated(sizes: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Those that may be the largest. The others are known never to exceed one of them."""
    kept: list[Dim] = []
    for x in dict.fromkeys(sizes):
        if not any(is_nonnegative(other - x) for other in kept):
            kept = [*(other for other in kept if not is_nonnegative(x - other)), x]
    return tuple(kept)


def constant_range(x: Dim) -> tuple[int, int] | None:
    """Inclusive bounds at every size, for an expression whose sizes cancel, such as n // 2 * 2 - n."""
    scale, low, high = 1, 0, 0  # the value times `scale` is `x` plus something from `low` to `high`
    while not isinstance(x, int):
        divisions = (
            (atom, atom.divisor, factor)
            for monomial, factor in x.terms
            if len(monomial) == 1
            and isinstance(atom := monomial[0], Division)
            and isinstance(atom.divisor, int)
        )
        if (found := next(divisions, None)) is None:
            return None
        division, divisor, factor = found
        x -= division.expr * factor
        if isinstance(division, Quotient):  # n // d * d is n - n % d
            x, factor = x * divisor + division.numerator * factor, -factor
            scale, low, high = scale * divisor, low * divisor, high * divisor
        low, high = low + min(factor, 0) * (divisor - 1), high + max(factor, 0) * (divisor - 1)
    return -(-(x + low) // scale), (x + high) // scale
