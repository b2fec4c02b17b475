"""Finding and reading models and data sets in ONNX's test layout."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from onnxfuse._errors import InputError
from onnxfuse._verify.tolerance import Tolerance

# A model's inputs or outputs, in order: each name with its type as ONNX Runtime spells it.
Signature = Mapping[str, str]


@dataclass(frozen=True)
class DataSet:
    name: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    tolerance: Tolerance


def find_models(target: Path) -> list[Path]:
    """`target` itself, or every .onnx file below it outside hidden folders."""
    if not target.is_dir():
        return [target]

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}") from error

    models = []
    visited = set()
    for folder, children, files in os.walk(target, onerror=refuse, followlinks=True):
        visited.add(Path(folder).resolve())
        children[:] = sorted(
            name for name in children if name[0] != "." and Path(folder, name).resolve() not in visited
        )
        models += [Path(folder, name) for name in sorted(files) if name.endswith(".onnx") and name[0] != "."]
    if not models:
        raise InputError(f"there is no .onnx file in {target}")
    return models


def data_sets_in(parent: Path) -> list[Path]:
    folders = [path for path in parent.glob("test_data_set*") if path.is_dir()]
    return sorted(folders, key=lambda path: (len(path.name), path.name))


def data_sets_named(folder: Path) -> list[Path]:
    """The data sets that `--data` means: the folder itself, or those inside it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: --data takes a test_data_set folder or its parent")
    if _numbered_files(folder, "input") or _numbered_files(folder, "output"):
        return [folder]
    if found := data_sets_in(folder):
        return found
    raise InputError(f"{folder} holds no input_N.pb, no output_N.pb and no test_data_set_N folder")


def read_values(folder: Path, role: str, signature: Signature) -> dict[str, Any]:
    """The values in the files `{role}_N.pb`, by the name in each file or else by its number."""
    names = list(signature)
    values = {}
    for position, path in _numbered_files(folder, role):
        positional_name = names[position] if position < len(names) else None
        name, value = _read_value(path, signature[positional_name] if positional_name else "tensor")
        if not (name := name or positional_name or ""):
            raise InputError(f"{path} has no name, and the model has no {role} number {position}")
        if name not in signature:
            raise InputError(f"{path} holds {name!r}, which is not an {role} of the model")
        if name in values:
            raise InputError(f"{path} is the second file for the {role} {name!r}")
        values[name] = value
    return values


def read_tolerance(folder: Path) -> Tolerance:
    """The tolerance in the data.json of a data set or of its parent, or else the default."""
    candidates = (place / "data.json" for place in (folder, folder.absolute().parent))
    path = next((path for path in candidates if path.exists()), None)
    if path is None:
        return Tolerance()
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold an object such as {{"rtol": 0.001, "atol": 0.0001}}')
    for key in ("rtol", "atol"):
        value = content.get(key, 0)
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
            raise InputError(f"{key} in {path} must be a finite number, zero or more")
    return Tolerance(
        rtol=float(content.get("rtol", Tolerance.rtol)),
        atol=float(content.get("atol", Tolerance.atol)),
        is_stated="rtol" in content or "atol" in content,
    )


def _numbered_files(folder: Path, role: str) -> list[tuple[int, Path]]:
    matches = ((re.fullmatch(rf"{role}_([0-9]+)\.pb", path.name), path) for path in folder.glob("*.pb"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def _read_value(path: Path, type_name: str) -> tuple[str, Any]:
    # A protobuf file does not say which message it holds; only the model's signature does.
    try:
        content = path.read_bytes()
        if type_name.startswith("seq"):
            sequence = onnx.SequenceProto.FromString(content)
            return sequence.name, numpy_helper.to_list(sequence)
        if type_name.startswith("optional"):
            optional = onnx.OptionalProto.FromString(content)
            return optional.name, numpy_helper.to_optional(optional)
        tensor = onnx.TensorProto.FromString(content)
        return tensor.name, numpy_helper.to_array(tensor, str(path.parent)).copy()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except MemoryError:
        raise
    except Exception as error:  # onnx and protobuf raise many types for a damaged file.
        raise InputError(f"{path} does not hold an ONNX value: {error}") from error
