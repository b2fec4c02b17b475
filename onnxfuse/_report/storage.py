"""The report's JSON file: recognising it and reading it back."""

import itertools
import json
import os
import re
from pathlib import Path

from onnxfuse._report.schema import FORMAT_VERSION, Report
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_schema, read_versioned

_ENDING, _BENCH_ENDING = ".report.json", ".bench.report.json"


def report_path(model: str | os.PathLike[str]) -> Path:
    path = Path(model)
    return path.parent / ((path.stem if path.suffix.lower() == ".onnx" else path.name) + _ENDING)


def bench_report_path(model: Path) -> Path:
    own = report_path(model)
    return own.with_name(own.name.removesuffix(_ENDING) + _BENCH_ENDING)


def model_beside(report: Path) -> Path:
    """The model that a report was written with. If there is none, the name that it would usually have."""
    stem = report.name[: -len(_ENDING)] if report.name.lower().endswith(_ENDING) else report.name
    suffixes = list(map("".join, itertools.product(".", "oO", "nN", "nN", "xX")))
    stems = dict.fromkeys([stem, stem.removesuffix(".bench")])
    models = [report.parent / (stem + suffix) for stem in stems for suffix in suffixes]
    return next(filter(Path.is_file, models), models[0])


def read_report(path: str | Path) -> Report:
    return read_versioned(path, Report, "report", FORMAT_VERSION)


def looks_like_report(path: Path) -> bool:
    """Whether `path` should be read as a report rather than as a model."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        start = b""
    text = start.decode(json.detect_encoding(start), errors="replace").lstrip()
    model_keys = "ir_?version|opset_?import|producer_?name|doc_?string|domain|functions|graph"
    is_a_model = re.match(rf'{{\s*"({model_keys})"', text, re.IGNORECASE)
    return not is_a_model and (path.suffix.lower() == ".json" or text.startswith("{"))


def newest_report(folder: Path) -> Path:
    reports = [path for path in folder.glob("*") if path.name.lower().endswith(_ENDING) and path.is_file()]
    if not reports:
        raise InputError(f"there is no *.report.json in {folder.resolve()}: name a model or a report")
    return max(reports, key=lambda path: (path.stat().st_mtime_ns, path.name))


def report_schema() -> dict[str, object]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "onnxfuse report",
        **json_schema(Report),
    }
