"""As much of protobuf's wire format as it takes to keep weights out of its messages.

Passing through a message costs two more copies of every weight, which is most of the time and memory
of loading or saving a model.
"""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

SMALLEST_SPLIT_BYTES = 2**12  # a smaller tensor is quicker to leave in its message
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_PATH_TO_WEIGHTS = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)


def field_header(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of a string or message field."""
    return _encode_varint(number << 3 | _DELIMITED) + _encode_varint(length)


def split_weights(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """The encoded model without its larger initializers' raw data, and each initializer's view of that."""
    weights: list[memoryview | None] = []
    return _stripped(model, 0, weights), weights


def _stripped(message: memoryview, depth: int, weights: list[memoryview | None]) -> bytes:
    kept: list[bytes | memoryview] = []
    for number, whole, content in _fields(message):
        if number != _PATH_TO_WEIGHTS[depth] or content is None:
            kept.append(whole)
        elif depth == 2:
            weights[-1] = content
        elif depth == 1 and len(content) < SMALLEST_SPLIT_BYTES:
            weights.append(None)
            kept.append(whole)
        else:
            if depth == 1:
                weights.append(None)
            inner = _stripped(content, depth + 1, weights)
            kept += [field_header(number, len(inner)), inner]
    return b"".join(kept)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, its whole encoding and, for a string or message, its content."""
    end = 0
    while end < len(message):
        start, content = end, None
        tag, end = _decode_varint(message, start)
        number, kind = tag >> 3, tag & 7
        if kind == _DELIMITED:
            length, end = _decode_varint(message, end)
            content, end = message[end : end + length], end + length
        elif kind == _VARINT:
            _, end = _decode_varint(message, end)
        elif kind in _FIXED_WIDTHS:
            end += _FIXED_WIDTHS[kind]
        else:
            raise DecodeError("unknown wire type")
        if number == 0 or end > len(message):
            raise DecodeError("a field is cut short or has no number")
        yield number, message[start:end], content


def _decode_varint(message: memoryview, start: int) -> tuple[int, int]:
    if start < len(message) and message[start] < 0x80:
        return message[start], start + 1
    number = 0
    for index, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise DecodeError("a number is cut short")


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
