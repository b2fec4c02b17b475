"""Emits the accumulator states of reductions."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxfuse._codegen.reduce_passes import Accumulation
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.tensor import identity_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.printer import TYPES, literal

COMBINERS = {"add": "Sum", "mul": "Product", "max": "Max", "min": "Min"}


class State(NamedTuple):
    name: str
    type: str
    identity: str
    combiner: str
    result: str


def state_of(accumulation: Accumulation) -> State:
    reduction, name = accumulation.reduction, f"partial{accumulation.number}"
    element = TYPES[reduction.value.dtype]
    if accumulation.is_welford:
        return State(
            name=name,
            type=f"Welford<{element}>",
            identity=f"Welford<{element}>{{}}",
            combiner="WelfordCombine()",
            result=f"{name}.m2",
        )
    identity = literal(identity_of(reduction.combine, reduction.value.dtype))
    return State(
        name=name, type=element, identity=identity, combiner=f"{COMBINERS[reduction.combine]}()", result=name
    )


def accumulate(emitter: ExprEmitter, accumulation: Accumulation, owner: str = "") -> None:
    state, term = state_of(accumulation), emitter.value(accumulation.value)
    name = owner + state.name
    if accumulation.is_welford:
        emitter.for_each_lane(f"{name}.accumulate({term});")
    else:
        emitter.for_each_lane(f"{name} = {state.combiner}({name}, {term});")


class JointState:
    """Several reductions packed in one struct `State`, which blocks exchange. A thread's is `state`."""

    def __init__(self, accumulations: Sequence[Accumulation]) -> None:
        # Widest first and explicitly padded, so that no byte of a state is left unwritten.
        self.accumulations = sorted(accumulations, key=lambda x: -byte_size(x.value.dtype))
        widths = [byte_size(x.value.dtype) for x in accumulations]
        used = sum(width * (3 if x.is_welford else 1) for width, x in zip(widths, accumulations, strict=True))
        self._alignment = max([4, *widths])
        self._padding = -used % self._alignment
        self.nbytes = used + self._padding

    def declarations(self, builder: KernelBuilder) -> list[str]:
        """Declares `State`, `identity`, `combine_op` and the scratch buffer `states`."""
        states = list(map(state_of, self.accumulations))
        both = ", ".join(f"{x.combiner}(a.{x.name}, b.{x.name})" for x in states)
        members = [f"{x.type} {x.name};" for x in states]
        if self._padding:
            members.append(f"u8 padding[{self._padding}];")
        return [
            f"struct alignas({self._alignment}) State {{ {' '.join(members)} }};",
            f"const State identity = {{{', '.join(x.identity for x in states)}}};",
            *functor("combine_op", "State a, State b", [f"return {{{both}}};"], "State"),
            f"State* const states = reinterpret_cast<State*>({builder.scratch('state_bytes', 'u8')});",
        ]

    def accumulate(self, emitter: ExprEmitter) -> None:
        for accumulation in self.accumulations:
            accumulate(emitter, accumulation, "state.")

    def bind_results(self, emitter: ExprEmitter) -> None:
        for accumulation in self.accumulations:
            emitter.bind(
                accumulation.reduction.result, f"state.{state_of(accumulation).result}", varying=False
            )
