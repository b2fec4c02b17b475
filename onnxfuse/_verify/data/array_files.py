"""Inputs and outputs in NumPy's files. Nothing is ever unpickled."""

import io
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._support.errors import InputError

# A model's inputs or outputs, in order: each name with its type as ONNX Runtime spells it.
Signature = Mapping[str, str]

_TYPES = {f"tensor({x.name.lower()})": x for x in ir.DataType if x != ir.DataType.UNDEFINED}


def files_in(folder: Path, suffix: str) -> list[Path]:
    """The files that are not hidden and have `suffix`, in upper or lower case."""
    return sorted(x for x in folder.glob("[!.]*") if x.suffix.lower() == suffix and not x.is_dir())


def names_an_input(place: Path, inputs: Signature) -> bool:
    """Whether NumPy's files are meant for a model with these inputs. One that is damaged may have been."""
    try:
        members = [x.name for x in files_in(place, ".npy")]
        if not place.is_dir():
            with zipfile.ZipFile(place) as archive:
                members = archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return True
    return any(x[:-4] in inputs or re.fullmatch(r"(arr|input)_[0-9]+", x[:-4]) for x in members)


def read_arrays(
    place: Path, inputs: Signature, outputs: Signature, renamed: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read an .npz, an .npy or a folder of .npy. An array is named as in the model, or by role and number."""
    arrays: dict[str, np.ndarray] = {}
    for path in files_in(place, ".npy") if place.is_dir() else [place]:
        for key, array in _loaded(path).items():
            if arrays.setdefault(renamed.get(key, key), array) is not array:
                raise InputError(f"{place} has two arrays for {key!r}")
    known = [*inputs, *outputs, *(f"output_{x}" for x in range(len(outputs)))]
    if len(arrays) == len(inputs) == 1 and arrays.keys().isdisjoint(known):
        arrays = dict(zip(inputs, arrays.values(), strict=True))
    found: dict[str, dict[str, Any]] = {"input": {}, "output": {}}
    for key, array in arrays.items():
        if key in inputs or key in outputs:
            role, name = "input" if key in inputs else "output", key
        else:
            role, name = _numbered(place, key, inputs, outputs)
        if name in found[role]:
            raise InputError(f"{place} has two arrays for the {role} {name!r}")
        found[role][name] = _as_declared(array, (inputs if role == "input" else outputs)[name])
    return found["input"], found["output"]


def _numbered(place: Path, key: str, inputs: Signature, outputs: Signature) -> tuple[str, str]:
    if match := re.fullmatch(r"(arr|input|output)_([0-9]{1,9})", key):
        role, names = ("output", list(outputs)) if match[1] == "output" else ("input", list(inputs))
        if int(match[2]) < len(names):
            return role, names[int(match[2])]
    raise InputError(f"{place} has an array {key!r}, but the inputs are {', '.join(map(repr, inputs))}")


def _loaded(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not isinstance(content := np.load(file, allow_pickle=False), np.lib.npyio.NpzFile):
                return {path.stem: content}
            return {key: array for key in content if isinstance(array := content[key], np.ndarray)}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy, zipfile and zlib raise many types, and a false size MemoryError.
        is_pickled = "pickle" in str(error) and zipfile.is_zipfile(path) | path.read_bytes().startswith(
            b"\x93NUMPY"
        )
        cause = (
            "it holds Python objects, which are not loaded" if is_pickled else "it is damaged, or not NumPy's"
        )
        raise InputError(f"cannot read {path}: {cause}") from error


def _as_declared(array: np.ndarray, type_name: str) -> np.ndarray:
    """Restore the declared type, since NumPy's files hold neither ONNX's strings nor ml_dtypes' types."""
    if (dtype := _TYPES.get(type_name)) is None:
        return array
    if dtype == ir.DataType.STRING and array.dtype.kind in "SU":
        return (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).astype(
            object
        )
    wanted = dtype.numpy()
    if (
        wanted.type.__module__ == "ml_dtypes"
        and array.dtype.kind == "V"
        and array.itemsize == wanted.itemsize
    ):
        return array.view(wanted)
    if wanted.type.__module__ == "ml_dtypes" and array.dtype.kind in "iuf":
        narrow = array.astype(wanted)
        return narrow if np.array_equal(narrow.astype(array.dtype), array, equal_nan=True) else array
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def npz_bytes(values: Mapping[str, Any]) -> bytes:
    """An .npz of `values`. `numpy.savez` would take an output named "file" for its own argument."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in (x for pair in values.items() for x in _storable(*pair)):
            if "\0" in name or ".." in re.split(r"[/\\]", name):
                raise InputError(f"the output {name!r} cannot name an array in an .npz file")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return content.getvalue()


def _storable(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, list | dict):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from _storable(f"{name}[{key}]", item)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype.type.__module__ == "ml_dtypes":
            array = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
        yield name, array.astype(str) if array.dtype == object else array
