"""Finds the cause of a mismatch: a kernel, a simplification, rounding, or something that is not ours."""

import contextlib
import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp, expand_fused_ops, is_fused, read_record
from onnxfuse._graph.copying import copy_model
from onnxfuse._optimize.calibration_record import calibrated_tolerance
from onnxfuse._report.schema import SourceNode
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import InputError
from onnxfuse._support.precision import keeps_float32
from onnxfuse._verify.comparison import compare_all
from onnxfuse._verify.data.golden_data import REPRODUCER_MARK
from onnxfuse._verify.diagnosis.reproducer import folder_name, write_reproducer
from onnxfuse._verify.diagnosis.wrong_kernel import KernelCheck, Unit
from onnxfuse._verify.diagnosis.wrong_rewrite import Divergence, first_divergence, first_wrong_simplification
from onnxfuse._verify.options import Options
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.results import Diagnosis
from onnxfuse._verify.trial import Trial

_MOST_IDS = 8  # in a command; past that it names their kinds
_NOT_ITS_DATA = "The model itself does not give the golden outputs in ONNX Runtime."
_FILE_OR_DATA = "--against ORIGINAL tells if the file or the data is at fault."
_BEYOND_CALIBRATION = Diagnosis(
    "rounding",
    "The formats that calibration chose do not meet the tolerance on these inputs.",
    ["If no data set passes, the expected outputs may be another model's."],
    remedy="optimize the original again, with inputs like these in --data or with a tighter tolerance",
)


@dataclass
class Mismatch:
    path: Path
    trial: Trial
    options: Options

    def diagnose(self, on_step: Callable[[str], None]) -> Diagnosis:
        self.trial.on_step = on_step
        kernels = self.trial.kernels
        if kernels.wrong:
            self.trial.on_step("writing a reproducer")
            return self._wrong_kernel(kernels)
        self.trial.on_step("comparing the files in ONNX Runtime")
        try:
            diagnosis = self._beyond_the_kernels(kernels)
        except InputError as error:
            diagnosis = Diagnosis("unknown", f"The search could not go on: {error}")
        checked, unchecked = len(kernels.checked), len(kernels.unchecked)
        cleared = [f"Every fused op matches its own body ({checked:,} checked)."] * bool(checked)
        cleared += [f"ONNX Runtime cannot run the bodies of {unchecked:,}."] * bool(unchecked)
        return replace(diagnosis, details=cleared + diagnosis.details)

    def _wrong_kernel(self, kernels: KernelCheck) -> Diagnosis:
        (unit, comparison), *later = kernels.wrong.items()
        checker = unit.checker
        may_overflow = checker.precision == "fp16" and checker.exceeds_float16(unit)
        owner, name = unit.owner, unit.name
        fused_op, nodes = (name, owner.nodes) if isinstance(owner, FusedOp) else (None, [owner])
        details = [f"{comparison.name}: {comparison.mismatch}"]
        details += (
            f"Schedule: {x}" for x in dict.fromkeys(map(checker.seen.schedules.get, unit.outputs)) if x
        )
        if others := [x.id for x in checker.suspects(unit) if x is not owner]:
            details.append(f"It was checked together with {', '.join(others)}.")
        details.append(
            f"Of the {len(kernels.checked):,} that were checked, {len(later):,} later ones are wrong too."
            if later
            else f"No other of the {len(kernels.checked):,} is wrong."
        )
        remedy = self._fallback_command([x for wrong in kernels.wrong for x in wrong.checker.suspects(wrong)])
        if comparison.non_finite and may_overflow:
            remedy, details = "--precision bf16, or fp32", [*details, "Its values may overflow float16."]
        finding = f"The first wrong {'fused op' if fused_op else 'node'} is {name}."
        reproducer = self._reproducer(unit, details)
        return Diagnosis("kernel", finding, details, fused_op, _source_nodes(nodes), None, reproducer, remedy)

    def _fallback_command(self, suspects: list[FusedOp]) -> str | None:
        """The command that fuses again without `suspects`, keeping the precision, shapes and fallbacks."""
        names = dict.fromkeys(x.id for x in suspects)
        if len(names) > _MOST_IDS:
            names = dict.fromkeys(x.function.rpartition("_")[0] for x in suspects)
        flags = [word for name in names for word in ("--fallback", name)]
        return shlex.join(["onnxfuse", "optimize", str(self.path), *flags]) if flags else None

    def _reproducer(self, unit: Unit, details: list[str]) -> str | None:
        options, session = self.options, self.trial.session
        if options.reproducers is None or self.path.with_name(REPRODUCER_MARK).is_file():
            return None

        def open_alike(model: ir.Model) -> InferenceSession:
            return InferenceSession(model, session.device, arch=options.arch, tuning=options.tuning)

        folder = options.reproducers / folder_name(self.path, unit.name)
        try:
            if not write_reproducer(unit.checker, unit, folder, open_alike):
                details.append("It is right in a small model, so there is no reproducer.")
                return None
        except (InputError, OSError) as error:
            logging.getLogger("onnxfuse").warning("no reproducer was written to %s: %s", folder, error)
            return None
        settings = {"--device": session.device, "--arch": options.arch, "--tuning": options.tuning}
        return shlex.join(
            [
                "onnxfuse",
                "verify",
                str(folder),
                *(str(x) for pair in settings.items() if pair[1] for x in pair),
            ]
        )

    def _beyond_the_kernels(self, kernels: KernelCheck) -> Diagnosis:
        trial, model, original = self.trial, self.trial.model, self.trial.original
        if calibrated_tolerance(model) and (original or trial.is_golden):
            return _BEYOND_CALIBRATION
        if self._is_right(trial.session._expanded_model):
            return self._rounding(kernels)
        if trial.sensitivity("fp32").amplifies:
            return self._despite_amplification(kernels)
        source = original if is_fused(model) else model
        if source is None or is_fused(source):
            finding = "In ONNX Runtime too, this file does not give the expected outputs."
            if original is not None:
                return self._divergence(Diagnosis("models", finding), model, original)
            return Diagnosis("data", finding, [_FILE_OR_DATA])
        if not self._is_right(source):
            if original is None:
                return Diagnosis("data", _NOT_ITS_DATA)
            return self._divergence(
                Diagnosis("models", "The two models differ in ONNX Runtime too."), source, original
            )
        if found := first_wrong_simplification(source, self._is_right):
            diagnosis = Diagnosis(
                "simplification", f"The simplification at fault is: {found[0]}.", simplification=found[0]
            )
            return self._divergence(diagnosis, found[1], source)
        finding = "The fused file differs from the original in ONNX Runtime too."
        details = [
            "A fresh simplification does not, so the file is of another model or release, or was edited."
        ]
        return self._divergence(Diagnosis("models", finding, details), model, source)

    def _despite_amplification(self, kernels: KernelCheck) -> Diagnosis:
        """Diagnose value by value, since whole outputs would blame any step that rounds differently."""
        trial = self.trial
        if wrong := trial.rewrites.wrong:
            finding = "A value is not what the original's own nodes make of the same inputs."
            cause: Literal["models", "simplification"] = "models" if trial.original else "simplification"
            return _located(Diagnosis(cause, finding), wrong, trial.model, trial.session._engine.fused_ops)
        if trial.has_wrong_golden_data:
            return Diagnosis("data", _NOT_ITS_DATA, [_FILE_OR_DATA] * is_fused(trial.model))
        return self._rounding(kernels, is_file_right=False)

    def _divergence(self, diagnosis: Diagnosis, model: ir.Model, original: ir.Model) -> Diagnosis:
        found = first_divergence(model, original, self.trial.data_set.inputs)
        return (
            diagnosis
            if found is None
            else _located(diagnosis, found, model, expand_fused_ops(copy_model(model)))
        )

    def _rounding(self, kernels: KernelCheck, is_file_right: bool = True) -> Diagnosis:
        trial, precision = self.trial, self.trial.precision
        details = ["The fused file gives the expected outputs in ONNX Runtime."] * is_file_right
        if kernels.unchecked or not kernels.checked:
            return Diagnosis("unknown", "No one op was found to be wrong.", details)
        if kernels.worst:
            details.append(
                f"The furthest off is {kernels.worst[0].name}, by {kernels.worst[1]:.1e} of its scale."
            )
        trial.on_step("measuring what rounding does to ONNX Runtime's outputs")
        expected, tolerance = trial.data_set.outputs, replace(trial.data_set.tolerance, precision=precision)
        evidence = trial.sensitivity(precision).evidence_for(trial.outputs, expected, tolerance)
        details += [f"{evidence[0].upper()}{evidence[1:]}."] if evidence else []
        if evidence and any(tolerance.of(x).is_chosen for x in expected):
            details.append("A tolerance was given, so it is not judged op by op.")
        return Diagnosis(
            "rounding",
            f"This model amplifies {precision}'s rounding." if evidence else "Small errors add up.",
            details,
            remedy="--precision fp32"
            if not keeps_float32(precision)
            else "a wider tolerance, by --atol or in data.json",
        )

    def _is_right(self, model: ir.Model) -> bool:
        data_set = self.trial.data_set
        found = compare_all(outputs_of(model, data_set.inputs), data_set.outputs, data_set.tolerance)
        return not any(x.mismatch for x in found)


def _located(diagnosis: Diagnosis, found: Divergence, model: ir.Model, fused_ops: list[FusedOp]) -> Diagnosis:
    node, removed = found.node, {}
    details = [f"The first value that differs comes from {node.name}."] if node else []
    details.append(f"{found.comparison.name}: {found.comparison.mismatch}")
    fused_op = next((x for x in fused_ops if node and (node.name == x.id or node in x.nodes)), None)
    with contextlib.suppress(InputError):
        removed = read_record(model).removed
    steps = [step for step, names in removed.items() if not set(names).isdisjoint(found.original_nodes)]
    details += [f"Simplifications that made it: {'; '.join(steps)}."] * bool(steps)
    return replace(
        diagnosis,
        details=diagnosis.details + details,
        fused_op=fused_op.id if fused_op else None,
        nodes=_source_nodes(fused_op.nodes if fused_op else [node] if node else []),
    )


def _source_nodes(nodes: list[ir.Node]) -> list[SourceNode]:
    return [SourceNode(name=x.name or "", op_type=x.op_type) for x in nodes if x.op_type != "Constant"]
