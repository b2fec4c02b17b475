"""Turn a file or its bytes into a ModelProto, or say what the file is instead."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxfuse._errors import InputError
from onnxfuse._graph.external_data import LFS_POINTER

_PROTOBUF_LIMIT = 2**31


def read_file(path: Path) -> onnx.ModelProto:
    try:
        if path.is_dir():
            raise InputError("it is a folder, not an ONNX file")
        with path.open("rb") as file:
            if path.stat().st_size >= _PROTOBUF_LIMIT:
                raise InputError(_recognize(file.read(512)) or "it is over 2 GB, which no ONNX file can be")
            if path.is_char_device() or path.is_block_device():
                raise InputError("it is a device, not an ONNX file")
            return parse_bytes(file.read())
    except FileNotFoundError as error:
        raise InputError("no such file") from error
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error


def parse_bytes(content: bytes) -> onnx.ModelProto:
    if not content:
        raise InputError("it is empty")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)
        if model.HasField("graph"):
            return model
    except DecodeError:
        pass
    # Writers put the IR version first: field 1, a small number.
    starts_well = content[0] == 0x08 and content[1:2] < b"\x40"
    fallback = "it is truncated or corrupt" if starts_well else "it is not an ONNX model"
    raise InputError(_recognize(content[:512]) or fallback)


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
