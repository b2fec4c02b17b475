"""Trace a whole model before any input is seen, at stated or made-up sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.constants import constant_values
from onnxfuse._graph.infer import Guess, declared, guess_outputs
from onnxfuse._graph.trace import Context, Trace, context_of
from onnxfuse._ops.tensor import Source, Tensor
from onnxfuse._symbolic.assumptions import Assumptions
from onnxfuse._symbolic.expression import Dim

# What a symbolic dimension is taken to be: a batch on the first axis, a length on any other.
_MADE_UP_BATCH, _MADE_UP_LENGTH = 1, 128

Shapes = Mapping[str, Sequence[int]]


@dataclass
class AssumedTrace:
    trace: Trace
    shapes: dict[str, list[int]]  # of the inputs
    exact: bool  # no shape had to be guessed


def default_context(model: ir.Model) -> Context:
    """The model with every overridable initializer at its default."""
    defaults = {value: value.const_value for value in model.graph.inputs if value.const_value is not None}
    return context_of(model, {**constant_values(model), **defaults})


def assumed_trace(model: ir.Model, context: Context, shapes: Shapes) -> AssumedTrace:
    inputs = [value for value in model.graph.inputs if value not in context.constants]
    stated = _stated_sizes(inputs, shapes)
    assume = Assumptions()
    return assume.settle(lambda: _Tracer(model, context, assume, stated, shapes).run(inputs))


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
        assume: Assumptions,
        stated: Mapping[str, int],
        shapes: Shapes,
    ) -> None:
        self._model, self._assume, self._stated, self._shapes = model, assume, stated, shapes
        self._trace = Trace(context, assume, outside=lambda _: None)
        self._named: dict[str, Dim] = {}
        self._exact = True

    def run(self, inputs: Sequence[ir.Value]) -> AssumedTrace:
        trace = self._trace
        for value in inputs:
            self._define(value, self._input(value))
        for node in trace.context.nodes:
            if not trace.add(node):
                symbolic = guess_outputs(self._model, trace, node, self._name)
                sampled = guess_outputs(self._model, trace, node, self._assume.sample)
                for value in node.outputs:
                    guess = symbolic.get(value) or declared(value)
                    self._define(value, self._guessed(value, guess, sampled.get(value)) if guess else None)
                    self._exact &= guess is not None or not value.uses()
        shapes = {
            value.name or "": list(map(self._assume.sample, tensor.shape))
            for value in inputs
            if (tensor := trace.find(value))
        }
        return AssumedTrace(trace, shapes, self._exact and len(shapes) == len(inputs))

    def _define(self, value: ir.Value, tensor: Tensor | None) -> None:
        self._trace.define(value, tensor)
        # A session reads such a value before it plans, and may then need no island.
        self._exact &= value not in self._trace.context.shape_deciders

    def _name(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        self._named[repr(size)] = size
        return repr(size)

    def _input(self, value: ir.Value) -> Tensor | None:
        guess, given = declared(value), self._shapes.get(value.name or "")
        if guess is None and given is not None and isinstance(value.type, ir.TensorType):
            guess = Guess(value.type.dtype, [None] * len(given))
        if guess is None:
            return None
        shape: list[Dim] = []
        for axis, dim in enumerate(guess.shape):
            if isinstance(dim, int):
                shape.append(dim)
                continue
            stated = self._stated.get(dim or "") if given is None else given[axis]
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
