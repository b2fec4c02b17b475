"""Run one model on a device and compare its outputs with the expected ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfuse._errors import InputError, OnnxfuseError
from onnxfuse._files import RANK_FIELD, for_rank, is_rank_pattern
from onnxfuse._fusion.file_format import is_fused
from onnxfuse._graph.assume import Shapes, require_fitting_shapes
from onnxfuse._graph.load import load_model
from onnxfuse._graph.ranks import collectives_in
from onnxfuse._graph.read_file import read_file
from onnxfuse._optimize.describe import compare_with_baseline
from onnxfuse._plan.tuning_file import read_tuning_file
from onnxfuse._runtime.devices import cuda_available
from onnxfuse._runtime.distributed.membership import opening
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._verify import golden_data
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.diagnosis import Mismatch
from onnxfuse._verify.golden_data import DataSet
from onnxfuse._verify.options import Options
from onnxfuse._verify.recording import record
from onnxfuse._verify.reference import (
    Reference,
    input_signature,
    name_like,
    narrow_like,
    seed_random_ops,
    shows_something,
    signature,
    taken_by,
)
from onnxfuse._verify.results import Run, Verification


def verify_model(path: Path, on_step: Callable[[str], None] = lambda _: None, **options: Any) -> Verification:
    """Expected values come from `against`, or else from golden data, or else from the model itself."""
    chosen = Options(**options)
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
        self, path: Path, options: Options, on_step: Callable[[str], None], rank_model: ir.Model | None = None
    ) -> None:
        self._path, self._options, self._on_step = path, options, on_step
        self._places = self._find_data_sets()
        self._model = rank_model or load_model(path)
        if rank_model is None and collectives_in(self._model):
            raise InputError(
                f"{path} is one rank's file: put {RANK_FIELD} for its number, and start verify with mpiexec"
            )
        self._original = load_model(options.against) if options.against else None
        self._renamed = name_like(self._original, self._model) if self._original else {}
        if self._original:
            narrow_like(self._original, self._model)
        if options.record and is_fused(self._original or self._model):
            raise InputError("--record takes its outputs from the original, so name that with --against")
        self._is_random = seed_random_ops(self._model)
        self._tuning = read_tuning_file(options.tuning) if options.tuning else None
        self._reference: Reference | None = None
        self._has_golden_data = False

    def verify(self) -> Verification:
        options = self._options
        regression = compare_with_baseline(self._path, options.baseline) if options.baseline else None
        session = self._open()
        headroom, runs, recorded, mismatches = session._measure_headroom(), [], [], {}
        used: set[object] = set()
        for number, data_set in enumerate(self._data_sets(session)):
            self._on_step(data_set.name)
            if options.record and shows_something(list(data_set.outputs.values())):
                recorded.append(record(data_set, options.record, list(self._referee().inputs)))
            # Each run must draw the numbers that the reference's did.
            session = self._open() if self._is_random and number else session
            data_set = self._fitted(data_set, session)
            outputs = _outputs(session, data_set)
            runs.append(run := _compared(session, data_set, outputs))
            used |= session._engine.tuning.used if session._device else set()
            if options.diagnose and run.differs:
                mismatches[number] = Mismatch(
                    self._path, self._model, self._original, session, data_set, outputs, options
                )
        diagnosis = None
        # An excuse holds for its own data set alone.
        for number, mismatch in mismatches.items():
            if not (diagnosis := mismatch.diagnose(self._on_step)).is_excused:
                break
            runs[number] = replace(runs[number], is_excused=True)
        return Verification(
            self._path,
            self._source(),
            session.device,
            session._arithmetic,
            runs,
            headroom,
            diagnosis,
            regression,
            recorded,
            (len(used), len(self._tuning["schedules"])) if self._tuning else None,
        )

    def _open(self) -> InferenceSession:
        options = self._options
        device = options.device or ("cuda" if cuda_available() else "emulator")
        return InferenceSession(
            self._model,
            device,
            options.precision,
            arch=options.arch,
            tuning=options.tuning,
            rank_timeout=options.rank_timeout,
        )

    def _find_data_sets(self) -> list[Path]:
        options, path = self._options, self._path
        is_generated = bool(options.shapes) or options.seed is not None
        if options.data is not None:
            if is_generated:
                raise InputError("--shape and --seed are for generated inputs, and --data gives others")
            return golden_data.data_sets_named(options.data)
        if is_generated or options.record:
            return []
        return golden_data.data_sets_in(path.parent) or golden_data.data_sets_in(
            (options.against or path).parent
        )

    def _referee(self) -> Reference:
        if self._reference is None:
            self._reference = Reference(
                self._original or self._model, self._options.against or self._path, bool(self._renamed)
            )
        return self._reference

    def _data_sets(self, session: InferenceSession) -> Iterator[DataSet]:
        options, inputs, outputs = self._options, input_signature(session), signature(session.get_outputs())
        if self._original is not None:
            required = signature(session.get_inputs())
            if extra := [name for name in required if name not in self._referee().inputs]:
                raise InputError(f"{self._path} needs the input {extra[0]!r}, which {options.against} lacks")
            inputs, outputs = self._referee().inputs, self._referee().outputs
        if not self._places:
            yield self._generated(options.shapes)
        for place in self._places:
            stored = golden_data.read_data_set(
                place, inputs, outputs, self._path, self._renamed, with_outputs=self._original is None
            )
            has_outputs = stored.outputs or golden_data.is_onnx_layout(place)
            if options.record and stored.outputs and self._original is None:
                raise InputError(
                    f"{place} holds outputs, which --record would leave out: give it inputs alone"
                )
            is_golden = bool(has_outputs) and self._original is None and not options.record
            self._has_golden_data |= is_golden
            yield stored if is_golden else self._referee().on_stored_inputs(stored)
        # A tuned schedule runs only at the shapes that it was timed at.
        for shapes in (
            self._tuning["shapes"] if self._tuning and options.data is None and not options.shapes else ()
        ):
            yield replace(
                self._generated(shapes),
                name=f"generated inputs of the tuned shapes, seed {options.seed or 0}",
            )

    def _generated(self, shapes: Shapes) -> DataSet:
        require_fitting_shapes(self._original or self._model, shapes)
        generated = self._referee().on_generated_inputs(shapes, self._options.seed or 0)
        return replace(generated, tolerance=golden_data.read_tolerance(self._path))

    def _fitted(self, data_set: DataSet, session: InferenceSession) -> DataSet:
        tolerance = data_set.tolerance.with_settings(self._options.tolerances)
        own = [*signature(session.get_outputs()), *data_set.outputs]
        if any(x.output not in (None, *own) for x in tolerance.settings):
            # Flags and a data.json may be meant for another model of the same call or folder.
            others = dict.fromkeys([*self._options.others, *self._path.parent.glob("*.onnx")])
            tolerance.require_known(own, [name for path in others for name in _output_names(path)])
        return replace(data_set, tolerance=tolerance)

    def _source(self) -> str:
        if self._has_golden_data:
            return "golden data"
        if self._original is not None:
            paired = ", ".join(f"{theirs} for {ours}" for theirs, ours in self._renamed.items())
            return f"{self._options.against} in unoptimized ONNX Runtime{paired and ', taking its '}{paired}"
        if is_fused(self._model):
            return (
                "its own function bodies in unoptimized ONNX Runtime, as there is no golden data; "
                "this checks the kernels only, and --against ORIGINAL checks the whole optimization"
            )
        return "the same file in unoptimized ONNX Runtime, as there is no golden data"


def _output_names(path: Path) -> list[str]:
    try:
        return [x.name for x in read_file(path)[0].graph.output]
    except InputError:
        return []


def _outputs(session: InferenceSession, data_set: DataSet) -> dict[str, Any]:
    try:
        values = session.run(None, taken_by(session, data_set.inputs))
    except InputError as error:
        raise InputError(f"{data_set.name}: {error}") from error
    if session._device and (failures := session._engine.uncompilable):
        node, reason = next(iter(failures.items()))
        raise OnnxfuseError(f"{node.name!r} cannot be verified: {reason}")
    return dict(zip(signature(session.get_outputs()), values, strict=True))


def _compared(session: InferenceSession, data_set: DataSet, ours: dict[str, Any]) -> Run:
    tolerance = replace(data_set.tolerance, precision=session._arithmetic)
    comparisons = []
    for name, expected in data_set.outputs.items():
        if name in ours:
            comparisons += compare(name, ours[name], expected, tolerance)
        else:
            comparisons.append(Comparison(name, 0, "the model has no such output"))
    unchecked, stats = [name for name in ours if name not in data_set.outputs], session.stats
    return Run(
        data_set.name,
        comparisons,
        unchecked,
        stats.launches,
        stats.fallback_nodes,
        data_set.contents or {},
        data_set.ignores_inputs,
    )
