"""The last step of planning: from a kernel graph to an execution plan, which holds only numbers and text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.generator import operands_of
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar, constant
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._plan.kernel_graph import KernelGraph, KernelStep, PassContext
from onnxfuse._plan.passes.memory import plan_memory
from onnxfuse._plan.passes.streams import Use, waits_of
from onnxfuse._plan.specializer import Specializer
from onnxfuse._plan_ir.conditions import Condition
from onnxfuse._plan_ir.host_expr import HostExpr, bits, equal, host, host_scalar
from onnxfuse._plan_ir.plan import Buffer, BufferKind, ExecutionPlan, Input, Output, Step
from onnxfuse._symbolic.expression import Dim, Expr, terms_of
from onnxfuse._symbolic.shape_env import ShapeEnv


def emit_plan(
    graph: KernelGraph,
    inputs: Mapping[ir.Value, Tensor | None],
    specializers: Sequence[Specializer],
    context: PassContext,
) -> tuple[ExecutionPlan, dict[Tensor, int]]:
    """The plan, and the buffer of each tensor that owns one. `specializers` has each step's."""
    trace = context.trace
    operands = [list(map(graph.owner, operands_of(kernel))) for kernel in graph.kernels]
    results = [graph.owner(x) for x in graph.results.values() if not isinstance(x, ShapeTensor)]
    tensors = dict.fromkeys([*(x for own in operands for x in own), *results])
    numbers = {tensor: number for number, tensor in enumerate(tensors)}

    # The later of these wins, since an input or a weight may be a result too.
    kinds: dict[Tensor | None, BufferKind] = dict.fromkeys(tensors, BufferKind.TEMPORARY)
    kinds |= dict.fromkeys(results, BufferKind.OUTPUT)
    kinds |= dict.fromkeys(inputs.values(), BufferKind.INPUT)
    kinds |= dict.fromkeys(graph.weights, BufferKind.WEIGHT)
    nbytes = {
        x: graph.weights[x].nbytes if x in graph.weights else x.size * byte_size(graph.layouts[x].dtype)
        for x in tensors
    }
    temporaries = {x: nbytes[x] for x in tensors if kinds[x] == BufferKind.TEMPORARY}
    uses = _held_through_rings(graph.steps, [[x for x in own if x in temporaries] for own in operands])
    offsets, temporary_bytes = plan_memory(temporaries, uses, trace.shape_env.hint)

    def buffer(x: Tensor) -> Buffer:
        name = (value.name if (value := trace.values.get(x)) else None) or ""
        return Buffer(kinds[x], name, graph.layouts[x].dtype, host(nbytes[x]), offsets.get(x, 0))

    dispatches = {x: number for number, x in enumerate(dict.fromkeys(specializers))}
    steps = (
        Step(
            label=step.fused_op.id if step.fused_op else step.nodes[0].name or "",
            dispatch=dispatches[specializer],
            buffers=tuple([numbers[x] for x in own]),
            writes=tuple([numbers[graph.owner(x)] for x in step.kernel.outputs]),
            stream=step.stream,
            waits=waits,
        )
        for step, specializer, own, waits in zip(
            graph.steps, specializers, operands, _waits(graph), strict=True
        )
    )
    plan = ExecutionPlan(
        arch=context.options.target.machine.arch,
        inputs=tuple(_input(value, x, numbers) for value, x in inputs.items()),
        guards=guards_of(trace.shape_env),
        buffers=tuple(map(buffer, tensors)),
        temporary_bytes=temporary_bytes,
        dispatches=tuple(x.dispatch for x in dispatches),
        steps=tuple(steps),
        outputs=tuple(_output(value, x, numbers.get(graph.owner(x))) for value, x in graph.results.items()),
    )
    return plan, numbers


def guards_of(shape_env: ShapeEnv) -> tuple[Condition, ...]:
    return (
        *(
            Condition(x, None, bound) if is_flipped else Condition(x, bound, None)
            for x, bound, is_flipped in map(_sides, shape_env.nonnegative)
        ),
        *(Condition(x, bound, bound) for x, bound, _ in map(_sides, shape_env.zero)),
        *(Condition(equal(x, bound), 0, 0) for x, bound, _ in map(_sides, shape_env.nonzero)),
        *(Condition(bits(host_scalar(x)), fixed, fixed) for x, fixed in shape_env.fixed_bits.items()),
    )


def _sides(x: Dim) -> tuple[HostExpr, int, bool]:
    """Moves the constant of `x` across its comparison with 0, and says whether both sides were then negated.

    A guard against wrapping has a constant near 2**63, and a compiled plan would overflow in adding it.
    """
    constant = dict(terms_of(x)).get((), 0)
    is_flipped = all(factor < 0 for _, factor in terms_of(x - constant))
    return (host(constant - x), constant, True) if is_flipped else (host(x - constant), -constant, False)


def _input(value: ir.Value, tensor: Tensor | None, numbers: Mapping[Tensor, int]) -> Input:
    if tensor is None:
        return Input(value.name or "", None)
    elements = tuple(map(host, tensor.values)) if isinstance(tensor, ShapeTensor) else None
    return Input(
        value.name or "", tensor.dtype, tuple(map(host, tensor.shape)), elements, numbers.get(tensor)
    )


def _output(value: ir.Value, tensor: Tensor, buffer: int | None) -> Output:
    def element(x: Any) -> HostExpr:
        if isinstance(x, Expr | int | np.integer):
            return host(x) if isinstance(x, Expr) else int(x)
        return host_scalar(x if isinstance(x, Scalar) else constant(x, tensor.dtype))

    name, shape = value.name or "", tuple(map(host, tensor.shape))
    if isinstance(tensor, ShapeTensor):
        return Output(name, tensor.dtype, shape, elements=tuple(map(element, tensor.values)))
    return Output(name, tensor.dtype, shape, buffer)


def _waits(graph: KernelGraph) -> Iterator[tuple[int, ...]]:
    return waits_of(
        Use(x.stream, x.ring, list(map(graph.owner, x.kernel.inputs)), x.kernel.outputs) for x in graph.steps
    )


def _held_through_rings(steps: Sequence[KernelStep], uses: Sequence[list[Tensor]]) -> list[list[Tensor]]:
    """A ring's steps overlap, so each holds the buffers of them all."""
    held: dict[FusedOp | None, list[Tensor]] = defaultdict(list)
    for step, used in zip(steps, uses, strict=True):
        held[step.ring] += used if step.ring else ()
    return [held[step.ring] or used for step, used in zip(steps, uses, strict=True)]
