"""Turn a file or its bytes into a ModelProto, or say what the file is instead."""

import itertools
import json
import re
import warnings
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxfuse._graph.io.external_data import LFS_POINTER, mapped
from onnxfuse._graph.io.limits import too_deep
from onnxfuse._graph.io.wire import split_weights
from onnxfuse._support.errors import InputError
from onnxfuse._support.files import RANK_FIELD

# A model, and by name the raw data that was left out of its initializers.
Parsed = tuple[onnx.ModelProto, dict[str, memoryview]]

_MOST_BRACKETS = 200
_FIELDS = (x.name.replace("_", "_?") for x in onnx.ModelProto.DESCRIPTOR.fields)
_FIRST_FIELD = rf'[<{{]?\s*"?({"|".join(_FIELDS)})"?\s*[:{{]'


def read_file(path: Path) -> Parsed:
    """The raw data are views of the mapped file."""
    return parse_bytes(file_content(path))


def file_content(path: Path) -> memoryview:
    if "\0" in str(path):
        raise InputError("it is not a valid path")
    try:
        if path.is_dir():
            raise InputError("it is a folder, not an ONNX file")
        if path.is_char_device() or path.is_block_device():
            raise InputError("it is a device, not an ONNX file")
        with path.open("rb") as file:
            try:
                content = mapped(file, path)
            except (OSError, ValueError):
                # Pipes, empty files and some network file systems cannot be mapped.
                content = memoryview(file.read())
    except FileNotFoundError as error:
        raise InputError(
            "no such file" + "; this takes one rank's, by its number" * (RANK_FIELD in str(path))
        ) from error
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error
    return content


def parse_bytes(content: memoryview) -> Parsed:
    start = bytes(content[:512])
    if not start:
        raise InputError("it is empty")
    try:
        structure, weights = split_weights(content)
        model = onnx.ModelProto.FromString(structure)
        if model.HasField("graph"):
            pairs = zip(model.graph.initializer, weights, strict=True)
            return model, {tensor.name: data for tensor, data in pairs if data is not None}
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep() from error
    if (from_text := _parse_text(content)) is not None:
        return from_text, {}
    # Writers put the IR version first: field 1, a small number.
    starts_well = start[0] == 0x08 and start[1:2] < b"\x40"
    fallback = "it is truncated or corrupt" if starts_well else "it is not an ONNX model"
    raise InputError(_recognize(start) or fallback)


def _parse_text(content: memoryview) -> onnx.ModelProto | None:
    """In ONNX's own syntax, protobuf's or JSON, whatever the file's name."""
    encoding = json.detect_encoding(bytes(content[:4]))
    start = bytes(content[:4096]).decode(encoding, "replace")
    start = re.sub(r"(?m)^\s*#.*", "", start).lstrip()
    if not re.match(_FIRST_FIELD, start, re.IGNORECASE):
        return None
    form = {"<": "onnxtxt", "{": "json"}.get(start[0], "textproto")
    try:
        text = bytes(content).decode(encoding)
        # ONNX's parser recurses in C++, where running out of stack ends the process.
        if form == "onnxtxt" and _deepest_brackets(text) > _MOST_BRACKETS:
            raise too_deep()
        with warnings.catch_warnings(action="ignore"):
            return onnx.load_model_from_string(text, format=form)
    except RecursionError as error:
        raise too_deep() from error
    except InputError:
        raise
    except Exception as error:  # Each parser has its own.
        if "maxdepth" in str(error).lower():
            raise too_deep() from error
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"it is a model in text form, but cannot be parsed: {reason}") from error


def _deepest_brackets(text: str) -> int:
    steps = (
        1 if x in "({" else -1
        for x in re.findall(r'"(?:\\.|[^"\\])*"|#.*|[(){}]', text)
        if len(x) == 1 and x != "#"
    )
    return max(itertools.accumulate(steps), default=0)


def _recognize(start: bytes) -> str | None:
    """Name the files that most often get mistaken for a model."""
    if start.startswith(LFS_POINTER):
        return "it is a Git LFS pointer, not the model; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html")):
        return "it is an HTML page, not a model; download the raw file"
    if start[4:8] == b"ORTM":
        return "it is in ONNX Runtime's .ort format; pass the .onnx file that it was made from"
    is_zip = start.startswith(b"PK\x03\x04")
    if (is_zip and b".pkl" in start) or (start[0] == 0x80 and start[1:2] in (b"\2", b"\3", b"\4", b"\5")):
        return "it is a PyTorch checkpoint or another pickle; export the model with torch.onnx.export"
    if is_zip:
        return "it is a zip archive, such as a PyTorch checkpoint, not an ONNX model"
    if start[8:10] == b'{"':
        return "it is a safetensors file, which holds weights but no graph; export the model to ONNX"
    return None
