"""The fused file as its users would run it in ONNX Runtime, where it must work if the original does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import compare_all
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.reference import named_outputs

# Whether outputs differ only as a model that amplifies rounding lets them.
IsRounding = Callable[[Mapping[str, Any]], bool]


class Fault(NamedTuple):
    words: str
    has_run: bool


@dataclass
class Candidate:
    model: ir.Model
    path: Path | None = None  # of a file with the same inputs and outputs
    is_random: bool = False  # then only `model` has the seeds, and each run needs a new session
    _sessions: dict[bool, Any] = field(default_factory=dict)

    def fault(
        self, data_set: DataSet, is_rounding: IsRounding, optimize: bool, as_it_is: bool
    ) -> Fault | None:
        start = partial(open_session, optimize=optimize, shares_cores=True)
        try:
            if optimize not in self._sessions:
                self._sessions[optimize] = start(self.path or self.model, as_it_is=as_it_is)
            session = start(self.model) if self.is_random else self._sessions[optimize]
            outputs = named_outputs(session, data_set.inputs)
        except InputError as error:
            return Fault(str(error), has_run=False)
        wrong = [x for x in compare_all(outputs, data_set.outputs, data_set.tolerance) if x.mismatch]
        if not wrong or is_rounding(outputs):
            return None
        return Fault(f"{wrong[0].name}: {wrong[0].mismatch}", has_run=True)


class StockRuntime:
    def __init__(self, fused: Candidate, original: Candidate) -> None:
        self._fused, self._original = fused, original
        self.doubt: str | None = None  # why some data set showed nothing

    def fault(self, data_set: DataSet, is_rounding: IsRounding) -> str | None:
        """Run with the default options or, if even the original fails with those, with the optimizer off."""
        are_files = bool(self._fused.path and self._original.path)
        for optimize, setting in ((True, "with its optimizer on, "), (False, "")):
            how = data_set, is_rounding, optimize, optimize and are_files
            if (fault := self._fused.fault(*how)) is None:
                return None
            theirs = self._original.fault(*how)
            if theirs is None or (theirs.has_run and not fault.has_run):
                return fault.words
            self.doubt = f"{setting}where the original fails too: {theirs.words}"
        return None
