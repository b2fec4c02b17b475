"""Maps, and the other types that onnx-ir cannot hold, pass through it in disguise.

Such a value has a sequence's type, whose denotation holds the real one. No kernel takes either.
"""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

_MARK = "onnxfuse.type:"


def disguised(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself if it has no such type, else a copy with each one disguised."""
    if not any(_is_foreign(x.type) for x in _declarations(model.graph)):
        return model
    (copy := onnx.ModelProto()).CopyFrom(model)
    for value in (x for x in _declarations(copy.graph) if _is_foreign(x.type)):
        ir.serde.serialize_type_into(stand_in := onnx.TypeProto(), disguise(value.type))
        value.type.CopyFrom(stand_in)
    return copy


def disguise(real: onnx.TypeProto) -> ir.SequenceType:
    denotation = _MARK + real.SerializeToString(deterministic=True).hex()
    return ir.SequenceType(ir.TensorType(ir.DataType.FLOAT), denotation=denotation)


def reveal(model: onnx.ModelProto) -> None:
    for value in _declarations(model.graph):
        if (real := real_type(value.type)) is not None:
            value.type.CopyFrom(real)


def real_type(kind: Any) -> onnx.TypeProto | None:
    """The real type behind a disguised onnx or onnx-ir type, or None for any other."""
    text = getattr(kind, "denotation", None)
    if not isinstance(text, str) or not text.startswith(_MARK):
        return None
    try:
        return onnx.TypeProto.FromString(bytes.fromhex(text.removeprefix(_MARK)))
    except (ValueError, DecodeError):
        return None


def _is_foreign(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _is_foreign(getattr(kind, which).elem_type)
    return which in ("map_type", "opaque_type")


def _declarations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.input, *graph.output, *graph.value_info)
    for attribute in (x for node in graph.node for x in node.attribute):
        for body in [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs:
            yield from _declarations(body)
