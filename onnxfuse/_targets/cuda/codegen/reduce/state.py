"""The running states of folds, in CUDA."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxfuse._codegen.reduce_passes import Accumulation
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.tensor import identity_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.printer import TYPES, literal

COMBINERS = {"add": "Sum", "mul": "Product", "max": "Largest", "min": "Smallest"}


class State(NamedTuple):
    name: str
    type: str
    start: str
    combiner: str
    result: str


def state_of(accumulation: Accumulation) -> State:
    fold, name = accumulation.fold, f"part{accumulation.number}"
    element = TYPES[fold.value.dtype]
    if accumulation.is_welford:
        return State(name, f"Moments<{element}>", f"Moments<{element}>{{}}", "Pooled()", f"{name}.squares")
    start = literal(identity_of(fold.combine, fold.value.dtype))
    return State(name, element, start, f"{COMBINERS[fold.combine]}()", name)


def include(emitter: ExprEmitter, accumulation: Accumulation, owner: str = "") -> None:
    state, term = state_of(accumulation), emitter.value(accumulation.term)
    name = owner + state.name
    if accumulation.is_welford:
        emitter.for_each_lane(f"{name}.include({term});")
    else:
        emitter.for_each_lane(f"{name} = {state.combiner}({name}, {term});")


class JointState:
    """Several folds as one value of the type `State`, for blocks to hand on. Code calls its own `state`."""

    def __init__(self, accumulations: Sequence[Accumulation]) -> None:
        # Widest first and filled up by hand, so that no byte of a state is left unwritten.
        self.accumulations = sorted(accumulations, key=lambda x: -byte_size(x.term.dtype))
        widths = [byte_size(x.term.dtype) for x in accumulations]
        used = sum(width * (3 if x.is_welford else 1) for width, x in zip(widths, accumulations, strict=True))
        self._alignment = max([4, *widths])
        self._filler = -used % self._alignment
        self.nbytes = used + self._filler

    def declarations(self, builder: KernelBuilder) -> list[str]:
        """Of `State`, `start`, `combined`, and the workspace `states`."""
        states = list(map(state_of, self.accumulations))
        both = ", ".join(f"{x.combiner}(a.{x.name}, b.{x.name})" for x in states)
        members = [f"{x.type} {x.name};" for x in states] + [f"u8 filler[{self._filler}];"] * bool(
            self._filler
        )
        return [
            f"struct alignas({self._alignment}) State {{ {' '.join(members)} }};",
            f"const State start = {{{', '.join(x.start for x in states)}}};",
            *hook("combined", "State a, State b", [f"return {{{both}}};"], "State"),
            f"State* const states = reinterpret_cast<State*>({builder.workspace('state_bytes', 'u8')});",
        ]

    def include(self, emitter: ExprEmitter) -> None:
        for accumulation in self.accumulations:
            include(emitter, accumulation, "state.")

    def bind_results(self, emitter: ExprEmitter) -> None:
        for accumulation in self.accumulations:
            emitter.bind(accumulation.fold.result, f"state.{state_of(accumulation).result}", varying=False)
