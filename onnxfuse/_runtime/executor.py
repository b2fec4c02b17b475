"""Run launch plans on a device: its arena, its weights and its compiled kernels."""

import math
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import COUNTERS, GlobalScratch, KernelCall, Sizes
from onnxfuse._codegen.weights import Weight
from onnxfuse._distributed.streamed_batch import StreamedBatch, Streams
from onnxfuse._graph.io.external_data import release_mapped_pages
from onnxfuse._ir.problems import explain_status
from onnxfuse._plan.launch_plan import Arrangement, Launch, LaunchPlan, Slot
from onnxfuse._plan.partition import Partition
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._runtime.values import dense
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import Batch, Command, Device, Located, Memory, Span
from onnxfuse._targets.compiling import compile_all
from onnxfuse._targets.cpu.runtime.device import CpuBatch
from onnxfuse._toolchain import CompileError

_MOST_PLANS, _MOST_KERNELS = 256, 4096
_WORD = np.dtype(np.uint32)
_SHARED_WORDS = {
    GlobalScratch.COUNTERS: COUNTERS,
    GlobalScratch.SECOND_COUNTERS: COUNTERS,
    GlobalScratch.STATUS: 1,
}


class UncompilableError(CompileError):
    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(next(iter(failures.values())))
        self.failures = failures  # the complaint about each kernel, by name


@dataclass(frozen=True)
class _Placed:
    """An arrangement at the arena's present address."""

    commands: list[Command]
    inputs: list[tuple[Span, ir.Value]]
    outputs: list[tuple[Span, np.dtype[Any], int]]
    checks_data: bool


@dataclass(frozen=True)
class Prepared:
    """Valid until the arena grows, which only preparing another plan can make it do."""

    plan: LaunchPlan
    placed: _Placed
    batch: Batch
    outputs: list[Located]


class Executor:
    def __init__(self, device: Device, streams: Streams | None = None) -> None:
        self.device, self.streams = device, streams
        self.kernels: dict[str, Any] = {}
        self.headroom: Headroom | None = None  # if set, runs measure it
        self.later_stages = 0  # each gets room for a plan, or a run of many would evict its own
        self._weights: dict[Weight, Memory] = {}
        self._prepared: OrderedDict[Hashable, Prepared] = OrderedDict()
        self._placed: weakref.WeakKeyDictionary[Arrangement, _Placed] = weakref.WeakKeyDictionary()
        with device.active():
            self._arena, self._arena_bytes = device.allocate(0), 0
            self._shared = {
                name: device.allocate(words * _WORD.itemsize) for name, words in _SHARED_WORDS.items()
            }
        self._status = np.zeros(1, _WORD)
        self._is_clean = False

    def prepare(self, stage: Partition, sizes: Sizes) -> Prepared:
        key = (stage, *sizes.values())
        if key in self._prepared:
            self._prepared.move_to_end(key)
            return self._prepared[key]
        try:
            self._prepared[key] = prepared = self.place(stage.plan(sizes))
        except BaseException:
            stage.forget_arrangements()  # smaller sizes would inherit room that could not be had
            raise
        if len(self._prepared) > _MOST_PLANS + self.later_stages:
            self._prepared.popitem(last=False)
        return prepared

    def place(self, plan: LaunchPlan) -> Prepared:
        arrangement = plan.arrangement
        if (placed := self._placed.get(arrangement)) is None:
            if len(self.kernels) > _MOST_KERNELS:
                self.kernels.clear()  # those that a kept plan launches live on in it
            self.load_kernels(plan.calls)
            if arrangement.arena_bytes > self._arena_bytes:
                self._grow_arena(arrangement.arena_bytes)
            placed = self._placed[arrangement] = _Placed(
                [self._command(launch, plan) for launch in arrangement.launches],
                [(self.span(slot), value) for value, slot in arrangement.inputs.items()],
                [(self.span(x.place), x.dtype.numpy(), x.shape) for x in arrangement.outputs.values()],
                any(GlobalScratch.STATUS in call.buffers for call in plan.calls),
            )
        outputs = [(span.address, dtype, plan.shapes[shape]) for span, dtype, shape in placed.outputs]
        if self.streams and any(call.transfer for call in plan.calls):
            return Prepared(plan, placed, StreamedBatch(self.streams, placed.commands, plan), outputs)
        return Prepared(plan, placed, self.device.batch(placed.commands, plan), outputs)

    def run(self, prepared: Prepared, values: Mapping[ir.Value, Any], to_host: bool) -> dict[ir.Value, Any]:
        """The results are new arrays, and no caller's address is kept."""
        plan, batch = prepared.plan, prepared.batch
        if isinstance(batch, CpuBatch):
            arrays = self._run_in_place(prepared, batch, values)
        else:
            arrays = self._run_on_copies(prepared, values, to_host)
        results = dict(zip(plan.arrangement.outputs, arrays, strict=True))
        if prepared.placed.checks_data and self._status[0]:
            raise InputError(explain_status(int(self._status[0])))
        self._is_clean = True
        for value, array in plan.known.items():
            results[value] = array.copy()
        return results

    def _run_on_copies(self, prepared: Prepared, values: Mapping[ir.Value, Any], to_host: bool) -> list[Any]:
        self.start(prepared, values)
        if self.headroom is None:
            prepared.batch.run()
        else:
            self._run_watched(prepared, self.headroom)
        self._read_status(prepared)
        return self.device.read(prepared.outputs, to_host)

    def _run_in_place(self, prepared: Prepared, batch: CpuBatch, values: Mapping[ir.Value, Any]) -> list[Any]:
        """The kernels read the caller's arrays, and write those that are returned."""
        self._clean()
        arrays = {span: dense(values[value]) for span, value in prepared.placed.inputs}
        spans = [span for span, *_ in prepared.placed.outputs]
        made = {}
        for number, (span, (_, dtype, shape)) in enumerate(zip(spans, prepared.outputs, strict=True)):
            if span.measure is not None and span not in arrays:
                made[number] = arrays[span] = np.empty(shape, dtype)
        batch.run(arrays.items())
        self._read_status(prepared)

        def copied(number: int) -> Any:
            """An input, a weight or another result, perhaps in a new shape."""
            address, dtype, shape = prepared.outputs[number]
            address = arrays[spans[number]].ctypes.data if spans[number] in arrays else address
            return self.device.read([(address, dtype, shape)], to_host=True)[0]

        return [made[number] if number in made else copied(number) for number in range(len(spans))]

    def _read_status(self, prepared: Prepared) -> None:
        if prepared.placed.checks_data:
            self.device.read_into(self._shared[GlobalScratch.STATUS].address, self._status)

    def start(self, prepared: Prepared, values: Mapping[ir.Value, Any]) -> None:
        """All that must come before the first launch."""
        self._clean()
        self.device.write([(span.address, values[value]) for span, value in prepared.placed.inputs])

    def _clean(self) -> None:
        if not self._is_clean:
            self.device.write(
                [(x.address, np.zeros(_SHARED_WORDS[name], _WORD)) for name, x in self._shared.items()]
            )
        self._is_clean = False  # until a run has ended well

    def spoil_arena(self) -> None:
        """With NaN, so that a kernel which fails to write is not saved by what an earlier one left."""
        self.device.write([(self._arena.address, np.full(self._arena_bytes, 0xFF, np.uint8))])
        self.device.synchronize()

    def read_slot(self, slot: Slot, plan: LaunchPlan, dtype: np.dtype[Any]) -> np.ndarray:
        located = self.span(slot).address, dtype, (plan.nbytes[slot.measure] // dtype.itemsize,)
        (array,) = self.device.read([located], to_host=True)
        return array

    def load_kernels(self, calls: Iterable[KernelCall]) -> None:
        missing = {
            call.code.name: call for call in calls if not call.transfer and call.code.name not in self.kernels
        }
        if not missing:
            return
        failures, sources = {}, {name: call.code.source for name, call in missing.items()}
        for name, compiled in compile_all(self.device.target, sources).items():
            if isinstance(compiled, CompileError):
                failures[name] = str(compiled)
            else:
                self.kernels[name] = self.device.load(name, compiled, missing[name].shared_bytes)
        if failures:
            raise UncompilableError(failures)

    def span(self, place: Slot | Weight | GlobalScratch, writable: bool = False) -> Span:
        if isinstance(place, Slot):
            return Span(self._arena.address + place.offset, writable=writable, measure=place.measure)
        if isinstance(place, GlobalScratch):
            return Span(self._shared[place].address, _SHARED_WORDS[place] * _WORD.itemsize, True)
        if (memory := self._weights.get(place)) is None:
            memory, array = self.device.allocate(place.nbytes), place.array()
            self.device.write([(memory.address, array)])
            self.device.synchronize()
            self._weights[place] = memory
            release_mapped_pages()
        return Span(memory.address, place.nbytes)

    def _run_watched(self, prepared: Prepared, headroom: Headroom) -> None:
        """A launch at a time, since the arena reuses a tensor's slot after its last reader."""
        plan = prepared.plan
        for launch, command in zip(plan.arrangement.launches, prepared.placed.commands, strict=True):
            self.device.batch([command], plan).run()
            for x in launch.narrowed:
                headroom.include(x.name, self.read_slot(x.slot, plan, x.dtype.numpy()))

    def _grow_arena(self, nbytes: int) -> None:
        # With room to spare, since a decoder asks for a little more now and then.
        nbytes = max(nbytes, math.ceil(self._arena_bytes * 1.25))
        self._prepared.clear()
        self._placed.clear()
        self._arena, self._arena_bytes = self.device.allocate(0), 0
        self._arena, self._arena_bytes = self.device.allocate(nbytes), nbytes

    def _command(self, launch: Launch, plan: LaunchPlan) -> Command:
        buffers = tuple(self.span(x, isinstance(x, Slot) and x in launch.writes) for x in launch.places)
        call = plan.calls[launch.call]
        kernel = None if call.transfer else self.kernels[call.code.name]
        return Command(kernel, launch.call, buffers, tuple(map(self.span, launch.claims)))
