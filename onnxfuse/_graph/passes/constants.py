"""Constant folding at load time, which also covers the results that are too large for the file."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.control_flow import driven_graphs
from onnxfuse._graph.edges import reads
from onnxfuse._graph.extract import extract
from onnxfuse._graph.io.spill import made_when_read, spilled
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.passes.exact_ops import division_traps, exact_arrays, row_major_tensor
from onnxfuse._graph.passes.lift_constants import constant_node_tensor
from onnxfuse._graph.passes.merge_duplicates import node_key
from onnxfuse._graph.passes.stays_quantized import stays_quantized
from onnxfuse._graph.schemas import is_op, is_pure
from onnxfuse._graph.tensors import byte_count, constant_of, size_of
from onnxfuse._support.errors import InputError

Constants = Mapping[ir.Value, ir.TensorProtocol]

_FREE_BYTES = 4 * 2**20
_GROWTH = 16
# Shape inference is shown the elements of operands up to this size: shapes, axes, scales.
_LARGEST_SHOWN_BYTES = 4096


def constant_values(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """The constants of the graphs that a session runs, and all that follows from them alone.

    The model is not changed.
    """
    graphs = driven_graphs(model)
    known = {
        value: tensor
        for graph in graphs
        for value in graph.initializers.values()
        if (tensor := constant_of(value)) is not None
    }
    # The file bytes that each value derives from. Growth is measured against these, so it cannot compound.
    stored = {value: size_of(tensor) for value, tensor in known.items()}
    # Two branches that prepare a weight alike get one tensor, which is then uploaded once.
    first: dict[Hashable, ir.Node] = {}
    for node in itertools.chain(*graphs):
        if (tensor := constant_node_tensor(node)) is not None:
            known[node.outputs[0]], stored[node.outputs[0]] = tensor, size_of(tensor)
            continue
        sources = reads(node)
        if not all(value in known for value in sources) or not is_pure(node, model.opset_imports):
            continue
        if stays_quantized(node):
            continue
        behind = sum(stored[value] for value in sources)
        original = first.setdefault(node_key(node, known.get), node)
        results: Constants
        if original is node:
            results = _evaluate(model, node, known, max(_FREE_BYTES, _GROWTH * behind))
            results = {value: spilled(model, x) for value, x in results.items()}
        else:
            results = {
                ours: known[x] for ours, x in zip(node.outputs, original.outputs, strict=True) if x in known
            }
        for value, result in results.items():
            known[value], stored[value] = result, min(behind, size_of(result))
    return known


def _evaluate(model: ir.Model, node: ir.Node, known: Constants, limit: int) -> Constants:
    operands = [None if value is None else known[value] for value in node.inputs]
    # These give the bits that ONNX Runtime would, without the cost of a session.
    if (exact := exact_arrays(node, operands, model.opset_imports, limit)) is not None:
        return {value: _deferred(x) for value, x in zip(node.outputs, exact, strict=True) if value.name}

    outputs = [value for value in node.outputs if value.name]
    if is_op(node, "Div", "Mod") and division_traps(*(each.numpy() for each in operands if each is not None)):
        # In some releases of ONNX Runtime that would end the process.
        return {}
    size = _predicted_size(model, node, outputs, known)
    if size is None or size > limit:
        return {}
    try:
        session = open_session(extract(model, [node], {}, outputs, known), optimize=False, threads=1)
        arrays = run_session(session, None, {})
    except InputError:
        return {}
    return {value: _tensor_of(array) for value, array in zip(outputs, arrays, strict=True)}


def _deferred(array: np.ndarray) -> ir.TensorProtocol:
    """A large view, such as a transposed weight, is copied when first read. Planning needs only its shape."""
    if array.flags.c_contiguous or array.nbytes <= _FREE_BYTES:
        return row_major_tensor(array)
    dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
    return made_when_read(functools.partial(row_major_tensor, array), dtype, shape)


def _predicted_size(
    model: ir.Model, node: ir.Node, outputs: Sequence[ir.Value], known: Constants
) -> int | None:
    """A bound on the bytes of the node's outputs, or None if there is none or one is not a tensor."""
    large = [value for value in reads(node) if size_of(known[value]) > _LARGEST_SHOWN_BYTES]
    probe = extract(
        model, [node], {value: ir.TensorType(known[value].dtype) for value in large}, outputs, known
    )
    for value, entry in zip(large, probe.graph.input, strict=True):
        entry.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(known[value].dtype, known[value].shape.numpy())
        )
    try:
        inferred = onnx.shape_inference.infer_shapes(probe, strict_mode=True).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return None

    # What these select depends on the data, but is never more than their largest input holds.
    selects = is_op(node, "NonZero", "Unique", "Compress", "NonMaxSuppression")
    most = max(known[value].size for value in reads(node)) if selects else None
    total = 0
    for output in inferred:
        tensor_type = output.type.tensor_type
        if not tensor_type.elem_type or not (tensor_type.HasField("shape") or selects):
            return None
        sizes = [each.dim_value for each in tensor_type.shape.dim if each.HasField("dim_value")]
        if len(sizes) < len(tensor_type.shape.dim) or not tensor_type.HasField("shape"):
            if most is None:
                return None
            sizes.append(most)
        total += byte_count(ir.DataType(tensor_type.elem_type), sizes)
    return total


def _tensor_of(array: np.ndarray) -> ir.TensorProtocol:
    if array.dtype == object:
        return ir.StringTensor([text.encode() for text in array.flat], shape=ir.Shape(array.shape))
    return ir.Tensor(array)
