"""Take a model through its stages and islands on one device."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import Sizes
from onnxfuse._fusion.file_format import expand_fused_ops
from onnxfuse._graph.constants import constant_values
from onnxfuse._graph.trace import context_of
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import Fact
from onnxfuse._plan.stage import Stage
from onnxfuse._runtime.devices.cuda import CudaDevice
from onnxfuse._runtime.devices.interface import Device
from onnxfuse._runtime.executor import Executor, Prepared
from onnxfuse._runtime.islands import IslandRunner
from onnxfuse._runtime.values import fact_about

_MOST_VARIANTS = 32  # of one stage; past that the oldest is planned again when it is next needed


@dataclass
class Outcome:
    values: dict[ir.Value, Any]
    plans: list[Prepared] = field(default_factory=list)
    fallback_nodes: int = 0


class Engine:
    def __init__(self, model: ir.Model, device: Device, precision: str, threads: int | None) -> None:
        self._model, self._precision, self._threads = model, precision, threads
        self._fused_ops = expand_fused_ops(model)
        self._constants = constant_values(model)
        self.executor = Executor(device)
        self._programs: dict[frozenset[ir.Value], Program] = {}
        self._stages: dict[tuple[Program, int], deque[Stage]] = defaultdict(
            lambda: deque(maxlen=_MOST_VARIANTS)
        )
        self._islands: dict[tuple[Program, int, int], IslandRunner] = {}

    def run(self, feeds: Mapping[ir.Value, Any], to_host: bool) -> Outcome:
        program, device = self._program(frozenset(feeds)), self.executor.device
        outcome = Outcome(dict(feeds))
        sequence_types: dict[ir.Value, Any] = {}
        position, end = 0, len(program.context.nodes)
        while position < end:
            stage, sizes = self._stage(program, position, outcome.values, sequence_types)
            outcome.plans.append(prepared := self.executor.prepare(stage, sizes))
            # Tensors that outlive an island stay on the GPU.
            stays_on_gpu = isinstance(device, CudaDevice) and stage.island is not None
            outcome.values |= self.executor.run(prepared, outcome.values, to_host and not stays_on_gpu)
            if stage.island:
                key = (program, stage.end, len(stage.island.reasons))
                if key not in self._islands:
                    self._islands[key] = IslandRunner(
                        program, stage.island, device, self._precision, self._threads
                    )
                outcome.values |= self._islands[key].run(outcome.values, sequence_types)
                outcome.fallback_nodes += len(stage.island.reasons)
            position = stage.end
            outcome.values = {
                value: x for value, x in outcome.values.items() if program.is_needed(value, position)
            }
        for value in self._model.graph.outputs:
            if value not in outcome.values:
                outcome.values[value] = _as_output(program.context.constants[value])
            elif value in feeds and hasattr(feeds[value], "copy"):
                outcome.values[value] = feeds[value].copy()
        return outcome

    def _program(self, fed: frozenset[ir.Value]) -> Program:
        """An overridable initializer that is not fed is a constant like any other."""
        if fed not in self._programs:
            inputs = self._model.graph.inputs
            defaults = {
                value: value.const_value
                for value in inputs
                if value.const_value is not None and value not in fed
            }
            context = context_of(self._model, {**self._constants, **defaults})
            target = self.executor.device.target
            self._programs[fed] = Program(self._model, self._fused_ops, context, target, self._precision)
        return self._programs[fed]

    def _stage(
        self,
        program: Program,
        position: int,
        values: Mapping[ir.Value, Any],
        sequence_types: Mapping[ir.Value, Any],
    ) -> tuple[Stage, Sizes]:
        def facts(value: ir.Value) -> Fact | None:
            # An optional that holds a tensor looks just like that tensor.
            is_tensor = (
                isinstance(value.type, ir.TensorType)
                if value.is_graph_input()
                else value not in sequence_types
            )
            return fact_about(values.get(value)) if is_tensor else None

        variants = self._stages[program, position]
        for stage in variants:
            if (sizes := stage.signature.bind(facts)) is not None:
                return stage, sizes
        variants.appendleft(stage := program.stage(position, facts))
        sizes = stage.signature.bind(facts)
        assert sizes is not None, "a stage fits the values it was made for"
        return stage, sizes


def _as_output(constant: ir.TensorProtocol) -> Any:
    array = constant.numpy()
    return (
        np.char.decode(array.astype(bytes)).astype(object)
        if constant.dtype == ir.DataType.STRING
        else array.copy()
    )
