"""The steps of optimizing, in order."""

import contextlib
from dataclasses import astuple

import onnx_ir as ir

from onnxfuse._codegen.cuda.generate import cuda_generator
from onnxfuse._codegen.cuda.target import DEFAULT_ARCH, target_for
from onnxfuse._errors import InputError
from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.file_format import (
    Record,
    default_precision,
    expand_fused_ops,
    is_fused,
    mark,
    read_record,
)
from onnxfuse._fusion.groups import Group
from onnxfuse._fusion.planner import is_only_a_reshape, plan_regions
from onnxfuse._fusion.write_functions import Region, write_functions
from onnxfuse._graph.assume import Shapes, assumed_trace, default_context
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.simplify import normalize, simplify
from onnxfuse._graph.trace import Trace
from onnxfuse._lowering.lower import reshaped_from
from onnxfuse._ops.table import Kind, find_op
from onnxfuse._ops.tensor import Tensor
from onnxfuse._plan.layout import Layout
from onnxfuse._precision import DEFAULT_PRECISION


def fuse(model: ir.Model, precision: str | None, shapes: Shapes) -> None:
    """Turn a loaded model into a fused one, in place.

    One that is already fused is fused afresh. It keeps its precision and shapes unless others are given.
    """
    earlier = None
    if is_fused(model):
        precision = precision or default_precision(model)
        if not shapes:
            with contextlib.suppress(InputError):  # fusing afresh is what mends a damaged record
                earlier = read_record(model)
                shapes = earlier.shapes
        expand_fused_ops(model)
        make_names_unique(model.graph)
    normalize(model)
    # Its bodies repeat the nodes that they share, so only the record knows the original's figures.
    before = (
        (earlier.kernels_before, earlier.bytes_before) if earlier else _unfused_work(_trace(model, shapes))
    )
    simplifications = simplify(model)
    trace = _trace(model, shapes)
    flow = Dataflow(trace, trace.context.nodes, model.graph.outputs)
    partition = plan_regions(flow)
    groups = [
        group for group in partition.groups if group.kernel and not is_only_a_reshape(flow, group.members)
    ]
    write_functions(model, flow, [Region(_kind(group, trace), group.members) for group in groups])
    stated = {name: list(shape) for name, shape in sorted(shapes.items())}
    refusals = [list(astuple(refusal)) for refusal in partition.refusals]
    mark(model, precision or DEFAULT_PRECISION, Record(stated, *before, simplifications, refusals))


def _trace(model: ir.Model, shapes: Shapes) -> Trace:
    return assumed_trace(model, default_context(model), shapes).trace


def _kind(group: Group, trace: Trace) -> str:
    """Whether a reduction is split, only its schedule tells."""
    assert group.kernel is not None
    if group.kernel.kind != "reduce":
        return group.kernel.kind
    layout = Layout([group.kernel], (), trace.assume.samples, "fp32")
    generator = cuda_generator(layout.kernels[0], layout.storage, target_for(DEFAULT_ARCH), "fp32")
    return generator.calls(trace.assume.samples)[0].kind


def _unfused_work(trace: Trace) -> tuple[int, int]:
    """Kernels and bytes at one kernel per node, with shape arithmetic and reshapes free."""

    def is_free(node: ir.Node) -> bool:
        def is_input(tensor: Tensor) -> bool:
            return tensor in trace.values and trace.values[tensor].producer() is not node

        outputs = (trace[value] for value in trace.data_outputs(node))
        return node not in trace.unsupported and all(reshaped_from(x, is_input) for x in outputs)

    working = [node for node in trace.context.nodes if not is_free(node)]
    return len(working), sum(node_traffic(trace, node) for node in working)


def node_traffic(trace: Trace, node: ir.Node) -> int:
    """The bytes that `node` moves as a kernel of its own."""

    def nbytes(values: list[ir.Value]) -> list[int]:
        tensors = (x for x in map(trace.find, values) if x and x.dtype != ir.DataType.STRING)
        return [trace.assume.sample(x.size) * x.dtype.bitwidth // 8 for x in tensors]

    written, read = sum(nbytes(trace.data_outputs(node))), nbytes(trace.data_inputs(node))
    if (op := find_op(node)) and op.kind == Kind.VIEW:
        read = [min(count, written) for count in read]  # a Gather does not read its whole table
    return written + sum(read)
