"""Fold a BatchNormalization into the weights and bias of the Conv or ConvTranspose before it."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxfuse._graph.io.spill import spilled
from onnxfuse._graph.names import value_names
from onnxfuse._graph.rewrite import disconnect, release, remove_nodes, take_over
from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._graph.tensors import constant_of

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# Rounding errors in the folded weights grow by the ratio of a channel's mean to its deviation.
_LARGEST_HALF_PRECISION_MEAN = 8


def fold_batch_norms(model: ir.Model, graph: ir.Graph) -> int:
    norms = [node for node in graph if _is_inference_norm(node, model)]
    if not norms:
        return 0
    names = value_names(model.graph)
    folded = []
    for norm in norms:
        convolution = _convolution_before(norm)
        parameters = None if convolution is None else _folded_parameters(convolution, norm)
        if convolution is None or parameters is None:
            continue
        replaced = [*convolution.inputs[1:], *norm.inputs[1:]]
        convolution.resize_inputs(3)
        # New initializers, because other nodes may share the old ones.
        for index, role, array in zip((1, 2), ("weight", "bias"), parameters, strict=True):
            tensor = spilled(model, ir.Tensor(array, name=names.fresh(f"{convolution.name}.{role}")))
            value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
            graph.register_initializer(value)
            convolution.replace_input_with(index, value)
        take_over(norm.outputs[0], convolution.outputs[0])
        disconnect(norm)
        release(replaced)
        folded.append(norm)
    return remove_nodes(graph, folded)


def _is_inference_norm(node: ir.Node, model: ir.Model) -> bool:
    return (
        is_op(node, "BatchNormalization")
        and not node.attributes.get_int("training_mode", 0)
        and node.attributes.get_int("spatial", 1) == 1
        # Before opset 14, asking for the statistics is what selects training.
        and not any(value.name for value in node.outputs[1:])
        and (model.opset_imports[""] >= 7 or bool(node.attributes.get_int("is_test", 0)))
    )


def _convolution_before(norm: ir.Node) -> ir.Node | None:
    source = norm.inputs[0]
    if source is None or source.is_graph_output() or len(source.uses()) != 1:
        return None
    producer = source.producer()
    if producer is None or producer.graph is not norm.graph:
        return None
    return producer if is_op(producer, "Conv", "ConvTranspose") else None


def _float_constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = constant_of(value)
    return tensor.numpy() if tensor is not None and tensor.dtype in _FLOATS else None


def _folded_parameters(convolution: ir.Node, norm: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    weight = _float_constant(convolution.inputs[1])
    groups = convolution.attributes.get_int("group", 1)
    if weight is None or weight.ndim < 3 or not weight.size or groups < 1 or weight.shape[0] % groups:
        return None
    # As (group, output channel of the group, the rest), where a ConvTranspose has its input channels first.
    grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    channel_axis, other_axis = (1, 2) if convolution.op_type == "Conv" else (2, 1)
    channels = groups * grouped.shape[channel_axis]

    bias_input = optional_input(convolution, 2)
    vectors = [np.zeros(channels) if bias_input is None else _float_constant(bias_input)]
    vectors += [_float_constant(value) for value in norm.inputs[1:]]
    known = [each.astype(np.float64) for each in vectors if each is not None and each.shape == (channels,)]
    if len(known) != len(vectors):
        return None
    bias, scale, shift, mean, variance = known

    # In float64 and with exactly rounded operations only, so that every machine gets the same bits.
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + float(np.float32(norm.attributes.get_float("epsilon", 1e-5))))
        factor = scale / deviation
        exact = grouped.astype(np.float64) * np.expand_dims(factor.reshape(groups, -1), (other_axis, 3))
        new_weight = exact.astype(weight.dtype)
        new_bias = ((bias - mean) * factor + shift).astype(weight.dtype)
    if not (np.isfinite(new_weight).all() and np.isfinite(new_bias).all()):
        return None
    if weight.itemsize == 2:
        error = np.abs(new_weight.astype(np.float64) - exact).max(axis=(other_axis, 3))
        allowed = np.abs(exact).max(axis=(other_axis, 3)) * float(ml_dtypes.finfo(weight.dtype).eps)
        underflows = (error > allowed).any()
        if underflows or (np.abs(bias - mean) > _LARGEST_HALF_PRECISION_MEAN * deviation).any():
            return None
    return new_weight.reshape(weight.shape), new_bias
