"""The values that a run really had between its kernels, for finding the one that is wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import Sizes, Storage
from onnxfuse._fusion.file_format import FusedOp
from onnxfuse._graph.constants import Constants
from onnxfuse._ops.tensor import Tensor
from onnxfuse._plan.launch_plan import LaunchPlan, Slot
from onnxfuse._runtime.engine import Visit
from onnxfuse._runtime.executor import Executor
from onnxfuse._runtime.values import on_host
from onnxfuse._symbolic.expression import Dim, evaluate


@dataclass
class Observation:
    """Of the main graph of `model`, whose fused ops are expanded."""

    model: ir.Model
    fused_ops: Sequence[FusedOp]
    constants: Constants
    left: set[ir.Node]  # to ONNX Runtime
    values: dict[ir.Value, Any]  # on the host, each in its own type
    shapes: dict[ir.Value, tuple[Dim, ...]] = field(default_factory=dict)  # as the kernels know them
    schedules: dict[ir.Value, str] = field(default_factory=dict)  # of the kernel that wrote each

    def add(self, executor: Executor, visit: Visit) -> None:
        """Runs the stage again a launch at a time, since the arena reuses a slot after its last reader."""
        stage, trace = visit.stage, visit.stage.trace
        self.values.update((value, on_host(x)) for value, x in visit.values.items())
        self.shapes.update((value, x.shape) for value, x in stage.signature.tensors.items() if x)
        prepared = executor.prepare(stage, visit.sizes)
        plan, launches = prepared.plan, prepared.plan.arrangement.launches
        finished_at = {
            tensor: (number, slot)
            for number in range(len(launches))
            for tensor, slot in _written(visit, plan, number)
        }
        executor.start(prepared, visit.values)
        for number, command in enumerate(prepared.placed.commands):
            executor.device.batch([command], plan).run()
            for tensor, slot in _written(visit, plan, number):
                if finished_at[tensor][0] == number and (value := trace.values.get(tensor)):
                    storage = stage.layout.storage[tensor]
                    stored = executor.read_slot(slot, plan, storage.dtype.numpy())
                    self.values[value] = _in_order(stored, tensor, storage, visit.sizes)
                    self.shapes[value], self.schedules[value] = (
                        tensor.shape,
                        plan.calls[command.call].schedule,
                    )


def _written(visit: Visit, plan: LaunchPlan, number: int) -> Iterator[tuple[Tensor, Slot]]:
    launch = plan.arrangement.launches[number]
    step = visit.stage.steps[launch.step]
    for buffer, place in zip(plan.calls[launch.call].buffers, launch.places, strict=True):
        if isinstance(buffer, Tensor) and isinstance(place, Slot) and place in launch.writes:
            yield step.tensors[buffer], place


def _in_order(stored: np.ndarray, tensor: Tensor, storage: Storage, sizes: Sizes) -> np.ndarray:
    shape = [evaluate(x, sizes) for x in tensor.shape]
    offset, *strides = (evaluate(x, sizes) * stored.itemsize for x in (storage.offset, *storage.strides))
    view = np.ndarray(shape, f"u{stored.itemsize}", stored.view(np.uint8), offset, strides)
    return view.copy().view(stored.dtype).astype(tensor.dtype.numpy(), copy=False)
