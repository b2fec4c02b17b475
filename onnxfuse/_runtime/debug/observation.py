"""The values that a run really had between its kernels, for finding the one that is wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.passes.constants import Constants
from onnxfuse._ir.tensor import Tensor
from onnxfuse._plan.partition import Fallback
from onnxfuse._plan.program import Program
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._plan_ir.launches import text_at
from onnxfuse._runtime.engine import Engine
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.partition_cache import Visit
from onnxfuse._runtime.run import Run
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
    traced: set[ir.Value] = field(default_factory=set)  # those of them that a partition made, and no fallback
    shapes: dict[ir.Value, tuple[Dim, ...]] = field(default_factory=dict)  # as the kernels know them
    schedules: dict[ir.Value, str] = field(default_factory=dict)  # of the kernel that wrote each

    def add(self, interpreter: Interpreter, visit: Visit) -> None:
        """Runs the partition again a step at a time, since memory is reused after its last reader."""
        partition, binding = visit
        graph, sizes = partition.graph, binding.sizes
        self.shapes.update((value, x.shape) for value, x in partition.inputs.items() if x)
        self.traced.update(graph.results)
        last_writer = {x: step for step, kernel in enumerate(graph.kernels) for x in kernel.outputs}
        launches = {x.step: binding.launches[x.launch] for x in binding.linked.commands}

        def watch(run: Run) -> None:
            for step in run.step_by_step():
                for tensor in graph.steps[step].kernel.outputs:
                    if last_writer[tensor] == step and (value := partition.trace.values.get(tensor)):
                        stored = run.read(partition.buffers[tensor])
                        # What the run itself gave stays, so that a fault of the whole plan still shows.
                        self.values.setdefault(value, _in_order(stored, tensor, graph.layouts[tensor], sizes))
                        self.traced.add(value)
                        self.shapes[value] = tensor.shape
                        self.schedules[value] = text_at(launches[step].schedule, sizes)

        interpreter.run(binding, list(map(self.values.get, partition.inputs)), to_host=True, launch=watch)


class _Trip(NamedTuple):
    program: Program
    visits: list[Visit]
    values: Mapping[ir.Value, Any]


class RunLog:
    """Watches an engine's next run."""

    def __init__(self, engine: Engine) -> None:
        self._engine, engine.watcher = engine, self
        self.trips = Counter[ir.Graph]()
        self.launched: set[FusedOp] = set()
        self._visits: dict[ir.Graph, list[Visit]] = defaultdict(list)
        self._kept: dict[ir.Graph, list[_Trip]] = defaultdict(list)

    def partition_ran(self, visit: Visit, inputs: Sequence[Any]) -> None:
        graph = visit.partition.graph
        self._visits[visit.partition.trace.context.graph].append(visit)
        self.launched.update(step.fused_op for step in graph.steps if step.fused_op)
        self.launched.update(graph.stored_in_place, graph.folded_norms)

    def fallback_ran(self, fallback: Fallback, seconds: float) -> None:
        pass

    def graph_ran(self, program: Program, values: Mapping[ir.Value, Any]) -> None:
        graph = program.context.graph
        self.trips[graph] += 1
        self._kept[graph][_MOST_TRIPS - 1 :] = [_Trip(program, self._visits.pop(graph, []), values)]

    @property
    def dropped_trips(self) -> int:
        return sum(count - len(self._kept[graph]) for graph, count in self.trips.items())

    def observations(self) -> Iterator[Observation]:
        """The main graph's comes first."""
        engine = self._engine
        for program, visits, values in (x for trips in reversed(self._kept.values()) for x in trips):
            with engine.interpreter.device.active():
                context, known = program.context, {value: on_host(x) for value, x in values.items()}
                seen = Observation(program.model, context.graph, engine.fused_ops, context.constants, known)
                for visit in visits:
                    seen.add(engine.interpreter, visit)
            yield seen


def _in_order(stored: np.ndarray, tensor: Tensor, layout: TensorLayout, sizes: Sizes) -> np.ndarray:
    shape = [evaluate(x, sizes) for x in tensor.shape]
    offset, *strides = (evaluate(x, sizes) * stored.itemsize for x in (layout.offset, *layout.strides))
    view = np.ndarray(shape, f"u{stored.itemsize}", stored.view(np.uint8), offset, strides)
    return view.copy().view(stored.dtype).astype(tensor.dtype.numpy(), copy=False)
