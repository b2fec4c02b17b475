"""The report's JSON file: recognising it and reading it back."""

import json
import re
from pathlib import Path

from onnxfuse._errors import InputError
from onnxfuse._json_files import json_schema, read_versioned
from onnxfuse._report.schema import FORMAT_VERSION, Report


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
    reports = [path for path in folder.glob("*.report.json") if path.is_file()]
    if not reports:
        raise InputError(f"there is no *.report.json in {folder.resolve()}: name a model or a report")
    return max(reports, key=lambda path: (path.stat().st_mtime_ns, path.name))


def report_schema() -> dict[str, object]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "onnxfuse report",
        **json_schema(Report),
    }
