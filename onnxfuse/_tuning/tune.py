"""Tunes a model within a time budget: first its schedules, then which anchors ONNX Runtime should run."""

import functools
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxfuse._bench.inputs import Feeds, disagreement, named_outputs, on_device
from onnxfuse._bench.timing import interleaved_microseconds
from onnxfuse._graph.onnx_runtime import cuda_provider_works
from onnxfuse._plan.tuning import Place, Settings, Tuning
from onnxfuse._plan.tuning_file import TuningFile, as_file
from onnxfuse._runtime.debug.replay import replays_of
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_bytes
from onnxfuse._support.scratch import temporary_folder
from onnxfuse._tuning.schedule_search import PartitionSearch, compiled_in_turn

_ANCHORS = ("attention", "conv", "gemm")
_SHARE_FOR_SCHEDULES = 0.7  # of the budget, if anchors are to be tried too
_LEAST_GAIN, _SECONDS_PER_ANCHOR = 0.02, 0.5


@dataclass
class Tally:
    tried: int = 0
    of: int = 0


@dataclass
class Tuner:
    """`tuning` starts as what an earlier file holds, of which only what is measured again is replaced."""

    model: Path
    session: InferenceSession  # without any tuning
    data_sets: Sequence[Feeds]
    tuning: Tuning
    on_progress: Callable[[float], None]  # takes the seconds spent
    schedules: Tally = field(default_factory=Tally)
    anchors: Tally | None = None  # None without ONNX Runtime's CUDA provider
    wrong: list[str] = field(default_factory=list)  # what was faster but failed the numeric check
    microseconds: list[tuple[float, float]] = field(default_factory=list)  # of kernels: untuned and tuned

    def run(self, budget: float) -> None:
        self._start, self._anchor_seconds = time.monotonic(), defaultdict[str, float](float)
        self.anchors = Tally() if cuda_provider_works() else None
        for number, feeds in enumerate(self.data_sets, 1):
            share = number / len(self.data_sets) * (_SHARE_FOR_SCHEDULES if self.anchors else 1)
            self._tune_schedules(feeds, share * budget)
        if self.anchors:
            self._tune_anchors(self.anchors, budget)

    def file(self, tuning: Tuning | None = None) -> TuningFile:
        assert self.session._device
        machine = self.session._device.target.machine
        return as_file(tuning or self.tuning, machine.name, machine.arch, self.session.precision)

    def _has_time(self, seconds: float) -> bool:
        self.on_progress(spent := time.monotonic() - self._start)
        return spent < seconds

    def _tune_schedules(self, feeds: Feeds, seconds: float) -> None:
        with replays_of(self.session, feeds) as replays:
            searches = [PartitionSearch(x, self.session.precision) for x in replays if x.partition.plan.steps]
            count, trials = compiled_in_turn(searches, self.tuning)
            self.schedules.of += count
            measured: set[Place] = set()
            while self._has_time(seconds) and (trial := next(trials, None)):
                trial.search.attempt(trial)
                measured.add(trial.site.place)
                self.schedules.tried += 1
            self.microseconds.append(
                (sum(x.microseconds({}) for x in searches), sum(x.microseconds(x.best) for x in searches))
            )
        schedules: dict[Place, Settings] = {
            x: y for x, y in self.tuning.schedules.items() if x not in measured
        }
        for search in searches:
            self.wrong += search.wrong
            schedules |= {site.place: schedule.settings() for site, schedule in search.best.items()}
            for site in (x for x in search.sites if x.place.kind in _ANCHORS):
                self._anchor_seconds[site.place.function] += site.estimated_seconds
        shapes = {name: list(x.shape) for name, x in feeds.items() if hasattr(x, "shape")}
        known = list(self.tuning.shapes)
        self.tuning = replace(
            self.tuning, schedules=schedules, shapes=known + [shapes] * (shapes not in known)
        )

    def _tune_anchors(self, tally: Tally, seconds: float) -> None:
        """In the whole model, so that what it costs to leave our graph counts too."""
        tally.of, best = len(self._anchor_seconds), self._opened(self.tuning)
        for function in sorted(self._anchor_seconds, key=lambda x: -self._anchor_seconds[x]):
            if not self._has_time(seconds):
                return
            tuning = replace(self.tuning, left_to_onnx_runtime=self.tuning.left_to_onnx_runtime ^ {function})
            try:
                if self._is_better(other := self._opened(tuning), best, function):
                    self.tuning, best = tuning, other
                tally.tried += 1
            except InputError as error:
                logging.getLogger("onnxfuse").warning("%s could not be tried there: %s", function, error)

    def _is_better(self, other: InferenceSession, best: InferenceSession, function: str) -> bool:
        for feeds in self.data_sets:
            runs = [functools.partial(x.run, None, on_device(x, feeds)) for x in (other, best)]
            new, old = map(statistics.median, interleaved_microseconds(runs, _SECONDS_PER_ANCHOR))
            if new > (1 - _LEAST_GAIN) * old:
                return False
            outputs, expected = (named_outputs(x, x.run(None, feeds)) for x in (other, self.session))
            if complaint := disagreement(outputs, expected, self.session.precision):
                self.wrong.append(f"{function} in ONNX Runtime: {complaint}")
                return False
        return True

    def _opened(self, tuning: Tuning) -> InferenceSession:
        file = self.file(tuning)
        with temporary_folder() as folder:
            (path := folder / "tuning.json").write_bytes(json_bytes(file))
            return InferenceSession(self.model, "cuda", file["precision"], arch=file["arch"], tuning=path)
