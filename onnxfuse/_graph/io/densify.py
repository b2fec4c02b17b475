"""Make sparse tensors dense before onnx-ir, which would drop them, sees the model."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from onnxfuse._support.errors import InputError

_LARGEST_DENSE_BYTES = 2**31 - 2**20


def densified(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself if it has no sparse initializer or Constant, else a copy with dense ones."""
    if not any(True for _ in _sparse_holders(model)):
        return model
    dense = onnx.ModelProto()
    dense.CopyFrom(model)
    for holder in list(_sparse_holders(dense)):
        if isinstance(holder, onnx.GraphProto):
            holder.initializer.extend(_dense(sparse) for sparse in holder.sparse_initializer)
            holder.ClearField("sparse_initializer")
        else:
            holder.CopyFrom(onnx.helper.make_attribute("value", _dense(holder.sparse_tensor)))
    return dense


def _sparse_holders(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.AttributeProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        graph = pending.pop()
        if isinstance(graph, onnx.GraphProto) and graph.sparse_initializer:
            yield graph
        for node, attribute in _attributes(graph.node):
            if attribute.HasField("sparse_tensor") and node.op_type == "Constant":
                yield attribute
            pending.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)


def _attributes(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, onnx.AttributeProto]]:
    return ((node, attribute) for node in nodes for attribute in node.attribute)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise InputError(f"sparse tensor {name!r} has external data, which is not supported")
    try:
        values = numpy_helper.to_array(sparse.values)
        empty = np.broadcast_to(np.array("" if values.dtype == object else 0, values.dtype), shape)
        if empty.nbytes > _LARGEST_DENSE_BYTES:
            raise ValueError("it would take over 2 GB")
        dense = empty.copy()
        if values.size:
            indices = numpy_helper.to_array(sparse.indices)
            if indices.min() < 0 or len(indices) != len(values):
                raise ValueError("its indices are negative or do not match its values")
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            dense.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError, KeyError) as error:
        raise InputError(f"sparse tensor {name!r} cannot be made dense: {error}") from error
    return numpy_helper.from_array(dense, name)
