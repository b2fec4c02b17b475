"""Encode a model as pieces of a file, without gathering its weights in memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.io.external_data import DataFiles, release_mapped_pages, require_unchanged_files
from onnxfuse._graph.io.foreign_types import reveal
from onnxfuse._graph.io.wire import SMALLEST_SPLIT_BYTES, field_header
from onnxfuse._graph.tensors import all_tensors, labelled_like, raw_bytes, replace_tensors, size_of
from onnxfuse._support.errors import InputError

Piece = bytes | ir.TensorProtocol

# A protobuf message ends at 2 GiB. The rest is left for the nodes.
_LARGEST_INLINE_BYTES = 2**31 - 2**27
# Shape inference, ONNX Runtime's included, cannot read axes or shapes from a data file.
_SMALLEST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 64
_CHUNK_BYTES = 2**26


def fits_in_one_file(model: ir.Model) -> bool:
    return sum(size_of(tensor) for tensor in all_tensors(model)) <= _LARGEST_INLINE_BYTES


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a self-contained message, with every weight inline."""
    return _serialize(_writable_copy(model))


def encode_inline(model: ir.Model) -> list[Piece]:
    """The bytes of `to_proto(model)`, with the main graph's larger weights left as tensors."""
    model = _writable_copy(model)
    weights = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or tensor.dtype == ir.DataType.STRING:
            continue
        if size_of(tensor) >= SMALLEST_SPLIT_BYTES:
            weights[name] = tensor
            value.const_value = _reference(tensor, "", 0)
    proto = _serialize(model)

    initializers: list[list[Piece]] = []
    for header in proto.graph.initializer:
        if header.name in weights:
            header.ClearField("external_data")
            header.ClearField("data_location")
            initializers.append(_with_field(header, "raw_data", [[weights[header.name]]]))
        else:
            initializers.append([header.SerializeToString(deterministic=True)])
    return _with_field(proto, "graph", [_with_field(proto.graph, "initializer", initializers)])


def encode_external(model: ir.Model, location: str) -> tuple[list[Piece], list[Piece]]:
    """The pieces of a model file, and of its data file, which is to be named `location`."""
    data: list[Piece] = []
    end = 0

    def move_out(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal end
        if tensor.dtype == ir.DataType.STRING or size_of(tensor) < _SMALLEST_EXTERNAL_BYTES:
            return tensor
        padding = -end % _ALIGNMENT
        data.extend([bytes(padding), tensor])
        end += padding + size_of(tensor)
        return _reference(tensor, location, end - size_of(tensor))

    model = _writable_copy(model)
    replace_tensors(model, move_out)
    return [_serialize(model).SerializeToString(deterministic=True)], data


def encode_referring(model: ir.Model, files: Mapping[str, memoryview], most_bytes: int) -> bytes | None:
    """The tensors that lie in one of the mapped `files` become external data at its location.

    None if the other tensors have over `most_bytes`.
    """
    starts = {location: np.frombuffer(x, np.uint8).ctypes.data for location, x in files.items()}
    originals: list[ir.TensorProtocol] = []

    def referring(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        originals.append(tensor)
        raw, size = tensor.raw, size_of(tensor)
        if isinstance(raw, np.ndarray) and raw.flags.c_contiguous and raw.nbytes == size > 0:
            for location, start in starts.items():
                if 0 <= (offset := raw.ctypes.data - start) <= len(files[location]) - size:
                    return _reference(tensor, location, offset)
        return tensor

    replace_tensors(model, referring)
    try:
        inline = sum(size_of(x) for x in all_tensors(model) if not isinstance(x, ir.ExternalTensor))
        fits = inline <= min(most_bytes, _LARGEST_INLINE_BYTES)
        return _serialize(model).SerializeToString() if fits else None
    finally:
        in_order = iter(originals)
        replace_tensors(model, lambda _: next(in_order))


def contents(pieces: Sequence[Piece]) -> Iterator[bytes | memoryview]:
    """The pieces' bytes in chunks, so that mapped weights never fill the memory."""
    held = 0
    for piece in pieces:
        content = memoryview(piece if isinstance(piece, bytes) else raw_bytes(piece))
        for start in range(0, len(content), _CHUNK_BYTES):
            yield (chunk := content[start : start + _CHUNK_BYTES])
            if (held := held + len(chunk)) >= _CHUNK_BYTES:
                held = 0
                release_mapped_pages()
    require_unchanged_files(x for x in pieces if not isinstance(x, bytes))


def _writable_copy(model: ir.Model) -> ir.Model:
    copied, files = copy_model(model), DataFiles(None)
    replace_tensors(copied, lambda each: files.map(each) if isinstance(each, ir.ExternalTensor) else each)
    require_unchanged_files(all_tensors(copied))
    copied.graph.name = copied.graph.name or "main"
    return copied


def _serialize(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except (ir.serde.SerdeError, UnicodeError) as error:
        if isinstance(first_cause(error), UnicodeError):
            raise InputError("cannot write the model: its metadata has text that is not UTF-8") from error
        raise
    require_unchanged_files(x for x in all_tensors(model) if not isinstance(x, ir.ExternalTensor))
    reveal(proto)
    return proto


def first_cause(error: BaseException) -> BaseException:
    """onnx-ir wraps an error once for each level of the model that it passes."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _reference(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.TensorProtocol:
    shape = ir.Shape(tensor.shape.numpy())
    reference = ir.ExternalTensor(location, offset, size_of(tensor), tensor.dtype, shape=shape, name="")
    return labelled_like(reference, tensor)


def _with_field(message: Any, name: str, entries: list[list[Piece]]) -> list[Piece]:
    """Encode `message` with `entries` as the content of its field `name`. This empties `message`."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    whole = message.SerializeToString(deterministic=True)
    for field, _ in message.ListFields():
        if field.number > number:
            message.ClearField(field.name)
    # Fields are encoded in the order of their numbers.
    split = message.ByteSize()

    pieces: list[Piece] = [whole[:split]]
    for entry in entries:
        length = sum(len(piece) if isinstance(piece, bytes) else size_of(piece) for piece in entry)
        pieces += [field_header(number, length), *entry]
    return [*pieces, whole[split:]]
