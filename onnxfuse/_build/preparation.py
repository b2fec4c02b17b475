"""What a build settles about a model before it plans, where a session would wait for the first run."""

import contextlib

import onnx_ir as ir

from onnxfuse._graph.passes.constants import constant_values
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.example_shapes import Shapes, example_trace, input_shapes
from onnxfuse._graph.tracing.infer import declared
from onnxfuse._graph.tracing.probe import Prober
from onnxfuse._graph.tracing.trace import Context, context_of
from onnxfuse._ops.registry import Kind, find_op
from onnxfuse._support.errors import InputError


def freeze_defaults(model: ir.Model) -> list[str]:
    """Freezes the overridable initializers that a GEMM packs or that decide a shape, and names them."""
    inputs = model.graph.inputs
    if not any(x.const_value is not None for x in inputs):
        return []
    deciders = context_of(model, constant_values(model)).shape_deciders
    frozen = {x: None for x in inputs if x.const_value is not None and (x in deciders or _reaches_a_gemm(x))}
    inputs[:] = [x for x in inputs if x not in frozen]
    return [x.name or "" for x in frozen]


def _reaches_a_gemm(value: ir.Value) -> bool:
    """As a weight does: directly, or through views and dequantization."""
    pending, seen = [value], {value}
    while pending:
        for node in pending.pop().consumers():
            op = find_op(node)
            if op and op.kind == Kind.ANCHOR:
                return True
            if op and all(x is None or x in seen or x.const_value is not None for x in node.inputs):
                pending += (x for x in node.outputs if x not in seen)
                seen.update(node.outputs)
    return False


def examples_of(model: ir.Model, context: Context, shapes: Shapes) -> tuple[ExampleTrace, list[ExampleTrace]]:
    """The trace at guessed sizes, and the traces whose sizes the plans start from. The first has `shapes`."""
    prober = Prober(model)
    guessed = example_trace(model, context, {}, prober.outputs)
    examples = [example_trace(model, context, shapes, prober.outputs), guessed] if shapes else [guessed]
    # A size of 1 broadcasts, and so may leave no symbol that could be varied.
    larger = input_shapes(guessed.trace)
    for value in model.graph.inputs:
        if (guess := declared(value)) and (shape := larger.get(value.name or "")):
            shape[:] = (
                2 if size == 1 and dim != 1 else size for size, dim in zip(shape, guess.shape, strict=True)
            )
    if larger != input_shapes(guessed.trace):
        with contextlib.suppress(InputError):
            examples.append(example_trace(model, context, larger, prober.outputs))
    return guessed, examples
