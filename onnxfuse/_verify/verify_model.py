"""Run one model on a device and compare its outputs with the expected ones."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfuse._distributed.membership import opening
from onnxfuse._fusion.format.file_format import is_fused
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.io.built import is_built_file
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.ranks import collectives_in
from onnxfuse._optimize.calibration_record import read_calibration
from onnxfuse._optimize.describe import compare_with_baseline
from onnxfuse._optimize.pipeline import Options as FusingOptions
from onnxfuse._optimize.pipeline import fuse
from onnxfuse._plan.tuning_file import read_tuning_file
from onnxfuse._runtime.debug.observation import RunLog
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.files import RANK_FIELD, for_rank, is_rank_pattern
from onnxfuse._targets.registry import cuda_available, require_device, resolve_device
from onnxfuse._verify.built.verifier import BuiltVerifier
from onnxfuse._verify.coverage import Coverage
from onnxfuse._verify.data.data_sets import DataSets, load_original
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.data.recording import record
from onnxfuse._verify.diagnosis.diagnose import Mismatch
from onnxfuse._verify.in_place import feeds_with_room, run_in_place
from onnxfuse._verify.op_by_op import amplification, passes_op_by_op
from onnxfuse._verify.options import Options
from onnxfuse._verify.reference import (
    seed_random_ops,
    shows_something,
    signature,
    taken_by,
)
from onnxfuse._verify.results import Diagnosis, Run, Verification, compared
from onnxfuse._verify.stock_runtime import Candidate, StockRuntime
from onnxfuse._verify.trial import Trial

OnStep = Callable[[str], None]


def verify_model(path: Path, **options: Any) -> Verification:
    """Expected values come from `against`, or else from golden data, or else from the model itself."""
    verification, diagnose = reach_verdict(path, lambda _: None, **options)
    return replace(verification, diagnosis=diagnose and diagnose(lambda _: None))


def reach_verdict(
    path: Path, on_step: OnStep, **options: Any
) -> tuple[Verification, Callable[[OnStep], Diagnosis] | None]:
    """The verdict, and a function that diagnoses a mismatch, which is slower and changes no verdict."""
    chosen = Options(**options)
    if is_built_file(path):
        return BuiltVerifier(path, chosen, on_step).verify()
    if not is_rank_pattern(path):
        return _Verifier(path, chosen, on_step).verify()
    with opening(path, chosen.rank_timeout) as (model, joined):
        assert joined
        own = joined.ranks.own
        data, baseline = (x and for_rank(x, own) for x in (chosen.data, chosen.baseline))
        # A diagnosis reruns parts of the model, which one rank cannot do alone.
        chosen = replace(chosen, data=data, baseline=baseline, diagnose=False)
        return _Verifier(for_rank(path, own), chosen, on_step, model).verify()


class _Verifier:
    def __init__(
        self, path: Path, options: Options, on_step: OnStep, rank_model: ir.Model | None = None
    ) -> None:
        self._path, self._options, self._on_step = path, options, on_step
        self._is_a_rank = rank_model is not None
        self._model = rank_model or load_model(path)
        if rank_model is None and collectives_in(self._model):
            raise InputError(
                f"{path} is one rank's file: put {RANK_FIELD} for its number, and start verify with mpiexec"
            )
        self._original, self._renamed = load_original(options, self._model)
        self._is_random = seed_random_ops(self._model)
        self._tuning = read_tuning_file(options.tuning) if options.tuning else None
        self._data_sets = DataSets(path, self._model, self._original, self._renamed, options, on_step)
        self._fused = self._model
        if not is_fused(self._model) and not self._is_a_rank:
            self._fused = copy_model(self._model)
            fuse(self._fused, None, {}, FusingOptions())

    def verify(self) -> tuple[Verification, Callable[[OnStep], Diagnosis] | None]:
        options = self._options
        regression = compare_with_baseline(self._path, options.baseline) if options.baseline else None
        session = self._open()
        headroom, runs, recorded, failed = session._measure_headroom(), [], [], None
        coverage = Coverage(session._expanded_model, session._engine.fused_ops)
        stock = self._stock_runtime(session)
        data_sets, tuned = self._data_sets, self._tuning["shapes"] if self._tuning else ()
        used: set[object] = set()
        unconfirmed = []
        for number, (data_set, is_golden) in enumerate(data_sets.each(session, tuned)):
            self._on_step(data_set.name)
            if options.record and shows_something(list(data_set.outputs.values())):
                recorded.append(record(data_set, options.record, list(data_sets.reference.inputs)))
            # Each run must draw the numbers that the reference's did.
            session = self._open() if self._is_random and number else session
            data_set, log = data_sets.fitted(data_set, session), RunLog(session._engine)
            outputs = _outputs(session, data_set)
            trial = Trial(
                self._model, self._original, session, log, data_set, is_golden, outputs, self._on_step
            )
            runs.append(run := _judged(trial, stock, data_sets.for_stock_runtime(data_set)))
            if run.is_excused and is_golden and not trial.sensitivity("fp32").gives(data_set.outputs):
                unconfirmed.append(
                    f"The golden outputs of {data_set.name}, in which rounding would hide a small error."
                )
            coverage.add(session._expanded_model, log)
            used |= session._engine.tuning.used
            if feeds := feeds_with_room(session, data_set, outputs):
                if run.differs or self._is_random or self._is_a_rank:
                    unconfirmed.append(f"The update of the KV cache in place, on {data_set.name}.")
                elif (in_place := run_in_place(session, data_set, feeds, outputs)).differs:
                    runs.append(in_place)
            failed = failed or (trial if run.differs and not run.is_excused else None)
        gaps = [*data_sets.not_exercised, *unconfirmed, *coverage.gaps()]
        if doubt := stock.doubt if stock else "which cannot run its collectives":
            gaps.append(f"The fused file in stock ONNX Runtime, {doubt}.")
        verification = Verification(
            self._path,
            data_sets.source(),
            session.device,
            session._arithmetic,
            runs,
            headroom,
            None,
            regression,
            recorded,
            (len(used), len(self._tuning["schedules"])) if self._tuning else None,
            gaps,
        )
        if failed is None or not options.diagnose:
            return verification, None
        return verification, Mismatch(self._path, failed, options).diagnose

    def _open(self) -> InferenceSession:
        options = self._options
        calibration = read_calibration(self._model)
        is_for_cpu = calibration and "reason" not in calibration and calibration["device"] == "cpu"
        device = resolve_device(
            options.device or ("cpu" if is_for_cpu else "cuda" if cuda_available() else "emulator")
        )
        if not self._is_a_rank:
            # A session that lacks a compiler would go on in ONNX Runtime, and be compared with itself.
            require_device(device, options.arch)
        return InferenceSession(
            self._fused,
            device,
            options.precision,
            arch=options.arch,
            tuning=options.tuning,
            rank_timeout=options.rank_timeout,
        )

    def _stock_runtime(self, session: InferenceSession) -> StockRuntime | None:
        """Without an original, the fused file with its functions inlined stands in for one."""
        if collectives_in(self._model):
            return None
        if not is_fused(self._model):
            fused, original = Candidate(self._fused), Candidate(self._model, self._path)
        elif self._original is None:
            fused, original = Candidate(self._model, self._path), Candidate(session._expanded_model)
        else:
            against = None if self._renamed else self._options.against
            fused, original = Candidate(self._model, self._path), Candidate(self._original, against)
        return StockRuntime(*(replace(x, is_random=self._is_random) for x in (fused, original)))


def _outputs(session: InferenceSession, data_set: DataSet) -> dict[str, Any]:
    try:
        values = session.run(None, taken_by(session, data_set.inputs))
    except InputError as error:
        raise InputError(f"{data_set.name}: {error}") from error
    if failures := session._engine.uncompilable:
        node, reason = next(iter(failures.items()))
        raise OnnxfuseError(f"{node.name!r} cannot be verified: {reason}")
    return dict(zip(signature(session.get_outputs()), values, strict=True))


def _judged(trial: Trial, stock: StockRuntime | None, for_stock: DataSet) -> Run:
    """Without `stock` it is a rank's model, which cannot be run in parts."""
    data_set, stats = trial.data_set, trial.session.stats
    run = compared(data_set, trial.outputs, trial.session._arithmetic, stats.launches, stats.fallback_nodes)
    if stock is None:
        return run
    if run.differs:
        if not (findings := passes_op_by_op(trial)):
            return run
        run = replace(run, is_excused=True, op_by_op=findings)
    trial.on_step("running the fused file in stock ONNX Runtime")
    fault = stock.fault(
        for_stock,
        lambda x: bool(amplification(trial.sensitivity("fp32"), data_set, x, "fp32", trial.on_step)),
    )
    return replace(run, stock_fault=fault)
