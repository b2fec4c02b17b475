"""One data set's run, with the checks that its verdict and its diagnosis share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import is_fused
from onnxfuse._runtime.debug.observation import Observation, RunLog
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.locks import cached_property
from onnxfuse._target_api.target import precision_on
from onnxfuse._verify.comparison import compare_all
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.diagnosis.wrong_kernel import KernelCheck, check_kernels
from onnxfuse._verify.diagnosis.wrong_rewrite import RewriteCheck, check_rewrites
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.sensitivity import Sensitivity
from onnxfuse._verify.tolerance import PRECISION_SHARE


@dataclass
class Trial:
    model: ir.Model  # as it was loaded
    original: ir.Model | None  # what it is compared with, with its inputs and outputs named alike
    session: InferenceSession
    log: RunLog
    data_set: DataSet
    is_golden: bool  # or else the expected outputs are the reference's
    outputs: Mapping[str, Any]  # that the session gave
    on_step: Callable[[str], None]
    _sensitivities: dict[str, Sensitivity] = field(default_factory=dict)

    @property
    def reference(self) -> ir.Model:
        return self.original or self.model

    @cached_property
    def precision(self) -> str:
        """The coarsest that any of the session's kernels computes at."""
        target, fused_ops = self.session._engine.interpreter.device.target, self.session._engine.fused_ops
        own = (precision_on(target, x.precision) for x in fused_ops if x.precision)
        return max([self.session._arithmetic, *own], key=PRECISION_SHARE.__getitem__)

    @cached_property
    def reference_outputs(self) -> Mapping[str, Any]:
        if not self.is_golden:
            return self.data_set.outputs
        outputs = outputs_of(self.reference, self.data_set.inputs)
        return {name: outputs[name] for name in self.data_set.outputs}

    def sensitivity(self, precision: str) -> Sensitivity:
        if precision not in self._sensitivities:
            self._sensitivities[precision] = Sensitivity(
                self.reference,
                self.data_set.inputs,
                self.reference_outputs,
                self.data_set.tolerance,
                precision,
            )
        return self._sensitivities[precision]

    @cached_property
    def has_wrong_golden_data(self) -> bool:
        """Another machine's rounding is no excuse where ONNX Runtime and our kernels agree."""
        if not self.is_golden or (sensitivity := self.sensitivity("fp32")).gives(self.data_set.outputs):
            return False
        return sensitivity.gives(self.outputs) or not sensitivity.could_give(self.data_set.outputs)

    @cached_property
    def kernels(self) -> KernelCheck:
        return check_kernels(self._observations, self.precision, self.on_step)

    @cached_property
    def rewrites(self) -> RewriteCheck:
        """Check the rewrites, unless the fused model gives the reference's outputs in ONNX Runtime."""
        if self.original is None and is_fused(self.model):
            return RewriteCheck()
        self.on_step("comparing the files in ONNX Runtime")
        outputs = outputs_of(self.session._expanded_model, self.data_set.inputs)
        if not any(x.mismatch for x in compare_all(outputs, self.reference_outputs, self.data_set.tolerance)):
            return RewriteCheck()
        return check_rewrites(self._observations, self.outputs, self.reference, self.precision, self.on_step)

    @cached_property
    def _observations(self) -> list[Observation]:
        self.on_step("running the kernels one at a time")
        return list(self.log.observations())
