"""Fold a Pad that adds zeros around the spatial axes into the padding of the Conv after it.

Pools are left alone: their own padding does not count as zeros.
"""

import onnx_ir as ir

from onnxfuse._graph.rewrite import disconnect, is_used, release, remove_nodes
from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._graph.tensors import constant_of


def fold_pads(model: ir.Model, graph: ir.Graph) -> int:
    count = 0
    unused = []
    for node in graph:
        while is_op(node, "Conv") and (pad := _absorb_pad(node)) is not None:
            count += 1
            if not is_used(pad.outputs[0]):
                parameters = pad.inputs[1:]
                disconnect(pad)
                release(parameters)
                unused.append(pad)
    remove_nodes(graph, unused)
    return count


def _absorb_pad(convolution: ir.Node) -> ir.Node | None:
    """Fold the Pad that feeds `convolution`, if there is one that can be, and return it."""
    source = convolution.inputs[0]
    pad = None if source is None else source.producer()
    if (
        pad is None
        or pad.graph is not convolution.graph
        or not is_op(pad, "Pad")
        or not _fills_with_zeros(pad)
    ):
        return None
    auto_pad = convolution.attributes.get_string("auto_pad", "NOTSET")
    # Automatic padding depends on the size of the input, which the Pad changes.
    if auto_pad != "NOTSET" and (auto_pad != "VALID" or "pads" in convolution.attributes):
        return None
    amounts = _amounts(pad, _rank(convolution))
    if amounts is None or len(amounts) < 6 or len(amounts) % 2 or min(amounts) < 0:
        return None
    before, after = amounts[: len(amounts) // 2], amounts[len(amounts) // 2 :]
    added = before[2:] + after[2:]
    own = convolution.attributes.get_ints("pads", [0] * len(added))
    if any(before[:2] + after[:2]) or len(own) != len(added) or min(own) < 0:
        return None
    convolution.attributes.pop("auto_pad", None)
    convolution.attributes["pads"] = ir.AttrInt64s(
        "pads", [sum(both) for both in zip(own, added, strict=True)]
    )
    convolution.replace_input_with(0, pad.inputs[0])
    return pad


def _fills_with_zeros(pad: ir.Node) -> bool:
    if pad.attributes.get_string("mode", "constant") != "constant" or pad.attributes.get_float("value"):
        return False
    fill = optional_input(pad, 2)
    if fill is None:
        return True
    tensor = constant_of(fill)
    return tensor is not None and tensor.size == 1 and not tensor.numpy().any()


def _rank(convolution: ir.Node) -> int | None:
    if (weight := constant_of(convolution.inputs[1])) is not None:
        return len(weight.shape.numpy())
    kernel = convolution.attributes.get_ints("kernel_shape")
    return None if kernel is None else len(kernel) + 2


def _integer_list(value: ir.Value | None) -> list[int] | None:
    tensor = constant_of(value)
    if tensor is None or not tensor.dtype.is_integer() or len(tensor.shape.numpy()) != 1:
        return None
    return list(tensor.numpy().tolist())


def _amounts(pad: ir.Node, rank: int | None) -> list[int] | None:
    """The cells added before each axis, then those added after each."""
    if "pads" in pad.attributes:
        return list(pad.attributes["pads"].as_ints())
    listed = _integer_list(optional_input(pad, 1))
    if listed is None or optional_input(pad, 3) is None:
        return listed
    axes = _integer_list(pad.inputs[3])
    if axes is None or rank is None or len(listed) != 2 * len(axes):
        return None
    if len({axis % rank for axis in axes if -rank <= axis < rank}) != len(axes):
        return None
    amounts = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        amounts[axis % rank], amounts[rank + axis % rank] = listed[index], listed[len(axes) + index]
    return amounts
