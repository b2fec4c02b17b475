"""Run choices along the frontier, to find the fastest that meets the tolerance, and prove it."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._bench.inputs import on_device
from onnxfuse._bench.interleaving import Spread, spread
from onnxfuse._bench.timing import interleaved_microseconds
from onnxfuse._calibration.analysis import Analysis, OnStep
from onnxfuse._calibration.frontier import Choice
from onnxfuse._calibration.goal import Goal, least_cosine
from onnxfuse._calibration.samples import Samples
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.locks import cached_property
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.reference import signature

_LEAST_STEP = 1.02  # in speed, that is worth another trial
_MOST_TRIALS, _MOST_PROOFS = 4, 3
_AIM = 0.95  # of the tolerance, so that a trial is likelier to pass than to miss by a little
_DEVIATIONS = 2.5  # above the mean error, which new inputs should seldom exceed
_TIMING_SECONDS = 1


class Trial(NamedTuple):
    choice: Choice
    error: float  # on the worst calibration set


class Proof(NamedTuple):
    choice: Choice
    error: float  # on the worst held-out set
    cosine: float


class Search:
    def __init__(
        self,
        analysis: Analysis,
        samples: Samples,
        goal: Goal,
        open_session: Callable[[ir.Model], InferenceSession],
        on_step: OnStep,
    ) -> None:
        self._analysis, self._samples, self._goal = analysis, samples, goal
        self._open, self._on_step = open_session, on_step
        self._best: tuple[Choice, InferenceSession] | None = None
        self._last: tuple[Choice, InferenceSession] | None = None
        self.trials: list[Trial] = []
        self.failed_proofs: list[Proof] = []

    @cached_property
    def _float32(self) -> InferenceSession:
        return self._open(self._analysis.model)

    def float32_error(self) -> float:
        self._on_step("running it in float32")
        return self._errors(self._float32, self._samples.calibration[:1])[0]

    def fastest(self, choices: Sequence[Choice]) -> Proof | None:
        """`choices` are in order of speed. A failed proof is followed by one of a slower choice."""
        end, correction = len(choices), 1.0
        for _ in range(_MOST_PROOFS):
            if (place := self._fastest_on_calibration_sets(choices[:end], correction)) is None:
                return None
            if (proof := self._proof(choices[place])).error <= 1:
                return proof
            self.failed_proofs.append(proof)
            correction = _correction(proof.choice, proof.error)
            end = min(place, max(_fitting(choices, correction), 0) + 1)
        return None

    def measured_speed_up(self, choice: Choice) -> Spread:
        self._on_step("timing it beside float32")
        feeds, sessions = self._samples.typical.inputs, (self._float32, self._session(choice))
        runs = [partial(x.run, None, on_device(x, feeds)) for x in sessions]
        before, after = interleaved_microseconds(runs, _TIMING_SECONDS)
        return spread([a / b for a, b in zip(before, after, strict=True)], quantiles=10)

    def _fastest_on_calibration_sets(self, choices: Sequence[Choice], correction: float) -> int | None:
        """Each trial corrects the estimated errors, and narrows the range between a pass and a miss."""
        passed, missed, speed_up = -1, len(choices), self._analysis.speed_up
        for _ in range(_MOST_TRIALS):
            # A choice that is hardly faster than a pass, or slower than a miss, is not worth a trial.
            slowest = _LEAST_STEP * speed_up(choices[passed]) if passed >= 0 else 0
            fastest = speed_up(choices[missed]) / _LEAST_STEP if missed < len(choices) else math.inf
            worthwhile = [x for x in range(passed + 1, missed) if slowest <= speed_up(choices[x]) <= fastest]
            if not worthwhile:
                break
            place = min(max(_fitting(choices, correction), worthwhile[0]), worthwhile[-1])
            choice = choices[place]
            self._on_step(f"trial {len(self.trials) + 1}, estimated {speed_up(choice):.2f} times as fast")
            errors = self._errors(self._session(choice), self._samples.calibration)
            self.trials.append(Trial(choice, worst := max(errors)))
            if worst < math.inf:
                worst = max(worst, statistics.fmean(errors) + _DEVIATIONS * statistics.stdev(errors))
            if worst <= 1:
                passed, self._best = place, self._last
            else:
                missed = place
            correction = _correction(choice, worst)
        return passed if passed >= 0 else None

    def _proof(self, choice: Choice) -> Proof:
        session, error, cosine = self._session(choice), 0.0, 1.0
        for number, data_set in enumerate(self._samples.held_out(), 1):
            self._on_step(f"proof, held-out data set {number} of {self._samples.held_out_count}")
            outputs = _outputs(session, data_set)
            error = max(error, self._goal.error(outputs, data_set.outputs))
            cosine = min(cosine, least_cosine(outputs, data_set.outputs))
        return Proof(choice, error, cosine)

    def _session(self, choice: Choice) -> InferenceSession:
        if self._best and self._best[0] is choice:
            return self._best[1]
        self._last = None  # frees its weights first
        self._last = choice, self._open(self._analysis.narrowed(choice))
        return self._last[1]

    def _errors(self, session: InferenceSession, data_sets: Iterable[DataSet]) -> list[float]:
        return [self._goal.error(_outputs(session, x), x.outputs) for x in data_sets]


def _outputs(session: InferenceSession, data_set: DataSet) -> dict[str, Any]:
    return dict(zip(signature(session.get_outputs()), session.run(None, data_set.inputs), strict=True))


def _correction(choice: Choice, error: float) -> float:
    """The measured squared error over the estimated one. An infinite one only says "too large"."""
    return (error if error < math.inf else 4) ** 2 / max(choice.squared_error, 1e-30)


def _fitting(choices: Sequence[Choice], correction: float) -> int:
    """The place of the last choice that is expected to pass, or -1."""
    return sum(correction * x.squared_error <= _AIM**2 for x in choices) - 1
