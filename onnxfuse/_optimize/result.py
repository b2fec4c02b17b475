"""What `onnxfuse.optimize` returns."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import save_model, to_proto
from onnxfuse._report.schema import Report
from onnxfuse._report.storage import report_path
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.json_files import json_bytes
from onnxfuse._support.locks import cached_property


class OptimizeResult:
    """A fused model and its report. Made by `optimize`."""

    def __init__(self, model: ir.Model, report: Report, source_file: Path | None) -> None:
        self._model, self._source_file = model, source_file
        self.report = report

    @cached_property
    @collector_paused()
    def model(self) -> onnx.ModelProto:
        """The fused model, with its weights inside."""
        return to_proto(self._model)

    @collector_paused()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and, beside it, the report: both or neither, and never over the input."""
        # Once the caller has had the proto, it may hold their changes.
        model = self._model
        if "model" in self.__dict__:
            model = load_model(self.model)
            model.meta.update(self._model.meta)
        protected = [self._source_file] if self._source_file else []
        save_model(model, path, protected=protected, beside={report_path(path): json_bytes(self.report)})
