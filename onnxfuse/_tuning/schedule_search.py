"""Finds faster schedules by trying them in their place, so that each meets the caches as it really will."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxfuse._bench.inputs import disagreement
from onnxfuse._codegen.generator import Schedule
from onnxfuse._plan.specializer import Specializer
from onnxfuse._plan.tuning import Place, Tuning
from onnxfuse._runtime.debug.replay import Replay

# A candidate must win by this share of the partition's time, this many times running.
_LEAST_GAIN, _WINS = 0.002, 2


@dataclass(eq=False)
class Site:
    """The kernels of one partition that a tuning file cannot tell apart."""

    place: Place
    kernels: list[Specializer] = field(default_factory=list)
    estimated_seconds: float = 0


@dataclass
class Trial:
    search: "PartitionSearch"
    site: Site
    schedule: Schedule[Any]
    rank: int


class PartitionSearch:
    def __init__(self, replay: Replay, precision: str) -> None:
        self._replay, self._sizes, self._precision = replay, replay.binding.sizes, precision
        self.best: dict[Site, Schedule[Any]] = {}
        self.wrong: list[str] = []
        sites: dict[Place, Site] = {}
        for kernel in (replay.partition.specializers[x.dispatch] for x in replay.partition.plan.steps):
            if kernel.function:
                site = sites.setdefault(place := kernel.place(self._sizes), Site(place))
                site.kernels += [kernel] * (kernel not in site.kernels)
                site.estimated_seconds += kernel.generator.estimated_seconds(self._sizes)
        self.sites = list(sites.values())
        self._expected = self._outputs({})

    def trials(self, earlier: Tuning) -> Iterator[Trial]:
        """Of every candidate but the default. What won `earlier` comes first, lest it be lost."""
        for site in self.sites:
            first, *others = (x.generator.candidates(self._sizes) for x in site.kernels)
            default = site.kernels[0].variant_at(self._sizes).settings_at(self._sizes)
            legal = [x for x in first if x.settings() != default and all(x in other for other in others)]
            legal.sort(key=lambda x: x.settings() != earlier.schedules.get(site.place))
            yield from (Trial(self, site, schedule, rank) for rank, schedule in enumerate(legal))

    def compile(self, trials: list[Trial]) -> None:
        dispatches = (kernel.forced(self._sizes, x.schedule) for x in trials for kernel in x.site.kernels)
        self._replay.interpreter.loader.load_kernels(
            launch for x in dispatches for launch in x.variants[0].at(self._sizes).launches
        )

    def attempt(self, trial: Trial) -> None:
        schedules = self.best | {trial.site: trial.schedule}
        if not all(
            self.microseconds(schedules) < (1 - _LEAST_GAIN) * self.microseconds(self.best)
            for _ in range(_WINS)
        ):
            return
        if complaint := disagreement(self._outputs(schedules), self._expected, self._precision):
            self.wrong.append(f"{trial.site.place.function} with {trial.schedule.settings()}: {complaint}")
        else:
            self.best = schedules

    def microseconds(self, schedules: dict[Site, Schedule[Any]]) -> float:
        return self._with(schedules).microseconds()

    def _outputs(self, schedules: dict[Site, Schedule[Any]]) -> dict[str, Any]:
        interpreter, partition, binding, inputs = self._with(schedules)
        for workspace in interpreter.workspaces.idle:
            workspace.poison()
        results = interpreter.run(binding, inputs, to_host=True)
        return {output.name: x for output, x in zip(partition.plan.outputs, results, strict=True)}

    def _with(self, schedules: dict[Site, Schedule[Any]]) -> Replay:
        interpreter, partition = self._replay.interpreter, self._replay.partition
        forced = {kernel: schedule for site, schedule in schedules.items() for kernel in site.kernels}
        executable = interpreter.load(partition.plan_at(self._sizes, forced), partition.weights)
        return self._replay._replace(binding=executable.at(self._sizes))


def compiled_in_turn(searches: list[PartitionSearch], earlier: Tuning) -> tuple[int, Iterator[Trial]]:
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
