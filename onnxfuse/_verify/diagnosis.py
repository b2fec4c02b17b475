"""Finds the cause of a mismatch: a kernel, a simplification, rounding, or something that is not ours."""

import contextlib
import logging
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._fusion.file_format import FusedOp, expand_fused_ops, is_fused, read_record
from onnxfuse._graph.copying import copy_model
from onnxfuse._report.schema import SourceNode
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._verify.comparison import compare
from onnxfuse._verify.golden_data import REPRODUCER_MARK, DataSet
from onnxfuse._verify.options import Options
from onnxfuse._verify.reference import taken_by
from onnxfuse._verify.reproducer import folder_name, write_reproducer
from onnxfuse._verify.results import Diagnosis
from onnxfuse._verify.rounding import Probes
from onnxfuse._verify.wrong_kernel import Checker, KernelCheck, Unit
from onnxfuse._verify.wrong_rewrite import first_divergence, first_wrong_simplification, outputs_of

_MOST_IDS = 8  # in a command; past that it names their kinds


@dataclass
class Mismatch:
    path: Path
    model: ir.Model  # as it was loaded
    original: ir.Model | None  # what it is compared with, with its inputs and outputs named alike
    session: InferenceSession
    data_set: DataSet
    outputs: Mapping[str, Any]  # that the session gave
    options: Options

    def diagnose(self, on_step: Callable[[str], None]) -> Diagnosis:
        kernels = KernelCheck()
        if self.session.stats.launches:
            on_step("checking each fused op")
            checker = Checker(
                self.session._observe(taken_by(self.session, self.data_set.inputs)), self.session._arithmetic
            )
            if (kernels := checker.check_all()).wrong:
                on_step("writing a reproducer")
                return self._wrong_kernel(checker, kernels)
        on_step("comparing the files in ONNX Runtime")
        try:
            diagnosis = self._beyond_the_kernels(kernels)
        except InputError as error:
            diagnosis = Diagnosis("unknown", f"The search could not go on: {error}")
        cleared = [f"Every fused op matches its own body ({kernels.checked:,} checked)."] * bool(
            kernels.checked
        )
        cleared += [f"ONNX Runtime cannot run the bodies of {kernels.unchecked:,}."] * bool(kernels.unchecked)
        return replace(diagnosis, details=cleared + diagnosis.details)

    def _wrong_kernel(self, checker: Checker, kernels: KernelCheck) -> Diagnosis:
        (unit, comparison), *later = kernels.wrong.items()
        may_overflow = self.session.precision == "fp16" and checker.exceeds_float16(unit)
        owner, name = unit.owner, _name_of(unit)
        fused_op, nodes = (name, owner.nodes) if isinstance(owner, FusedOp) else (None, [owner])
        details = [f"{comparison.name}: {comparison.mismatch}"]
        details += (
            f"Schedule: {x}" for x in dict.fromkeys(map(checker.seen.schedules.get, unit.outputs)) if x
        )
        if others := [x.id for x in checker.suspects(unit) if x is not owner]:
            details.append(f"It was checked together with {', '.join(others)}.")
        details.append(
            f"Of the {kernels.checked:,} that were checked, {len(later):,} later ones are wrong too."
            if later
            else f"No other of the {kernels.checked:,} is wrong."
        )
        remedy = self._fallback_command([x for wrong in kernels.wrong for x in checker.suspects(wrong)])
        if comparison.non_finite and may_overflow:
            remedy, details = "--precision bf16, or tf32", [*details, "Its values may overflow float16."]
        finding = f"The first wrong {'fused op' if fused_op else 'node'} is {name}."
        reproducer = self._reproducer(checker, unit, details)
        return Diagnosis("kernel", finding, details, fused_op, _source_nodes(nodes), None, reproducer, remedy)

    def _fallback_command(self, suspects: list[FusedOp]) -> str | None:
        """A fused file is fused afresh, and keeps its precision and its shapes."""
        names = dict.fromkeys(x.id for x in suspects)
        if len(names) > _MOST_IDS:
            names = dict.fromkeys(x.function.rpartition("_")[0] for x in suspects)
        flags = [word for name in names for word in ("--fallback", name)]
        return shlex.join(["onnxfuse", "optimize", str(self.path), *flags]) if flags else None

    def _reproducer(self, checker: Checker, unit: Unit, details: list[str]) -> str | None:
        options, session = self.options, self.session
        if options.reproducers is None or self.path.with_name(REPRODUCER_MARK).is_file():
            return None

        def open_alike(model: ir.Model) -> InferenceSession:
            return InferenceSession(model, session.device, arch=options.arch, tuning=options.tuning)

        folder = options.reproducers / folder_name(self.path, _name_of(unit))
        try:
            if not write_reproducer(checker, unit, folder, open_alike):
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
        fused = self.session._expanded_model
        if self._is_right(fused):
            return self._rounding(kernels)
        source = self.original if is_fused(self.model) else self.model
        if source is None or is_fused(source):
            finding = "In ONNX Runtime too, this file does not give the expected outputs."
            if self.original is not None:
                return self._divergence(Diagnosis("models", finding), self.model, self.original)
            return Diagnosis(
                "data", finding, ["--against ORIGINAL tells if the file or the data is at fault."]
            )
        if not self._is_right(source):
            if self.original is None:
                return Diagnosis("data", "The model itself does not give the golden outputs in ONNX Runtime.")
            return self._divergence(
                Diagnosis("models", "The two models differ in ONNX Runtime too."), source, self.original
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
        return self._divergence(Diagnosis("models", finding, details), self.model, source)

    def _divergence(self, diagnosis: Diagnosis, model: ir.Model, original: ir.Model) -> Diagnosis:
        if (found := first_divergence(model, original, self.data_set.inputs)) is None:
            return diagnosis
        node, removed = found.node, {}
        details = [
            f"The first value that differs comes from {node.name}.",
            f"{found.comparison.name}: {found.comparison.mismatch}",
        ]
        fused_op = next((x for x in expand_fused_ops(copy_model(model)) if x.id == node.name), None)
        with contextlib.suppress(InputError):
            removed = read_record(model).removed
        steps = [step for step, names in removed.items() if not set(names).isdisjoint(found.original_nodes)]
        details += [f"Simplifications that made it: {'; '.join(steps)}."] * bool(steps)
        return replace(
            diagnosis,
            details=diagnosis.details + details,
            fused_op=fused_op.id if fused_op else None,
            nodes=_source_nodes(fused_op.nodes if fused_op else [node]),
        )

    def _rounding(self, kernels: KernelCheck) -> Diagnosis:
        precision, details = (
            self.session.precision,
            ["The fused file gives the expected outputs in ONNX Runtime."],
        )
        if kernels.unchecked or not kernels.checked:
            return Diagnosis("unknown", "No one op was found to be wrong.", details)
        if kernels.worst:
            details.append(
                f"The furthest off is {_name_of(kernels.worst[0])}, by {kernels.worst[1]:.1e} of its scale."
            )
        data_set = self.data_set
        is_as_sensitive = Probes(self.original or self.model, data_set.inputs, precision).are_as_sensitive(
            self.outputs, data_set.outputs, replace(data_set.tolerance, precision=precision)
        )
        if is_as_sensitive:
            details.append(
                f"Rounding the weights and inputs to {precision} moves ONNX Runtime's about as much."
            )
        return Diagnosis(
            "rounding",
            f"This model amplifies {precision}'s rounding." if is_as_sensitive else "Small errors add up.",
            details,
            remedy="--precision fp32"
            if precision != "fp32"
            else "a wider tolerance, by --atol or in data.json",
            is_excused=is_as_sensitive
            and self.data_set.contents is not None
            and not self.data_set.tolerance.is_chosen,
        )

    def _is_right(self, model: ir.Model) -> bool:
        outputs, data_set = outputs_of(model, self.data_set.inputs), self.data_set
        return not any(
            x.mismatch
            for name, y in data_set.outputs.items()
            for x in compare(name, outputs.get(name), y, data_set.tolerance)
        )


def _name_of(unit: Unit) -> str:
    return unit.owner.id if isinstance(unit.owner, FusedOp) else unit.owner.name or ""


def _source_nodes(nodes: list[ir.Node]) -> list[SourceNode]:
    return [SourceNode(name=x.name or "", op_type=x.op_type) for x in nodes if x.op_type != "Constant"]
