"""Take a model through its stages, islands, Ifs and Loops on one device."""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.launch import Sizes
from onnxfuse._distributed.streamed_batch import Streams
from onnxfuse._emulator.errors import SanitizerError
from onnxfuse._fusion.format.file_format import always_windows, expand_fused_ops
from onnxfuse._graph.control_flow import ControlFlow
from onnxfuse._graph.edges import reads
from onnxfuse._graph.passes.constants import constant_values
from onnxfuse._graph.tracing.example_shapes import default_context
from onnxfuse._ir.tensor import Placeholder
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._plan.partition import CompileOptions, Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import TensorSpec
from onnxfuse._plan.tuning import Tuning
from onnxfuse._plan.tuning_file import TuningFile, tuning_for
from onnxfuse._report.render.wording import counted
from onnxfuse._runtime.control_flow import drive
from onnxfuse._runtime.executor import Executor, Prepared, UncompilableError
from onnxfuse._runtime.ort_fallback import FallbackRunner
from onnxfuse._runtime.values import fact_about
from onnxfuse._target_api.device import Device
from onnxfuse._targets.cuda.arch import GpuArch

_MOST_VARIANTS = 32  # of one stage; past that the oldest is planned again when it is next needed
_MOST_REPEATS = 1024
_MOST_PROGRAMS = 16  # each for one choice of the overridable initializers that are fed
_LEFT_BY_TUNING = "ONNX Runtime ran it faster when the model was tuned"


class Visit(NamedTuple):
    """A stage that ran, and the values that it could read."""

    stage: Partition
    sizes: Sizes
    prepared: Prepared
    values: Mapping[ir.Value, Any]


@dataclass
class Outcome:
    values: dict[ir.Value, Any] = field(default_factory=dict)  # the outputs
    visits: list[Visit] = field(default_factory=list)  # of the main graph
    launches: int = 0
    fallback_nodes: set[ir.Node] = field(default_factory=set)
    sequence_types: dict[ir.Value, Any] = field(default_factory=dict)  # of results that are not tensors


class Watcher(Protocol):
    """Told what a run does, in bodies too."""

    def stage_ran(self, stage: Partition, sizes: Sizes) -> None: ...

    def graph_ran(self, program: Program, values: Mapping[ir.Value, Any]) -> None:
        """`values` has all that went into or came out of its stages, islands, Ifs and Loops."""


class Engine:
    def __init__(
        self,
        model: ir.Model,
        device: Device,
        precision: str,
        threads: int | None,
        file: TuningFile | None,
        streams: Streams | None = None,
    ) -> None:
        self.fused_ops = expand_fused_ops(model)
        functions = [x.function for x in self.fused_ops]
        tuning = Tuning()
        if file and isinstance(device.target, GpuArch):
            tuning = tuning_for(file, device.target.arch, precision, functions)
        # A processor copies its own messages, so there windows have nothing to hide a transfer behind.
        windows = (
            "always" if always_windows(model) else "auto" if isinstance(device.target, GpuArch) else "never"
        )
        self._model, self._threads = model, threads
        self._setting = CompileOptions(device.target, precision, tuning, windows)
        self.tuning = tuning
        for fused_op in self.fused_ops:
            if fused_op.function in tuning.left_to_onnx_runtime:
                fused_op.fallback = fused_op.fallback or _LEFT_BY_TUNING
        self._constants = constant_values(model)
        self.executor = Executor(device, streams)
        self.keeps_values = False  # in each visit, so that its stage can be run again
        self.watcher: Watcher | None = None
        self.uncompilable: dict[ir.Node, str] = {}  # with the reasons
        self._programs: dict[frozenset[ir.Value], Program] = {}
        self._stages: dict[tuple[Program, int], deque[Partition]] = defaultdict(
            lambda: deque(maxlen=_MOST_VARIANTS)
        )
        self._islands: dict[tuple[Program, int, int, int], FallbackRunner] = {}
        self._spent: dict[tuple[Program, int, int], list[ir.Value]] = {}
        self._reads = cache(reads)
        self._repeats: dict[Hashable, tuple[Partition, Sizes]] = {}

    def run(self, feeds: Mapping[ir.Value, Any], to_host: bool) -> Outcome:
        shapes = (*feeds, *[getattr(x, "shape", None) for x in feeds.values()])
        if self.watcher is None and (repeat := self._repeats.get(shapes)):
            prepared = self.executor.prepare(*repeat)
            values = self._launch(repeat[0], prepared, feeds, to_host)
            return Outcome(values, [Visit(*repeat, prepared, feeds)], len(prepared.placed.commands))
        program, outcome = self.program(frozenset(feeds)), Outcome()
        results = self._run_graph(program, dict(feeds), outcome, to_host)
        if outcome.visits and self._is_all_there_is(program, outcome.visits[0].stage):
            if len(self._repeats) == _MOST_REPEATS:
                self._repeats.clear()
            self._repeats[shapes] = outcome.visits[0][:2]
        # An output may be an input or another output that was only handed on.
        owned = set(map(id, feeds.values()))
        for value, x in zip(self._model.graph.outputs, results, strict=True):
            outcome.values[value] = x.copy() if id(x) in owned and hasattr(x, "copy") else x
            owned.add(id(x))
        return outcome

    def first_stage(self, feeds: Mapping[ir.Value, Any]) -> tuple[Partition, Sizes]:
        """As a run would plan it, without compiling or running anything."""
        return self._stage(self.program(frozenset(feeds)), 0, feeds, {})

    def _is_all_there_is(self, program: Program, stage: Partition) -> bool:
        """Whether the feeds' shapes alone lead to this stage, and its results are just the outputs."""
        outputs = self._model.graph.outputs
        return (
            stage.island is None
            and stage.end == len(program.context.nodes)
            and all(isinstance(x.type, ir.TensorType) for x in self._model.graph.inputs)
            and all(isinstance(x, Placeholder) for x in stage.signature.tensors.values())
            and not program.context.control_flow
            and set(outputs) == stage.results.keys()
        )

    def _run_graph(
        self, program: Program, values: dict[ir.Value, Any], outcome: Outcome, to_host: bool
    ) -> list[Any]:
        position, end = 0, len(program.context.nodes)
        while position < end:
            start = position
            if flow := program.control_flow_at(position):
                values |= zip(flow.node.outputs, self._drive(program, flow, values, outcome), strict=True)
                position += 1
            else:
                position = self._run_stage(program, position, values, outcome, to_host)
            if self.watcher is None:
                for value in self._spent_by(program, start, position):
                    values.pop(value, None)
        if self.watcher:
            self.watcher.graph_ran(program, values)
        return [_operand(program, values, value) for value in program.context.graph.outputs]

    def _spent_by(self, program: Program, start: int, end: int) -> list[ir.Value]:
        """What these nodes use or make, and no later one needs."""
        if (program, start, end) not in self._spent:
            used = (x for node in program.context.nodes[start:end] for x in (*reads(node), *node.outputs))
            self._spent[program, start, end] = [x for x in set(used) if not program.is_needed(x, end)]
        return self._spent[program, start, end]

    def _drive(
        self, program: Program, flow: ControlFlow, values: Mapping[ir.Value, Any], outcome: Outcome
    ) -> list[Any]:
        captured = {value: values[value] for value in self._reads(flow.node) if value in values}

        def run_body(body: ir.Graph, arguments: Sequence[Any]) -> list[Any]:
            scope = captured | dict(zip(body.inputs, arguments, strict=True))
            return self._run_graph(program.inside(body), scope, outcome, to_host=False)

        return drive(flow, partial(_operand, program, values), run_body, program, self.executor.device)

    def _run_stage(
        self, program: Program, position: int, values: dict[ir.Value, Any], outcome: Outcome, to_host: bool
    ) -> int:
        """Add the results of the stage at `position` and of its island to `values`, and return its end."""
        stage, sizes = self._stage(program, position, values, outcome.sequence_types)
        self.executor.later_stages = len(self._stages) - 1
        try:
            prepared = self.executor.prepare(stage, sizes)
        except UncompilableError as error:
            self.uncompilable |= _nodes_to_leave(stage, sizes, error)
            self._stages[program, position].remove(stage)
            self._repeats.clear()
            return self._run_stage(program, position, values, outcome, to_host)
        # Tensors that others will read stay on the GPU.
        is_last = stage.island is None and stage.end == len(program.context.nodes)
        if program.context.graph is self._model.graph:
            outcome.visits.append(Visit(stage, sizes, prepared, dict(values) if self.keeps_values else {}))
        values |= self._launch(stage, prepared, values, to_host and is_last)
        if self.watcher:
            self.watcher.stage_ran(stage, sizes)
        outcome.launches += len(prepared.placed.commands)
        if stage.island:
            # A forked child opens its own, since it has none of the threads of ONNX Runtime's sessions.
            key = (program, stage.end, len(stage.island.reasons), os.getpid())
            if key not in self._islands:
                self._islands[key] = FallbackRunner(
                    program, stage.island, self.executor.device, self._setting.precision, self._threads
                )
            values |= self._islands[key].run(values, outcome.sequence_types)
            outcome.fallback_nodes.update(stage.island.reasons)
        return stage.end

    def _launch(
        self, stage: Partition, prepared: Prepared, values: Mapping[ir.Value, Any], to_host: bool
    ) -> dict[ir.Value, Any]:
        try:
            return self.executor.run(prepared, values, to_host)
        except SanitizerError as error:
            plan = prepared.plan
            steps = (x.step for x in plan.arrangement.launches if plan.calls[x.call].code.name in str(error))
            if fused_op := next(filter(None, (stage.steps[x].fused_op for x in steps)), None):
                option = "--skip" if any(map(is_collective, fused_op.nodes)) else "--fallback"
                error.detail += f"; `optimize {option} {fused_op.id}` avoids that fused op"
            raise

    def program(self, fed: frozenset[ir.Value]) -> Program:
        if fed not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                for kept in (self._programs, self._stages, self._islands, self._spent):
                    kept.clear()
            context = default_context(self._model, self._constants, fed)
            self._programs[fed] = Program(
                self._model, self.fused_ops, context, self._setting, uncompilable=self.uncompilable
            )
        return self._programs[fed]

    def _stage(
        self,
        program: Program,
        position: int,
        values: Mapping[ir.Value, Any],
        sequence_types: Mapping[ir.Value, Any],
    ) -> tuple[Partition, Sizes]:
        def facts(value: ir.Value) -> TensorSpec | None:
            # An optional that holds a tensor looks just like that tensor.
            is_tensor = (
                isinstance(value.type, ir.TensorType)
                if program.is_input(value)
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


def _nodes_to_leave(stage: Partition, sizes: Sizes, error: UncompilableError) -> dict[ir.Node, str]:
    """The fused ops, or else the nodes, whose kernels did not compile."""
    reasons: dict[ir.Node, str] = {}
    for step in stage.steps:
        for name in (x.code.name for x in step.twins.calls(sizes) if x.code.name in error.failures):
            reasons |= dict.fromkeys(step.nodes, f"its kernel does not compile ({error.failures[name]})")
    if not reasons:
        raise error
    logging.getLogger("onnxfuse").warning(
        "a kernel does not compile, which is a bug in onnxfuse, so ONNX Runtime runs %s from %r on: %s",
        counted(len(reasons), "node"),
        next(iter(reasons)).name,
        error,
    )
    return reasons


def _operand(program: Program, values: Mapping[ir.Value, Any], value: ir.Value) -> Any:
    if value in values:
        return values[value]
    constant = program.context.constants[value]
    array = constant.numpy()
    return (
        np.char.decode(array.astype(bytes)).astype(object)
        if constant.dtype == ir.DataType.STRING
        else array.copy()
    )
