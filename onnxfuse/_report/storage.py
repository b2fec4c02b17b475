"""The report's JSON file: writing it, recognising it and reading it back."""

import json
import typing
from pathlib import Path

from onnxfuse._errors import InputError
from onnxfuse._report.schema import FORMAT_VERSION, Report

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a count", bool: "true or false"}


def report_bytes(report: Report) -> bytes:
    """ASCII JSON with the keys in the report's own order, so equal runs give equal bytes."""
    return json.dumps(report, indent=2, allow_nan=False).encode("ascii") + b"\n"


def read_report(path: str | Path) -> Report:
    try:
        # Given bytes, json detects the BOM or UTF-16 that a Windows shell's redirection leaves.
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a report: it is not valid JSON ({error})") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a report: it has no valid format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has report format {version} and this onnxfuse reads up to {FORMAT_VERSION}: "
            "upgrade onnxfuse"
        )
    if flaw := _first_flaw(content, Report, "report"):
        raise InputError(f"{path} is a damaged report: {flaw}")
    return typing.cast(Report, content)


def looks_like_report(path: Path) -> bool:
    """Whether `path` should be read as a report rather than as a model."""
    if path.suffix.lower() == ".json":
        return True
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return False
    return start.decode(json.detect_encoding(start), errors="replace").lstrip().startswith("{")


def newest_report(folder: Path) -> Path:
    reports = [path for path in folder.glob("*.report.json") if path.is_file()]
    if not reports:
        raise InputError(f"there is no *.report.json in {folder.resolve()}: name a model or a report")
    return max(reports, key=lambda path: (path.stat().st_mtime_ns, path.name))


def _first_flaw(value: object, annotation: typing.Any, place: str) -> str | None:
    """Say where `value` departs from its type in the schema. Unknown keys are allowed."""
    is_record = typing.is_typeddict(annotation)
    expected = dict if is_record else typing.get_origin(annotation) or annotation
    if type(value) is not expected or (type(value) is int and not 0 <= value < 2**128):
        return f"{place} is not {_JSON_NAMES[expected]}"
    parts: list[tuple[object, object, str]] = []
    if isinstance(value, dict) and is_record:
        for key, field in annotation.__annotations__.items():
            if key not in value:
                return f"{place}.{key} is missing"
            parts.append((value[key], field, f"{place}.{key}"))
    elif isinstance(value, dict):
        parts = [(item, typing.get_args(annotation)[1], f"{place}.{key}") for key, item in value.items()]
    elif isinstance(value, list):
        item_type = typing.get_args(annotation)[0]
        parts = [(item, item_type, f"{place}[{index}]") for index, item in enumerate(value)]
    return next((flaw for part in parts if (flaw := _first_flaw(*part))), None)
