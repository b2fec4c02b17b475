"""Trace a whole model before any input is seen, at example shapes that are stated or guessed."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxfuse._graph.passes.constants import Constants, constant_values
from onnxfuse._graph.rewrite import is_used
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.example_bodies import ExampleTrace, Given, Path, trace_flow
from onnxfuse._graph.tracing.fit_sizes import ExampleShapeEnv, OnViolation, Violation, with_fitting_sizes
from onnxfuse._graph.tracing.infer import Guess, declared, guess_outputs
from onnxfuse._graph.tracing.shape_rules import gathered_extents, is_read_whole, outputs_by_rule
from onnxfuse._graph.tracing.trace import Context, Trace, context_of
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._ops.registry import Kind, UnsupportedError, find_op
from onnxfuse._support.errors import InputError
from onnxfuse._symbolic.expression import Dim

# The first guess at a symbolic dimension: a batch on the first axis, a length on any other.
_DEFAULT_BATCH, _DEFAULT_LENGTH = 1, 128
_MOST_AXES = 16

Shapes = Mapping[str, Sequence[int]]
# The last resort for the outputs of a node without a kernel.
Probe = Callable[[Trace, ir.Node], Mapping[ir.Value, Guess]]


def default_context(
    model: ir.Model, constants: Constants | None = None, fed: Collection[ir.Value] = ()
) -> Context:
    """The main graph's context, in which each overridable initializer that is not `fed` is a constant."""
    defaults = {x: x.const_value for x in model.graph.inputs if x.const_value is not None and x not in fed}
    return context_of(model, {**(constant_values(model) if constants is None else constants), **defaults})


def example_trace(
    model: ir.Model, context: Context, shapes: Shapes, probe: Probe = lambda *_: {}
) -> ExampleTrace:
    """Trace `model`. Sizes that `shapes` leaves open are guessed, as ones that it can run if possible."""
    inputs = _inputs(context)
    stated = _stated_sizes(inputs, shapes)

    def build(shape_env: ExampleShapeEnv, on_violation: OnViolation) -> ExampleTrace:
        tracer = _Tracer(model, context, shape_env, probe, on_violation)
        given = {value: tracer.input(value, shapes.get(value.name or ""), stated) for value in inputs}
        example = tracer.run(given)
        example.exact &= None not in given.values()
        return example

    return with_fitting_sizes(build)


def input_shapes(trace: Trace) -> dict[str, list[int]]:
    return {
        value.name or "": list(map(trace.shape_env.hint, tensor.shape))
        for value in _inputs(trace.context)
        if (tensor := trace.find(value))
    }


def _inputs(context: Context) -> list[ir.Value]:
    return [value for value in context.graph.inputs if value not in context.constants]


def _stated_sizes(inputs: Sequence[ir.Value], shapes: Shapes) -> dict[str, int]:
    """The sizes that `shapes` gives to named dimensions, which other inputs then share."""
    by_name = {value.name: value for value in inputs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(
                f"a shape is given for {name!r}, but the inputs are {', '.join(map(repr, by_name))}"
            )
        if not all(isinstance(size, int) and 0 <= size < 2**40 for size in shape):
            raise InputError(
                f"the shape given for {name!r} must be whole numbers from 0 to 2^40, not {shape}"
            )
        if guess := declared(by_name[name]):
            fits = len(shape) == len(guess.shape) and all(
                dim == size for dim, size in zip(guess.shape, shape, strict=True) if isinstance(dim, int)
            )
            if not fits:
                raise InputError(f"the shape {list(shape)} given for {name!r} does not fit its {guess.shape}")
            sizes.update(
                (dim, size) for dim, size in zip(guess.shape, shape, strict=True) if isinstance(dim, str)
            )
    return sizes


class _Tracer:
    def __init__(
        self,
        model: ir.Model,
        context: Context,
        shape_env: ExampleShapeEnv,
        probe: Probe,
        on_violation: OnViolation,
    ) -> None:
        self._model, self._shape_env, self._probe, self._on_violation = model, shape_env, probe, on_violation
        self._trace = Trace(context, shape_env, outside=lambda _: None)
        self._named: dict[str, Dim] = {}
        self._violations: list[Violation] = []
        self._exact, self._needs_probe = True, False

    def run(self, given: Given) -> ExampleTrace:
        trace = self._trace
        bodies: dict[ir.Graph, ExampleTrace] = {}
        paths: dict[ir.Node, Path] = {}
        for value, tensor in given.items():
            self._define(value, tensor)
        for place, node in enumerate(trace.context.nodes):
            self._shape_env.forget_constraints()
            if trace.add(node):
                self._note(place, self._out_of_range(node))
                continue
            if node in trace.context.control_flow:
                flow = trace_flow(trace.context.control_flow[node], trace, self._trace_body)
                self._note(place, flow.violations)
                bodies |= flow.bodies
                paths[node] = flow.path
                self._exact &= flow.exact
                outputs = [
                    x or self._declared(value) for value, x in zip(node.outputs, flow.outputs, strict=True)
                ]
            else:
                outputs = self._without_a_kernel(place, node)
            for value, tensor in zip(node.outputs, outputs, strict=True):
                self._define(value, tensor)
                self._exact &= tensor is not None or not is_used(value)
        return ExampleTrace(trace, self._exact, bodies, paths, self._violations, self._needs_probe)

    def _note(self, place: int, violations: Iterable[Violation | None]) -> None:
        for violation in filter(None, violations):
            self._violations.append(violation._replace(place=(place, *violation.place)))
            self._on_violation(self._violations[-1])
            self._exact &= not violation.is_fatal

    def _out_of_range(self, node: ir.Node) -> Iterable[Violation | None]:
        shape_env = self._shape_env
        for extent, reach in gathered_extents(self._trace, node):
            if is_read_whole(extent, reach):
                shape_env.unify(extent, reach)
                shape_env.match(extent, reach)
            else:
                shape_env.at_least(extent, reach)
            yield shape_env.violation(node.op_type, is_fatal=shape_env.hint(reach - extent) > 0)

    def _trace_body(
        self, body: ir.Graph, shape_env: ExampleShapeEnv, given: Callable[[], Given]
    ) -> ExampleTrace:
        context = self._trace.context.inside(body)
        return shape_env.settle(
            lambda: _Tracer(self._model, context, shape_env, self._probe, lambda _: None).run(given())
        )

    def _without_a_kernel(self, place: int, node: ir.Node) -> list[Tensor | None]:
        with contextlib.suppress(UnsupportedError):
            ruled = outputs_by_rule(self._trace, node)
            return [ruled[slot] if slot < len(ruled) else None for slot in range(len(node.outputs))]
        self._note(place, [self._shape_env.violation(node.op_type)])
        symbolic = guess_outputs(self._model, self._trace, node, self._name)
        at_hints = guess_outputs(self._model, self._trace, node, self._shape_env.hint)
        # What is only declared says nothing of whether the node can run these sizes.
        self._exact &= all(x in at_hints for x in node.outputs if is_used(x))
        guesses = {x: symbolic.get(x) or declared(x) or self._reshaped(node) for x in node.outputs}
        if any(guess is None and value.uses() for value, guess in guesses.items()):
            self._needs_probe = True
            at_hints |= self._probe(self._trace, node)
        return [self._guessed(value, x, at_hints.get(value)) for value, x in guesses.items()]

    def _reshaped(self, node: ir.Node) -> Guess | None:
        """The rank of a Reshape whose shape depends on data."""
        if not is_op(node, "Reshape") or len(node.inputs) != 2:
            return None
        x, shape = (self._trace.find(value) if value else None for value in node.inputs)
        if x is None or shape is None or (rank := self._shape_env.hint(shape.size)) > _MOST_AXES:
            return None
        return Guess(x.dtype, [None] * rank)

    def _declared(self, value: ir.Value) -> Tensor | None:
        self._exact &= not is_used(value)
        return self._guessed(value, declared(value), None)

    def _define(self, value: ir.Value, tensor: Tensor | None) -> None:
        self._trace.define(value, tensor)
        # A session reads such a value before it plans, and may then need no fallback.
        self._exact &= value not in self._trace.context.shape_deciders or isinstance(tensor, ShapeTensor)

    def _name(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        self._named[repr(size)] = size
        return repr(size)

    def input(self, value: ir.Value, given: Sequence[int] | None, sizes: Mapping[str, int]) -> Tensor | None:
        """`given` is the shape stated for this input, and `sizes` are those stated for named dimensions."""
        guess = declared(value)
        if guess is None and given is not None and isinstance(value.type, ir.TensorType):
            guess = Guess(value.type.dtype, [None] * len(given))
        if guess is None:
            return None
        shape: list[Dim] = []
        for axis, dim in enumerate(guess.shape):
            if isinstance(dim, int):
                shape.append(dim)
                continue
            stated = sizes.get(dim or "") if given is None else given[axis]
            hint = (
                (_DEFAULT_LENGTH if axis or len(guess.shape) == 1 else _DEFAULT_BATCH)
                if stated is None
                else stated
            )
            shape.append(
                self._shape_env.symbol((dim or (value, axis), stated), hint, is_guess=stated is None)
            )
            if dim:
                self._named[dim] = shape[-1]
        return Placeholder(guess.dtype, tuple(shape))

    def _guessed(self, value: ir.Value, guess: Guess | None, at_hints: Guess | None) -> Tensor | None:
        if guess is None and at_hints is not None:
            guess = Guess(at_hints.dtype, [None] * len(at_hints.shape))
        if guess is None:
            return None
        hints = at_hints.shape if at_hints and len(at_hints.shape) == len(guess.shape) else guess.shape
        shape: list[Dim] = []
        for axis, (dim, hint) in enumerate(zip(guess.shape, hints, strict=True)):
            if isinstance(dim, int):
                shape.append(dim)
            elif dim in self._named:
                shape.append(self._named[dim])
            elif isinstance(hint, int):
                shape.append(self._shape_env.symbol((value, axis, hint), hint))
            else:
                size = self._likely_size(value, axis, len(hints))
                shape.append(self._shape_env.symbol((value, axis), size, is_guess=True))
                self._exact &= not is_used(value)
        return Placeholder(guess.dtype, tuple(shape))

    def _likely_size(self, value: ir.Value, axis: int, rank: int) -> int:
        """A hint for an axis that depends on data. A slice, pad or resize leaves most axes as they were."""
        node = value.producer()
        if node and is_op(node, "NonZero") and (source := node.inputs[0]) and (x := self._trace.find(source)):
            return max(min(self._shape_env.hint(x.size), _DEFAULT_LENGTH), 1)
        is_view = node and (op := find_op(node)) and op.kind == Kind.VIEW
        if node and is_view and (source := node.inputs[0]) and (x := self._trace.find(source)):
            if x.rank == rank:
                return self._shape_env.hint(x.shape[axis])
            if is_op(node, "Reshape"):
                return self._shape_env.hint(x.size) if axis == rank - 1 else 1
        return _DEFAULT_LENGTH


def require_fitting_shapes(model: ir.Model, shapes: Shapes) -> None:
    _stated_sizes([value for value in model.graph.inputs if not value.is_initializer()], shapes)
