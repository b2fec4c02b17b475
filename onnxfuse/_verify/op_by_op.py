"""The verdict on a model whose outputs no implementation can match, since it amplifies any rounding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import compare_all
from onnxfuse._verify.trial import Trial


def passes_op_by_op(trial: Trial) -> list[str]:
    """Why the outputs could not decide, and what was checked instead. Empty if the model fails."""
    try:
        evidence = amplification(trial, trial.outputs, trial.session._arithmetic, trial.excused_precision)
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
    if dropped := trial.recording.dropped_trips:
        found.append(
            f"That leaves out {counted(dropped, 'trip')} of Loops, between the first ones and the last."
        )
    if trial.is_golden and trial.sensitivity("fp32").gives(trial.data_set.outputs):
        found.append("The golden outputs are ONNX Runtime's own.")
    elif trial.is_golden:
        found.append("The golden outputs are only as near to ONNX Runtime's as its own rounding leaves it.")
    return found


def amplification(trial: Trial, outputs: Mapping[str, Any], precision: str, rounding: str) -> str | None:
    """The evidence that `rounding` moves the reference as far as `outputs`, made at `precision`, are off.

    There is none where a tolerance of the user's is missed.
    """
    expected, tolerance = trial.data_set.outputs, replace(trial.data_set.tolerance, precision=precision)
    binding = {name: x for name, x in expected.items() if tolerance.of(name).is_chosen or name not in outputs}
    if any(x.mismatch for x in compare_all(outputs, binding, tolerance)):
        return None
    trial.on_step("measuring what rounding does to ONNX Runtime's outputs")
    return trial.sensitivity(rounding).evidence_for(outputs, expected, tolerance)
