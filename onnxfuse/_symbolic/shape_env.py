"""Decisions about symbolic sizes, each taken on their hints and remembered as a guard.

Whatever was built on these decisions is valid for all sizes that pass the guards.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Symbol,
    evaluate,
    is_nonnegative,
    leaves_of,
    substitute,
    terms_of,
)

_Built = TypeVar("_Built")


class _RestartError(Exception):
    """A symbol was replaced, so `settle` must build again."""


class ShapeEnv:
    def __init__(self) -> None:
        self.hints: dict[Atom, int] = {}
        self._symbols: dict[Hashable, Symbol] = {}
        self._guessed_symbols: set[Atom] = set()
        self._equalities: dict[Atom, Dim] = {}
        self._forget_guards()

    def _forget_guards(self) -> None:
        # The guards. These are dicts for their order, so that a plan is the same in every process.
        self.nonnegative: dict[Dim, None] = {}
        self.zero: dict[Dim, None] = {}
        self.nonzero: dict[Dim, None] = {}
        self.fixed_bits: dict[Any, int] = {}  # typed scalars of sizes, where no polynomial can tell the value

    def symbol(self, label: Hashable, hint: int, is_guess: bool = False) -> Dim:
        """The size called `label`. A hint below 1 gives that constant instead of a symbol."""
        if hint < 1:
            return hint
        if label not in self._symbols:
            symbol = self._symbols[label] = Symbol(len(self._symbols))
            self.hints[symbol] = hint
            if is_guess:
                self._guessed_symbols.add(symbol)
        return self._equalities.get(self._symbols[label], self._symbols[label].expr)

    def settle(self, build: Callable[[], _Built]) -> _Built:
        """Build again while symbols turn out to be equal, so that equal sizes become one expression."""
        while True:
            known = len(self._equalities)
            self._forget_guards()
            try:
                built = build()
            except _RestartError:
                continue
            if len(self._equalities) == known:
                return built

    def hint(self, x: Dim) -> int:
        """The value at the hints. It records no guard, so it may steer speed but not results."""
        return evaluate(x, self.hints)

    def at_least(self, a: Dim, b: Dim) -> bool:
        holds = self.hint(a - b) >= 0
        guard = a - b if holds else b - a - 1
        if not is_nonnegative(guard):
            self.nonnegative[guard] = None
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        difference = 0 if a is b else a - b
        if isinstance(difference, int):
            return difference == 0
        if self.hint(difference) == 0:
            self.zero[difference] = None
            self._solve(difference, self.hints)
            return True
        if not is_nonnegative(difference - 1) and not is_nonnegative(-difference - 1):
            self.nonzero[difference] = None
        return False

    def match(self, a: Dim, b: Dim) -> bool:
        """`equal`, for sizes that the model expects to agree: a guessed hint changes to fit."""
        if self.hint(a - b) != 0 and self._solve(a - b, self._guessed_symbols):
            raise _RestartError
        return self.equal(a, b)

    def unify(self, a: Dim, b: Dim) -> None:
        """If the hints of two sizes agree, make them one expression, and restart the build at once."""
        if self.hint(a - b) == 0 and self._solve(a - b, self.hints):
            raise _RestartError

    def fixed(self, x: Dim) -> int:
        value = self.hint(x)
        self.equal(x, value)
        return value

    def minimum(self, a: Dim, b: Dim) -> Dim:
        # On a tie the symbolic side wins, since it also serves the sizes next to the hint.
        if isinstance(a, int):
            a, b = b, a
        return a if self.at_least(b, a) else b

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return -self.minimum(-a, -b)

    def size(self, x: Dim) -> Dim:
        """`x` as a dimension, which is either the constant 0 or guarded to be at least 1."""
        return x if self.at_least(x, 1) else 0

    def _solve(self, zero: Dim, unknowns: Collection[Atom]) -> bool:
        zero = substitute(zero, self._equalities)
        for monomial, factor in reversed(terms_of(zero)):
            if len(monomial) == 1 and abs(factor) == 1 and isinstance(symbol := monomial[0], Symbol):
                value = symbol.expr - zero * factor
                if symbol in unknowns and symbol not in leaves_of(value) and is_nonnegative(value - 1):
                    self._equalities = {
                        s: substitute(x, {symbol: value}) for s, x in self._equalities.items()
                    }
                    self._equalities[symbol] = value
                    return True
        return False
