"""Finding and reading models and data sets in ONNX's test layout or in NumPy's files."""

import difflib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import onnx
from onnx import numpy_helper

from onnxfuse._support.errors import InputError
from onnxfuse._verify.data.array_files import Signature, files_in, read_arrays
from onnxfuse._verify.tolerance import Setting, Tolerance

REPRODUCER_MARK = "REPRODUCER.txt"
_NUMBERED = re.compile(r"(input|output)_([0-9]+)\.pb", re.IGNORECASE)
_KEYS = ("rtol", "atol", "outputs")


@dataclass(frozen=True)
class DataSet:
    name: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    tolerance: Tolerance
    contents: dict[str, str] | None = None  # of inputs that were generated, in words
    ignores_inputs: bool = False  # other seeds gave the same outputs


def find_models(target: Path) -> list[Path]:
    """`target` itself, or every .onnx file below it outside hidden folders and reproducers."""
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
        if REPRODUCER_MARK in files and target not in (Path(folder), Path(folder).parent):
            continue
        models += files_in(Path(folder), ".onnx")
    if not models:
        raise InputError(f"there is no .onnx file in {target}")
    return models


def data_sets_in(parent: Path) -> list[Path]:
    """The data sets in the test_data_set folders of `parent`."""
    return [x for folder in _folders_in(parent) if _is_test_folder(folder) for x in _data_sets_under(folder)]


def numpy_data_in(folder: Path) -> list[Path]:
    """Each .npz is a data set, and the .npy files together are one."""
    return [folder] * bool(files_in(folder, ".npy")) + files_in(folder, ".npz")


def data_sets_named(place: Path) -> list[Path]:
    """The data sets that `--data` means: the file or the folder itself, and those inside it."""
    if place.is_file() and place.suffix.lower() in (".npz", ".npy"):
        return [place]
    if not place.is_dir():
        problem = "is not a folder, an .npz or an .npy" if place.exists() else "does not exist"
        raise InputError(f"{place} {problem}: --data takes those, or a test_data_set folder or its parent")
    if found := _data_sets_under(place):
        return found
    raise InputError(
        f"{place} holds no input_N.pb, no output_N.pb, no test_data_set_N folder and no NumPy file"
    )


def _data_sets_under(folder: Path) -> list[Path]:
    found = _own_data(folder)
    for inner in _folders_in(folder):
        if (_is_test_folder(inner) or _own_data(inner)) and not folder.resolve().is_relative_to(
            inner.resolve()
        ):
            found += _data_sets_under(inner)
    # An empty one is kept, to be complained of.
    return found or [folder] * _is_test_folder(folder)


def _own_data(folder: Path) -> list[Path]:
    return list(dict.fromkeys([folder] * is_onnx_layout(folder) + numpy_data_in(folder)))


def _folders_in(parent: Path) -> list[Path]:
    folders = (path for path in parent.glob("[!.]*") if path.is_dir())
    return sorted(folders, key=lambda path: (len(path.name), path.name))


def _is_test_folder(folder: Path) -> bool:
    return folder.name.lower().startswith("test_data_set")


def is_onnx_layout(place: Path) -> bool:
    return any(_NUMBERED.fullmatch(x.name) for x in files_in(place, ".pb"))


def read_data_set(
    place: Path,
    inputs: Signature,
    outputs: Signature,
    model: Path,
    renamed: Mapping[str, str] = MappingProxyType({}),
    with_outputs: bool = True,
) -> DataSet:
    """Read one data set. `renamed` maps the names in its files to the model's present ones."""
    fed, expected = read_arrays(place, inputs, outputs, renamed)
    if is_onnx_layout(place):
        if stray := [x for x in files_in(place, ".pb") if not _NUMBERED.fullmatch(x.name)]:
            raise InputError(f"{stray[0]} would not be read: name it input_N.pb or output_N.pb, or move it")
        fed = _joined(place, fed, read_values(place, "input", inputs, renamed))
        expected = _joined(place, expected, read_values(place, "output", outputs) if with_outputs else {})
    return DataSet(place.name or str(place), fed, expected, read_tolerance(place, model))


def _joined(place: Path, arrays: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    if twice := [name for name in arrays if name in tensors]:
        raise InputError(f"{place} has both a .pb and an .npy file for {twice[0]!r}")
    return tensors | arrays


def holds_outputs(place: Path) -> bool:
    """Whether `place` holds output files in ONNX's test layout."""
    return bool(_numbered_files(place, "output"))


def read_values(
    folder: Path, role: str, signature: Signature, renamed: Mapping[str, str] = MappingProxyType({})
) -> dict[str, Any]:
    """The values in the files `{role}_N.pb`, by the name in each file or else by its number."""
    names = list(signature)
    values = {}
    for position, path in _numbered_files(folder, role):
        positional_name = names[position] if position < len(names) else None
        name, value = _read_value(path, signature[positional_name] if positional_name else "tensor")
        if not (name := renamed.get(name, name) or positional_name or ""):
            raise InputError(f"{path} has no name, and the model has no {role} number {position}")
        if name not in signature:
            raise InputError(f"{path} holds {name!r}, which is not an {role} of the model")
        if name in values:
            raise InputError(f"{path} is the second file for the {role} {name!r}")
        values[name] = value
    return values


def read_tolerance(*places: Path) -> Tolerance:
    """From the first data.json that lies in one of `places` or beside it, or else the default."""
    candidates = (folder / "data.json" for place in places for folder in (place, place.absolute().parent))
    path = next((path for path in candidates if path.exists()), None)
    if path is None:
        return Tolerance()
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    general = {x.key: x.value for x in _settings(content, None, path)}
    if not isinstance(outputs := content.get("outputs", {}), dict):
        raise InputError(f'outputs in {path} must be an object such as {{"logits": {{"atol": 0.01}}}}')
    return Tolerance(
        rtol=general.get("rtol", Tolerance.rtol),
        atol=general.get("atol", Tolerance.atol),
        is_stated=bool(general),
        is_exact="atol" in general,
        is_chosen=bool(general),
        settings=tuple(x for name, own in outputs.items() for x in _settings(own, name, path)),
    )


def _settings(content: Any, output: str | None, path: Path) -> Iterator[Setting]:
    if not isinstance(content, dict):
        where = f"{path} must hold" if output is None else f"{output!r} in {path} must be"
        raise InputError(f'{where} an object such as {{"rtol": 0.001, "atol": 0.0001}}')
    # ONNX's own data.json has other keys, such as "url", so only near misses are refused.
    for key in (x for x in content if x not in _KEYS):
        if meant := difflib.get_close_matches(key.lower(), _KEYS, 1, 0.7):
            raise InputError(f"{path} has the key {key!r}: it should be {meant[0]!r}")
    for key in (x for x in ("rtol", "atol") if x in content):
        if type(content[key]) not in (int, float) or not 0 <= content[key] <= sys.float_info.max:
            raise InputError(f"{key} in {path} must be a finite number, zero or more")
        yield Setting(output, key, float(content[key]))


def _numbered_files(folder: Path, role: str) -> list[tuple[int, Path]]:
    matches = ((_NUMBERED.fullmatch(path.name), path) for path in files_in(folder, ".pb"))
    return sorted((int(match[2]), path) for match, path in matches if match and match[1].lower() == role)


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
