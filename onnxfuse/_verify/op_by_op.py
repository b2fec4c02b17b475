"""The verdict on a model whose outputs no implementation can match, since it amplifies any rounding."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import compare_all
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.sensitivity import Sensitivity
from onnxfuse._verify.trial import Trial


def passes_op_by_op(trial: Trial) -> list[str]:
    """Why the outputs could not decide, and what was checked instead. Empty if the model fails."""
    try:
        precision = trial.precision
        sensitivity = trial.sensitivity(excused_precision(trial.data_set, precision))
        evidence = amplification(sensitivity, trial.data_set, trial.outputs, precision, trial.on_step)
        if evidence is None:
            return []
        if trial.has_wrong_golden_data:
            return []
        kernels = trial.kernels
        if kernels.wrong or kernels.unchecked or not kernels.checked:
            return []
        if trial.rewrites.wrong or trial.rewrites.unchecked:
            return []
    except InputError:
        return []
    found = [
        f"Judged op by op, since the outputs cannot decide: {evidence}.",
        f"Each op matches ONNX Runtime on the same inputs ({len(kernels.checked):,} checked).",
    ]
    if dropped := trial.log.dropped_trips:
        found.append(
            f"That leaves out {counted(dropped, 'trip')} of Loops, between the first ones and the last."
        )
    if trial.is_golden and trial.sensitivity("fp32").gives(trial.data_set.outputs):
        found.append("The golden outputs are ONNX Runtime's own.")
    elif trial.is_golden:
        found.append("The golden outputs are only as near to ONNX Runtime's as its own rounding leaves it.")
    return found


def excused_precision(data_set: DataSet, precision: str) -> str:
    """The precision whose rounding is excused. Only real inputs can show that one is too coarse."""
    return "fp32" if data_set.contents is None else precision


def amplification(
    sensitivity: Sensitivity,
    data_set: DataSet,
    outputs: Mapping[str, Any],
    precision: str,
    on_step: Callable[[str], None],
) -> str | None:
    """The evidence that rounding moves the reference as far as `outputs`, made at `precision`, are off.

    There is none where a tolerance of the user's is missed.
    """
    expected, tolerance = data_set.outputs, replace(data_set.tolerance, precision=precision)
    binding = {name: x for name, x in expected.items() if tolerance.of(name).is_chosen or name not in outputs}
    if any(x.mismatch for x in compare_all(outputs, binding, tolerance)):
        return None
    on_step("measuring what rounding does to ONNX Runtime's outputs")
    return sensitivity.evidence_for(outputs, expected, tolerance)
