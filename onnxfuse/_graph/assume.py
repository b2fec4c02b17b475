"""Trace a whole model before any input is seen, at stated or made-up sizes."""

from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.assume_bodies import AssumedTrace, Given, Path, assume_flow
from onnxfuse._graph.constants import Constants, constant_values
from onnxfuse._graph.infer import Guess, declared, guess_outputs
from onnxfuse._graph.trace import Context, Trace, context_of
from onnxfuse._ops.tensor import Known, Source, Tensor
from onnxfuse._symbolic.assumptions import Assumptions
from onnxfuse._symbolic.expression import Dim

# What a symbolic dimension is taken to be: a batch on the first axis, a length on any other.
_MADE_UP_BATCH, _MADE_UP_LENGTH = 1, 128

Shapes = Mapping[str, Sequence[int]]


def default_context(
    model: ir.Model, constants: Constants | None = None, fed: Collection[ir.Value] = ()
) -> Context:
    """The model with each overridable initializer that is not `fed` as a constant like any other."""
    defaults = {x: x.const_value for x in model.graph.inputs if x.const_value is not None and x not in fed}
    return context_of(model, {**(constant_values(model) if constants is None else constants), **defaults})


def assumed_trace(model: ir.Model, context: Context, shapes: Shapes) -> AssumedTrace:
    inputs = _inputs(context)
    stated = _stated_sizes(inputs, shapes)
    assume = Assumptions()

    def build() -> AssumedTrace:
        tracer = _Tracer(model, context, assume)
        given = {value: tracer.input(value, shapes.get(value.name or ""), stated) for value in inputs}
        assumed = tracer.run(given)
        assumed.exact &= None not in given.values()
        return assumed

    return assume.settle(build)


def input_shapes(trace: Trace) -> dict[str, list[int]]:
    return {
        value.name or "": list(map(trace.assume.sample, tensor.shape))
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
    def __init__(self, model: ir.Model, context: Context, assume: Assumptions) -> None:
        self._model, self._assume = model, assume
        self._trace = Trace(context, assume, outside=lambda _: None)
        self._named: dict[str, Dim] = {}
        self._exact = True

    def run(self, given: Given) -> AssumedTrace:
        trace = self._trace
        bodies: dict[ir.Graph, AssumedTrace] = {}
        paths: dict[ir.Node, Path] = {}
        for value, tensor in given.items():
            self._define(value, tensor)
        for node in trace.context.nodes:
            if trace.add(node):
                continue
            if node in trace.context.control_flow:
                flow = assume_flow(trace.context.control_flow[node], trace, self._trace_body)
                bodies |= flow.bodies
                paths[node] = flow.path
                self._exact &= flow.exact
                outputs = flow.outputs
            else:
                outputs = self._inferred(node)
            for value, tensor in zip(node.outputs, outputs, strict=True):
                if tensor is None and (guess := declared(value)):
                    tensor = self._guessed(value, guess, None)
                self._define(value, tensor)
                self._exact &= tensor is not None or not value.uses()
        return AssumedTrace(trace, self._exact, bodies, paths)

    def _trace_body(self, body: ir.Graph, assume: Assumptions, given: Callable[[], Given]) -> AssumedTrace:
        context = self._trace.context.inside(body)
        return assume.settle(lambda: _Tracer(self._model, context, assume).run(given()))

    def _inferred(self, node: ir.Node) -> list[Tensor | None]:
        symbolic = guess_outputs(self._model, self._trace, node, self._name)
        sampled = guess_outputs(self._model, self._trace, node, self._assume.sample)
        guesses = {value: symbolic.get(value) or declared(value) for value in node.outputs}
        return [self._guessed(value, x, sampled.get(value)) if x else None for value, x in guesses.items()]

    def _define(self, value: ir.Value, tensor: Tensor | None) -> None:
        self._trace.define(value, tensor)
        # A session reads such a value before it plans, and may then need no island.
        self._exact &= value not in self._trace.context.shape_deciders or isinstance(tensor, Known)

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
            sample = (
                (_MADE_UP_LENGTH if axis or len(guess.shape) == 1 else _MADE_UP_BATCH)
                if stated is None
                else stated
            )
            shape.append(self._assume.symbol((dim or (value, axis), stated), sample, made_up=stated is None))
            if dim:
                self._named[dim] = shape[-1]
        return Source(guess.dtype, tuple(shape))

    def _guessed(self, value: ir.Value, guess: Guess, sampled: Guess | None) -> Tensor:
        samples = sampled.shape if sampled and len(sampled.shape) == len(guess.shape) else guess.shape
        shape: list[Dim] = []
        for axis, (dim, sample) in enumerate(zip(guess.shape, samples, strict=True)):
            if isinstance(dim, int):
                shape.append(dim)
            elif dim in self._named:
                shape.append(self._named[dim])
            elif isinstance(sample, int):
                shape.append(self._assume.symbol((value, axis, sample), sample))
            else:
                shape.append(self._assume.symbol((value, axis), _MADE_UP_LENGTH, made_up=True))
                self._exact &= not value.uses()
        return Source(guess.dtype, tuple(shape))


def require_fitting_shapes(model: ir.Model, shapes: Shapes) -> None:
    _stated_sizes([value for value in model.graph.inputs if not value.is_initializer()], shapes)
