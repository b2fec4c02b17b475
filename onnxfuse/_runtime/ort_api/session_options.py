"""Honour ONNX Runtime's `SessionOptions`, or refuse them.

Python cannot read back the initializers and the free dimension overrides that were added to them. So
ONNX Runtime opens a probe with them: a model without nodes that has the real one's names.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxfuse._graph.edges import nested_graphs, root_graphs
from onnxfuse._graph.io.load import external_files
from onnxfuse._graph.onnx_runtime import cannot, import_runtime, run_session, stock_session
from onnxfuse._graph.schemas import is_op
from onnxfuse._runtime.values import value_info
from onnxfuse._support.errors import InputError
from onnxfuse._support.scratch import temporary_folder

# Entries that change results, or promise a file, a placement or a record. Each has its default here.
_REFUSED_ENTRIES = {
    "ep.context_enable": "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.compile_only": "0",
    "session.disable_cpu_ep_fallback": "0",
    "session.gqa_value_layout": "BNSH",
    "session.intra_op_thread_affinities": "",
    "session.load_model_format": "ONNX",
    "session.model_external_initializers_file_folder_path": "",
    "session.record_ep_graph_assignment_info": "0",
    "session.set_denormal_as_zero": "0",
}
_REFUSED_ATTRIBUTES = ("enable_profiling", "optimized_model_filepath")


def apply_session_options(options: Any, model: ir.Model, weights: list[str]) -> bool:
    """Fixes the dimensions of `model`'s inputs that they override, and tells whether there are any.

    `weights` are the `weight_names` of the model as the user knows it.
    """
    if not isinstance(options, import_runtime().SessionOptions):
        raise InputError(f"sess_options must be an onnxruntime.SessionOptions, not {options!r}")
    # Before the probe, for which ONNX Runtime would write the files that these ask for.
    if refused := next(_refused_settings(options), None):
        raise InputError(f"onnxfuse cannot honour {refused} in sess_options")
    free_dimensions = _free_dimensions(model)
    probe = _open_probe(options, _probe(free_dimensions, weights), bool(external_files(model)))
    sizes = {x.name: x.shape[0] for x in probe.get_inputs() if isinstance(x.shape[0], int)}
    feeds = {name: np.empty((sizes.get(name, 0), 0), np.float32) for name in free_dimensions}
    for name, found in zip(weights, run_session(probe, weights, feeds), strict=False):
        if found.size:
            raise InputError(
                f"onnxfuse cannot honour add_initializer({name!r}) in sess_options: "
                "put that value in the model"
            )
    for name, size in sizes.items():
        value, axis = free_dimensions[name]
        value.shape = shape = ir.Shape(value.shape or ())
        shape[axis] = size
    return bool(sizes)


def thread_limit(options: Any) -> int | None:
    return None if options is None or options.intra_op_num_threads < 1 else options.intra_op_num_threads


def _refused_settings(options: Any) -> Iterator[str]:
    yield from (name for name in _REFUSED_ATTRIBUTES if getattr(options, name))
    if options.has_providers():
        yield "the providers"
    for key, default in _REFUSED_ENTRIES.items():
        try:
            if options.get_session_config_entry(key) != default:
                yield key
        except RuntimeError:  # it was never set
            continue


def _free_dimensions(model: ir.Model) -> dict[str, tuple[ir.Value, int]]:
    return {
        f"axis {axis} of {value.name}": (value, axis)
        for value in model.graph.inputs
        if isinstance(value.type, ir.TensorType)
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int)
    }


def weight_names(model: ir.Model) -> list[str]:
    """ONNX Runtime makes initializers of Constant nodes too."""
    graphs = [graph for root in root_graphs(model) for graph in nested_graphs(root)]
    constants = (node.outputs[0].name for graph in graphs for node in graph if is_op(node, "Constant"))
    return sorted({*(name for graph in graphs for name in graph.initializers), *filter(None, constants)})


def _probe(free_dimensions: dict[str, tuple[ir.Value, int]], weights: list[str]) -> onnx.ModelProto:
    """It has an empty input for each free dimension, and returns an empty initializer for each weight."""
    graph, kind = onnx.GraphProto(name="probe"), onnx.TensorProto.FLOAT
    for name, (value, axis) in free_dimensions.items():
        assert value.shape is not None
        shape, denotations = [value_info(value).shape[axis], 0], [value.shape.get_denotation(axis) or "", ""]
        graph.input.append(helper.make_tensor_value_info(name, kind, shape, shape_denotation=denotations))
    # The last is there so that the graph always has an output.
    for name in (*weights, "the probe's own"):
        graph.initializer.append(helper.make_tensor(name, kind, [0], []))
        graph.output.append(helper.make_tensor_value_info(name, kind, None))
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


def _open_probe(options: Any, probe: onnx.ModelProto, has_external_data: bool) -> Any:
    def opened(source: bytes | str) -> Any:
        try:
            return stock_session(source, options)
        except Exception as error:
            raise InputError(
                "onnxfuse cannot honour sess_options that hold external initializers, or that "
                f"ONNX Runtime refuses ({cannot('load', error)})"
            ) from error

    if not has_external_data:
        return opened(probe.SerializeToString())
    # Options that hold data files in memory refuse a model that reads any other file.
    own = probe.graph.initializer[-1]
    own.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1, np.float32), own.name))
    with temporary_folder() as folder:
        onnx.save(probe, folder / "probe.onnx", save_as_external_data=True, size_threshold=1)
        return opened(str(folder / "probe.onnx"))
