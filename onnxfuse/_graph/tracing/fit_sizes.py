"""Search for made-up sizes that a model can run.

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


class Misfit(NamedTuple):
    """A node needs `excess` to be zero, or else at least zero, and it is not."""

    place: tuple[int, ...]  # later ones are larger
    op_type: str
    excess: Dim
    is_equality: bool
    is_fatal: bool = True  # else the model runs, but as nobody would run it


class WatchedAssumptions(ShapeEnv):
    """They take `sizes` in place of made-up ones, and remember the last demand if it was not met."""

    def __init__(self, sizes: _Sizes | None = None) -> None:
        super().__init__()
        self._sizes = sizes or {}
        self._labels: dict[Atom, Hashable] = {}
        self._demands = 0
        self._unmet: tuple[Dim, bool] | None = None

    def symbol(self, label: Hashable, sample: int, made_up: bool = False) -> Dim:
        count = len(self.hints)
        size = super().symbol(label, self._sizes.get(label, sample), made_up)
        if made_up and len(self.hints) > count and (atom := lone_atom(size)):
            self._labels[atom] = label
        return size

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self._noted(super().at_least(a, b), a, b, is_equality=False)

    def match(self, a: Dim, b: Dim) -> bool:
        return self._noted(super().match(a, b), a, b, is_equality=True)

    def _noted(self, holds: bool, a: Dim, b: Dim, is_equality: bool) -> bool:
        self._demands += 1
        self._unmet = None if holds else (a - b, is_equality)
        return holds

    def forget_demands(self) -> None:
        self._demands, self._unmet = 0, None

    def misfit(self, op_type: str, is_fatal: bool = True) -> Misfit | None:
        """The last demand since they were forgotten, unless it was met."""
        return self._unmet and Misfit((self._demands,), op_type, *self._unmet, is_fatal)

    def remedies(self, misfit: Misfit) -> Iterator[_Sizes]:
        """New values of made-up sizes that meet the demand. Lengths change together, or else one alone."""
        atoms = [x for x in reversed(self._labels) if x in leaves_of(misfit.excess)]
        lengths = [x for x in atoms if self.hints[x] > 1]
        groups = [lengths] * (len(lengths) > 1) + [[x] for x in atoms]
        gap = abs(self.hint(misfit.excess))
        linear = (self.hints[x] + sign * gap for sign in (1, -1) for x in atoms)
        sizes = dict.fromkeys([*_USUAL_SIZES, *linear, *range(1, _LARGEST_SCANNED + 1)])
        for size, group in itertools.product((x for x in sizes if 0 < x < 2**31), groups):
            with contextlib.suppress(ZeroDivisionError):
                excess = evaluate(misfit.excess, self.hints | dict.fromkeys(group, size))
                if excess == 0 or (excess > 0 and not misfit.is_equality):
                    yield {self._labels[x]: size for x in group}


OnMisfit = Callable[[Misfit], None]


class _TraceAgainError(Exception):
    pass


def with_fitting_sizes(build: Callable[[WatchedAssumptions, OnMisfit], _Built]) -> _Built:
    """`build` traces a model and tells of each misfit. It is cut short and called again with other sizes."""
    search = _Search()
    while True:
        with contextlib.suppress(_TraceAgainError):
            return search.shape_env.settle(lambda: build(search.shape_env, search.on_misfit))


class _Search:
    """A remedy stands if the trace then gets past the misfit that it was for."""

    def __init__(self) -> None:
        self.shape_env = WatchedAssumptions()
        self._sizes: _Sizes = {}
        self._before: _Sizes = {}
        self._mending: Misfit | None = None
        self._remedies: list[_Sizes] = []
        self._hopeless: set[str] = set()  # op types, so that alike layers are given up at once
        self._traces = 0

    def on_misfit(self, misfit: Misfit) -> None:
        if misfit.op_type in self._hopeless:
            return
        if self._mending is None or misfit.place > self._mending.place:
            remedies = list(itertools.islice(self.shape_env.remedies(misfit), _MOST_TRIES_AT_A_NODE))
            if not remedies or self._traces >= _MOST_TRACES:
                self._hopeless.add(misfit.op_type)
                return
            self._mending, self._before, self._remedies = misfit, self._sizes, remedies
        if self._remedies:
            self._sizes = {**self._before, **self._remedies.pop(0)}
        else:
            self._hopeless.add(self._mending.op_type)
            self._sizes, self._mending = self._before, None
        self._traces += 1
        self.shape_env = WatchedAssumptions(self._sizes)
        raise _TraceAgainError
