"""Links a plan's steps, for one choice of variants, into commands over a table of buffers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from onnxfuse._codegen.weights import Weight
from onnxfuse._plan_ir.launches import BoundVariant, BufferRef, GlobalScratch
from onnxfuse._plan_ir.plan import BufferKind, ExecutionPlan, Step, Stream
from onnxfuse._runtime.loader import Loader
from onnxfuse._runtime.workspace import COUNTER_BYTES, COUNTER_OFFSETS, STATUS_OFFSET, WORD
from onnxfuse._target_api.device import Command, CommandList

# The table has the plan's buffers, then these, and then the variants' scratch buffers.
_HEADER: dict[Hashable, tuple[int, int]] = {
    **{stream: (offset, COUNTER_BYTES) for stream, offset in COUNTER_OFFSETS.items()},
    GlobalScratch.STATUS: (STATUS_OFFSET, WORD.itemsize),
}
HEADER_NBYTES = [nbytes for _, nbytes in _HEADER.values()]


@dataclass(frozen=True)
class LinkedPlan:
    commands: list[Command]
    command_list: CommandList
    fixed: np.ndarray  # for each buffer, a weight's address or an offset in the workspace's header
    in_workspace: np.ndarray  # for each buffer, 1 or 0
    scratch: list[tuple[Stream, int]]  # the dispatches whose scratch buffers end the table
    checks_data: bool


def link(
    plan: ExecutionPlan,
    variants: Sequence[BoundVariant],
    weights: Mapping[int, Weight],
    loader: Loader,
    command_list: Callable[[Sequence[Command]], CommandList],
) -> LinkedPlan:
    """`variants` has one for each dispatch. Only the weights that their launches take are loaded."""
    taken = [{x for launch in own.launches for x in launch.buffers if isinstance(x, int)} for own in variants]
    used = {step.buffers[x] for step in plan.steps for x in taken[step.dispatch]}
    used |= {x.buffer for x in plan.outputs if x.buffer is not None}
    needed = {number: weight for number, weight in weights.items() if number in used}
    loader.load((launch for x in variants for launch in x.launches), needed.values())
    scratch = sorted({(x.stream, x.dispatch) for x in plan.steps if variants[x.dispatch].scratch_bytes})
    names = [(*user, name) for user in scratch for name, _ in variants[user[1]].variant.scratch]
    places = {key: place for place, key in enumerate([*_HEADER, *names], len(plan.buffers))}

    def place_of(step: Step, buffer: BufferRef) -> int:
        if isinstance(buffer, int):
            return step.buffers[buffer]
        if isinstance(buffer, str):
            return places[step.stream, step.dispatch, buffer]
        return places[step.stream if buffer is GlobalScratch.COUNTERS else buffer]

    firsts = list(accumulate((len(x.launches) for x in variants), initial=0))
    temporaries = {number for number, x in enumerate(plan.buffers) if x.kind == BufferKind.TEMPORARY}
    undefined = temporaries | {x.buffer for x in plan.outputs if x.buffer is not None}
    undefined -= {x.buffer for x in plan.inputs} | weights.keys()
    constant = frozenset(weights)
    commands: list[Command] = []
    ends: list[int] = []  # the last command of each step
    for number, step in enumerate(plan.steps):
        variant, waits = variants[step.dispatch], tuple(ends[x] for x in step.waits)
        undefined.update(place_of(step, name) for name, _ in variant.variant.scratch)
        for place, launch in enumerate(variant.launches, firsts[step.dispatch]):
            buffers = tuple([place_of(step, x) for x in launch.buffers])
            command = Command(
                step=number,
                kernel=loader.kernels[launch.name] if launch.kernel else None,
                launch=place,
                buffers=buffers,
                writes=frozenset([x for x in buffers if x in step.writes or x >= len(plan.buffers)]),
                weights=constant,
                defines=tuple(undefined.intersection(buffers)),
                stream=step.stream,
                waits=waits,
            )
            commands.append(command)
            undefined.difference_update(buffers)
            waits = ()
        ends.append(len(commands) - 1)

    fixed, in_workspace = np.zeros((2, len(plan.buffers) + len(places)), np.uint64)
    in_workspace[[*temporaries, *places.values()]] = 1
    for key, (offset, _) in _HEADER.items():
        fixed[places[key]] = offset
    for number, weight in needed.items():
        fixed[number] = loader.weights[weight].address
    checks_data = any(places[GlobalScratch.STATUS] in x.buffers for x in commands)
    return LinkedPlan(commands, command_list(commands), fixed, in_workspace, scratch, checks_data)
