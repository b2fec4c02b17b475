"""The values that a run really had between its kernels, for finding the one that is wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import Sizes, TensorLayout
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.passes.constants import Constants
from onnxfuse._ir.tensor import Tensor
from onnxfuse._plan.launch_plan import LaunchPlan, Slot
from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program
from onnxfuse._runtime.engine import Engine
from onnxfuse._runtime.executor import Executor
from onnxfuse._runtime.values import on_host
from onnxfuse._symbolic.expression import Dim, evaluate

_MOST_TRIPS = 16  # that are kept of one body: the first ones, and the last


@dataclass
class Observation:
    """Of one run of `graph`, which is the main graph or a body of `model`, whose fused ops are expanded."""

    model: ir.Model
    graph: ir.Graph
    fused_ops: Sequence[FusedOp]
    constants: Constants
    values: dict[ir.Value, Any]  # on the host, each in its own type
    traced: set[ir.Value] = field(default_factory=set)  # those of them that a stage made, and no island
    shapes: dict[ir.Value, tuple[Dim, ...]] = field(default_factory=dict)  # as the kernels know them
    schedules: dict[ir.Value, str] = field(default_factory=dict)  # of the kernel that wrote each

    def add(self, executor: Executor, stage: Partition, sizes: Sizes) -> None:
        """Runs the stage again a launch at a time, since the arena reuses a slot after its last reader."""
        self.shapes.update((value, x.shape) for value, x in stage.signature.tensors.items() if x)
        self.traced.update(stage.results)
        prepared = executor.prepare(stage, sizes)
        plan, launches = prepared.plan, prepared.plan.arrangement.launches
        finished_at = {
            tensor: number for number in range(len(launches)) for tensor, _ in _written(stage, plan, number)
        }
        executor.start(prepared, self.values)
        for number, command in enumerate(prepared.placed.commands):
            executor.device.batch([command], plan).run()
            for tensor, slot in _written(stage, plan, number):
                if finished_at[tensor] == number and (value := stage.trace.values.get(tensor)):
                    layouts = stage.layout.layouts[tensor]
                    stored = executor.read_slot(slot, plan, layouts.dtype.numpy())
                    # What the run itself gave stays, so that a fault of the whole batch still shows.
                    self.values.setdefault(value, _in_order(stored, tensor, layouts, sizes))
                    self.traced.add(value)
                    self.shapes[value] = tensor.shape
                    self.schedules[value] = plan.calls[command.call].schedule


class _Trip(NamedTuple):
    program: Program
    stages: list[tuple[Partition, Sizes]]
    values: Mapping[ir.Value, Any]


class Recording:
    """Watches an engine's next run."""

    def __init__(self, engine: Engine) -> None:
        self._engine, engine.watcher = engine, self
        self.trips = Counter[ir.Graph]()
        self.launched: set[FusedOp] = set()
        self._stages: dict[ir.Graph, list[tuple[Partition, Sizes]]] = defaultdict(list)
        self._kept: dict[ir.Graph, list[_Trip]] = defaultdict(list)

    def stage_ran(self, stage: Partition, sizes: Sizes) -> None:
        self._stages[stage.trace.context.graph].append((stage, sizes))
        self.launched.update(x for step in stage.steps for x in (step.fused_op, step.ring) if x)
        self.launched.update(stage.stored_in_place)

    def graph_ran(self, program: Program, values: Mapping[ir.Value, Any]) -> None:
        graph = program.context.graph
        self.trips[graph] += 1
        self._kept[graph][_MOST_TRIPS - 1 :] = [_Trip(program, self._stages.pop(graph, []), values)]

    @property
    def dropped_trips(self) -> int:
        return sum(count - len(self._kept[graph]) for graph, count in self.trips.items())

    def observations(self) -> Iterator[Observation]:
        """The main graph's comes first."""
        engine = self._engine
        for program, stages, values in (x for trips in reversed(self._kept.values()) for x in trips):
            with engine.executor.device.active():
                context, known = program.context, {value: on_host(x) for value, x in values.items()}
                seen = Observation(program.model, context.graph, engine.fused_ops, context.constants, known)
                for stage, sizes in stages:
                    seen.add(engine.executor, stage, sizes)
            yield seen


def _written(stage: Partition, plan: LaunchPlan, number: int) -> Iterator[tuple[Tensor, Slot]]:
    launch = plan.arrangement.launches[number]
    step = stage.steps[launch.step]
    for buffer, place in zip(plan.calls[launch.call].buffers, launch.places, strict=True):
        if isinstance(buffer, Tensor) and isinstance(place, Slot) and place in launch.writes:
            yield step.tensors[buffer], place


def _in_order(stored: np.ndarray, tensor: Tensor, layouts: TensorLayout, sizes: Sizes) -> np.ndarray:
    shape = [evaluate(x, sizes) for x in tensor.shape]
    offset, *strides = (evaluate(x, sizes) * stored.itemsize for x in (layouts.offset, *layouts.strides))
    view = np.ndarray(shape, f"u{stored.itemsize}", stored.view(np.uint8), offset, strides)
    return view.copy().view(stored.dtype).astype(tensor.dtype.numpy(), copy=False)
