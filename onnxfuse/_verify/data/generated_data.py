"""Data sets of generated inputs: ordinary ones, and then those that reach what the first did not."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfuse._graph.onnx_runtime import run_session
from onnxfuse._graph.tensors import all_tensors
from onnxfuse._graph.tracing.example_shapes import Shapes
from onnxfuse._report.render.wording import shape_text
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._verify.data.branches import branches_in, counting_branches
from onnxfuse._verify.data.generated_inputs import Feeds, Guess, Inputs
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.data.input_roles import ANY_POSITION, MASKS, Kind, counted_positions
from onnxfuse._verify.reference import Reference, open_reference, shows_something
from onnxfuse._verify.tolerance import Tolerance

_OTHER_SEEDS = 3  # that must all give the same outputs for a model to count as constant
_REACHES = 1, 1 / 2, 1 / 16  # a table that the dataflow does not show may end sooner
_PROMPT, _LONGEST_PROMPT = 5, 256  # tokens: of a data set, and of a run that fills a cache for one
# What a long sequence may cost, so that the emulator stays quick: a cache's elements, or multiply-adds.
_MOST_CACHED, _MOST_WORK = 2**25, 2**30
_WORK_OF_A_SCORE = 256
_MOST_IDLE_TRIES = 12  # that run, and take no new branch


class GeneratedData:
    def __init__(self, reference: Reference, shapes: Shapes, seed: int = 0) -> None:
        self._reference, self._seed, self._inputs = reference, seed, Inputs(reference.model, shapes)
        self.unreached: list[str] = []  # in sentences
        self._guess, self.first = self._ordinary()
        roles = self._inputs.roles.values()
        # How far the inputs that hold positions may go, and how far those that the model counts itself do.
        self._fed = [x.limit or math.inf for x in roles if x.kind in (Kind.POSITIONS, Kind.ANGLES)]
        self._counted = counted_positions(self._inputs.flow) if self._guess.dimensions.has_free_length else 0

    def __iter__(self) -> Iterator[DataSet]:
        yield self.first
        far = self._another(
            self._far(), "at far positions" if self._fed or self._counted else "for one token"
        )
        empty = self._another(self._empty(), "with an empty cache")
        self._note_reach(far[0][0] if far else self._guess)
        if self._guess.dimensions.pasts and not empty:
            self.unreached.append("An empty cache, which the model rejected.")
        yield from (x for _, x in far + empty)
        yield from self._other_branches()

    def _ordinary(self) -> tuple[Guess, DataSet]:
        """The first guess that the model accepts, and whose answer can show a fault."""
        inputs, errors, runnable = self._inputs, list[OnnxfuseError](), list[tuple[Guess, DataSet]]()
        guesses = (x for switches in inputs.switchings() for x in inputs.guesses(switches))
        for guess, data_set in self._runnable(guesses, "", errors):
            if shows_something(list(data_set.outputs.values())):
                if self._depends_on_inputs(guess, data_set.outputs):
                    return guess, data_set
                data_set = replace(data_set, ignores_inputs=True)
            runnable = runnable or [(guess, data_set)]
        if runnable:
            return runnable[0]
        raise InputError(
            f"{self._reference.path} rejects every generated input, "
            f"so pass real ones with --data: {errors[0]}"
        )

    def _another(self, guesses: Iterable[Guess], purpose: str) -> list[tuple[Guess, DataSet]]:
        """The first of `guesses` that runs, if any does and differs from the ordinary one."""
        fresh = (x for x in guesses if x.contents != self._guess.contents)
        return list(itertools.islice(self._runnable(fresh, purpose), 1))

    def _runnable(
        self, guesses: Iterable[Guess], purpose: str, errors: list[OnnxfuseError] | None = None
    ) -> Iterator[tuple[Guess, DataSet]]:
        name = f"generated inputs{purpose and ' '}{purpose}, seed {self._seed}"
        for guess in guesses:
            try:
                caches = self._caches(guess)
                outputs = self._reference.run(inputs := guess.feeds(self._seed) | caches)
            except OnnxfuseError as error:
                if errors is not None:
                    errors.append(error)
            else:
                ignores_inputs = bool(purpose) and self._ignores_inputs(outputs)
                filled = {name: f"{shape_text(x.shape)}, as a prompt left it" for name, x in caches.items()}
                yield (
                    guess,
                    DataSet(name, inputs, outputs, Tolerance(), guess.contents | filled, ignores_inputs),
                )

    def _caches(self, guess: Guess) -> Feeds:
        """KV caches from the model itself, if it returns them. Random ones may make it amplify rounding."""
        names = [name for name, x in self._inputs.roles.items() if x.kind == Kind.CACHE]
        if not 0 < (past := guess.dimensions.past(guess.sizes)) <= _LONGEST_PROMPT:
            return {}
        dimensions, sizes = guess.dimensions.prompt(guess.sizes)
        feeds, later = (
            replace(guess, dimensions=dimensions, sizes=sizes, reach=0).feeds(self._seed + 1),
            guess.feeds(self._seed),
        )
        for name in (name for name, x in self._inputs.roles.items() if x.kind in MASKS):
            if later[name].shape[:-1] == feeds[name].shape[:-1] and later[name].shape[-1] == guess.length:
                feeds[name] = later[name][..., :past].copy()
        try:
            outputs = self._reference.run(feeds).values()
        except OnnxfuseError:
            return {}
        forms = [(later[x].shape, later[x].dtype) for x in names]
        found = [x for x in outputs if isinstance(x, np.ndarray) and (x.shape, x.dtype) in forms]
        is_whole = [(x.shape, x.dtype) for x in found] == forms and all(np.isfinite(x).all() for x in found)
        return dict(zip(names, found, strict=True)) if is_whole else {}

    def _ignores_inputs(self, outputs: dict[str, Any]) -> bool:
        return self.first.ignores_inputs and _is_same(
            list(outputs.values()), list(self.first.outputs.values())
        )

    def _depends_on_inputs(self, guess: Guess, outputs: dict[str, Any]) -> bool:
        """Positions and masks are the same for every seed, so the last try moves them."""
        others = (guess.feeds(self._seed + 1 + x) for x in range(_OTHER_SEEDS))
        moved = {name: np.flip(x).copy() for name, x in replace(guess, reach=1).feeds(self._seed).items()}
        for feeds in itertools.chain(others, [moved]):
            try:
                if not _is_same(list(self._reference.run(feeds).values()), list(outputs.values())):
                    return True
            except OnnxfuseError:
                return True
        return False

    def _far(self) -> Iterator[Guess]:
        """Guesses with far positions. With a cache, each is a decode step of one token."""
        guess, dimensions = self._guess, self._guess.dimensions
        step = dimensions.single(guess.sizes, new=1 if dimensions.pasts else None)
        if (length := self._affordable_length()) > guess.length:
            for x in (x for x in (int(length * reach) for reach in _REACHES) if x > guess.length):
                lengths = {"past": x - dimensions.new(step)} if dimensions.pasts else {"new": x}
                yield replace(guess, sizes=dimensions.single(step, **lengths), reach=x / length)
        if self._fed or dimensions.pasts:
            for reach, sizes in itertools.product(_REACHES, (step, guess.sizes)):
                yield replace(guess, sizes=sizes, reach=reach)

    def _affordable_length(self) -> int:
        """The longest affordable sequence, for a model that derives positions from the sequence length."""
        guess, inputs = self._guess, self._inputs
        limit = self._counted
        if guess.dimensions.pasts:
            shapes = guess.dimensions.shapes(guess.dimensions.single(guess.sizes, past=1))
            cached = sum(math.prod(shapes[name]) for name, x in inputs.roles.items() if x.kind == Kind.CACHE)
            return min(limit, _MOST_CACHED // max(cached, 1))
        weights = sum(x.size for x in all_tensors(inputs.model))
        scores = _WORK_OF_A_SCORE * sum(
            x.op_type.endswith(("Softmax", "Attention")) for x in inputs.flow.nodes
        )
        length = min(limit, ANY_POSITION)
        while length * (weights + length * scores) > _MOST_WORK:
            length //= 2
        return length if length == limit or length > 4 * guess.length else 0

    def _note_reach(self, farthest: Guess) -> None:
        if self._fed and not farthest.reach and farthest.length < max(self._fed):
            self.unreached.append("Far positions, which the model rejected.")
        elif not self._fed and farthest.length < self._counted:
            self.unreached.append(
                f"Positions from {farthest.length:,} on, which need a longer sequence: --shape gives one."
            )

    def _empty(self) -> Iterator[Guess]:
        guess, dimensions = self._guess, self._guess.dimensions
        if dimensions.pasts:
            yield replace(guess, sizes=dimensions.single(guess.sizes, new=_PROMPT, past=0))

    def _other_branches(self) -> Iterator[DataSet]:
        if not list(branches_in(self._inputs.model.graph)):
            return
        try:
            session = open_reference(counting_branches(self._inputs.model))
        except InputError:
            return
        output, idle = [session.get_outputs()[-1].name], 0

        def tried(guesses: Iterable[Guess]) -> Iterator[tuple[Guess, np.ndarray]]:
            for guess in guesses:
                with contextlib.suppress(InputError):
                    yield guess, run_session(session, output, guess.feeds(self._seed))[0] > 0

        def candidates() -> Iterator[tuple[Guess, np.ndarray]]:
            """Each other setting of the switches once, then other values, then other sizes."""
            first, inputs = self._guess, self._inputs
            for switches in (x for x in inputs.switchings() if x != first.switches):
                yield from itertools.islice(tried(inputs.guesses(switches)), 1)
            yield from tried(replace(first, sign=sign) for sign in (1, -1))
            yield from tried([replace(first, sizes=first.dimensions.single(first.sizes, new=1))])
            yield from tried(x for x in inputs.guesses(first.switches) if x.sign == first.sign)

        numbers, pending = itertools.count(2), candidates()
        _, taken = next(tried([self._guess]), (None, np.ones(1, bool)))
        while not taken.all() and idle < _MOST_IDLE_TRIES and (found := next(pending, None)):
            if (found[1] & ~taken).any():
                taken |= found[1]
                yield from (x for _, x in self._runnable(found[:1], f"for path {next(numbers)} of the Ifs"))
            else:
                idle += 1


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    first, second = np.asarray(first), np.asarray(second)
    return first.shape == second.shape and bool(
        ((first == second) | (first != first) & (second != second)).all()
    )
