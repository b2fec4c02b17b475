"""RNN, GRU and LSTM: one GEMM projects the inputs of all steps, and one recurrence then runs the steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from onnx_ir import DataType

from onnxfuse._ir.dtypes import byte_size, compute_type
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.recurrence import Cell, Recurrence, Stage, Update
from onnxfuse._ir.scalar import Scalar, cast, constant, inside, maximum, position, select
from onnxfuse._ir.tensor import Contraction, Reader, Tensor
from onnxfuse._ops.checks import checked
from onnxfuse._ops.compose import elementwise, filled, fusion_barrier, part, positions, reshape, transpose
from onnxfuse._ops.pointwise import clamp, expm1, sigmoid, softplus, tanh
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index

# One core, or one thread block, reads all of a direction's weights at each step. Past this size it is better
# to share each step among several, as ONNX Runtime does.
_MOST_WEIGHT_BYTES = 2 * 2**20
_DIRECTIONS = {"forward": (1, 1), "reverse": (1, 0), "bidirectional": (2, 1)}  # all, and the forward ones
# With the defaults of alpha and beta, if it takes them. None stands for no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[float | None, ...]]] = {
    "relu": (lambda x: maximum(x, 0), ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (softplus, ()),
    "leakyrelu": (lambda alpha, x: select(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: select(x > alpha, x, 0), (None,)),
    "elu": (lambda alpha, x: select(x < 0, alpha * expm1(x), x), (1.0,)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (None, None)),
    "scaledtanh": (lambda alpha, beta, x: alpha * tanh(x * beta), (None, None)),
    "hardsigmoid": (lambda alpha, beta, x: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
}


def _activations(call: Call, defaults: Sequence[str]) -> Iterator[Callable[[Scalar], Scalar]]:
    names = [name.lower() for name in call.attribute("activations") or defaults]
    is_plain = call.node.op_type == "RNN"
    if is_plain and len(names) == 2:
        del names[len(defaults) :]  # its default names two, even for one direction
    call.require(len(names) == len(defaults), "its activations do not fit its gates and directions")
    call.require(_ACTIVATIONS.keys() >= set(names), "an activation is unknown")
    given = [list(call.attribute(name, ())) for name in ("activation_alpha", "activation_beta")]
    for number, name in enumerate(names):
        function, parameters = _ACTIVATIONS[name]
        for slot, default in enumerate(parameters):
            place = sum(len(_ACTIVATIONS[x][1]) > slot for x in names[:number])
            value = given[slot][place] if place < len(given[slot]) else None if is_plain else default
            # For an RNN, ONNX Runtime takes them by direction and has no defaults.
            is_agreed = value is not None and (place == number or not is_plain)
            call.require(is_agreed, "runtimes disagree on an activation's alpha or beta that is left out")
            function = partial(function, value)
        yield function


class _Layer:
    """What the three ops share. Its tensors have time first, whatever the node's layout."""

    def __init__(self, call: Call, gates: int, activations: Sequence[str]) -> None:
        self._call, self._gates, self._layout = call, gates, call.attribute("layout", 0)
        direction, self._clip = call.attribute("direction", "forward"), call.attribute("clip", math.inf)
        is_known = direction in _DIRECTIONS and self._layout in (0, 1) and self._clip > 0
        call.require(is_known, "its direction, layout or clip is malformed")
        call.require(call[0].rank == call[1].rank == call[2].rank == 3, "its inputs are not of rank 3")
        self._x = self._time_first(call[0])
        self._steps, self._batch, features = self._x.shape
        self._directions, self._forward = _DIRECTIONS[direction]
        self.units = units = call.shape_env.fixed(call[2].shape[2])
        call.require(call.attribute("hidden_size", units) == units, "its hidden_size is not its weights'")
        call.require_equal(call[1].shape, (self._directions, gates * units, features))
        call.require_equal(call[2].shape, (self._directions, gates * units, units))
        call.require(0 not in (self._steps, features, units), "it has no steps, features or units")
        self._wide = compute_type(call[0].dtype)
        call.require(
            gates * units * units * byte_size(self._wide) <= _MOST_WEIGHT_BYTES,
            f"a kernel takes at most {_MOST_WEIGHT_BYTES >> 20} MiB of recurrent weights for a direction",
        )
        self._activations = list(_activations(call, [*activations] * self._directions))
        self._operands: list[Tensor] = []
        self._lengths = self._checked_lengths()
        self._projected = self._projection()
        self._bias = self.per_unit(3, 2 * gates)

    def per_unit(self, slot: int, count: int) -> Callable[[Reader, Index, int], Scalar] | None:
        """Reads an optional input that holds `count` numbers for each unit."""
        if (x := self._call.optional(slot)) is None:
            return None
        self._call.require_equal(x.shape, (self._directions, count * self.units))
        self._operands.append(x)
        return lambda at, index, number: at(x, (index[1], number * self.units + index[3]))

    def input_of(self, at: Reader, index: Index, gate: int) -> Scalar:
        """X W + Wb."""
        time, direction, sequence, unit = index
        x = at(self._projected, (time, sequence, direction, gate * self.units + unit))
        return x + self._bias(at, index, gate) if self._bias else x

    def biased(self, at: Reader, index: Index, gate: int, product: Scalar) -> Scalar:
        """H R + Rb."""
        return product + self._bias(at, index, self._gates + gate) if self._bias else product

    def sum_of(self, at: Reader, index: Index, gate: int, product: Scalar) -> Scalar:
        return self.input_of(at, index, gate) + self.biased(at, index, gate, product)

    def activate(self, index: Index, number: int, x: Scalar, clips: bool = True) -> Scalar:
        if clips and self._clip < math.inf:
            x = clamp(x, -self._clip, self._clip)
        own = self._activations[number :: len(self._activations) // self._directions]
        first, last = own[0](x), own[-1](x)
        return first if first is last else select(inside((-index[1],)), first, last)

    def stage(self, update: Update, source: int = 0, gates: range | None = None) -> Stage:
        """Past the end of its sequence, a state stays as it is."""
        gates, lengths = gates or range(self._gates), self._lengths

        def masked(
            at: Reader, index: Index, products: Sequence[Scalar], states: Sequence[Scalar]
        ) -> Sequence[Scalar]:
            updated = update(at, index, products, states)
            if lengths is None:
                return updated
            is_live = position(index[0]) < cast(at(lengths, index[2:3]), DataType.INT64)
            return [
                x if x is old else select(is_live, x, old) for x, old in zip(updated, states, strict=True)
            ]

        weight = part(self._call[2], 1, gates.start * self.units, len(gates) * self.units)
        return Stage(source, weight, masked)

    def outputs(self, stages: Sequence[Stage], state_slots: Sequence[int], spare: int = 0) -> list[Tensor]:
        """`state_slots` are the inputs with the initial states. `spare` more pass values between stages."""
        call, dtype, shape = self._call, self._x.dtype, (self._directions, self._batch, self.units)
        zeros = filled(constant(0, dtype), dtype, shape)
        initial = [self._time_first(x) if (x := call.optional(slot)) else zeros for slot in state_slots]
        for x in initial:
            call.require_equal(x.shape, shape)
        cell = Cell(self._steps, (*initial, *[zeros] * spare), tuple(stages), self._forward)
        operands = (self._projected, *self._operands, *cell.initial, *(x.weight for x in stages))
        sequence: Tensor = Recurrence(dtype, (self._steps, *shape), cell, operands=operands)
        finals: list[Tensor] = [
            Recurrence(dtype, shape, cell, x, operands=operands) for x in range(len(initial))
        ]
        if self._lengths:
            sequence = self._zero_from(self._lengths, sequence, positions((self._steps, 1, 1, 1), 0))
            # As in ONNX Runtime, a sequence of no steps ends in zeros and not in its initial state.
            finals = [self._zero_from(self._lengths, x, positions((1,), 0)) for x in finals]
        return [
            transpose(sequence, (2, 0, 1, 3)) if self._layout else sequence,
            *map(self._time_first, finals),
        ]

    def _zero_from(self, lengths: Tensor, x: Tensor, times: Tensor) -> Tensor:
        def masked(value: Scalar, time: Scalar, length: Scalar) -> Scalar:
            return select(time < cast(length, DataType.INT64), value, 0)

        return elementwise(self._call, masked, x, times, reshape(lengths, (self._batch, 1)), shape=x.shape)

    def _time_first(self, x: Tensor) -> Tensor:
        self._call.require(x.rank == 3, "its inputs are not of rank 3")
        return transpose(x, (1, 0, 2)) if self._layout else x

    def _checked_lengths(self) -> Tensor | None:
        if (lengths := self._call.optional(4)) is not None:
            self._call.require_equal(lengths.shape, (self._batch,))
            checked(self._call, lengths, self._steps + 1, Problem.SEQUENCE_LENGTH)
            self._operands.append(lengths)
        return lengths

    def _projection(self) -> Tensor:
        x, weight = self._x, self._call[1]
        shape: tuple[Dim, ...] = (self._steps, self._batch, self._directions, self._gates * self.units)
        product = Contraction(
            x.dtype,
            shape,
            x.shape[2:],
            lambda at, index, k: at(x, index[:2] + k),
            lambda at, index, k: at(weight, index[2:] + k),
            "gemm",
            operands=(x, weight),
        )
        return fusion_barrier(elementwise(self._call, lambda y: y, product, dtype=self._wide))


@op("RNN", Kind.ANCHOR)
def rnn(call: Call) -> list[Tensor]:
    layer = _Layer(call, 1, ["tanh"])

    def update(at: Reader, index: Index, products: Sequence[Scalar], _: Sequence[Scalar]) -> list[Scalar]:
        return [layer.activate(index, 0, layer.sum_of(at, index, 0, products[0]))]

    return layer.outputs([layer.stage(update)], [5])


@op("GRU", Kind.ANCHOR)
def gru(call: Call) -> list[Tensor]:
    layer = _Layer(call, 3, ["sigmoid", "tanh"])

    def gates(at: Reader, index: Index, products: Sequence[Scalar]) -> list[Scalar]:
        return [layer.activate(index, 0, layer.sum_of(at, index, x, products[x])) for x in (0, 1)]

    def blended(at: Reader, index: Index, recurrent: Scalar, kept: Scalar, hidden: Scalar) -> Scalar:
        candidate = layer.activate(index, 1, layer.input_of(at, index, 2) + recurrent)
        return (1 - kept) * candidate + kept * hidden

    def whole(at: Reader, index: Index, products: Sequence[Scalar], states: Sequence[Scalar]) -> list[Scalar]:
        kept, reset = gates(at, index, products)
        return [blended(at, index, reset * layer.biased(at, index, 2, products[2]), kept, states[0])]

    def first(at: Reader, index: Index, products: Sequence[Scalar], states: Sequence[Scalar]) -> list[Scalar]:
        kept, reset = gates(at, index, products)
        return [states[0], kept, reset * states[0]]

    def last(at: Reader, index: Index, products: Sequence[Scalar], states: Sequence[Scalar]) -> list[Scalar]:
        return [
            blended(at, index, layer.biased(at, index, 2, products[0]), states[1], states[0]),
            *states[1:],
        ]

    if call.attribute("linear_before_reset", 0):
        return layer.outputs([layer.stage(whole)], [5])
    return layer.outputs([layer.stage(first, 0, range(2)), layer.stage(last, 2, range(2, 3))], [5], spare=2)


@op("LSTM", Kind.ANCHOR)
def lstm(call: Call) -> list[Tensor]:
    layer, is_coupled = _Layer(call, 4, ["sigmoid", "tanh", "tanh"]), call.attribute("input_forget", 0)
    peephole = layer.per_unit(7, 3)

    def update(
        at: Reader, index: Index, products: Sequence[Scalar], states: Sequence[Scalar]
    ) -> list[Scalar]:
        def gate(number: int, seen: Scalar) -> Scalar:
            total = layer.sum_of(at, index, number, products[number])
            return layer.activate(index, 0, total + peephole(at, index, number) * seen if peephole else total)

        admitted, candidate = (
            gate(0, states[1]),
            layer.activate(index, 1, layer.sum_of(at, index, 3, products[3])),
        )
        memory = (1 - admitted if is_coupled else gate(2, states[1])) * states[1] + admitted * candidate
        # ONNX Runtime clips only the gates.
        return [gate(1, memory) * layer.activate(index, 2, memory, clips=False), memory]

    return layer.outputs([layer.stage(update)], [5, 6])
