"""The fused file as its users would run it in ONNX Runtime, where it must work if the original does."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._verify.comparison import compare_all
from onnxfuse._verify.golden_data import DataSet
from onnxfuse._verify.reference import named_outputs


class Fault(NamedTuple):
    words: str
    outputs: dict[str, Any] | None  # if it ran


@dataclass
class Candidate:
    model: ir.Model
    path: Path | None = None  # of a file with the same inputs and outputs
    is_random: bool = False  # then only `model` has the seeds, and each run needs a new session
    _sessions: dict[bool, Any] = field(default_factory=dict)

    def fault(self, data_set: DataSet, optimize: bool, as_it_is: bool) -> Fault | None:
        start = partial(open_session, optimize=optimize, shares_cores=True)
        try:
            if optimize not in self._sessions:
                self._sessions[optimize] = start(self.path or self.model, as_it_is=as_it_is)
            session = start(self.model) if self.is_random else self._sessions[optimize]
            outputs = named_outputs(session, data_set.inputs)
        except InputError as error:
            return Fault(str(error), None)
        found = (x for x in compare_all(outputs, data_set.outputs, data_set.tolerance) if x.mismatch)
        return next((Fault(f"{x.name}: {x.mismatch}", outputs) for x in found), None)


class StockRuntime:
    def __init__(self, fused: Candidate, original: Candidate) -> None:
        self._fused, self._original = fused, original
        self.doubt: str | None = None  # why some data set showed nothing

    def fault(self, data_set: DataSet) -> Fault | None:
        """With the default options. If even the original fails with those, then with the optimizer off."""
        are_files = bool(self._fused.path and self._original.path)
        for optimize in (True, False):
            if (fault := self._fused.fault(data_set, optimize, as_it_is=optimize and are_files)) is None:
                return None
            if self._original.fault(data_set, optimize, as_it_is=optimize and are_files) is None:
                return fault
        self.doubt = fault and f"where the original fails too: {fault.words}"
        return None
