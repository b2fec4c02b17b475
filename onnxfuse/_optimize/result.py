"""`onnxfuse.optimize`, and what it returns."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse._fusion.format.file_format import default_precision
from onnxfuse._fusion.selection import Selection
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import save_model, to_proto
from onnxfuse._graph.ranks import state_count
from onnxfuse._optimize.describe import describe_fused, name_of
from onnxfuse._optimize.pipeline import Options, plan_fusion
from onnxfuse._optimize.platform import platform_for
from onnxfuse._report.schema import Report
from onnxfuse._report.storage import report_path
from onnxfuse._support.errors import InputError
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.json_files import json_bytes
from onnxfuse._support.kinds import WINDOWS
from onnxfuse._support.locks import cached_property
from onnxfuse._support.precision import checked_precision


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


@collector_paused()
def optimize(
    model: Any,
    precision: str | None = None,
    *,
    device: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    fallback: str | Iterable[str] = (),
    patterns: Mapping[str, Any] | Iterable[Any] = (),
    inline: bool = False,
    windows: str | None = None,
    ranks: int | None = None,
) -> OptimizeResult:
    """Fuse `model`: a path, a ModelProto, an `ir.Model` or a graphsurgeon Graph. It is left unchanged.

    `precision` is the default that sessions will use: "fp32", unless this or a fused `model` says otherwise.
    `device` is the one that the report counts for, and does not change the model. It is as for a session, but
    need not be present. The default is an sm_80 GPU if the CUDA extra is installed, and else "cpu".
    `shapes` gives input shapes to plan and count for; symbolic dimensions stay symbolic either way.
    Fusions whose kind is not in `only`, or whose kind or id is in `skip`, stay single-op kernels. Those in
    `fallback` go to ONNX Runtime, as do those that a fused `model` left to it, unless `fallback` has "none".
    What the graphsurgeon `patterns` match is fused even if that does not pay.
    `inline` writes a file without local functions.

    In one rank's file of a tensor-parallel model, `windows` says when a collective overlaps its GEMMs:
    "auto" where that pays, "always" or "never". `ranks` is their count, if the file does not state it.
    """
    if windows not in (None, *WINDOWS):
        raise InputError(f"unknown windows {windows!r}: choose one of {', '.join(WINDOWS)}")
    if precision is not None:
        checked_precision(precision)
    only, skip, fallback = ((x,) if isinstance(x, str) else tuple(x) for x in (only, skip, fallback))
    selection = Selection(only, skip, fallback)
    platform, fused = platform_for(device), load_model(model)
    if ranks is not None:
        state_count(fused, ranks)
    fusion = plan_fusion(
        fused,
        precision,
        {name: [operator.index(size) for size in shape] for name, shape in (shapes or {}).items()},
        Options(selection, _named(patterns), inline, windows),
    )
    name, precision = name_of(model, fused), default_precision(fused)
    report = describe_fused(fused, name, platform, precision, fusion=fusion).report
    fusion.write()
    return OptimizeResult(
        fused, report, Path(model).absolute() if isinstance(model, str | os.PathLike) else None
    )


def _named(patterns: Any) -> dict[str, Any]:
    if isinstance(patterns, Mapping):
        return {str(name): pattern for name, pattern in patterns.items()}
    listed = patterns if isinstance(patterns, Iterable) else [patterns]
    return {f"pattern {number}": pattern for number, pattern in enumerate(listed, 1)}
