"""A plan on a device. Binding it to new input sizes only evaluates expressions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxfuse._codegen.weights import Weight
from onnxfuse._plan_ir.host_expr import Evaluator, HostExpr, Sizes, round_up
from onnxfuse._plan_ir.launches import BoundVariant, Dispatch, Launch
from onnxfuse._plan_ir.plan import ALIGNMENT, BufferKind, ExecutionPlan, InputSpec, Stream
from onnxfuse._runtime.linker import HEADER_NBYTES, LinkedPlan, link
from onnxfuse._runtime.loader import Loader
from onnxfuse._runtime.workspace import HEADER_BYTES
from onnxfuse._support.caches import LruCache
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import Addresses, ArraySpec, BoundCommands, Command, CommandList, Located
from onnxfuse._target_api.host_memory import out_of_memory

_MOST_BINDINGS, _MOST_LINKED = 256, 64
_MOST_BYTES = 2**62
# Given a dispatch's number and sizes that none of its rules covers, the dispatch with a rule for them.
Specialize = Callable[[int, Sizes], Dispatch]


class Backend(NamedTuple):
    """What executables need of their session."""

    loader: Loader
    command_list: Callable[[Sequence[Command]], CommandList]
    build_lock: AbstractContextManager[Any]


class Placement(NamedTuple):
    """Where a run's buffers lie. It follows from `given` and `workspace`, and is never changed."""

    given: list[int | None]  # the address of each of the interface's buffers, or None to stage it
    workspace: int  # its address
    workspace_bytes: int  # with the staged buffers
    addresses: Addresses  # of every buffer
    staged_inputs: list[tuple[int, int]]  # each one's address, and its place among the interface's inputs
    copied_outputs: list[int]  # those that are staged, or that repeat an input, a weight or another output
    copied_from: list[Located]


@dataclass(slots=True)
class Binding:
    """A plan at concrete sizes. It holds no memory of a run's, so concurrent runs share it."""

    interface: "Interface"
    sizes: Sizes
    linked: LinkedPlan
    launches: list[Launch[int]]
    commands: BoundCommands
    nbytes: list[int]  # of each buffer
    offsets: np.ndarray  # of each buffer in the workspace, or else its address
    workspace_bytes: int
    outputs: list[ArraySpec]
    owned_outputs: list[ArraySpec]  # those that have a buffer to themselves
    host_outputs: dict[int, np.ndarray]
    placement: Placement | None = None  # of the latest run, which the next one often repeats


class Interface:
    """Which of a plan's inputs and outputs have a buffer that a run must give an address."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan = plan
        self.inputs = [number for number, x in enumerate(plan.inputs) if x.buffer is not None]
        stored = [(number, x.buffer) for number, x in enumerate(plan.outputs) if x.buffer is not None]
        owners: dict[int, int] = {}  # the first output in each output buffer
        for number, buffer in stored:
            if plan.buffers[buffer].kind == BufferKind.OUTPUT:
                owners.setdefault(buffer, number)
        self.outputs = list(owners.values())
        self.repeats = [(number, buffer) for number, buffer in stored if owners.get(buffer) != number]
        # An output that kernels update in an input's buffer, with that input's place among the interface's.
        written = {buffer for step in plan.steps for buffer in step.writes}
        places = {plan.inputs[number].buffer: place for place, number in enumerate(self.inputs)}
        # A view of it has another shape, so it is copied out as any other repeat is.
        self.updates = {
            number: places[x]
            for number, x in self.repeats
            if x in written
            and x in places
            and plan.outputs[number].shape == plan.inputs[self.inputs[places[x]]].shape
        }
        self.buffers = [*(x.buffer for x in plan.inputs if x.buffer is not None), *owners]
        self.buffer_array = np.array(self.buffers, np.intp)


class Executable:
    """Without `specialize`, the plan's own rules must cover the sizes that it meets."""

    def __init__(
        self,
        plan: ExecutionPlan,
        weights: Mapping[int, Weight],
        backend: Backend,
        specialize: Specialize | None = None,
    ) -> None:
        self.plan, self._weights, self._backend, self._specialize = plan, weights, backend, specialize
        self._interface, self._dispatches = Interface(plan), list(plan.dispatches)
        self._latest: list[tuple[list[int], BoundVariant] | None] = [None] * len(plan.dispatches)
        self._linked: LruCache[Hashable, LinkedPlan] = LruCache(_MOST_LINKED)
        self.bindings: LruCache[Hashable, Binding] = LruCache(_MOST_BINDINGS)

        # Layers share their sizes and offsets, so each distinct expression gets one place.
        places: dict[HostExpr, int] = {}

        def placed(expressions: Sequence[HostExpr]) -> list[int]:
            return [places.setdefault(x, len(places)) for x in expressions]

        offsets = [HEADER_BYTES + x.offset if x.kind == BufferKind.TEMPORARY else 0 for x in plan.buffers]
        self._offsets = np.array(placed(offsets), np.intp)
        self._nbytes = placed([x.nbytes for x in plan.buffers])
        (self._end,) = placed([HEADER_BYTES + plan.temporary_bytes])
        self._addressed = len(places)  # the values so far are all counts of bytes
        specs = {(x.dtype, x.shape): None for x in plan.outputs}
        self._specs = [(dtype.numpy(), placed(shape)) for dtype, shape in specs]
        numbers = {spec: number for number, spec in enumerate(specs)}
        self._output_specs = [numbers[x.dtype, x.shape] for x in plan.outputs]
        self._host_outputs = {
            number: placed(x.elements) for number, x in enumerate(plan.outputs) if x.buffer is None
        }
        self._evaluate = Evaluator(places)

    def bind(self, specs: tuple[InputSpec, ...]) -> Binding | None:
        """None if the plan does not suit these inputs."""
        if (binding := self.bindings.get(specs)) is None and (
            sizes := self.plan.sizes_for(specs)
        ) is not None:
            binding = self.bindings[specs] = self.at(sizes)
        return binding

    def at(self, sizes: Sizes) -> Binding:
        values = self._evaluate(sizes)
        if (largest := max(values[: self._addressed])) > _MOST_BYTES:
            raise out_of_memory(largest)
        variants = [self._variant(number, sizes) for number in range(len(self._dispatches))]
        linked, launches = self._link(variants), [launch for x in variants for launch in x.launches]
        scratch_offsets, scratch_bytes, end = _scratch_layout(linked, variants, values[self._end])
        offsets = linked.fixed.copy()
        offsets[: len(self._offsets)] += np.array(values[: self._addressed], np.uint64)[self._offsets]
        offsets[len(offsets) - len(scratch_offsets) :] = scratch_offsets
        nbytes = [*map(values.__getitem__, self._nbytes), *HEADER_NBYTES, *scratch_bytes]
        specs = [(dtype, tuple([values[x] for x in shape])) for dtype, shape in self._specs]
        outputs = [specs[x] for x in self._output_specs]
        return Binding(
            interface=self._interface,
            sizes=sizes,
            linked=linked,
            launches=launches,
            commands=linked.command_list.bind(launches, nbytes),
            nbytes=nbytes,
            offsets=offsets,
            workspace_bytes=end,
            outputs=outputs,
            owned_outputs=[outputs[x] for x in self._interface.outputs],
            host_outputs={
                number: _host_array([values[x] for x in elements], *outputs[number])
                for number, elements in self._host_outputs.items()
            },
        )

    def _variant(self, number: int, sizes: Sizes) -> BoundVariant:
        dispatch, latest = self._dispatches[number], self._latest[number]
        # Most of a decoder's kernels ignore the one size that changes from step to step.
        own = [sizes[name] for name in dispatch.symbols]
        if latest is None or latest[0] != own:
            if (variant := dispatch.select(sizes)) is None and self._specialize:
                with self._backend.build_lock:
                    dispatch = self._dispatches[number] = self._specialize(number, sizes)
                variant = dispatch.select(sizes)
            if variant is None:
                raise InputError(f"the plan has no variant of its {dispatch.kind} kernel for these sizes")
            latest = self._latest[number] = own, variant.at(sizes)
        return latest[1]

    def _link(self, variants: Sequence[BoundVariant]) -> LinkedPlan:
        key, (loader, command_list, lock) = tuple([x.variant.linkage for x in variants]), self._backend
        if (linked := self._linked.get(key)) is None:
            with lock:
                linked = self._linked[key] = link(self.plan, variants, self._weights, loader, command_list)
        return linked


def _host_array(elements: list[int], dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.array(elements, dtype).reshape(shape)
    except ValueError as error:  # even an empty array's other axes must have a product that fits
        raise InputError(f"a result's shape, {list(shape)}, is too large for an array") from error


def _scratch_layout(
    linked: LinkedPlan, variants: Sequence[BoundVariant], start: int
) -> tuple[list[int], list[int], int]:
    """The offsets and sizes of the scratch buffers, and their end. The steps of a stream share them."""
    offsets, nbytes, end, current = list[int](), list[int](), start, Stream.MAIN
    for stream, dispatch in linked.scratch:
        if stream != current:
            start, current = end, stream
        offset = start
        for size in variants[dispatch].scratch_bytes:
            offsets.append(offset)
            nbytes.append(size)
            offset += round_up(size, ALIGNMENT)
        end = max(end, offset)
    return offsets, nbytes, end
