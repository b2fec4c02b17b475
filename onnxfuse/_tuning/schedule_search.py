"""Finds faster schedules by trying them in their place, so that each meets the caches as it really will."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from onnxfuse._bench.inputs import disagreement
from onnxfuse._bench.timing import replay_microseconds
from onnxfuse._codegen.launch import Choice, GpuGenerator
from onnxfuse._plan.dedup import Twins
from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._plan.tuning import Place, Tuning
from onnxfuse._runtime.engine import Visit
from onnxfuse._runtime.executor import Executor

# A candidate must win by this share of the stage's time, this many times running.
_LEAST_GAIN, _WINS = 0.002, 2


@dataclass(eq=False)
class Site:
    """The kernels of one stage that a tuning file cannot tell apart."""

    place: Place
    twins: list[Twins] = field(default_factory=list)
    estimated_seconds: float = 0


@dataclass
class Trial:
    search: "StageSearch"
    site: Site
    choice: Choice
    rank: int


class StageSearch:
    def __init__(self, executor: Executor, visit: Visit, precision: str) -> None:
        self._executor, self._visit, self._precision = executor, visit, precision
        self.best: dict[Site, Choice] = {}
        self.wrong: list[str] = []
        sites: dict[Place, Site] = {}
        for twins in (step.twins for step in visit.stage.steps if step.twins.function):
            site = sites.setdefault(place := twins.place(visit.sizes), Site(place))
            site.twins += [twins] * (twins not in site.twins)
            site.estimated_seconds += cast(GpuGenerator, twins.generator).estimated_seconds(visit.sizes)
        self.sites = list(sites.values())
        self._expected = self._outputs({})

    def trials(self, earlier: Tuning) -> Iterator[Trial]:
        """Of every candidate but the default. What won `earlier` comes first, lest it be lost."""
        sizes = self._visit.sizes
        for site in self.sites:
            first, *others = (x.generator.candidates(sizes) for x in site.twins)
            default = site.twins[0].calls(sizes)[0].choice
            legal = [x for x in first if x != default and all(x in other for other in others)]
            legal.sort(key=lambda x: x.settings() != earlier.schedules.get(site.place))
            yield from (Trial(self, site, choice, rank) for rank, choice in enumerate(legal))

    def compile(self, trials: list[Trial]) -> None:
        sizes = self._visit.sizes
        self._executor.load_kernels(
            call for x in trials for twins in x.site.twins for call in twins.generator.calls(sizes, x.choice)
        )

    def attempt(self, trial: Trial) -> None:
        choices = self.best | {trial.site: trial.choice}
        if not all(
            self.microseconds(choices) < (1 - _LEAST_GAIN) * self.microseconds(self.best)
            for _ in range(_WINS)
        ):
            return
        if complaint := disagreement(self._outputs(choices), self._expected, self._precision):
            self.wrong.append(f"{trial.site.place.function} with {trial.choice.settings()}: {complaint}")
        else:
            self.best = choices

    def microseconds(self, choices: dict[Site, Choice]) -> float:
        prepared = self._executor.place(self._plan(choices))
        self._executor.start(prepared, self._visit.values)
        return replay_microseconds(self._executor.device, prepared.placed.commands, prepared.plan)

    def _outputs(self, choices: dict[Site, Choice]) -> dict[str, Any]:
        prepared = self._executor.place(self._plan(choices))
        self._executor.spoil_arena()
        results = self._executor.run(prepared, self._visit.values, to_host=True)
        return {value.name or "": x for value, x in results.items()}

    def _plan(self, choices: dict[Site, Choice]) -> LaunchPlan:
        forced = {twins: choice for site, choice in choices.items() for twins in site.twins}
        return self._visit.stage.plan(self._visit.sizes, forced)


def compiled_in_turn(searches: list[StageSearch], earlier: Tuning) -> tuple[int, Iterator[Trial]]:
    """How many trials there are, and each once it is compiled. Every site's first comes before any second."""
    trials = sorted(
        (x for search in searches for x in search.trials(earlier)),
        key=lambda x: (x.rank, -x.site.estimated_seconds),
    )
    together = os.cpu_count() or 1

    def each() -> Iterator[Trial]:
        for start in range(0, len(trials), together):
            for search, group in itertools.groupby(trials[start : start + together], lambda x: x.search):
                search.compile(own := list(group))
                yield from own

    return len(trials), each()
