"""Tensors as bytes, and the places where a model keeps them."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import nested_graphs, root_graphs
from onnxfuse._support.errors import InputError


def byte_count(dtype: ir.DataType, dimensions: Sequence[int]) -> int:
    bits = 64 if dtype == ir.DataType.STRING else dtype.bitwidth
    return (math.prod(dimensions) * bits + 7) // 8


def size_of(tensor: ir.TensorProtocol) -> int:
    """The tensor's size in bytes. Unlike `nbytes`, it is defined for strings."""
    if tensor.dtype == ir.DataType.STRING and isinstance(tensor, ir.StringTensor):
        return sum(len(text) + 8 for text in tensor.string_data())
    return byte_count(tensor.dtype, tensor.shape.numpy())


def from_bytes(content: bytes | memoryview, dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    """A tensor over ONNX's raw encoding, without a copy."""
    if dtype.bitwidth in (2, 4):
        return ir.PackedTensor(np.frombuffer(content, np.uint8), dtype, shape=ir.Shape(shape))
    if dtype.bitwidth % 8:
        proto = onnx.TensorProto(data_type=dtype.value, dims=shape, raw_data=bytes(content))
        return ir.Tensor(ir.serde.TensorProtoTensor(proto).numpy(), dtype)
    return ir.Tensor(np.frombuffer(content, dtype.numpy()).reshape(shape), dtype)


def raw_bytes(tensor: ir.TensorProtocol) -> memoryview:
    """The tensor in ONNX's raw encoding, without a copy where its memory already is that."""
    if tensor.dtype.bitwidth % 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def shared(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor of the same elements that can be renamed without touching `tensor`."""
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return unpacked(tensor)
    return copy.copy(tensor)


def owned(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A copy that no change to a mapped file or to the caller's array can reach."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    return labelled_like(from_bytes(bytes(raw_bytes(tensor)), tensor.dtype, tensor.shape.numpy()), tensor)


def unpacked(tensor: ir.serde.TensorProtoTensor, raw_data: memoryview | None = None) -> ir.TensorProtocol:
    """Take a tensor out of its message, which would copy the elements on every read."""
    try:
        dtype, shape, expected = tensor.dtype, tensor.shape.numpy(), size_of(tensor)
        content = tensor.tobytes() if raw_data is None else raw_data
    except (ValueError, TypeError, AssertionError) as error:
        raise InputError(f"tensor {tensor.name!r} has an unknown type, or data of another type") from error
    if len(content) != expected or min(shape, default=0) < 0:
        raise InputError(
            f"tensor {tensor.name!r} holds {len(content)} bytes, "
            f"but {dtype.name.lower()}{list(shape)} needs {expected}"
        )
    return labelled_like(from_bytes(content, dtype, shape), tensor)


def labelled_like(tensor: ir.TensorProtocol, example: ir.TensorProtocol) -> ir.TensorProtocol:
    tensor.name = example.name
    tensor.doc_string = example.doc_string
    tensor.metadata_props.update(example.metadata_props)
    return tensor


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer, unless it is also a graph input and so only a default."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value


def all_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every initializer and tensor attribute, in subgraphs and functions too."""
    for holder in _holders(model):
        if isinstance(holder, ir.Value):
            if holder.const_value is not None:
                yield holder.const_value
            continue
        for attribute in _tensor_attributes(holder):
            yield from attribute.value if attribute.type == ir.AttributeType.TENSORS else [attribute.value]


def replace_tensors(model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Put `replace(tensor)` in the place of each of `all_tensors(model)`."""
    for holder in _holders(model):
        if isinstance(holder, ir.Value):
            if holder.const_value is not None:
                holder.const_value = replace(holder.const_value)
            continue
        for attribute in _tensor_attributes(holder):
            several = attribute.type == ir.AttributeType.TENSORS
            content = list(map(replace, attribute.value)) if several else replace(attribute.value)
            holder.attributes[attribute.name] = ir.Attr(
                attribute.name, attribute.type, content, doc_string=attribute.doc_string
            )


def _holders(model: ir.Model) -> Iterator[ir.Value | ir.Node | ir.Function]:
    yield from model.functions.values()
    for root in root_graphs(model):
        for graph in nested_graphs(root):
            yield from graph.initializers.values()
            yield from (node for node in graph if node.attributes.data)


def _tensor_attributes(holder: ir.Node | ir.Function) -> list[ir.Attr]:
    kinds = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
    return [each for each in holder.attributes.values() if each.type in kinds and not each.is_ref()]
