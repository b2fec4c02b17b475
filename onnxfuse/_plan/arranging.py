"""Makes a stage's launch plans, with a new arrangement only when no earlier one will do."""

import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import Buffer, Choice, GlobalScratch, KernelCall, Sizes
from onnxfuse._codegen.weights import Weight
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.real_sizes import value_at
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._lowering.collectives.ring import Stream
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._plan.dedup import Twins
from onnxfuse._plan.launch_plan import Arrangement, Launch, LaunchPlan, Narrowed, Result, Slot
from onnxfuse._plan.passes.layout import Layout
from onnxfuse._plan.passes.memory import lay_out_arena
from onnxfuse._plan.passes.precision import KernelPrecision
from onnxfuse._plan.passes.streams import Use, waits_of
from onnxfuse._symbolic.expression import Dim, Expr, evaluate

_MOST_ARRANGEMENTS = 64
# A buffer that has been seen to grow, as a decoder's cache does, gets room for more: a quarter, or if it is
# small, up to seven times itself.
_SMALL_BYTES = 2**18

_Item = TypeVar("_Item")


@dataclass
class Step:
    kernel: Kernel
    twins: Twins
    tensors: dict[Tensor, Tensor]  # its own, for each that the calls of its twins name
    fused_op: FusedOp | None
    nodes: Sequence[ir.Node]  # the fused op's, or one that is in none
    narrowed: dict[Tensor, str]  # with their names
    stream: Stream
    ring: FusedOp | None  # the windowed op whose steps it overlaps
    precision: KernelPrecision


class Arranger:
    """`owner` gives the tensor whose memory another one uses, or else that one itself."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Mapping[ir.Value, Tensor | None],
        results: Mapping[ir.Value, Tensor],
        layout: Layout,
        owner: Callable[[Tensor], Tensor],
    ) -> None:
        self._steps, self._inputs, self._layout, self._owner = steps, inputs, layout, owner
        self.twins = list(dict.fromkeys(step.twins for step in steps))
        self._known = {value: x for value, x in results.items() if isinstance(x, ShapeTensor)}
        self._results = {value: x for value, x in results.items() if value not in self._known}
        self._shapes = _numbered(x.shape for x in self._results.values())
        tensors = [x for step in steps for x in (*step.kernel.inputs, *step.kernel.outputs)]
        owners = (x for x in map(owner, [*tensors, *self._results.values()]) if x not in layout.weights)
        self._byte_counts: dict[Tensor, Dim] = {
            x: x.size * byte_size(layout.layouts[x].dtype) for x in owners
        }
        self._measures = _numbered(self._byte_counts.values())
        self.arrangements: OrderedDict[Hashable, Arrangement] = OrderedDict()

    def plan(self, sizes: Sizes, forced: Mapping[Twins, Choice]) -> LaunchPlan:
        groups = [x.generator.calls(sizes, forced[x]) if x in forced else x.calls(sizes) for x in self.twins]
        calls = list(itertools.chain(*groups))
        nbytes = [evaluate(x, sizes) for x in self._measures]
        nbytes += [count for call in calls for count in call.workspaces.values()]
        key = (*map(len, groups), *((call.code.name, call.buffers) for call in calls))
        arrangement = self.arrangements.pop(key, None)
        if arrangement is None:
            arrangement = self._arrange(groups, nbytes)
        elif not all(map(operator.le, nbytes, arrangement.room)):
            arrangement = self._arrange(groups, list(map(_with_room_to_grow, nbytes, arrangement.room)))
        self.arrangements[key] = arrangement
        if len(self.arrangements) > _MOST_ARRANGEMENTS:
            self.arrangements.popitem(last=False)
        shapes = [tuple([evaluate(size, sizes) for size in shape]) for shape in self._shapes]
        known = {value: _evaluated(tensor, sizes) for value, tensor in self._known.items()}
        return LaunchPlan(arrangement, calls, nbytes, shapes, known)

    def _arrange(self, groups: Sequence[Sequence[KernelCall]], room: list[int]) -> Arrangement:
        calls = list(itertools.chain(*groups))
        firsts = itertools.accumulate(map(len, groups), initial=0)
        calls_of = {
            x: range(first, first + len(group))
            for x, group, first in zip(self.twins, groups, firsts, strict=False)
        }
        measures: dict[Hashable, int] = {x: self._measures[count] for x, count in self._byte_counts.items()}
        workspaces = _numbered(
            (number, name) for number, call in enumerate(calls) for name in call.workspaces
        )

        launched = [
            (place, number) for place, step in enumerate(self._steps) for number in calls_of[step.twins]
        ]
        buffers = [[self._resolved(place, x) for x in calls[number].buffers] for place, number in launched]
        for place, number in launched:
            for name in calls[number].workspaces:
                measures[place, name] = len(self._measures) + workspaces[number, name]
        steps = [self._steps[place] for place, _ in launched]
        uses = [[x for x in own if x in measures] for own in buffers]
        kept = [x for x in map(self._owner, self._results.values()) if x in measures]
        needed = set(itertools.chain(*uses, kept))
        inputs = {value: tensor for value, tensor in self._inputs.items() if tensor in needed}
        sizes = {x: room[measure] for x, measure in measures.items()}
        offsets, arena_bytes = lay_out_arena(
            sizes, _held_through_rings(steps, uses), list(inputs.values()), kept
        )
        slots = {x: Slot(offset, measures[x]) for x, offset in offsets.items()}

        def place_of(buffer: Hashable) -> Slot | Weight:
            return (
                self._layout.weights[buffer]
                if isinstance(buffer, Tensor) and buffer not in slots
                else slots[buffer]
            )

        launches, claimed = [], set[Hashable](inputs.values())
        all_waits = waits_of(map(self._use, steps)) if any(x.ring for x in steps) else itertools.repeat(())
        for (place, number), own, used, waits in zip(launched, buffers, uses, all_waits, strict=False):
            step = self._steps[place]
            places = tuple(x if isinstance(x, GlobalScratch) else place_of(x) for x in own)
            writes = frozenset(
                slots[x] for x in used if not isinstance(x, Tensor) or x in step.kernel.outputs
            )
            narrowed = tuple(
                Narrowed(name, slots[owner], self._layout.layouts[x].dtype)
                for x, name in step.narrowed.items()
                if (owner := self._owner(x)) in used
            )
            claims = tuple(slots[x] for x in used if x not in claimed)
            launches.append(Launch(place, number, places, writes, claims, narrowed, step.stream, waits))
            claimed.update(used)
        outputs = {
            value: Result(place_of(self._owner(x)), x.dtype, self._shapes[x.shape])
            for value, x in self._results.items()
        }
        return Arrangement(
            launches, arena_bytes, room, {value: slots[x] for value, x in inputs.items()}, outputs
        )

    def _resolved(self, place: int, buffer: Buffer) -> Hashable:
        if isinstance(buffer, Tensor):
            return self._owner(self._steps[place].tensors[buffer])
        if buffer is GlobalScratch.COUNTERS and self._steps[place].stream == Stream.SECOND:
            return GlobalScratch.SECOND_COUNTERS
        return (place, buffer) if isinstance(buffer, str) else buffer

    def _use(self, step: Step) -> Use:
        return Use(step.stream, step.ring, list(map(self._owner, step.kernel.inputs)), step.kernel.outputs)


def _held_through_rings(steps: Sequence[Step], uses: Sequence[list[Hashable]]) -> list[list[Hashable]]:
    """A ring's launches overlap, so each holds the buffers of them all."""
    held: dict[FusedOp | None, list[Hashable]] = defaultdict(list)
    for step, used in zip(steps, uses, strict=True):
        held[step.ring] += used if step.ring else ()
    return [held[step.ring] or used for step, used in zip(steps, uses, strict=True)]


def _numbered(items: Iterable[_Item]) -> dict[_Item, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _with_room_to_grow(nbytes: int, room: int) -> int:
    return room if nbytes <= room else nbytes + max(nbytes // 4, min(7 * nbytes, _SMALL_BYTES))


def _evaluated(tensor: ShapeTensor, sizes: Sizes) -> np.ndarray:
    elements = [
        evaluate(x, sizes) if isinstance(x, Expr) else value_at(x, sizes) if isinstance(x, Scalar) else x
        for x in tensor.values
    ]
    return np.array(elements, tensor.dtype.numpy()).reshape([evaluate(size, sizes) for size in tensor.shape])
