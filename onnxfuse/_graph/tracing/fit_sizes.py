"""Search for example sizes that a model can run.

`ShapeEnv.match` solves what is linear as the trace goes. This is for the rest: a window that is larger
than its input, a length that must divide, or what a branch needs of the sizes outside it.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from onnxfuse._symbolic.expression import Atom, Dim, evaluate, leaves_of, lone_atom
from onnxfuse._symbolic.shape_env import ShapeEnv

_USUAL_SIZES = (256, 224, 512, 384, 64, 32, 16, 8, 4, 2, 1, *(2**power for power in range(10, 18)))
_LARGEST_SCANNED = 1024
_MOST_TRIES_AT_A_NODE, _MOST_TRACES = 3, 24

_Built = TypeVar("_Built")
_Sizes = Mapping[Hashable, int]  # by their labels


class Violation(NamedTuple):
    """A node's constraint that the hints fail: `excess` must be zero, or else at least zero."""

    place: tuple[int, ...]  # later ones are larger
    op_type: str
    excess: Dim
    is_equality: bool
    is_fatal: bool = True  # if not, the model runs at these sizes, but they are not realistic


class ExampleShapeEnv(ShapeEnv):
    """A shape environment that takes `sizes` over first guesses, and remembers a violated constraint."""

    def __init__(self, sizes: _Sizes | None = None) -> None:
        super().__init__()
        self._sizes = sizes or {}
        self._labels: dict[Atom, Hashable] = {}
        self._constraints = 0
        self._unmet: tuple[Dim, bool] | None = None

    def symbol(self, label: Hashable, hint: int, is_guess: bool = False) -> Dim:
        count = len(self.hints)
        size = super().symbol(label, self._sizes.get(label, hint), is_guess)
        if is_guess and len(self.hints) > count and (atom := lone_atom(size)):
            self._labels[atom] = label
        return size

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self._noted(super().at_least(a, b), a, b, is_equality=False)

    def match(self, a: Dim, b: Dim) -> bool:
        return self._noted(super().match(a, b), a, b, is_equality=True)

    def _noted(self, holds: bool, a: Dim, b: Dim, is_equality: bool) -> bool:
        self._constraints += 1
        self._unmet = None if holds else (a - b, is_equality)
        return holds

    def forget_constraints(self) -> None:
        self._constraints, self._unmet = 0, None

    def violation(self, op_type: str, is_fatal: bool = True) -> Violation | None:
        """The last constraint since `forget_constraints`, unless it holds."""
        return self._unmet and Violation((self._constraints,), op_type, *self._unmet, is_fatal)

    def repairs(self, violation: Violation) -> Iterator[_Sizes]:
        """New values of guessed sizes that meet the constraint. Lengths change together, or one alone."""
        atoms = [x for x in reversed(self._labels) if x in leaves_of(violation.excess)]
        lengths = [x for x in atoms if self.hints[x] > 1]
        groups = [lengths] * (len(lengths) > 1) + [[x] for x in atoms]
        gap = abs(self.hint(violation.excess))
        linear = (self.hints[x] + sign * gap for sign in (1, -1) for x in atoms)
        sizes = dict.fromkeys([*_USUAL_SIZES, *linear, *range(1, _LARGEST_SCANNED + 1)])
        for size, group in itertools.product((x for x in sizes if 0 < x < 2**31), groups):
            with contextlib.suppress(ZeroDivisionError):
                excess = evaluate(violation.excess, self.hints | dict.fromkeys(group, size))
                if excess == 0 or (excess > 0 and not violation.is_equality):
                    yield {self._labels[x]: size for x in group}


OnViolation = Callable[[Violation], None]


class _TraceAgainError(Exception):
    pass


def with_fitting_sizes(build: Callable[[ExampleShapeEnv, OnViolation], _Built]) -> _Built:
    """Call `build`, which traces a model and reports violations, again with other sizes until they fit."""
    search = _Search()
    while True:
        with contextlib.suppress(_TraceAgainError):
            return search.shape_env.settle(lambda: build(search.shape_env, search.on_violation))


class _Search:
    """A greedy search. A repair is kept if the trace then gets past the violation that it was for."""

    def __init__(self) -> None:
        self.shape_env = ExampleShapeEnv()
        self._sizes: _Sizes = {}
        self._before: _Sizes = {}
        self._repairing: Violation | None = None
        self._repairs: list[_Sizes] = []
        self._hopeless: set[str] = set()  # op types, so that repeated layers are given up at once
        self._traces = 0

    def on_violation(self, violation: Violation) -> None:
        if violation.op_type in self._hopeless:
            return
        if self._repairing is None or violation.place > self._repairing.place:
            repairs = list(itertools.islice(self.shape_env.repairs(violation), _MOST_TRIES_AT_A_NODE))
            if not repairs or self._traces >= _MOST_TRACES:
                self._hopeless.add(violation.op_type)
                return
            self._repairing, self._before, self._repairs = violation, self._sizes, repairs
        if self._repairs:
            self._sizes = {**self._before, **self._repairs.pop(0)}
        else:
            self._hopeless.add(self._repairing.op_type)
            self._sizes, self._repairing = self._before, None
        self._traces += 1
        self.shape_env = ExampleShapeEnv(self._sizes)
        raise _TraceAgainError
