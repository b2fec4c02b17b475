"""How an index behaves across the lanes of one vector access."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from onnxfuse._symbolic.expression import Atom, Dim, Division, Lookup, Quotient, Variable, terms_of


@dataclass
class Lanes:
    """`width` consecutive values of `variable`, starting at a multiple of `width` if `is_aligned`."""

    variable: Variable | None
    width: int
    multiples: Mapping[Atom, int]  # a power of two that divides each size
    is_shared: Callable[[Lookup], bool]
    is_aligned: bool = True
    _atoms: dict[Atom, tuple[int, int] | None] = field(default_factory=dict)

    def step(self, x: Dim) -> int | None:
        """The difference between neighbouring lanes, if it is a constant."""
        pattern = self._pattern(x)
        return None if pattern is None else pattern[0]

    def is_uniform(self, x: Dim) -> bool:
        return self.step(x) == 0

    def is_contiguous(self, x: Dim) -> bool:
        """Whether the lanes count up by one from a multiple of the width."""
        pattern = self._pattern(x)
        return pattern is not None and pattern[0] == 1 and pattern[1] % self.width == 0

    def per_element(self, x: Dim) -> int | None:
        """n, if x counts up by one every n lanes from an aligned start, as the bytes of packed fields do."""
        if self.is_contiguous(x):
            return 1
        for monomial, factor in terms_of(x):
            match monomial:
                case (Quotient(numerator=numerator, divisor=int(count)) as atom,) if factor == 1:
                    rest = self._pattern(x - atom.expr)
                    fits = self.width % count == 0 and self.is_contiguous(numerator)
                    if fits and rest and rest[0] == 0 and rest[1] % (self.width // count) == 0:
                        return count
        return None

    def is_multiple(self, x: Dim) -> bool:
        pattern = self._pattern(x)
        return pattern is not None and pattern[0] == 0 and pattern[1] % self.width == 0

    def agree_on_sign(self, x: Dim) -> bool:
        """Whether x >= 0 holds in every lane or in none."""
        return self.is_uniform(x) or self.is_contiguous(x) or self.is_contiguous(-x - 1)

    def _pattern(self, x: Dim) -> tuple[int, int] | None:
        """(step between lanes, a divisor of the first lane's value), or None if irregular."""
        step = divisor = 0
        for monomial, factor in terms_of(x):
            term_divisor = factor
            for atom in monomial:
                pattern = self._atom_pattern(atom)
                if pattern is None or (pattern[0] and len(monomial) > 1):
                    return None
                step += pattern[0] * factor
                term_divisor *= pattern[1]
            divisor = math.gcd(divisor, term_divisor)
        return step, divisor

    def _atom_pattern(self, atom: Atom) -> tuple[int, int] | None:
        if atom not in self._atoms:
            self._atoms[atom] = self._find_atom_pattern(atom)
        return self._atoms[atom]

    def _find_atom_pattern(self, atom: Atom) -> tuple[int, int] | None:
        if atom == self.variable:
            return (1, self.width if self.is_aligned else 1) if self.width > 1 else (0, 1)
        if isinstance(atom, Lookup):
            return (0, 1) if self.is_shared(atom) else None
        if not isinstance(atom, Division):
            return 0, self.multiples.get(atom, 1)
        if self.is_uniform(atom.numerator):
            return 0, 1
        if self.is_contiguous(atom.numerator) and self.is_multiple(atom.divisor):
            return (0, 1) if isinstance(atom, Quotient) else (1, self.width)
        return None
